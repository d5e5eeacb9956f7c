"""Progress and messages go to stderr, and results to stdout."""

from rich.console import Console

console = Console(stderr=True)


def say(message: str, style: str | None = None) -> None:
    """Print text as it is: a prompt or a path is not markup, and is not wrapped."""
    console.print(message, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)
