"""Reads a file of prompts as people save it, one row at a time: text, CSV or JSON Lines."""

import csv
import itertools
import json
import logging
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ..errors import InputError
from .columns import name_columns
from .headings import column_for

MAX_LINE = 100_000  # characters
MAX_ROW_LINES = 200
HEADER_WITHIN = 30  # lines
NO_DELIMITER = "\x1f"
log = logging.getLogger(__name__)

Line = tuple[int, str]


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]  # by the user's headings
    error: str | None = None


def read_rows(path: Path, encoding: str = "utf-8") -> Iterator[Row]:
    try:
        with path.open(encoding=encoding) as file:
            yield from _read(_lines(file), path)
    except (UnicodeError, LookupError):
        raise InputError(
            f"{path} is not {encoding} text. Save it as UTF-8 (in Excel, CSV UTF-8), or "
            "name its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None


def _lines(file: TextIO) -> Iterator[Line]:
    """Numbered lines. One that is too long is cut just past the limit."""
    for number in itertools.count(1):
        line = rest = file.readline(MAX_LINE + 1)
        if not line:
            return
        while len(rest) > MAX_LINE and not rest.endswith("\n"):
            rest = file.readline(MAX_LINE + 1)
        if number == 1 and "\0" in line:  # it is UTF-16, or not text at all
            raise UnicodeError
        yield number, line.lstrip("\ufeff")


def _is_blank(text: str) -> bool:
    """So is the code fence around a list that was copied from a chat."""
    return bool(re.fullmatch(r"(```\w*)?", text.strip()))


def _read(lines: Iterator[Line], path: Path) -> Iterator[Row]:
    head = list(itertools.islice(itertools.dropwhile(lambda line: _is_blank(line[1]), lines), HEADER_WITHIN))
    if not head:
        return
    suffix, first = path.suffix.lower(), head[0][1].strip()
    is_table = suffix in (".csv", ".tsv")
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\{\s*"[^"]*"\s*:', first):
        if first.startswith("[") or first == "{":
            raise InputError(f"{path} must hold one JSON object on each line. Convert it with jq -c '.[]'.")
        read = _read_json
    elif header := _find_header(head if is_table else head[:1]):
        start, delimiter = header
        if start:
            log.warning("The header is on line %d. What is above it is skipped.", head[start][0])
        yield from _read_table(itertools.chain(head[start:], lines), delimiter)
        return
    elif is_table:
        raise InputError(f"{path} has no column headed 'prompt'. Add a header row, or save a list as .txt.")
    else:
        read = _read_text
    for number, line in itertools.chain(head, lines):
        try:
            if len(line) > MAX_LINE:
                raise InputError(f"The line is longer than {MAX_LINE:,} characters.")
            if not _is_blank(line):
                yield Row(number, read(line.strip()))
        except InputError as error:
            yield Row(number, {}, str(error))


def _read_text(line: str) -> dict[str, Any]:
    """`a lighthouse --steps 20 --negative fog`. Dashes that name no setting are part of the prompt."""
    flags = [flag for flag in re.finditer(r"(?<!\S)--([\w-]+)(?:=|\s|$)", line) if column_for(flag[1])]
    ends = [*(flag.start() for flag in flags), len(line)]
    pairs = [(flag[1], line[flag.end() : end].strip()) for flag, end in zip(flags, ends[1:], strict=True)]
    for name, value in pairs:
        if not value:
            raise InputError(f"--{name} needs a value.")
    pairs = [(name, re.sub(r'^"(.*)"$', r"\1", value)) for name, value in pairs]
    return _gather([("prompt", line[: ends[0]]), *pairs] if ends[0] else pairs)


def _read_json(line: str) -> dict[str, Any]:
    try:
        value = json.loads(line.removesuffix(","), object_pairs_hook=_gather)
    except json.JSONDecodeError as error:
        raise InputError(f"This is not JSON: {error.msg} at column {error.colno}.") from None
    except InputError:
        raise
    except (RecursionError, ValueError):
        raise InputError("This JSON is nested too deeply, or holds too long a number.") from None
    if not isinstance(value, dict | str):
        raise InputError('A line must be an object, such as {"prompt": "a lighthouse"}.')
    return value if isinstance(value, dict) else {"prompt": value}


def _gather(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise InputError("A setting is given twice. Keep one.")
    return dict(pairs)


def _find_header(head: list[Line]) -> tuple[int, str] | None:
    """The line and the delimiter that give the most columns that we know, the prompt among them."""
    candidates = []
    for index, (_, line) in enumerate(head):
        for delimiter in NO_DELIMITER + ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            known = set(map(column_for, cells)) - {None}
            if "prompt" in known:
                candidates.append(((len(known), len(cells), -index), index, delimiter))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else None


def _read_table(lines: Iterator[Line], delimiter: str) -> Iterator[Row]:
    records = _records(lines, delimiter)
    number, header = next(records)
    if isinstance(header, str):
        raise InputError(f"Line {number}: {header}")
    name_columns([heading for heading in header if heading])
    for number, cells in records:
        if isinstance(cells, str):
            yield Row(number, {}, cells)
        elif any(cells[len(header) :]):
            yield Row(
                number, {}, f"The row has more cells than the header. Quote text that holds {delimiter!r}."
            )
        elif not all(map(_is_blank, cells)) and cells != header:
            named = enumerate(zip(header, cells, strict=False), 1)
            yield Row(number, {heading or f"column {i}": cell for i, (heading, cell) in named if cell})


def _records(lines: Iterator[Line], delimiter: str) -> Iterator[tuple[int, list[str] | str]]:
    """Each record's first line, and its cells or its fault. A stray quote costs only its own line."""
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            if len(taken) > MAX_ROW_LINES or len(line[1]) > MAX_LINE:
                raise csv.Error
            yield line[1].rstrip(" \n") + "\n"

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True), None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            yield taken[0][0], 'A quote is not closed or the row is too long. Write a quote in a cell as "".'
            continue
        if cells is None:
            return
        yield taken[0][0], [cell.strip() for cell in cells]
