"""A build, as a TOML file or the command line describes it. Importing this does not import torch."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..weights.lora_spec import parse_lora
from .options import BuildOptions, Profile, check_list

if TYPE_CHECKING:
    from ..weights.checkpoint import Checkpoint
    from .builder import EngineBuilder
    from .submodel import Submodel

VERSION = 1
MAX_BYTES = 1 << 20
DTYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class BuildSpec:
    model: str
    revision: str | None = None
    variant: str | None = None
    vae: str | None = None
    loras: Sequence[str] = ()  # SOURCE or SOURCE:WEIGHT, merged into the weights
    submodels: Sequence[str] = ()  # none: all that the pipeline has
    backend: str | Mapping[str, str] = "auto"
    device: str | None = None
    dtype: str | None = None
    engine_dir: str | None = None
    options: BuildOptions = field(default_factory=BuildOptions)

    def __post_init__(self) -> None:
        for name in ("model", "revision", "variant", "vae", "device", "engine_dir"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InputError(f"{name} must be a string, not {value!r}.")
        check_list("loras", self.loras, str)
        check_list("submodels", self.submodels, str)
        if self.dtype not in (None, *DTYPES):
            raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}.")

    @classmethod
    def read(cls, path: Path | str, /, **overrides: Any) -> "BuildSpec":
        """Paths in the file are relative to it. `overrides` replace its keys."""
        path = Path(path)
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES:
                raise InputError("a build spec is at most 1 MiB. Pass a checkpoint with --model.")
            table = tomllib.loads(content.decode("utf-8-sig"))
            if (version := table.pop("version", VERSION)) != VERSION:
                raise InputError(f"version is {version!r}, and this release reads {VERSION}. Upgrade it.")
            return cls.from_table(_located(table, path.parent) | overrides)
        except UnicodeDecodeError:
            raise InputError(f"{path}: it is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
        except (InputError, OSError, tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path}: {error}") from None

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> "BuildSpec":
        own, tuning = [name for name in _keys(cls) if name != "options"], _keys(BuildOptions)
        _check_keys(table, own + tuning, "key")
        if "model" not in table:
            raise InputError('model is missing. Add a line such as model = "demo".')
        profiles = table.get("profiles", [])
        if not isinstance(profiles, list) or not all(isinstance(profile, dict) for profile in profiles):
            raise InputError("profiles must be a list of tables. Start each with [[profiles]].")
        for profile in profiles:
            _check_keys(profile, _keys(Profile), "key of a profile")
        options = {name: table[name] for name in tuning if name in table}
        options["profiles"] = [Profile(**profile) for profile in profiles]
        return cls(**{name: table[name] for name in own if name in table}, options=BuildOptions(**options))

    def builder(self, **more: Any) -> "EngineBuilder":
        import torch

        from .builder import EngineBuilder

        dtype = getattr(torch, self.dtype) if self.dtype else None
        return EngineBuilder(
            self.backend,
            self.device,
            dtype=dtype,
            engine_dir=self.engine_dir,
            build_options=self.options,
            **more,
        )

    def checkpoint(self) -> "Checkpoint":
        from ..weights.loading import load_checkpoint
        from ..weights.lora import bake_loras

        loras = [parse_lora(lora) for lora in self.loras]
        given = {name: value for name in ("revision", "variant", "vae") if (value := getattr(self, name))}
        checkpoint = load_checkpoint(self.model, **given)
        return bake_loras(checkpoint, loras) if loras else checkpoint

    def select(self, known: Mapping[str, "Submodel"]) -> list["Submodel"]:
        """Those of a pipeline's submodels that are asked for."""
        _check_keys([*self.submodels, *self.options.extra_outputs], list(known), "submodel of this model")
        return [known[name] for name in dict.fromkeys(self.submodels or known)]


def _keys(kind: Any) -> list[str]:
    return [member.name for member in fields(kind)]


def _check_keys(keys: Iterable[str], known: list[str], what: str) -> None:
    for key in keys:
        if key not in known:
            near = get_close_matches(key, known, 1)
            advice = f"Did you mean {near[0]}?" if near else f"Use {', '.join(known)}."
            raise InputError(f"{key!r} is not a {what}. {advice}")


def _located(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    def locate(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [locate(key, item) for item in value]
        if not isinstance(value, str) or (key, value) == ("model", "demo"):
            return value
        path = folder / Path(value).expanduser()
        file = Path(parse_lora(str(path))[0]) if key == "loras" else path
        return str(path) if key in ("engine_dir", "plugins") or file.exists() else value  # else a Hub id

    paths = ("model", "vae", "loras", "engine_dir", "plugins")
    return {key: locate(key, value) if key in paths else value for key, value in table.items()}
