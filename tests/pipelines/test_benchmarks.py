"""The benchmarks of workflows and quality, in their shortest forms."""

import json

from benchmarks import quality, workflows
from benchmarks.timing import CUDA


def test_quality():
    rows = quality.main(["--count", "2", "--steps", "12", "--backend", "torch"])
    oracle, (exact, *lossy) = rows[0], rows[-3:]
    assert oracle["accuracy"] == exact["accuracy"] == 1
    assert all(row["psnr"] < exact["psnr"] for row in lossy)


def test_workflows_survive_a_failure(monkeypatch, tmp_path):
    monkeypatch.setattr(workflows, "CUDA", False)  # tiny models
    monkeypatch.setattr(workflows.Workflows, "inpaint", lambda self: 1 / 0)
    rows = workflows.main(["--only", "inpaint", "controlnet", "--json", str(tmp_path / "new/rows.json")])
    failed, errors, times = rows
    assert "ZeroDivisionError" in failed["failure"]
    assert errors["our error"] < (0.02 if CUDA else 1e-4)
    assert times["workflow"] == "controlnet"
    assert json.loads((tmp_path / "new/rows.json").read_text()) == rows
