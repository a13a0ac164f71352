"""A GPU made of host memory and the simulator, behind the real driver interface."""

import copy
import ctypes
import ctypes.util
import importlib.util
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tileproof.constraints.evaluate import evaluate
from tileproof.planner.analysis.simulator import simulate
from tileproof.planner.backends.cuda.kernel import CudaKernel
from tileproof.planner.runtime import arrays, driver
from tileproof.planner.runtime.launch import Prepared, Sized
from tileproof.targets.dtypes import itemsize

ILLEGAL_ADDRESS = 700
_KERNELS = {}
_MAP_TYPES = {0: 1, 1: 2, 2: 4, 11: "tf32"}
_HOOK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_void_p)
)
_WAIT = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint64)


def cuda_headers():
    spec = importlib.util.find_spec("nvidia")
    found = (
        [path for root in spec.submodule_search_locations for path in Path(root).glob("*/include/cuda.h")]
        if spec
        else []
    )
    if not found or not shutil.which("g++"):
        pytest.skip("needs g++ and the headers of nvidia-cuda-runtime")
    return found[0].parent


def build_library(folder):
    """Loaded under the driver's own name, where cuda-bindings then finds it. It has a GPU only within a test."""
    if ctypes.util.find_library("cuda") or driver.gpu_count():
        pytest.skip("the stand-in cannot share a process with the real driver")
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("fake_driver.cpp")
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{cuda_headers()}", source, "-o", library],
        check=True,
    )
    return ctypes.CDLL(str(library))


def forget_driver():
    for cached in (driver.cuda, driver._device):
        cached.cache_clear()


def host_bytes(pointer, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(pointer))


class Map(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_uint64),
        ("flags", ctypes.c_uint64),
        ("dims", ctypes.c_uint64 * 5),
        ("strides", ctypes.c_uint64 * 4),
        ("box", ctypes.c_uint * 5),
        ("rank", ctypes.c_uint),
        ("type", ctypes.c_uint),
        ("swizzle", ctypes.c_uint),
    )


@dataclass
class Launch:
    name: str
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    overlaps: bool
    pointers: dict
    sizes: dict


class FakeGpu:
    """Decodes each launch of `kernel`, and at its last one simulates it on the memory that was passed."""

    def __init__(self, library):
        self.library, self.maps = library, {}
        self.order = []
        """Launches by their stream, and waits as (the stream that waits, the one that it waits for)."""
        self.launches, self.kernel, self.error, self.status = [], None, None, 0
        self.after = lambda memories: None
        self._hooks = {"launch": _HOOK(self._on_launch), "wait": _WAIT(lambda *pair: self.order.append(pair))}
        for name, hook in self._hooks.items():
            ctypes.c_void_p.in_dll(library, f"fake_on_{name}").value = ctypes.cast(
                hook, ctypes.c_void_p
            ).value
        for name, value in {
            "present": 1,
            "version": 13000,
            "sm": 90,
            "shared": 232448,
            "registers": 168,
            "allocations": 0,
            "encodings": 0,
            "wide_clusters": 0,
        }.items():
            self[name] = value

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, f"fake_{name}").value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self.library, f"fake_{name}").value = value

    def watch(self, kernel):
        self.kernel = kernel
        return kernel

    def _on_launch(self, name, config, parameters):
        self.order.append(config[7])
        try:
            if self.kernel is not None:
                self._run(name.decode(), config, parameters)
        except BaseException as error:  # it cannot travel through C
            self.error = error
            return ILLEGAL_ADDRESS
        return self.status

    def _run(self, name, config, parameters):
        entries = self.kernel._printed.entries
        (entry,) = (item for item in entries if item.name == name)
        program, given = entry.program, (parameters[i] for i in range(64))
        maps = [(item, Map.from_address(next(given))) for item in program.tensor_maps]
        self.maps |= {item.tensor.name: Map.from_buffer_copy(encoded) for item, encoded in maps}
        pointers = {item.tensor.name: encoded.address for item, encoded in maps}
        pointers |= {item.name: ctypes.c_uint64.from_address(next(given)).value for item in entry.pointers}
        kinds = {size.name: ctypes.c_int64 if size.hi >= 2**31 else ctypes.c_int for size in program.sizes}
        sizes = {name: kind.from_address(next(given)).value for name, kind in kinds.items()}
        sizes |= {name: ctypes.c_float.from_address(next(given)).value for name in program.floats}
        self.launches.append(
            Launch(name, tuple(config[:3]), tuple(config[3:6]), *config[6:9], pointers, sizes)
        )
        if entry is not entries[-1]:
            return
        for launch in self.launches[-len(entries) :]:
            pointers, sizes = pointers | launch.pointers, sizes | launch.sizes
        placed = self.kernel.runner.signature.place(sizes)
        for item, encoded in maps:
            _check_map(item, encoded, sizes)
        memories = {name: host_bytes(at, placed[name].nbytes) for name, at in pointers.items()}
        views = {name: placed[name].view(raw) for name, raw in memories.items()}
        inputs = {name: view for name, view in views.items() if placed[name].tensor.role != "workspace"}
        inputs |= {name: sizes[name] for name in self.kernel.ir.scalars}
        for name, output in simulate(self.kernel.ir, inputs, sample=False).outputs.items():
            views[name][...] = output
        self.after(memories)


