"""The prompt markup of the web UIs: `(more)`, `[less]`, `(exactly:1.3)`, `\\(literal\\)` and `BREAK`."""

import re

from ..errors import InputError

Run = tuple[str, float]  # text and its weight
STEP = 1.1
MAX_WEIGHT = 100.0
MAX_NESTING = 64
_MARKS = re.compile(r"(\\[\\()\[\]]|:\s*[+-]?(?:\d+(?:\.\d*)?|\.\d+)\s*\)|[()\[\]]|\bBREAK\b)")
_OPENERS = {")": "(", "]": "["}


def parse_emphasis(prompt: str) -> list[list[Run]]:
    """The sections between BREAKs, each as runs of equal weight. A bracket without a partner is text."""
    if tag := re.search(r"<(?:lora|lyco):[^<>]{1,200}>", prompt):
        raise InputError(f"A prompt cannot load a LoRA. Remove {tag[0]!r}, and use --lora or loras= instead.")
    texts: list[str | None] = []  # None is a BREAK
    weights: list[float] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}
    for i, piece in enumerate(_MARKS.split(prompt)):
        text: str | None = piece
        if i % 2 == 0:
            pass
        elif piece == "BREAK":
            text = None
        elif piece[0] == "\\":
            text = piece[1]
        elif piece in opened:
            opened[piece].append(i)
            if len(opened[piece]) > MAX_NESTING:
                raise InputError(f"The prompt nests brackets more than {MAX_NESTING} deep. Write (word:1.5).")
        elif starts := opened[_OPENERS[piece[-1]]]:
            factor = {")": STEP, "]": 1 / STEP}.get(piece) or float(piece[1:-1])
            start = starts.pop()
            weights[start:] = [weight * factor for weight in weights[start:]]
            texts[start] = text = ""
        texts.append(text)
        weights.append(1.0)

    sections: list[list[Run]] = [[]]
    for text, weight in zip(texts, weights, strict=True):
        runs = sections[-1]
        if text is None:
            sections.append([])
        elif text and not abs(weight) <= MAX_WEIGHT:
            raise InputError(
                f"{text.strip()[:40]!r} has a weight of {weight:g}, past the limit of {MAX_WEIGHT:g}. "
                "For literal brackets, write \\( and \\)."
            )
        elif runs and runs[-1][1] == weight:
            runs[-1] = runs[-1][0] + text, weight
        elif text:
            runs.append((text, weight))
    return sections
