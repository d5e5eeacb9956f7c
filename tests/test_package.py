"""What the package offers once it is installed."""

import subprocess
import sys
import tomllib
from pathlib import Path
from zipfile import ZipFile

import accel_diffusion

ROOT = Path(__file__).parents[1]


def test_every_public_name_is_listed_and_loads():
    assert {"load_pipeline", "EngineBuilder", "__version__"} <= set(dir(accel_diffusion))
    assert all(getattr(accel_diffusion, name) for name in dir(accel_diffusion))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert accel_diffusion.__version__ == project["version"]


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = [path for path in (ROOT / "accel_diffusion").rglob("*.*") if path.suffix not in (".pyc", "")]
    licence = "accel_diffusion/weights/clip/LICENSE"
    assert held == {licence, *(path.relative_to(ROOT).as_posix() for path in files)}
    assert {"accel_diffusion/py.typed", "accel_diffusion/demo/model_index.json"} <= held
