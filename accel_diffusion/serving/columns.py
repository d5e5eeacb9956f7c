"""What a row's headings and cells mean."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..errors import InputError
from .headings import column_for, nearest_column
from .settings import Settings

MAX_COUNT = 1000
_WHOLE = ("width", "height", "steps", "seed", "clip_skip", "count")
_REAL = ("guidance", "guidance_rescale")
_NOTHING = ("", "-", "na", "n/a", "#n/a", "nan", "none", "null")


@dataclass(frozen=True)
class Entry:
    settings: Settings
    count: int
    file: str | None  # without .png
    extra: dict[str, Any]  # the columns that are not ours


@lru_cache(256)
def _check_unknown(heading: str) -> None:
    """A misspelt heading would give every row the default, and waste the job."""
    if near := nearest_column(heading):
        raise InputError(f"{heading!r} is not a setting. Did you mean {near!r}? If not, rename it.")


def name_columns(headings: Iterable[str]) -> dict[str, str]:
    """The heading of each column that we know."""
    found: dict[str, str] = {}
    for heading in headings:
        if (column := column_for(heading)) is None:
            _check_unknown(heading)
        elif column in found:
            raise InputError(f"{found[column]!r} and {heading!r} are the same setting. Keep one.")
        else:
            found[column] = heading
    return found


def interpret(cells: Mapping[str, Any], defaults: Settings, count: int = 1) -> Entry:
    headings = name_columns(cells)
    read = {column: _read_cell(column, cells[heading]) for column, heading in headings.items()}
    values = {column: value for column, value in read.items() if value is not None}
    if "prompt" not in values:
        raise InputError("The row has no prompt.")
    if sides := [values.pop(side) for side in ("width", "height") if side in values]:
        if len(sides) == 1 or "size" in values:
            raise InputError("Give both width and height, or else size.")
        values["size"] = "{}x{}".format(*sides)
    count, file = values.pop("count", count), values.pop("file", None)
    if type(count) is not int or not 1 <= count <= MAX_COUNT:
        raise InputError(f"count must be a whole number from 1 to {MAX_COUNT}.")
    extra = {heading: value for heading, value in cells.items() if heading not in headings.values()}
    return Entry(defaults.replace(**values), count, file if file is None else _read_file_name(file), extra)


def _read_cell(column: str, value: Any) -> Any:
    if isinstance(value, float) and value != value:  # how pandas leaves a gap
        return None
    if isinstance(value, float) and value.is_integer() and column in _WHOLE and abs(value) < 2**53:
        return int(value)
    if not isinstance(value, str):
        return value
    if "\0" in value:
        raise InputError(f"{column} holds a NUL character. Remove it.")
    is_text = column in ("prompt", "negative_prompt", "file")
    form: Any = "NFC" if is_text or column == "loras" else "NFKC"  # which reads full-width digits
    text = unicodedata.normalize(form, value).replace("\N{NO-BREAK SPACE}", " ").strip()
    if is_text:
        return text or None
    if text.lower() in _NOTHING:
        return None
    if column in _WHOLE:
        return _read_whole(column, text)
    return text.replace(",", ".") if column in _REAL else text  # they are below 1,000, so a comma is a point


def _read_whole(column: str, text: str) -> int:
    if not re.fullmatch(r"\d{1,3}[.,]000", text):  # one, or a thousand?
        if re.fullmatch(r"[1-9]\d{0,2}([,.'’\s])\d{3}(\1\d{3}){0,6}", text):
            return int(re.sub(r"\D", "", text))
        if match := re.fullmatch(r"([-+]?\d{1,30})([.,]0*)?", text):
            return int(match[1])
    hint = " A spreadsheet has rounded it: format the column as text." if "e+" in text.lower() else ""
    raise InputError(f"{column} must be a whole number in plain digits, not {text[:40]!r}.{hint}")


def _read_file_name(name: Any) -> str:
    stem = re.sub(r"(?i)\.png$", "", name) if isinstance(name, str) else str(name)
    if re.search(r"(?i)\.(jpe?g|webp)$", stem):
        raise InputError(f"A job writes PNG files. Rename {stem[:60]!r} to end in .png.")
    unfit = r'(?i)^$|^\.|[<>:"/\\|?*]|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)'
    if re.search(unfit, stem) or not stem.isprintable() or len(stem.encode()) > 200:
        raise InputError(f'{stem[:60]!r} cannot be a file name. Give a short one, with none of <>:"/\\|?*.')
    return stem
