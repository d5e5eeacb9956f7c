"""A job's images and the state of each, in a temporary database so that memory does not grow with the job.

The images themselves are the record of what is done: each holds the digest of what it was made from.
"""

import json
import logging
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from .columns import Entry, interpret
from .files import slug, writing
from .identity import Identity, digest, stated, stored_digest
from .model import ModelOptions
from .rows import Row
from .settings import SEEDS, Settings

MANIFEST = "manifest.jsonl"
FORMAT = 1
MAX_NOTICES = 20
log = logging.getLogger(__name__)

_TABLES = """
CREATE TABLE images (line, status, file, folded_file, digest, settings, extra, error);
CREATE INDEX by_file ON images (folded_file);
CREATE TABLE repeats (row PRIMARY KEY, seen) WITHOUT ROWID;
"""


class Task(NamedTuple):
    file: str
    digest: str
    settings: str  # as JSON


class Plan:
    def __init__(self, folder: Path, model: ModelOptions, defaults: Settings, count: int = 1) -> None:
        self.folder, self.defaults, self.count = folder, defaults, count
        self._unseeded = defaults.replace(seed=None)
        self._identity = Identity(model)
        self._db = sqlite3.connect("")  # on disk, and deleted when closed
        self._db.executescript(_TABLES)
        self._noticed: set[str] = set()

    def close(self) -> None:
        self._db.close()

    def add(self, row: Row) -> None:
        try:
            if row.error:
                raise InputError(row.error)
            entry = interpret(row.cells, self._unseeded, self.count)
            images = [self._place(entry, *numbered) for numbered in enumerate(self._seed(entry), 1)]
        except InputError as error:
            log.warning("Line %d: %s", row.line, error)
            self._db.execute(
                "INSERT INTO images (line, status, error) VALUES (?, 'failed', ?)",
                (row.line, _printable(error)),
            )
            return
        for heading in entry.extra:
            if heading not in self._noticed and len(self._noticed) < MAX_NOTICES:
                self._noticed.add(heading)
                log.warning("%r is not a setting. It is only copied to the manifest.", heading)
        extra = json.dumps(entry.extra) if entry.extra else None
        self._db.executemany(
            "INSERT INTO images VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", [(row.line, *i, extra) for i in images]
        )

    def total(self, status: str) -> int:
        query = "SELECT count(DISTINCT coalesce(file, rowid)) FROM images WHERE status = ?"
        return self._db.execute(query, (status,)).fetchone()[0]

    def tasks(self) -> Iterator[Task]:
        """Each missing file once, in the order of the rows."""
        query = """SELECT rowid, file, digest, settings FROM images AS this
            WHERE rowid > ? AND status = 'missing'
            AND rowid = (SELECT min(rowid) FROM images WHERE folded_file = this.folded_file) ORDER BY rowid"""
        last = 0
        while found := self._db.execute(query + " LIMIT 1", (last,)).fetchone():
            last, *task = found
            yield Task(*task)

    def finish(self, file: str, error: str | None = None) -> None:
        query = "UPDATE images SET status = ?, error = ? WHERE folded_file = ? RETURNING line"
        lines = self._db.execute(query, ("failed" if error else "done", error, file.casefold())).fetchall()
        for (line,) in lines if error else ():
            log.warning("Line %d: %s", line, error)

    def check_manifest(self) -> None:
        path = self.folder / MANIFEST
        if path.exists():
            with path.open("rb") as file:
                if not file.read(100).startswith(b'{"accel_diffusion_manifest": '):
                    raise InputError(f"{path} is not a job's manifest. Move it, or choose another folder.")

    def write_manifest(self) -> None:
        query = "SELECT line, status, file, settings, extra, error FROM images ORDER BY rowid"
        with writing(self.folder / MANIFEST) as manifest:
            for line, status, file, settings, extra, error in self._db.execute(query):
                record = {"accel_diffusion_manifest": FORMAT, "line": line, "status": status, "file": file}
                record |= json.loads(settings or "{}") | {
                    "extra": extra and json.loads(extra),
                    "error": error,
                }
                text = json.dumps({k: v for k, v in record.items() if v is not None}, ensure_ascii=False)
                manifest.write(text.encode(errors="backslashreplace") + b"\n")

    def _seed(self, entry: Entry) -> list[Settings]:
        """A row's own seed; or the job's, or one from its prompt, moved on for each repeat of the row."""
        settings = entry.settings
        if settings.seed is not None:
            return settings.series(entry.count)
        query = "INSERT INTO repeats VALUES (?, 0) ON CONFLICT DO UPDATE SET seen = seen + 1 RETURNING seen"
        (repeat,) = self._db.execute(query, (digest(stated(settings), entry.file, entry.count),)).fetchone()
        first = self.defaults.seed
        if first is None:
            first = int(digest(settings.text, entry.file)[:8], 16)
        return settings.replace(seed=(first + repeat * entry.count) % SEEDS).series(entry.count)

    def _place(self, entry: Entry, number: int, settings: Settings) -> tuple[Any, ...]:
        made_from = self._identity.of(settings)
        if entry.file is None:
            file = f"{slug(settings.text)}-{made_from[:12]}.png"
        else:
            file = f"{entry.file}.png" if number == 1 else f"{entry.file}-{number}.png"
        try:
            os.fsencode(file)
        except UnicodeEncodeError:
            raise InputError(f"This locale cannot name the file {file}. Set PYTHONUTF8=1.") from None
        query = "SELECT line FROM images WHERE folded_file = ? AND (digest != ? OR file != ?) LIMIT 1"
        if taken := self._db.execute(query, (file.casefold(), made_from, file)).fetchone():
            raise InputError(f"Line {taken[0]} already writes {file}. Give this row another name.")
        found = stored_digest(self.folder / file)
        if found is None and entry.file is not None and os.path.lexists(self.folder / file):
            raise InputError(f"{file} exists and no job made it. Move it, or give this row another name.")
        status = "done" if found == made_from else "missing"
        return status, file, file.casefold(), made_from, json.dumps(stated(settings))


def _printable(error: Exception) -> str:
    return str(error).encode(errors="backslashreplace").decode()