def _check_map(item, encoded, sizes):
    shape = [evaluate(extent, sizes) for extent in item.tensor.shape]
    strides = [evaluate(stride, sizes) * itemsize(item.tensor.dtype) for stride in item.tensor.strides]
    assert encoded.dims[: encoded.rank] == shape[::-1]
    assert encoded.box[: encoded.rank] == list(item.reach[::-1])
    assert (_MAP_TYPES[encoded.type], (0, 32, 64, 128)[encoded.swizzle]) == (
        "tf32" if item.tensor.dtype == "tf32" else itemsize(item.tensor.dtype),
        item.swizzle,
    )
    for extent, stride, given in zip(shape[-2::-1], strides[-2::-1], encoded.strides, strict=False):
        assert extent == 1 or stride == given


def set_allocation(pointer, nbytes):
    """Makes this host memory count as an allocation on the GPU; with 0 bytes, as freed."""
    ctypes.CDLL("libcuda.so.1").fake_set_allocation(ctypes.c_uint64(pointer), ctypes.c_size_t(nbytes))


def lend_to_torch(gpu, monkeypatch):
    """Lets torch's CPU tensors pass for the GPU's, and watches whichever kernel is called.

    Returns the names of the tensors that went through a call's full checks.
    """
    import torch

    described, run, build, launch = [], CudaKernel.run, Sized.build, Prepared.__call__

    def run_known(kernel, *arguments):
        _KERNELS[kernel._printed.entries] = kernel
        return run(kernel, *arguments)

    def build_tagged(sized, *arguments):
        prepared = build(sized, *arguments)
        prepared.storage.append(_KERNELS[sized._loaded.entries])
        return prepared

    def launch_watched(prepared):
        gpu.watch(prepared.storage[-1])
        launch(prepared)

    def describe(name, array):
        described.append(name)
        set_allocation(array.untyped_storage().data_ptr(), array.untyped_storage().nbytes())
        return arrays.Described(arrays.TORCH, tuple(array.shape), array.stride(), array.dtype, 0)

    monkeypatch.setattr(arrays.TORCH, "describe", describe)
    monkeypatch.setattr(arrays.TORCH, "stream", lambda array, device: 5)
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    monkeypatch.setattr(CudaKernel, "run", run_known)
    monkeypatch.setattr(Sized, "build", build_tagged)
    monkeypatch.setattr(Prepared, "__call__", launch_watched)
    return described


class OnGpu:
    """A NumPy array that passes for a GPU array."""

    def __init__(self, array, offset=0, stream=None):
        raw = np.zeros(array.nbytes + 512, np.uint8)
        start = -raw.ctypes.data % 256 + offset
        order = "F" if array.ndim == 2 and not array.flags.c_contiguous else "C"
        self.array = np.ndarray(array.shape, array.dtype, raw, start, order=order)
        self.array[...] = array
        self.dtype = array.dtype
        set_allocation(self.array.ctypes.data, array.nbytes)
        self.__cuda_array_interface__ = {**self.array.__array_interface__, "stream": stream}

    def view(self, pick):
        """What `pick` takes of the NumPy array, in the same memory."""
        part = copy.copy(self)
        part.array = pick(self.array)
        part.__cuda_array_interface__ = self.__cuda_array_interface__ | part.array.__array_interface__
        return part
