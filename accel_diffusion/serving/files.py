"""Image files: encoded quickly, with their settings inside, and written whole or not at all."""

import io
import itertools
import os
import re
import secrets
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from ..errors import InputError

FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
PARTIAL = ".accel-diffusion-{}.partial"


def encode(
    image: Image.Image,
    parameters: str,
    kind: str = "png",
    quality: int = 95,
    texts: dict[str, str] | None = None,
) -> bytes:
    buffer = io.BytesIO()
    if kind == "png":
        chunks = PngInfo()
        for key, text in ({"parameters": parameters} | (texts or {})).items():
            chunks.add_text(key, text)
        # Generated images have few repeats to find: runs alone give as small a file in half the time.
        image.save(buffer, kind, pnginfo=chunks, compress_level=1, compress_type=zlib.Z_RLE)
    else:
        exif = Image.Exif()
        comment = b"UNICODE\0" + parameters.encode("utf-16-be")
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = comment
        image.save(buffer, kind, exif=exif, quality=quality)
    return buffer.getvalue()


def slug(prompt: str) -> str:
    """The prompt's first words, fit for a file name on any system."""
    return "-".join(re.findall(r"[^\W_]+", prompt.lower()))[:48].strip("-") or "image"


def check_folder(folder: Path) -> None:
    try:
        with tempfile.TemporaryFile(dir=folder):
            pass
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Choose another with -o.") from None


@contextmanager
def writing(path: Path, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """A file that appears at `path` only once it is complete and on the disk."""
    partial = path.with_name(PARTIAL.format(secrets.token_hex(8)))
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            path.touch(exist_ok=False)  # claims the name, also where hard links are not to be had
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Destination:
    """Where `-o` sends images. Only a file that it names in full is ever replaced."""

    def __init__(self, output: Path | None, count: int = 1) -> None:
        output = output or Path()
        self.file = None if output.is_dir() else output
        self.folder = output if self.file is None else output.parent
        self.suffix = ".png" if self.file is None else output.suffix
        self.count, self.exact = count, self.file if count == 1 else None
        if self.suffix.lower() not in FORMATS:
            raise InputError(f"{output} must be a folder that exists, or end in {', '.join(FORMATS)}.")
        check_folder(self.exact.resolve().parent if self.exact else self.folder)
        if self.exact and self.exact.exists() and not os.access(self.exact, os.W_OK):
            raise InputError(f"{output} is read-only. Choose another file with -o.")
        self.kind = FORMATS[self.suffix.lower()]

    def save(self, data: bytes, prompt: str, seed: int | None) -> Path:
        if self.exact:
            with writing(self.exact.resolve()) as file:
                file.write(data)
            return self.exact
        stem = f"{self.file.stem if self.file else slug(prompt)}-{seed}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        while True:
            path = self.folder / (next(names) + self.suffix)
            if os.path.lexists(path):
                continue
            try:
                with writing(path, overwrite=False) as file:
                    file.write(data)
            except FileExistsError:  # another process took the name meanwhile
                continue
            return path
