"""The few calls to CUDA's driver that TensorRT needs. A board has the driver, and no wrapper."""

from __future__ import annotations

import ctypes
import math
import sys
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, replace
from typing import Any, Sequence

import numpy as np

from depthc.errors import BackendError

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CAPABILITY = (75, 76)  # The attributes for its major and minor number.
_NON_BLOCKING = 1


class Gpu:
    """The first device that CUDA_VISIBLE_DEVICES leaves, with a stream of our own."""

    def __init__(self) -> None:
        try:
            self._driver = ctypes.CDLL(_LIBRARY)
        except OSError as error:
            raise BackendError(f"There is no NVIDIA driver here ({error}).") from error
        self._device, self._context, self.stream = c_int(), c_void_p(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self._device), 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self.enter()
        self.call("cuStreamCreate", byref(self.stream), _NON_BLOCKING)

    @property
    def description(self) -> str:
        name, numbers = ctypes.create_string_buffer(256), [c_int() for _ in _CAPABILITY]
        self.call("cuDeviceGetName", name, len(name), self._device)
        for number, attribute in zip(numbers, _CAPABILITY):
            self.call("cuDeviceGetAttribute", byref(number), attribute, self._device)
        return f"{name.value.decode()} (compute capability {numbers[0].value}.{numbers[1].value})"

    def enter(self) -> None:
        """A context is current in one thread only."""
        self.call("cuCtxSetCurrent", self._context)

    def allocate(self, size: int) -> Memory:
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(max(1, size)))
        memory = Memory(self, address.value, size)
        weakref.finalize(memory, self._free, address).atexit = False
        return memory

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            name = ctypes.c_char_p()
            self._driver.cuGetErrorName(status, byref(name))
            raise BackendError(f"CUDA's {function} failed: {(name.value or b'').decode()}.")

    def _free(self, address: c_uint64) -> None:
        self.enter()
        self.call("cuStreamSynchronize", self.stream)
        self.call("cuMemFree_v2", address)


@dataclass(frozen=True, eq=False)
class Memory:
    gpu: Gpu
    address: int
    size: int


@dataclass(frozen=True)
class DeviceArray:
    """Contiguous. Work on it is queued on the GPU's stream."""

    memory: Memory
    shape: Sequence[int]
    dtype: np.dtype
    offset: int = 0

    @property
    def address(self) -> int:
        return self.memory.address + self.offset

    def __getitem__(self, rows: slice) -> DeviceArray:
        start, stop, _ = rows.indices(self.shape[0])
        offset = self.offset + start * size_of(self.shape[1:], self.dtype)
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=offset)

    def __setitem__(self, rows: slice, source: DeviceArray) -> None:
        part = self[rows]
        assert tuple(part.shape) == tuple(source.shape)
        part._queue("cuMemcpyDtoDAsync_v2", c_uint64(part.address), c_uint64(source.address))

    def clear(self) -> DeviceArray:
        self._queue("cuMemsetD8Async", c_uint64(self.address), ctypes.c_ubyte(0))
        return self

    def upload(self, array: np.ndarray) -> DeviceArray:
        """The driver has copied pageable memory by the time that it returns."""
        array = np.ascontiguousarray(array, self.dtype)
        self._queue("cuMemcpyHtoDAsync_v2", c_uint64(self.address), c_void_p(array.ctypes.data))
        return self

    def download(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        self._queue("cuMemcpyDtoHAsync_v2", c_void_p(array.ctypes.data), c_uint64(self.address))
        self.memory.gpu.call("cuStreamSynchronize", self.memory.gpu.stream)
        return array

    def _queue(self, function: str, *arguments: Any) -> None:
        gpu = self.memory.gpu
        gpu.call(function, *arguments, c_size_t(size_of(self.shape, self.dtype)), gpu.stream)


def size_of(shape: Sequence[int], dtype: Any) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize
