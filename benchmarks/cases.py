"""Results that are printed and saved as they come, so that a failed or cut-off run loses only one case."""

import gc
import json
import time
import traceback
from contextlib import contextmanager

from .report import cell


class Results:
    def __init__(self, path=None):
        self.path, self.rows = path, []
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("[]")  # fails now, rather than after the first case

    def add(self, row):
        self.rows.append(row)
        print("; ".join(f"{key}: {cell(value)}" for key, value in row.items()), flush=True)
        if self.path:
            self.path.write_text(json.dumps(self.rows, indent=1))

    @contextmanager
    def attempt(self, case):
        """A failure inside becomes a row."""
        began = time.perf_counter()
        try:
            yield
        except Exception:
            self.add({"case": case, "failure": traceback.format_exc(limit=-8)})
        gc.collect()
        print(f"({case} took {time.perf_counter() - began:.0f} s)", flush=True)


def exit_status(rows):
    return int(any("failure" in row for row in rows))
