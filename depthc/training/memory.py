"""Keeps a long run on a CPU from holding gigabytes that it no longer uses."""

from __future__ import annotations

import ctypes
import os
import sys

_CACHED_KERNELS = "32"


def limit_kernel_caches() -> None:
    """torch keeps a kernel for each of 1,024 shapes, and our batches seldom repeat one.

    Those pin the heap's freed blocks too. The limits are read when torch first uses the caches.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, _CACHED_KERNELS)


def release_freed_memory() -> None:
    """glibc keeps freed blocks that lie between live ones, unless it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
