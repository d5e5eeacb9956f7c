"""What makes an image the same image from one run of a job to the next.

Jobs on disk depend on these digests: a change to them redraws every image.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from PIL import Image

from .loras import LoraFolder
from .model import DEMO, ModelOptions
from .settings import Settings

DIGEST_KEY = "accel-diffusion-job"  # the PNG text that holds an image's digest
_SLICES, _SLICE = 256, 64 * 1024
_MODEL_FILES = (".safetensors", ".bin", ".json", ".txt")


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def fingerprint(source: str | Path) -> str:
    """A Hub id by its name; a file or folder by its content, read in slices where it is over 16 MiB."""
    if not os.path.exists(source):  # noqa: PTH110 (false, not an error, for a name that cannot be a path)
        return str(source)
    path = Path(source)
    if path.is_dir():
        files = [file for pattern in ("[!.]*", "[!.]*/*") for file in sorted(path.glob(pattern))]
        return digest(*(fingerprint(file) for file in files if file.suffix in _MODEL_FILES))
    size = path.stat().st_size
    content = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_SLICE, size // _SLICES)):
            file.seek(offset)
            content.update(file.read(_SLICE))
    return content.hexdigest()


class Identity:
    """Digests images by their settings and by the model's content. Backends agree, so they do not count."""

    def __init__(self, options: ModelOptions) -> None:
        facts = {
            "model": DEMO if options.model == DEMO else fingerprint(options.model),
            "revision": options.revision,
            "vae": options.vae and fingerprint(options.vae),
            "prediction_type": options.prediction_type,
            "embeddings": [(Path(source).stem, fingerprint(source)) for source in options.embeddings],
            "loras": [(fingerprint(source), strength) for source, strength in options.loras],
            "refiner": options.refiner and (fingerprint(options.refiner), options.refiner_start),
            "plain_text": not options.emphasis,
            "precision": options.precision,
            "step_cache": options.step_cache,
        }
        self._model = {name: value for name, value in facts.items() if value}
        self._folder = LoraFolder(options.lora_dir)
        self._loras: dict[str, str] = {}

    def of(self, settings: Settings) -> str:
        for name in settings.all_loras.keys() - self._loras.keys():
            self._loras[name] = fingerprint(self._folder.find(name))
        return digest(self._model, stated(settings), [self._loras[name] for name in settings.all_loras])


def stated(settings: Settings) -> dict[str, Any]:
    """Without what is unset, so that a setting added in a later release changes no digest."""
    return settings.model_dump(exclude_defaults=True) | {"steps": settings.steps}


def stored_digest(path: Path) -> str | None:
    """The digest in an image that a job wrote: empty if the file is cut short, None if it is not a job's."""
    try:
        with path.open("rb") as file:
            found = Image.open(file, formats=("PNG",)).info.get(DIGEST_KEY)
            file.seek(-8, os.SEEK_END)
            return found if found is None or file.read(4) == b"IEND" else ""
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
