"""`PATH:0.8`, as the command line and build specs name a LoRA. It imports no torch."""

import math
from numbers import Real
from pathlib import Path
from typing import Any

from ..errors import InputError

MAX_STRENGTH = 100.0


def parse_lora(text: str) -> tuple[str, float]:
    """A source and its weight, which is 1 unless a number follows the last colon."""
    source, _, tail = text.rpartition(":")
    try:
        weight = float(tail.replace(",", "."))
        whole = not source or Path(text).exists()
    except (ValueError, OSError):
        whole = True
    return (text, 1.0) if whole else (source, check_strength(weight))


def check_strength(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.fabs(value) <= MAX_STRENGTH:
        raise InputError(f"A LoRA's weight must be a number within ±{MAX_STRENGTH:g}, not {value!r:.80}.")
    return float(value)
