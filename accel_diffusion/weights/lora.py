"""Reads an adapter file against a model. Every tensor in it finds its place, or the file is refused."""

import gc
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import ModelError
from ..models.network import Recipe, stack_rows
from .checkpoint import Checkpoint
from .embeddings import ANONYMOUS, Embedding, read_embedding
from .files import Contents, contents_of, read_tensors
from .hub import Repository, Source, as_file, fetch_file, read_json
from .lora_algorithms import MisfitError, Parts, PeftSettings, read_changes
from .lora_names import REFUSED, Modules, split_key
from .lora_spec import check_strength
from .merging import Change, Layer
from .weight_map import WeightMap, carve, spaces

Changes = dict[str, Change]
_FAMILIES = {768: "SD 1.5", 1024: "SD 2", 1280: "the SDXL refiner", 2048: "SDXL"}  # by the text's width


@dataclass(eq=False)
class Adapter:
    changes: dict[str, Changes]  # by component, then by parameter
    embeddings: dict[str, Embedding]  # bundled textual inversions, by trigger


@contextmanager
def _uncollected() -> Iterator[None]:
    """A file's many short-lived objects would set off a full collection, which takes longer than a load."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class AdapterReader:
    """Reads adapters for one model, onto the devices and into the types of its weight maps."""

    def __init__(self, checkpoint: Checkpoint, maps: Mapping[str, WeightMap]) -> None:
        self.checkpoint, self.maps = checkpoint, maps
        self.modules = Modules(checkpoint.components)

    @_uncollected()
    def __call__(
        self, source: Source | Mapping[str, Any], weight_name: str | None = None, **hub: Any
    ) -> Adapter:
        """The result shares no memory with the source, which may then change or go."""
        what, (tensors, header) = _open(source, weight_name, hub)
        grouped, bundles = self._group(tensors, what)
        try:
            config = json.loads(header.get("lora_adapter_metadata", "{}"))
            settings = {owner: PeftSettings(config, owner) for owner in self.modules.components}
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(f"{what} has unusable PEFT metadata: {error}. Save it again.") from error

        changes: dict[str, Changes] = {}
        for (owner, module), (spelled, parts) in grouped.items():
            shapes, peft = self.checkpoint.components[owner].shapes, settings[owner]
            weight, bias = shapes[f"{module}.weight"], shapes.get(f"{module}.bias")
            try:
                for kind, change in read_changes(parts, weight, bias, peft.alpha(module), peft.root).items():
                    changes.setdefault(owner, {})[f"{module}.{kind}"] = change
            except MisfitError as error:
                raise self._refusal(tensors, what, f"its {spelled} {error}") from None
        embeddings = {
            trigger.lower(): read_embedding(bundle, self.checkpoint, f"The embedding {trigger} in {what}")
            for trigger, bundle in bundles.items()
        }
        for owner, own in changes.items():
            _place(own, self.maps[owner], what)
        return Adapter(changes, embeddings)

    def _group(
        self, tensors: Mapping[str, Tensor], what: str
    ) -> tuple[dict[tuple[str, str], tuple[str, Parts]], dict[str, Parts]]:
        """The tensors by (component, module), with the file's name for it; and the bundled embeddings."""
        grouped: dict[tuple[str, str], tuple[str, Parts]] = {}
        bundles: dict[str, Parts] = {}
        places: dict[str, tuple[str, str] | None] = {}
        for key, tensor in tensors.items():
            if key.startswith("bundle_emb."):
                trigger, _, rest = (
                    key.removeprefix("bundle_emb.").replace(".string_to_param", "").rpartition(".")
                )
                bundles.setdefault(trigger or rest, {})[rest] = tensor
                continue
            spelled, part = split_key(key) or (None, "")
            if spelled is None:
                raise self._refusal(tensors, what, f"its {key:.200} is no LoRA tensor")
            if spelled not in places:
                places[spelled] = self.modules.find(spelled)
            if (place := places[spelled]) is None:
                raise self._refusal(
                    tensors, what, f"it changes {spelled:.200}, which the model does not have"
                )
            parts = grouped.setdefault(place, (spelled, {}))[1]
            if part in parts:
                raise self._refusal(tensors, what, f"it changes {place[1]} twice, under different names")
            if part != "alpha" and not tensor.is_floating_point():
                raise self._refusal(tensors, what, f"its {key} is quantised to {tensor.dtype}")
            parts[part] = tensor
        if not grouped:
            raise self._refusal(tensors, what, "it holds no LoRA tensors")
        return grouped, bundles

    def _refusal(self, tensors: Mapping[str, Tensor], what: str, detail: str) -> ModelError:
        """The likeliest cause, judged from the whole file, ahead of the first symptom."""
        for ending, algorithm in REFUSED.items():
            if any(f".{ending}" in key for key in tensors):
                return ModelError(
                    f"{what} uses {algorithm}, which is not implemented. Use LoRA, LoCon, LoHa, LoKr or DoRA."
                )
        if any(key.endswith(("input_blocks.0.0.bias", "conv_in.bias")) for key in tensors):
            return ModelError(f"{what} is a whole model, not a LoRA. Pass it as the model.")
        if not tensors.keys().isdisjoint(ANONYMOUS):
            return ModelError(f"{what} is a textual inversion. Use load_textual_inversion or --embedding.")
        own = self.checkpoint.components["unet"].config["cross_attention_dim"]
        for key, tensor in tensors.items():
            spelled, part = split_key(key) or ("", "")
            reads_text = "attn2" in spelled and "to_k" in spelled and part in ("down", "hada_w1_b")
            if reads_text and tensor.ndim == 2 and (width := tensor.shape[1]) != own and width in _FAMILIES:
                model = (
                    _FAMILIES.get(own, "of another family") if isinstance(own, int) else "of another family"
                )
                return ModelError(
                    f"{what} is a LoRA for {_FAMILIES[width]}, but {self.checkpoint.name} is {model}. "
                    "Use a LoRA made for the model's family."
                )
        return ModelError(
            f"{what} cannot be applied: {detail}. Use a whole LoRA made for this model's family."
        )


