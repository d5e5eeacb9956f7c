"""From whatever names a model (a Hub id, a folder, a file, "demo") to a `Checkpoint`."""

from typing import Any

from torch import nn

from ..errors import InputError, ModelError
from . import folders
from .checkpoint import COMPONENTS, ENCODERS, TOKENIZERS, Checkpoint, check_pipeline, family_of
from .component import Component
from .hub import ACCESS, Repository, Source, check_options, read_json

PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")


def load_checkpoint(
    source: Source,
    *,
    vae: Any = None,
    unet: Any = None,
    text_encoder: Any = None,
    text_encoder_2: Any = None,
    scheduler: Any = None,
    safety_checker: Any = True,
    prediction_type: str | None = None,
    **hub: Any,
) -> Checkpoint:
    """Load a model. Each replacement component is anything that `load_component` takes.

    safety_checker: None or False leaves out the checkpoint's own.
    """
    check_options(hub)
    if prediction_type not in (None, *PREDICTION_TYPES):
        raise InputError(f"prediction_type must be {' or '.join(PREDICTION_TYPES)}, not {prediction_type!r}.")
    if safety_checker not in (True, False, None):
        raise InputError("safety_checker must be None, to leave it out. For your own, use from_pipe.")
    access = {key: hub[key] for key in ACCESS if key in hub}
    parts = {"unet": unet, "vae": vae, "text_encoder": text_encoder, "text_encoder_2": text_encoder_2}
    given = {kind: load_component(part, kind, **access) for kind, part in parts.items() if part is not None}

    checkpoint = _from_folder(Repository(source, **hub), given, scheduler, bool(safety_checker))
    if unused := given.keys() - {"unet", "vae", *ENCODERS[checkpoint.family]}:
        raise InputError(f"{checkpoint.name} has no use for {min(unused)}. Leave it out.")

    if prediction_type:
        checkpoint.scheduler_overrides["prediction_type"] = prediction_type
    changes = dict(checkpoint.scheduler_overrides)
    if checkpoint.family == "sd":  # diffusers corrects these in early configs
        fixes = {"steps_offset": 1, "clip_sample": False}
        changes |= {k: v for k, v in fixes.items() if checkpoint.scheduler.config.get(k, v) != v}
    if changes:
        checkpoint.scheduler = type(checkpoint.scheduler).from_config(checkpoint.scheduler.config, **changes)
    return checkpoint


def load_component(source: Source | nn.Module | Component, kind: str, **hub: Any) -> Component:
    """One model of a `kind` in `folders.CLASSES`: a module, its folder, or a pipeline that holds it."""
    if isinstance(source, nn.Module):
        source = Component.from_module(source)
    if isinstance(source, Component):
        folders.model_class(kind, source.config["_class_name"])
        return source
    repository = Repository(source, **hub)
    inside = not repository.find("config.json") and repository.find(f"{kind}/config.json")
    return folders.read_component(repository, kind, kind if inside else "")


def _from_folder(
    repository: Repository, given: dict[str, Component], scheduler: Any, safety_checker: bool
) -> Checkpoint:
    index = read_json(repository.get("model_index.json"))
    check_pipeline([str(index.get("_class_name"))], repository.name)
    listed = {
        name: entry[1] for name, entry in index.items() if isinstance(entry, list) and entry[1:] != [None]
    }
    if scheduler is None and "scheduler" not in listed:
        raise ModelError(f"{repository.name} has no scheduler. Pass scheduler=.")
    # The small parts come first, so that a fault in one shows before a long download.
    scheduler = scheduler or folders.read_scheduler(repository, listed["scheduler"])
    tokenizers = {
        encoder: folders.read_tokenizer(repository, name)
        for encoder, name in TOKENIZERS.items()
        if name in listed
    }
    components = given | {
        kind: folders.read_component(repository, kind, kind, listed[kind])
        for kind in COMPONENTS
        if kind in listed and kind not in given
    }
    checkpoint = Checkpoint(repository.name, family_of(components), components, tokenizers, scheduler, index)
    if safety_checker and "safety_checker" in listed:
        checkpoint.extras = folders.read_safety_checker(repository)
    return checkpoint
