"""The command line. Each command imports torch only when it runs, so that --help answers at once."""

from .app import main

__all__ = ["main"]
