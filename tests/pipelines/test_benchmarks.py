"""The benchmarks of workflows and quality, in their shortest forms."""

from benchmarks import quality, workflows
from benchmarks.timing import CUDA


def test_quality():
    rows = quality.main(["--count", "2", "--steps", "12", "--backend", "torch"])
    oracle, exact, *lossy = rows
    assert oracle["accuracy"] == exact["accuracy"] == 1
    assert all(row["psnr"] < exact["psnr"] for row in lossy)


def test_workflows_survive_a_failure(monkeypatch):
    monkeypatch.setattr(workflows, "CUDA", False)  # tiny models
    monkeypatch.setattr(workflows.Workflows, "inpaint", lambda self: 1 / 0)
    failed, measured = workflows.main(["--only", "inpaint", "controlnet"])
    assert "ZeroDivisionError" in failed["failure"]
    assert measured["our_error"] < (0.02 if CUDA else 1e-4)
