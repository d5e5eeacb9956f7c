"""The engine benchmarks, in their shortest forms."""

import json

import pytest

from benchmarks import engines, export
from benchmarks.timing import CUDA

pytestmark = pytest.mark.skipif(CUDA, reason="with a GPU they run at full size")


@pytest.mark.slow
def test_the_tensorrt_command(fake, monkeypatch, tmp_path):
    monkeypatch.setattr(engines, "contract_suite", lambda _: 0)
    assert engines.main(["tensorrt", "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "engines-tensorrt.json").read_text())
    assert [row["backend"] for row in results["image"]] == ["torch", "tensorrt"]
    assert results["image"][1]["mean difference, of 255"] < 3


def test_map():
    assert [row["equals serial"] for row in engines.throughput("torch")] == [True] * 4


@pytest.mark.slow
def test_export(monkeypatch, capfd):
    monkeypatch.setattr("sys.argv", ["export", "--tiny", "conditioning"])
    assert export.main() == 0
    rows = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert [row["stage"] for row in rows] == ["export", "optimize", "load and run"]
