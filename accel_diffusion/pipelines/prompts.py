"""From prompts to embeddings: diffusers' `encode_prompt`, for prompts of any length."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..engines.engine import Engine
from ..errors import InputError
from ..weights.checkpoint import ENCODERS, Checkpoint
from .prompts_tokens import MAX_CHUNKS, Chunker, Token

Prompt = str | Sequence[str] | None
Embedded = tuple[Tensor, Tensor | None]  # [prompts, tokens, width], and SDXL's pooled [prompts, width]


class Encoded(NamedTuple):
    embeds: Tensor
    negative_embeds: Tensor | None
    pooled: Tensor | None
    negative_pooled: Tensor | None


class PromptEncoder:
    """Runs each text engine once a request, and never waits for the device."""

    def __init__(self, checkpoint: Checkpoint, engines: Mapping[str, Engine]) -> None:
        self.engines, self.sdxl = engines, checkpoint.family != "sd"
        self.zero_negative = self.sdxl and checkpoint.config["force_zeros_for_empty_prompt"]
        self.configs = {name: checkpoint.components[name].config for name in ENCODERS[checkpoint.family]}
        self.chunkers = {
            name: Chunker(checkpoint.tokenizers[name], config["max_position_embeddings"])
            for name, config in self.configs.items()
        }
        self.width = sum(config["hidden_size"] for config in self.configs.values())
        self.max_skip = min(config["num_hidden_layers"] for config in self.configs.values()) - self.sdxl
        self._blanks: dict[str, Tensor] = {}

    def __call__(
        self,
        prompt: Prompt = None,
        prompt_2: Prompt = None,
        negative_prompt: Prompt = None,
        negative_prompt_2: Prompt = None,
        *,
        guided: bool,
        num_images_per_prompt: int = 1,
        clip_skip: int | None = None,
        emphasis: bool = False,
        prompt_embeds: Tensor | None = None,
        negative_prompt_embeds: Tensor | None = None,
        pooled_prompt_embeds: Tensor | None = None,
        negative_pooled_prompt_embeds: Tensor | None = None,
    ) -> Encoded:
        """A row for each image. The negatives are None unless `guided`, and as long as the positives."""
        _check_count("num_images_per_prompt", num_images_per_prompt, 1, math.inf)
        _check_count("clip_skip", clip_skip or 0, 0, self.max_skip)
        self._check_side("", prompt, prompt_2, prompt_embeds, pooled_prompt_embeds)
        self._check_side(
            "negative_",
            negative_prompt,
            negative_prompt_2,
            negative_prompt_embeds,
            negative_pooled_prompt_embeds,
        )
        if prompt_embeds is not None:
            batch = len(prompt_embeds)
        else:
            batch = 1 if isinstance(prompt, str) else len(prompt or ())
        if not batch:
            raise InputError("Give a prompt, a list of prompts, or prompt_embeds.")

        zeros = negative_prompt is None and self.zero_negative
        sides = {}
        if prompt_embeds is None:
            sides["prompt"] = self._rows("prompt", prompt, prompt_2, batch), clip_skip or 0
        if guided and negative_prompt_embeds is None and not zeros:
            # diffusers applies clip_skip to the positive prompt alone.
            sides["negative"] = (
                self._rows("negative_prompt", negative_prompt or "", negative_prompt_2, batch),
                0,
            )
        elif negative_prompt or negative_prompt_2:
            cause = "without negative_prompt" if guided else "when guidance is off"
            warnings.warn(f"As in diffusers, a negative prompt has no effect {cause}.", stacklevel=2)
        encoded = self._encode(sides, emphasis) if sides else {}

        embeds, pooled = self._choose("", encoded.get("prompt"), prompt_embeds, pooled_prompt_embeds, batch)
        negative = negative_pooled = None
        if guided and negative_prompt_embeds is None and zeros:
            negative, negative_pooled = (
                torch.zeros_like(embeds),
                None if pooled is None else torch.zeros_like(pooled),
            )
        elif guided:
            negative, negative_pooled = self._choose(
                "negative_",
                encoded.get("negative"),
                negative_prompt_embeds,
                negative_pooled_prompt_embeds,
                batch,
            )
            embeds, negative = self._equalise(embeds, negative)
        results: list[Any] = [embeds, negative, pooled, negative_pooled]
        if num_images_per_prompt > 1:
            results = [x if x is None else x.repeat_interleave(num_images_per_prompt, dim=0) for x in results]
        return Encoded(*results)

    def count_chunks(self, prompt: str, emphasis: bool = False) -> int:
        return max(len(chunker(prompt, emphasis)) for chunker in self.chunkers.values())

    def _check_side(self, side: str, first: Prompt, second: Prompt, embeds: Any, pooled: Any) -> None:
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
        if pooled is not None and not _is_tensor(
            pooled, 2, width := self.configs["text_encoder_2"]["projection_dim"]
        ):
            raise InputError(f"{side}pooled_prompt_embeds must be a float tensor [prompts, {width}].")

    def _rows(self, name: str, first: Any, second: Any, batch: int) -> list[tuple[str, ...]]:
        """For each prompt, the text that each encoder reads."""
        if second and len(self.chunkers) == 1:
            warnings.warn(f"As in diffusers, a refiner does not read {name}_2.", stacklevel=3)
        columns = [[text] * batch if isinstance(text, str) else text for text in (first, second or first)]
        for column, label in zip(columns, (name, f"{name}_2"), strict=True):
            if len(column) != batch:
                raise InputError(f"{label} has {len(column)} entries for {batch} prompts. Give one for each.")
        return list(zip(*columns[: len(self.chunkers)], strict=True))

    def _encode(
        self, sides: Mapping[str, tuple[list[tuple[str, ...]], int]], emphasis: bool
    ) -> dict[str, Embedded]:
        """Each side's rows, with its number of skipped layers. A row that repeats is encoded once."""
        rows = list(dict.fromkeys(row for side, _ in sides.values() for row in side))
        chunked = [
            [chunk(text, emphasis) for chunk, text in zip(self.chunkers.values(), row, strict=True)]
            for row in rows
        ]
        # Attention over a repeated text equals attention over the text, so rows are repeated to one length
        # and do not affect one another. Where that would be too long, they get empty chunks instead.
        counts = [max(map(len, row)) for row in chunked]
        if math.lcm(*counts) > MAX_CHUNKS:
            counts = [count if max(counts) % count == 0 else max(counts) for count in counts]
        total = math.lcm(*counts)
        starts = np.cumsum([0, *counts]).tolist()
        spans = {row: range(starts[i], starts[i + 1]) for i, row in enumerate(rows)}

        outputs = []
        for i, name in enumerate(self.chunkers):
            padded = (
                row[i] + [[]] * (count - len(row[i])) for row, count in zip(chunked, counts, strict=True)
            )
            outputs.append(self._run(name, [chunk for row in padded for chunk in row]))
        pooled = outputs[-1].get("pooled")
        layers = {
            skip: torch.cat(
                [_weighted(out["hidden"][-1 - skip], out.get("weights")) for out in outputs], dim=-1
            )
            for skip in {skip for _, skip in sides.values()}
        }
        encoded = {}
        for name, (side, skip) in sides.items():
            order = [i for row in side for i in list(spans[row]) * (total // len(spans[row]))]
            embeds = _take(layers[skip], order).reshape(len(side), -1, self.width)
            encoded[name] = embeds, None if pooled is None else _take(pooled, order[::total])
        return encoded

    def _run(self, name: str, chunks: list[list[Token]]) -> dict[str, Tensor]:
        engine, chunker, config = self.engines[name], self.chunkers[name], self.configs[name]
        ids = np.array([chunker.frame(chunk) for chunk in chunks], dtype=np.int64)
        shape = (*ids.shape, config["hidden_size"])
        weights, inserted = np.ones(ids.shape, np.float32), torch.zeros(shape) if ids.min() < 0 else None
        for row, chunk in enumerate(chunks):
            weights[row, 1 : 1 + len(chunk)] = [token.weight for token in chunk]
            for column, token in enumerate(chunk, 1):
                if inserted is not None and token.vector is not None:
                    inserted[row, column] = token.vector
        if inserted is None:  # the same tensor each time, which the engine then need not copy
            if name not in self._blanks or self._blanks[name].shape != shape:
                with torch.inference_mode(False):
                    self._blanks[name] = torch.zeros(shape, device=engine.device, dtype=engine.dtype)
            inserted = self._blanks[name]

        feeds = {"tokens": torch.from_numpy(ids), "inserted": inserted}
        if "end" in engine.inputs:
            # Early configs, SDXL's among them, give the end token as 2; it is then the highest id.
            ends = ids if config["eos_token_id"] == 2 else ids == config["eos_token_id"]
            feeds["end"] = torch.from_numpy(ends.argmax(axis=1))
        outputs = engine(**feeds)
        if (weights != 1).any():
            outputs["weights"] = torch.from_numpy(weights).to(engine.device, non_blocking=True)
        return outputs

    def _choose(
        self, side: str, encoded: Embedded | None, embeds: Any, pooled: Tensor | None, batch: int
    ) -> Embedded:
        """The caller's embeddings where given, else ours."""
        engine = self.engines[next(iter(self.chunkers))]
        own_embeds, own_pooled = encoded or (None, None)

        def given(name: str, tensor: Tensor) -> Tensor:
            if len(tensor) != batch:
                raise InputError(
                    f"{side}{name} has {len(tensor)} rows for {batch} prompts. Give one for each."
                )
            return tensor.detach().to(engine.device, engine.dtype)

        return (
            given("prompt_embeds", embeds) if own_embeds is None else own_embeds,
            own_pooled if pooled is None else given("pooled_prompt_embeds", pooled),
        )

    def _equalise(self, positive: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
        lengths = positive.shape[1], negative.shape[1]
        if lengths[0] == lengths[1]:
            return positive, negative
        total = math.lcm(*lengths)
        if total > max(*lengths, MAX_CHUNKS * next(iter(self.chunkers.values())).length):
            raise InputError(
                f"The prompt's embeddings have {lengths[0]} tokens and the negative's {lengths[1]}. "
                "Give both as embeddings of one length."
            )
        return positive.repeat(1, total // lengths[0], 1), negative.repeat(1, total // lengths[1], 1)


def _weighted(hidden: Tensor, weights: Tensor | None) -> Tensor:
    return hidden if weights is None else (hidden * weights[..., None]).to(hidden.dtype)


def _take(rows: Tensor, order: list[int]) -> Tensor:
    """`rows[order]`, without uploading an index."""
    return torch.stack([rows[i] for i in order])


def _is_tensor(value: Any, ndim: int, width: int) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.shape[ndim - 1 :] == (width,)


def _check_count(name: str, value: Any, low: int, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= value <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a whole number, {limits}, not {value!r}.")
