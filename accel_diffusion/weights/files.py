"""Reads tensor files without running anything in them, and says what a file is when it is not one."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from ..errors import ModelError

SUFFIXES = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin")
MAX_NESTING = 4
Contents = tuple[dict[str, Tensor], dict[str, str]]  # tensors, and the header's texts


class _Inert:
    """Stands in for the training callback that many `.ckpt` files name."""


_TRAINING_STATE: list[Any] = [(_Inert, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint")]


@dataclass(frozen=True)
class Stamp:
    """A memory-mapped file as it was when opened. Writing into it would change the tensors that it backs."""

    path: Path
    inode: int
    state: tuple[int, int]

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        stat = path.stat()
        return cls(path.resolve(), stat.st_ino, (stat.st_size, stat.st_mtime_ns))

    def check(self) -> None:
        try:
            stat = self.path.stat()
        except OSError:  # deleted or replaced files live on in the mapping
            return
        if stat.st_ino == self.inode and (stat.st_size, stat.st_mtime_ns) != self.state:
            raise ModelError(f"{self.path} was overwritten after it was loaded. Load the model again.")


def read_tensors(path: Path | str) -> Contents:
    """A safetensors or PyTorch file's tensors, memory-mapped where the format allows, and its header."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            start = file.read(1024)
        if start[8:9] != b"{" and start.startswith((b"PK\x03\x04", b"\x80")):
            return _read_pickle(path, zipped=start.startswith(b"PK"))
        with safetensors.safe_open(path, "pt") as opened:
            names = opened.keys()
            return {name: opened.get_tensor(name) for name in names}, opened.metadata() or {}
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path} {_identify(start, error)}") from error


def contents_of(tree: Mapping[Any, Any]) -> Contents:
    """What `read_tensors` gives for a file that holds this dictionary."""
    tensors = _flatten(tree["state_dict"] if isinstance(tree.get("state_dict"), Mapping) else tree)
    return tensors, {key: value for key, value in tree.items() if isinstance(value, str)}


def _flatten(tree: Mapping[Any, Any], prefix: str = "", depth: int = MAX_NESTING) -> dict[str, Tensor]:
    """The tensors in nested dictionaries, under dotted names."""
    tensors = {}
    for key, value in tree.items():
        if isinstance(value, Tensor):
            tensors[f"{prefix}{key}"] = value.detach()
        elif isinstance(value, int | float) and str(key).endswith(".alpha"):  # a LoRA's scale, as a number
            tensors[f"{prefix}{key}"] = torch.tensor(float(value))
        elif isinstance(value, Mapping) and depth:
            tensors |= _flatten(value, f"{prefix}{key}.", depth - 1)
    return tensors


def _read_pickle(path: Path, zipped: bool) -> Contents:
    if zipped and not zipfile.is_zipfile(path):
        raise ModelError(f"{path} is cut off: the download did not finish. Download it again.")
    try:
        with torch.serialization.safe_globals(_TRAINING_STATE):
            tree = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # damaged input can raise almost anything from an unpickler
        code = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        cause = f"holds Python code ({code[1]}), which is never run" if code else "is damaged or not a model"
        raise ModelError(f"{path} {cause}. Download its .safetensors version.") from error
    if not isinstance(tree, Mapping):
        raise ModelError(f"{path} holds no named tensors. Give a model file.")
    return contents_of(tree)


def _identify(start: bytes, error: Exception) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        return "is empty: the download failed. Download it again."
    if start[8:10] == b'{"' and start[7] == 0:
        return f"is cut off or damaged ({error}). Download it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file itself."
    if text.startswith((b"<", b"{")):
        kind = "an HTML page" if text.startswith(b"<") else "a JSON message"
        return f"is {kind}, probably a server's error or login page. Sign in and download the file again."
    if start.startswith(b"GGUF"):
        return "is a GGUF file, which is not implemented. Download the .safetensors version."
    return "is neither a safetensors nor a PyTorch file. Download it again."