def bake_loras(checkpoint: Checkpoint, loras: Iterable[tuple[Source, float]], **hub: Any) -> Checkpoint:
    """A checkpoint whose parameters have these LoRAs merged in, at these weights."""
    cpu = torch.device("cpu")
    maps = {name: WeightMap(part, cpu, torch.float32) for name, part in checkpoint.components.items()}
    read = AdapterReader(checkpoint, maps)
    adapters = [(read(source, **hub), check_strength(weight)) for source, weight in loras]
    components = dict(checkpoint.components)
    for owner, weights in maps.items():
        weights.patch(
            [Layer(a.changes[owner], weight) for a, weight in adapters if owner in a.changes and weight]
        )
        if weights.patches:
            parameters = dict(weights.component.parameters)
            for name in weights.patches:
                narrow = parameters[name].dtype.itemsize == 1  # FP8 would round most of the change away
                dtype = torch.float16 if narrow else parameters[name].dtype
                parameters[name] = weights.compute(Recipe((name,), stack_rows, dtype))
            components[owner] = replace(weights.component, parameters=parameters)
    bundled = {trigger: vectors for adapter, _ in adapters for trigger, vectors in adapter.embeddings.items()}
    return replace(checkpoint, components=components, embeddings=checkpoint.embeddings | bundled)


def _open(source: Any, weight_name: str | None, hub: dict[str, Any]) -> tuple[str, Contents]:
    if isinstance(source, Mapping):
        return "The state dict", contents_of(source)
    path = fetch_file(source, weight_name, **hub)
    tensors, header = read_tensors(path)
    if path.stem == "adapter_model":  # PEFT's own layout, with alpha in a file beside it
        beside = Repository(path.parent if as_file(source, **hub) else source, **hub)
        header = header | {"lora_adapter_metadata": json.dumps(read_json(beside.get("adapter_config.json")))}
    return str(path), (tensors, header)


def _place(changes: Changes, weights: WeightMap, what: str) -> None:
    """Copy the tensors of `changes` into one block, and check them in one pass, with one wait."""
    owned = [(name, tensor) for name, change in changes.items() for tensor in _tensors_of(change)]
    shapes = [tensor.shape for _, tensor in owned]
    block = weights.allocate(shapes)
    if block is None:
        dtype = torch.float32 if weights.device.type == "cpu" else weights.dtype
        block = torch.zeros(sum(spaces(shapes)), device="cpu", dtype=dtype)
    copies = carve(block, shapes)
    # Straight from the mapped file: gathering on the host first would cost more than it saved.
    for copy, (_, tensor) in zip(copies, owned, strict=True):
        copy.copy_(tensor, non_blocking=block.is_cuda)
    peak = torch.stack(block.aminmax()).abs().max().item()
    if not math.isfinite(peak):
        name = next(name for (name, _), copy in zip(owned, copies, strict=True) if not copy.isfinite().all())
        raise ModelError(f"{what} holds NaN or infinity, for {name}. Its training failed: use another file.")

    pieces = iter(copies)
    for change in changes.values():
        change.terms = tuple([tuple([next(pieces) for _ in term]) for term in change.terms])
        reaches = [peak if len(term) == 1 else term[1].shape[0] * peak * peak for term in change.terms]
        change.reach = abs(change.scale) * math.prod(reaches)
        if change.magnitude is not None:
            change.magnitude = next(pieces)
            change.reach += peak


def _tensors_of(change: Change) -> list[Tensor]:
    factors = [tensor for term in change.terms for tensor in term]
    return factors if change.magnitude is None else [*factors, change.magnitude]
