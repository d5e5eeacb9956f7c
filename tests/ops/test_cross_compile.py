import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

import triton

from accel_diffusion.ops import kernels
from accel_diffusion.ops.kernels.gpu import GLUON_RELEASES

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one block may ask for


def test_every_kernel_compiles_and_fits_on_every_architecture():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.cross_compile", *map(str, SHARED_KIB)]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rows = [
        (int(arch), name, *map(int, rest)) for arch, name, *rest in map(str.split, done.stdout.splitlines())
    ]
    assert {row[0] for row in rows} == SHARED_KIB.keys()
    assert [row for row in rows if row[2] > SHARED_KIB[row[0]] << 10] == []
    assert [row for row in rows if row[3]] == [], "a barrier that is left valid corrupts later kernels"

    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"gpu\.launch\(\s*(_\w+)", sources)) | {"_matmul"}
    if triton.__version__.startswith(GLUON_RELEASES):
        launched.add("matmul_hopper")
    assert {row[1] for row in rows} == launched
