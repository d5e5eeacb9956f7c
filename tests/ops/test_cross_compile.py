"""Reads what the compiler makes of the kernels for each architecture: compiling is not being fast."""

import json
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

# The most that one block may ask for. Hopper comes first, since it takes as long as all the others.
SHARED_KIB = {90: 227, 80: 163, 86: 99, 89: 99, 100: 227, 120: 99}
QUICK = (86, 90)  # .ci/run compiles the others too, with the newest Triton
INSTRUCTIONS = {90: "wgmma.mma_async", 100: "tcgen05.mma"}  # the rest have mma.sync
OPERANDS = {"fp16": "f16", "bf16": "bf16", "fp8e4nv": "e4m3|f8f6f4", "i8": "s8|i8"}


def compiled(*arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.cross_compile", *map(str, arguments)]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("tiles", ["--tables", pytest.param("--tuned", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "capability", [pytest.param(c, marks=[] if c in QUICK else pytest.mark.slow) for c in SHARED_KIB]
)
def test_every_kernel_fits_and_every_product_is_fed_at_full_width(capability, tiles):
    found = compiled(tiles, capability)
    assert [k for k in found if k["shared"] > SHARED_KIB[capability] << 10] == []
    assert [k for k in found if k["live barriers"]] == [], (
        "a barrier that is left valid corrupts later kernels"
    )
    if tiles == "--tables":  # the others are used only where they have been timed
        assert [k for k in found if k["spilled"] or k["serialised"]] == []

    products = [k for k in found if k["name"].startswith("matmul")]
    types = set()
    for kernel in products:
        types.add(operand := re.search("|".join(OPERANDS), kernel["operands"])[0])
        instruction = INSTRUCTIONS.get(capability, "mma.sync")
        if (capability, operand) == (100, "i8"):  # Triton 3.6 has only the older one for integers there
            instruction += "|mma.sync"
        used = kernel["tensor cores"]
        assert used and all(re.match(rf"({instruction}).*({OPERANDS[operand]})", name) for name in used), (
            kernel
        )
        assert not kernel["plain loads"], kernel
        assert kernel["copy bytes"] == [16] or (capability >= 90 and not kernel["copy bytes"]), kernel
    expected = {"fp16", "i8"} | ({"fp8e4nv"} if capability >= 89 else set())
    if (capability, tiles) != (100, "--tables"):  # there cuBLAS keeps every BF16 product until `tune` runs
        expected.add("bf16")
    assert types == expected

    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"gpu\.launch\(\s*(\w+)", sources))
    if capability < 89:
        launched.remove("_bound_gates")
    if capability != 90:
        launched.remove("_attention")
    if capability != 90 or not triton.__version__.startswith(GLUON_RELEASES):
        launched -= {"matmul_hopper", "attention_hopper"}
    assert {kernel["name"] for kernel in found} == launched
