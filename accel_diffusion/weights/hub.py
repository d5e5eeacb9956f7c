"""A local folder or a Hub repository, behind one way to ask for a file."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import httpx
import huggingface_hub
from huggingface_hub import errors

from ..errors import InputError, ModelError
from .files import SUFFIXES

Source = str | os.PathLike[str]
DEMO = Path(__file__).parent.parent / "demo"
ACCESS = ("cache_dir", "token", "local_files_only", "force_download")  # these suit any repository
OPTIONS = (*ACCESS, "revision", "subfolder", "variant", "use_safetensors")
_LINK = re.compile(r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+)/(?:blob|resolve)/([^/]+)/([^?]+)(?:\?.*)?")


def check_options(hub: dict[str, Any]) -> None:
    if unknown := sorted(hub.keys() - OPTIONS):
        raise InputError(
            f"{', '.join(unknown)}: not implemented. The Hub arguments are {', '.join(OPTIONS)}."
        )


class Repository:
    def __init__(self, source: Source, **hub: Any) -> None:
        check_options(hub)
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise InputError(f"A model is a Hub id or a path, not {source!r:.80}.")
        self.name = os.fspath(source)
        self.subfolder: str = hub.get("subfolder") or ""
        self.variant: str | None = hub.get("variant")
        self.use_safetensors: bool | None = hub.get("use_safetensors")
        self._options = {key: hub[key] for key in (*ACCESS, "revision") if hub.get(key) is not None}
        self._unreachable = False
        path = DEMO if source == "demo" else Path(source).expanduser()
        self.root = path if os.path.isdir(path) else None  # noqa: PTH112 (this one takes any text)
        if self.root is None and not (isinstance(source, str) and _is_hub_id(source)):
            raise ModelError(
                f"There is no file or folder at {self.name}. Check the path, or give a Hub id: OWNER/NAME."
            )

    def find(self, *names: str) -> Path | None:
        """The first of these files that exists, downloaded if need be."""
        for name in names:
            name = Path(self.subfolder, name).as_posix()
            path = self.root / name if self.root else self._download(name)
            if path and path.is_file():
                return path
        return None

    def get(self, *names: str) -> Path:
        if path := self.find(*names):
            return path
        raise self.missing(names[0])

    def missing(self, what: str) -> ModelError:
        if not self._unreachable:
            tagged = self.variant and f".{self.variant}." in what
            remedy = "Leave out the variant" if tagged else "Check the name"
            return ModelError(f"{self.name} has no {what}. {remedy}, or download the model again.")
        return ModelError(
            f"Cannot reach the Hugging Face Hub (no network, or offline mode), and {self.name} is neither a "
            f"local path nor cached with its {what}. Connect, give a local path, or try the built-in "
            'model: --model demo, or from_pretrained("demo").'
        )

    def folder(self, name: str) -> Path:
        """A whole subfolder. It is for small files, such as a tokenizer's."""
        name = Path(self.subfolder, name).as_posix()
        root = self.root or self._snapshot([f"{name}/*"])
        if root is None or not (root / name).is_dir():
            raise self.missing(f"{name} folder")
        return root / name

    def tensor_files(self) -> list[str]:
        """The names of the tensor files at the top level; without a connection, of the cached ones."""
        if not (self.root or self._options.get("local_files_only")):
            with self._explained():
                access = {key: self._options.get(key) for key in ("revision", "token")}
                paths = map(Path, huggingface_hub.HfApi().list_repo_files(self.name, **access))
                return [p.name for p in paths if p.parent == Path(self.subfolder) and p.suffix in SUFFIXES]
        root = self.root or self._snapshot([])
        files = (root / self.subfolder).glob("*") if root else ()
        return sorted(path.name for path in files if path.suffix in SUFFIXES)

    def _snapshot(self, patterns: list[str]) -> Path | None:
        for _ in range(2):  # after a failed connection, the second try reads the cache
            with self._explained():
                return Path(
                    huggingface_hub.snapshot_download(self.name, allow_patterns=patterns, **self._options)
                )
        return None

    def _download(self, name: str) -> Path | None:
        with self._explained():
            path = Path(huggingface_hub.hf_hub_download(self.name, name, **self._options))
            # Later files come from the same commit, and cached ones then need no request.
            self._options["revision"] = path.parents[name.count("/")].name
            return path
        return None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Swallows the errors that only mean that a file is not to be had."""
        try:
            yield
        except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, httpx.TransportError):
            self._unreachable = True
            self._options |= {"local_files_only": True, "force_download": False}
        except errors.EntryNotFoundError:
            pass
        except errors.GatedRepoError as error:
            message = f"{self.name} is gated. Accept its terms on the Hub, then run `hf auth login`."
            raise ModelError(message) from error
        except errors.RepositoryNotFoundError as error:
            raise ModelError(
                f"{self.name} is neither a local path nor a model on the Hub. Check the name; for a private "
                "model, run `hf auth login`."
            ) from error
        except (OSError, httpx.HTTPError) as error:
            raise ModelError(f"Could not download {self.name}: {error}") from error


def as_file(source: Any, **hub: Any) -> Path | None:
    """The file that `source` names, if it does: by a path, or by a link to the Hub."""
    if not isinstance(source, str | os.PathLike) or source == "demo":
        return None
    if isinstance(source, str) and (link := _LINK.fullmatch(source)):
        repository, revision, name = map(unquote, link.groups())
        return Repository(repository, **{"revision": revision} | hub).get(name)
    path = Path(source).expanduser()
    return path if os.path.isfile(path) else None  # noqa: PTH113 (this one takes any text)


def fetch_file(source: Source, weight_name: str | None = None, **hub: Any) -> Path:
    """A tensor file: `source` itself, or the named (or only) one in a folder or a Hub repository."""
    check_options(hub)
    if path := as_file(source, **hub):
        if weight_name not in (None, path.name):
            raise InputError(f"{path} is a file. Leave out weight_name, or give its folder.")
        return path
    repository = Repository(source, **hub)
    if weight_name:
        return repository.get(weight_name)
    names = repository.tensor_files()
    names = [name for name in names if name.endswith(".safetensors")] or names
    if len(names) > 1:
        listed = ", ".join(names[:8])
        raise ModelError(f"{repository.name} holds several files ({listed}). Choose one with weight_name=.")
    if not names:
        raise repository.missing("tensor file")
    return repository.get(names[0])


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"Cannot read {path} ({error}). Download the model again.") from error


def _is_hub_id(text: str) -> bool:
    try:
        huggingface_hub.utils.validate_repo_id(text)
    except errors.HFValidationError:
        return False
    return "/" in text and not text.endswith(SUFFIXES)
