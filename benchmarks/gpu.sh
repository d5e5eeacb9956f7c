#!/usr/bin/env bash
# Every GPU test, then every benchmark. Run it from the repository's root, with the GPU otherwise idle.
set -euo pipefail
out=${1:-benchmarks/out}

python -m pytest -m gpu
python -m pytest tests/ops
python -m benchmarks --parts speed startup command error sizes workloads sd15 tiles --out "$out"
for name in lora workflows quality serving features accelerated; do
    python -m "benchmarks.$name" --json "$out/$name.json"
done
python -m benchmarks.engines map --out "$out"
python -m benchmarks.step
families=(z-image klein flux1 flux3 flux3-base qwen-image krea)
python -m benchmarks.transformers --families "${families[@]}" --json "$out/transformers.json" \
    --parts headline cliffs error lora step-cache profile torchao
python -m benchmarks.transformers --families kontext --parts cliffs --cases edit --json "$out/kontext.json"
for family in "${families[@]}"; do
    python -m benchmarks.transformers --families "$family" --parts memory --precisions int8 --json "$out/$family-memory.json"
done
python -m benchmarks.chart "$out"

# Older GPUs' instructions, on this one. That proves their values, and says nothing of those cards' speed.
for architecture in sm80 sm86 sm89; do
    export TRITON_OVERRIDE_ARCH=$architecture TRITON_CACHE_DIR=$out/$architecture/triton
    python -m pytest tests/ops/test_*kernels.py
    python -m benchmarks --parts error products --out "$out/$architecture"
done
