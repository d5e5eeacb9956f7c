"""Gives a build stage's memory back to the system."""

import ctypes
import gc
import platform


def release_host_memory() -> None:
    gc.collect()  # a trace is full of cycles
    if platform.libc_ver()[0] == "glibc":  # which keeps what was freed: after a build, a copy of the weights
        ctypes.CDLL(None).malloc_trim(0)
