"""From the tensors that a file holds for one module to changes of its weight and bias."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from .merging import Change

Parts = dict[str, Tensor]
Term = tuple[Tensor, ...]


class MisfitError(Exception):
    """A module's tensors make no change of the right shape. The message follows the module's name."""


def read_changes(
    parts: Parts, weight: Sequence[int], bias: Sequence[int] | None, alpha: float | None, root: bool
) -> dict[str, Change]:
    """Changes by "weight" and "bias", given their shapes. `alpha` and `root` (rsLoRA) are the header's."""
    parts, changes = dict(parts), {}
    if "alpha" in parts:
        alpha = parts.pop("alpha").item() if parts["alpha"].numel() == 1 else math.nan
    if alpha is not None and not math.isfinite(alpha):
        raise MisfitError("has an alpha that is not a finite number")
    try:
        change, rank = _read_weight(parts)
    except KeyError as error:
        raise MisfitError(f"lacks its {error.args[0]} tensor") from None
    except (RuntimeError, IndexError):
        raise MisfitError("has factors that do not fit one another") from None
    if change:
        if alpha and rank:  # trainers write 0 for "the same as the rank"
            change.scale = alpha / (math.sqrt(rank) if root else rank)
        found, wanted = _shape_of(change), (weight[0], math.prod(weight[1:]))
        if found != wanted:
            raise MisfitError(f"has shape {list(found)} where the model has {list(wanted)}")
        _read_magnitude(parts, change, weight)
        changes["weight"] = change
    for name, scale in (("diff_b", 1.0), ("up_bias", change.scale if change else 1.0)):
        if name in parts and "bias" not in changes:
            if parts[name].shape != bias:
                raise MisfitError("changes a bias that the model does not have")
            changes["bias"] = Change(((parts.pop(name)[:, None],),), scale)
    if parts or not changes:
        raise MisfitError(f"has a stray {min(parts, default='alpha')} tensor")
    return changes


def _read_weight(parts: Parts) -> tuple[Change | None, int]:
    """The change, and the rank that alpha is divided by (0 if there is none). Takes what it uses."""
    if "up" in parts or "down" in parts:
        term = _factors(parts.pop("up"), parts.pop("down"), parts.pop("mid", None))
        return Change((term,)), term[1].shape[0]
    if any(name.startswith("hada") for name in parts):
        terms = tuple(_lycoris_term(parts, "hada", side) for side in "12")
        return Change(terms, join=torch.mul), len(terms[0][-1])
    if any(name.startswith("lokr") for name in parts):
        terms = tuple(_lycoris_term(parts, "lokr", side) for side in "12")
        ranks = [len(term[1]) for term in terms if len(term) == 2]
        return Change(terms, join=torch.kron), ranks[-1] if ranks else 0
    if "diff" in parts:
        return Change(((_matrix(parts.pop("diff")),),)), 0
    return None, 0


def _lycoris_term(parts: Parts, algorithm: str, side: str) -> Term:
    name = f"{algorithm}_w{side}"
    if name in parts:
        return (_matrix(parts.pop(name)),)
    up, down, core = parts.pop(f"{name}_a"), parts.pop(f"{name}_b"), parts.pop(f"{algorithm}_t{side}", None)
    return _factors(up if core is None else _matrix(up).T, down, core)


def _factors(up: Tensor, down: Tensor, core: Tensor | None) -> Term:
    """[outputs, rank] and [rank, everything else]. A Tucker core is folded into the second."""
    if core is not None:
        down = torch.einsum("ij...,jr->ir...", core.float(), _matrix(down).float())
    up, down = _matrix(up), _matrix(down)
    if up.shape[1] != down.shape[0] or not up.numel():
        raise MisfitError("has factors that do not fit one another")
    return up, down


def _matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(tensor.shape[0], -1)


def _shape_of(change: Change) -> tuple[int, ...]:
    shapes = [(term[0].shape[0], term[-1].shape[1]) for term in change.terms]
    if change.join is torch.kron:
        return shapes[0][0] * shapes[1][0], shapes[0][1] * shapes[1][1]
    if shapes[0] != shapes[-1]:
        raise MisfitError("has factors that do not fit one another")
    return shapes[0]


def _read_magnitude(parts: Parts, change: Change, weight: Sequence[int]) -> None:
    change.blend = "magnitude" not in parts
    magnitude = parts.pop("dora_scale" if change.blend else "magnitude", None)
    if magnitude is None:
        return
    # PEFT always scales outputs. Elsewhere the shape tells: [outputs, 1, ...] or [1, inputs, ...].
    by_input = change.blend and magnitude.ndim > 1 and magnitude.shape[0] == 1 and len(weight) > 1
    if magnitude.numel() != weight[by_input]:
        raise MisfitError(f"has a DoRA scale of shape {list(magnitude.shape)}, which fits neither axis")
    change.magnitude = magnitude.reshape((1, -1) if by_input else (-1, 1))


class PeftSettings:
    """One component's share of PEFT's config, which is the only place where its files keep alpha."""

    def __init__(self, config: Mapping[str, Any], component: str) -> None:
        def setting(name: str) -> Any:
            return config.get(f"{component}.{name}", config.get(name))

        self.root = bool(setting("use_rslora"))
        self._default = None if setting("lora_alpha") is None else float(setting("lora_alpha"))
        self._exact: dict[str, float] = {}
        self._globs: dict[str, float] = {}
        for pattern, alpha in (setting("alpha_pattern") or {}).items():
            # These are regular expressions, and one from a file could take for ever. Real ones are simple.
            glob = pattern.replace("\\.", ".").replace(".*", "*").replace("text_model.", "").strip("^$")
            if not set(glob).isdisjoint("\\()|+?{}"):
                raise ValueError(f"the alpha_pattern {pattern!r:.80} is not implemented")
            (self._exact if set(glob).isdisjoint("*[") else self._globs)[glob] = float(alpha)

    def alpha(self, module: str) -> float | None:
        if self._exact or self._globs:
            pieces = module.split(".")
            for ending in (".".join(pieces[i:]) for i in range(len(pieces))):
                if ending in self._exact:
                    return self._exact[ending]
                for glob, alpha in self._globs.items():
                    if fnmatchcase(ending, glob):
                        return alpha
        return self._default
