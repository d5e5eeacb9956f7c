"""The text arguments of a request, checked against the model, with no work on the device."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..errors import InputError
from ..weights.checkpoint import ENCODERS, Checkpoint

Prompt = str | Sequence[str] | None
Row = tuple[str, ...]  # one prompt, as the text that each encoder reads


@dataclass
class Prompts:
    """The arguments of diffusers' `encode_prompt`, and `guided`, `emphasis` and `negative_clip_skip`."""

    prompt: Prompt = None
    prompt_2: Prompt = None
    negative_prompt: Prompt = None
    negative_prompt_2: Prompt = None
    _: KW_ONLY
    guided: bool
    num_images_per_prompt: int = 1
    clip_skip: int | None = None
    negative_clip_skip: int | None = None  # diffusers applies clip_skip to the positive prompt alone
    emphasis: bool = False
    prompt_embeds: Tensor | None = None
    negative_prompt_embeds: Tensor | None = None
    pooled_prompt_embeds: Tensor | None = None
    negative_pooled_prompt_embeds: Tensor | None = None


class Side(NamedTuple):
    """The positive or the negative prompts. With neither rows nor embeds, they are zeros."""

    rows: list[Row]
    skip: int
    embeds: Tensor | None
    pooled: Tensor | None


class TextModel:
    """What a checkpoint's text encoders accept."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.sdxl = checkpoint.family != "sd"
        self.zero_negative = self.sdxl and checkpoint.config["force_zeros_for_empty_prompt"]
        self.configs: Mapping[str, Mapping[str, Any]] = {
            name: checkpoint.components[name].config for name in ENCODERS[checkpoint.family]
        }
        self.width = sum(config["hidden_size"] for config in self.configs.values())
        self.max_skip = min(config["num_hidden_layers"] for config in self.configs.values()) - self.sdxl

    def sides(self, given: Prompts) -> list[Side]:
        """The positive side, and the negative if the request is guided."""
        _check_count("num_images_per_prompt", given.num_images_per_prompt, 1, math.inf)
        if not isinstance(given.emphasis, bool):
            raise InputError(f"emphasis must be True or False, not {given.emphasis!r:.80}.")
        for side in ("", "negative_"):
            self._check(given, side)
        if given.prompt_embeds is not None:
            batch = len(given.prompt_embeds)
        else:
            batch = 1 if isinstance(given.prompt, str) else len(given.prompt or ())
        if not batch:
            raise InputError("Give a prompt, a list of prompts, or prompt_embeds.")

        sides = [self._side(given, "", batch)]
        zeros = given.negative_prompt is None and given.negative_prompt_embeds is None and self.zero_negative
        if given.guided:
            sides.append(Side([], 0, None, None) if zeros else self._side(given, "negative_", batch))
        if (zeros or not given.guided) and (given.negative_prompt or given.negative_prompt_2):
            cause = "without negative_prompt" if given.guided else "when guidance is off"
            warnings.warn(f"As in diffusers, a negative prompt has no effect {cause}.", stacklevel=1)
        return sides

    def _check(self, given: Prompts, side: str) -> None:
        first, second, embeds, pooled, skip = _arguments(given, side)
        _check_count(f"{side}clip_skip", skip, 0, self.max_skip)
        for name, text in ((f"{side}prompt", first), (f"{side}prompt_2", second)):
            texts = text if isinstance(text, list | tuple) else [text]
            if text is not None and not all(isinstance(item, str) for item in texts):
                raise InputError(f"{name} must be a string or a list of strings, not {text!r:.80}.")
            if text is not None and embeds is not None:
                raise InputError(f"Give {name} or {side}prompt_embeds, not both.")
        if not self.sdxl and (second is not None or pooled is not None):
            raise InputError(f"{side}prompt_2 and {side}pooled_prompt_embeds are for SDXL. Leave them out.")
        if self.sdxl and embeds is not None and pooled is None:
            raise InputError(f"{side}prompt_embeds needs {side}pooled_prompt_embeds as well.")
        if embeds is not None and not (_is_tensor(embeds, 3, self.width) and embeds.shape[1]):
            raise InputError(f"{side}prompt_embeds must be a float tensor [prompts, tokens, {self.width}].")
        width = self.configs["text_encoder_2"]["projection_dim"] if self.sdxl else 0
        if pooled is not None and not _is_tensor(pooled, 2, width):
            raise InputError(f"{side}pooled_prompt_embeds must be a float tensor [prompts, {width}].")

    def _side(self, given: Prompts, side: str, batch: int) -> Side:
        first, second, embeds, pooled, skip = _arguments(given, side)
        if second and len(self.configs) == 1:
            warnings.warn(f"As in diffusers, a refiner does not read {side}prompt_2.", stacklevel=1)
        texts = (first or "", second or first or "")
        columns = [[text] * batch if isinstance(text, str) else text for text in texts]
        for name, value in zip(_NAMES, (*columns, embeds, pooled), strict=False):
            if value is not None and len(value) != batch:
                raise InputError(f"{side}{name} has {len(value)} entries for {batch} prompts. Give one each.")
        rows = list(zip(*columns[: len(self.configs)], strict=True)) if embeds is None else []
        return Side(rows, skip, embeds, pooled)


_NAMES = ("prompt", "prompt_2", "prompt_embeds", "pooled_prompt_embeds")


def _arguments(given: Prompts, side: str) -> list[Any]:
    return [*(getattr(given, side + name) for name in _NAMES), getattr(given, f"{side}clip_skip") or 0]


def _is_tensor(value: Any, ndim: int, width: int) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape[ndim - 1 :] == (width,)


def _check_count(name: str, value: Any, low: int, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a whole number, {limits}, not {value!r}.")
