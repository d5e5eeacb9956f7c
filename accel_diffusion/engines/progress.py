"""Shows the slow stages of a build on stderr."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

log = logging.getLogger(__name__)


@contextmanager
def stage(label: str, shown: bool) -> Iterator[Progress]:
    """A bar while the stage runs, to which it may add bars of its own, and one line once it is done."""
    console = Console(stderr=True, quiet=not shown, highlight=False, markup=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bars = Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    bars.add_task(label, total=None)
    start = time.perf_counter()
    log.debug("%s", label)
    if console.is_terminal and shown:
        bars.start()
    try:
        yield bars
    finally:
        bars.live.stop()
    console.print(f"{label}: {time.perf_counter() - start:.1f} s", style="dim")
