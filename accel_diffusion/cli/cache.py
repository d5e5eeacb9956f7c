"""`accel-diffusion cache list|prune|clear`."""

from datetime import datetime
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from ..engines.cache import EngineCache, Entry
from .options import EngineDir

app = typer.Typer(
    no_args_is_help=True, help="Look at or empty the engine cache. Other files are never touched."
)


@app.command("list")
def show(engine_dir: EngineDir = None) -> None:
    """List the entries, the most recently used first."""
    cache, table = EngineCache(engine_dir), Table("Submodel", "Stage", "Key", "Size", "Last used", box=None)
    for entry in (entries := cache.entries()):
        used = datetime.fromtimestamp(entry.used).strftime("%Y-%m-%d %H:%M")
        stage = entry.stage if entry.complete else f"{entry.stage} (unfinished)"
        table.add_row(entry.name, stage, entry.stem[-32:-24], decimal(entry.nbytes), used)
    if entries:
        Console(highlight=False).print(table)
    typer.echo(f"{_amount(entries)} in {cache.folder}. The limit is {cache.limit / 2**30:g} GiB.")


@app.command()
def prune(
    limit_gib: Annotated[
        float | None, typer.Option(help="By default ACCEL_DIFFUSION_CACHE_GIB, or 20.")
    ] = None,
    engine_dir: EngineDir = None,
) -> None:
    """Remove what killed builds left, and the least recently used entries past the size limit."""
    typer.echo(f"Removed {_amount(EngineCache(engine_dir, limit_gib).prune())}.")


@app.command()
def clear(engine_dir: EngineDir = None) -> None:
    """Remove every entry that is not being built."""
    typer.echo(f"Removed {_amount(EngineCache(engine_dir).clear())}.")


def _amount(entries: list[Entry]) -> str:
    size = decimal(sum(entry.nbytes for entry in entries))
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({size})"
