from benchmarks.accuracy import relative_error

__all__ = ["relative_error"]
