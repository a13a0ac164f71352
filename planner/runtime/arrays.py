"""The array libraries whose GPU arrays a kernel takes as they are. None is imported until the caller has."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileproof.constraints.errors import InputError
from tileproof.planner.operations.base import last_offset
from tileproof.planner.runtime import driver
from tileproof.targets.dtypes import itemsize, numpy_dtype


@dataclass(frozen=True)
class Described:
    """Strides count elements. `device` is a GPU's ordinal, or None for a NumPy array."""

    library: Library
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: object
    device: int | None
    read_only: bool = False


def stream_handle(stream: Any) -> int:
    """The driver's handle for a torch or CuPy stream, one with `__cuda_stream__`, or a handle itself."""
    for attribute in ("cuda_stream", "ptr"):
        if isinstance(handle := getattr(stream, attribute, None), int):
            return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if (
        isinstance(stream, bool)
        or not hasattr(stream, "__int__")
        or isinstance(stream, float)
        or int(stream) < 0
    ):
        raise InputError(f"stream= takes a torch or CuPy stream or a driver handle, not {stream!r}")
    return int(stream)


def _packed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))


def _in_elements(name: str, byte_strides: Sequence[int], size: int) -> tuple[int, ...]:
    if any(stride % size for stride in byte_strides):
        raise InputError(f"{name} has byte strides {tuple(byte_strides)}, which are not whole elements")
    return tuple(stride // size for stride in byte_strides)


def _allocation(name: str, pointer: int) -> tuple[int, int]:
    if (found := driver.allocation_at(pointer)) is None:
        cause = "null" if pointer == 0 else "not GPU memory; was it freed?"
        raise InputError(f"{name} points at {pointer:#x}, which is {cause}")
    return found


class Library:
    """Any array with `__cuda_array_interface__`. Subclasses know their library's streams and allocator."""

    synchronous = False
    """The library's stream cannot be reached, so a call waits for the kernel to finish."""
    has_current_stream = False

    def describe(self, name: str, array: Any) -> Described:
        interface = array.__cuda_array_interface__
        shape, dtype = tuple(interface["shape"]), np.dtype(getattr(array, "dtype", interface["typestr"]))
        given = interface.get("strides")
        strides = _packed(shape) if given is None else _in_elements(name, given, dtype.itemsize)
        if interface.get("mask") is not None:
            raise InputError(f"{name} has a mask, which a kernel cannot honour")
        device = _allocation(name, self.pointer(array))[0] if all(shape) else 0
        return Described(self, shape, strides, dtype, device, bool(interface["data"][1]))

    def check_memory(self, name: str, array: Any, nbytes: int) -> None:
        """A launch on memory that is not there would end the CUDA context, for every library in the process."""
        pointer = self.pointer(array)
        if _allocation(name, pointer) != driver.allocation_at(pointer + nbytes - 1):
            raise InputError(
                f"{name} needs {nbytes:,} bytes from {pointer:#x}, but its allocation ends sooner"
            )

    def pointer(self, array: Any) -> int:
        return int(array.__cuda_array_interface__["data"][0] or 0)

    def stream(self, array: Any, device: int) -> int | None:
        """The one on which the array's data becomes ready, or None if it is ready."""
        named = array.__cuda_array_interface__.get("stream")
        return None if named is None else stream_handle(named)

    def on_stream(self, stream: Any, device: int) -> AbstractContextManager[Any]:
        """While this is entered, new arrays belong to `stream`."""
        return nullcontext()

    def empty(self, like: Any, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Any:
        raise InputError(f"tileproof cannot allocate a {type(like).__name__}; pass out=")

    def scratch(self, like: Any, nbytes: int, stream: int) -> Any:
        """Bytes that may be dropped once the launch is enqueued, or None to have the driver lend them."""
        return None


class NumPy(Library):
    synchronous = True

    def describe(self, name: str, array: Any) -> Described:
        return Described(self, array.shape, (), array.dtype, None, not array.flags.writeable)

    def stream(self, array: Any, device: int) -> None:
        return None

    def empty(self, like: Any, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Any:
        return np.zeros(shape, numpy_dtype(dtype))


class Torch(Library):
    has_current_stream = True

    def describe(self, name: str, array: Any) -> Described:
        if not array.is_cuda:
            raise InputError(f"{name} is on the device {array.device}, not on a GPU; move it with .cuda()")
        if array.layout is not sys.modules["torch"].strided:
            raise InputError(f"{name} is {array.layout}, but the kernel takes dense arrays")
        return Described(self, tuple(array.shape), array.stride(), array.dtype, array.get_device())

    def ordinal(self, name: str, array: Any) -> int:
        return self.describe(name, array).device or 0

    def pointer(self, array: Any) -> int:
        return int(array.data_ptr())

    @staticmethod
    def check_storage(name: str, array: Any, nbytes: int) -> None:
        """Torch frees a tensor's memory under it by resizing its storage, as FSDP does."""
        held = array.untyped_storage().nbytes() - array.storage_offset() * array.element_size()
        if held < nbytes:
            raise InputError(
                f"{name} needs {nbytes:,} bytes, but its storage has {max(held, 0):,}; was it freed?"
            )

    def check_memory(self, name: str, array: Any, nbytes: int) -> None:
        self.check_storage(name, array, nbytes)
        super().check_memory(name, array, nbytes)

    def stream(self, array: Any, device: int) -> int:
        return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)

    def on_stream(self, stream: Any, device: int) -> AbstractContextManager[Any]:
        cuda = sys.modules["torch"].cuda
        if not isinstance(stream, cuda.Stream):
            handle = stream_handle(stream)
            stream = cuda.ExternalStream(handle, device) if handle > 1 else cuda.default_stream(device)
        entered: AbstractContextManager[Any] = cuda.stream(stream)
        return entered

    @staticmethod
    def dtype(dtype: str) -> Any:
        return getattr(sys.modules["torch"], numpy_dtype(dtype).name)

    def empty(self, like: Any, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Any:
        return sys.modules["torch"].empty_strided(shape, strides, dtype=self.dtype(dtype), device=like.device)

    def scratch(self, like: Any, nbytes: int, stream: int) -> Any:
        return self.empty(like, (nbytes,), (1,), "u8")


class CuPy(Library):
    has_current_stream = True

    def describe(self, name: str, array: Any) -> Described:
        strides = _in_elements(name, array.strides, array.itemsize)
        return Described(self, array.shape, strides, array.dtype, array.device.id)

    def pointer(self, array: Any) -> int:
        return int(array.data.ptr)

    def stream(self, array: Any, device: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)

    def on_stream(self, stream: Any, device: int) -> AbstractContextManager[Any]:
        cuda = sys.modules["cupy"].cuda
        own = type(stream).__module__.startswith("cupy")
        entered: AbstractContextManager[Any] = stream if own else cuda.ExternalStream(stream_handle(stream))
        return entered

    def empty(self, like: Any, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Any:
        cupy, size = sys.modules["cupy"], itemsize(dtype)
        with like.device:
            memory = cupy.cuda.alloc((last_offset(shape, strides) + 1) * size)
            return cupy.ndarray(shape, numpy_dtype(dtype), memory, tuple(stride * size for stride in strides))

    def scratch(self, like: Any, nbytes: int, stream: int) -> Any:
        # CuPy's pool knows nothing of graphs, and would hand out again what a captured launch still uses.
        return None if driver.is_capturing(stream) else self.empty(like, (nbytes,), (1,), "u8")


class Jax(Library):
    synchronous = True

    def describe(self, name: str, array: Any) -> Described:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise InputError(f"{name} is a JAX tracer; call the kernel outside jit, grad and vmap")
        device, *others = array.devices()
        if others or device.platform not in ("gpu", "cuda"):
            raise InputError(f"{name} is on the device {array.devices()}, but must be on one GPU")
        return Described(self, array.shape, _packed(array.shape), array.dtype, device.local_hardware_id)

    def pointer(self, array: Any) -> int:
        return int(array.block_until_ready().unsafe_buffer_pointer())

    def stream(self, array: Any, device: int) -> None:
        return None

    def empty(self, like: Any, shape: Sequence[int], strides: Sequence[int], dtype: str) -> Any:
        axes = zip(shape, strides, _packed(shape), strict=True)
        if any(extent > 1 and stride != packed for extent, stride, packed in axes):
            raise InputError(f"a JAX array cannot have the output's strides {tuple(strides)}")
        (device,) = like.devices()
        return sys.modules["jax"].numpy.zeros(shape, numpy_dtype(dtype), device=device)

    def scratch(self, like: Any, nbytes: int, stream: int) -> Any:
        return self.empty(like, (nbytes,), (1,), "u8")


NUMPY, TORCH = NumPy(), Torch()
_LIBRARIES = (("torch", "Tensor", TORCH), ("cupy", "ndarray", CuPy()), ("jax", "Array", Jax()))


def describe(name: str, array: Any) -> Described:
    if isinstance(array, np.ndarray):
        return NUMPY.describe(name, array)
    for module, kind, library in _LIBRARIES:
        if isinstance(array, getattr(sys.modules.get(module), kind, ())):
            return library.describe(name, array)
    if hasattr(array, "__cuda_array_interface__"):
        return Library().describe(name, array)
    raise InputError(f"{name} must be a torch, CuPy, JAX or NumPy array, not a {type(array).__name__}")
