"""A call of a kernel: check the arguments, find memory for the rest, launch."""

from __future__ import annotations

import sys
import threading
from array import array as packed
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

from tileproof.constraints.errors import InputError
from tileproof.planner.ir.printer import Source
from tileproof.planner.ir.program import Module
from tileproof.planner.ir.signature import Placement, Signature, check_dtype
from tileproof.planner.runtime import driver
from tileproof.planner.runtime.arrays import NUMPY, TORCH, Described, describe, stream_handle
from tileproof.planner.runtime.driver import Device
from tileproof.planner.runtime.launch import Loaded, Prepared, Sized, remember
from tileproof.planner.runtime.memory import allocate

Shortcut: TypeAlias = Callable[[tuple[Any, ...], Any], Any]
"""Launches on (arguments, stream) and returns the outputs, or declines with None."""

_PLAIN = frozenset((int, float, type(None)))


class Runner:
    def __init__(self, module: Module, source: Source) -> None:
        self.signature, self._source = Signature(module), source
        self._loaded: dict[int, Loaded] = {}
        self._sized: dict[tuple[Any, ...], Sized] = {}
        self._shortcuts: dict[tuple[Any, ...], Shortcut] = {}
        self._lock = threading.Lock()

    def load(self, device: Device) -> Loaded:
        with self._lock:
            if device.ordinal not in self._loaded:
                self._loaded[device.ordinal] = Loaded(self._source, device)
            return self._loaded[device.ordinal]

    def sized(self, device: Device, sizes: Mapping[str, int]) -> Sized:
        key = (device.ordinal, *sorted(sizes.items()))
        if (found := self._sized.get(key)) is None:
            found = remember(self._sized, key, Sized(self.load(device), self.signature, sizes))
        return found

    def __call__(self, inputs: tuple[Any, ...], out: Any, stream: Any, named: Mapping[str, Any]) -> Any:
        # Torch tensors that are laid out like those of an earlier call need none of its checks again.
        arguments = (*inputs, *named.values()) if named else inputs
        if out is not None:
            arguments += tuple(out) if type(out) in (tuple, list) else (out,)
        try:
            key = _layout_key(arguments, len(inputs), named)
        except (AttributeError, RuntimeError):
            return self._checked(inputs, out, stream, named, None)
        shortcut = self._shortcuts.get(key)
        result = None if shortcut is None else shortcut(arguments, stream)
        return self._checked(inputs, out, stream, named, key) if result is None else result

    def shortcut(self, inputs: tuple[Any, ...], out: Any) -> Shortcut | None:
        """After a call on these torch tensors: its launch, for others whose memory is laid out the same."""
        return self._shortcuts.get(_layout_key((*inputs, out), len(inputs), ()))

    def _checked(
        self,
        inputs: tuple[Any, ...],
        out: Any,
        stream: Any,
        named: Mapping[str, Any],
        key: tuple[Any, ...] | None,
    ) -> Any:
        signature = self.signature
        arrays = signature.bind(inputs, out, named)
        scalars = {name: arrays.pop(name) for name in signature.scalars}
        described = {name: describe(name, array) for name, array in arrays.items()}
        on_gpu = {name: item.strides for name, item in described.items() if item.device is not None}
        sizes = signature.read_sizes({name: item.shape for name, item in described.items()}, scalars, on_gpu)
        placed = signature.place(sizes)
        for name, item in described.items():
            check_dtype(placed[name].tensor, item.dtype)
            if item.device is not None:
                placed[name].check_strides(item.strides)
            # A NumPy input is copied, and so never written.
            in_place = placed[name].written and item.device is not None
            if item.read_only and (in_place or placed[name].tensor.role == "output"):
                raise InputError(f"{name} is read-only")
        handle = None if stream is None else stream_handle(stream)
        # The first array on a GPU decides the device, the stream and the allocator.
        leader = next((name for name in described if described[name].device is not None), None)
        device = _common_device(described, leader)
        library, like = (NUMPY, None) if leader is None else (described[leader].library, arrays[leader])
        sized = self.sized(device, sizes)
        # A torch or CuPy array belongs to whichever stream the call is given. Others name their own.
        streams = [
            item.library.stream(arrays[name], device.ordinal)
            for name, item in described.items()
            if handle is None or not item.library.has_current_stream
        ]
        if handle is None:
            handle = next((item for item in streams if item is not None), 0)
        others = {item for item in streams if item is not None and item != handle}
        shapes = output_shapes(signature, placed, {name: item.shape for name, item in described.items()})

        with device.current(), ExitStack() as cleanup:
            if stream is not None:
                cleanup.enter_context(library.on_stream(stream, device.ordinal))
            libraries = {name: item.library for name, item in described.items()}
            for name in shapes.keys() - arrays.keys():
                strides = placed[name].strides[-len(shapes[name]) :]
                arrays[name] = library.empty(like, shapes[name], strides, placed[name].tensor.dtype)
                libraries[name] = library
            pointers, results = [], []
            for place in sized.arrays:
                name = place.tensor.name
                if libraries[name] is not NUMPY:
                    pointers.append(libraries[name].pointer(arrays[name]))
                    if name in described:
                        libraries[name].check_memory(name, arrays[name], place.nbytes)
                    continue
                if handle and driver.is_capturing(handle):
                    raise InputError(f"{name} is a NumPy array, whose copy cannot be captured in a graph")
                memory = cleanup.enter_context(allocate(device, place.nbytes))
                memory.upload(place.lay_out(arrays[name]))
                pointers.append(memory.pointer)
                if place.tensor.role == "output":
                    results.append((arrays[name], place, memory))
            if sized.workspace_bytes:
                scratch = library.scratch(like, sized.workspace_bytes, handle)
                if scratch is None:
                    pointers.append(int(driver.call("cuMemAllocAsync", sized.workspace_bytes, handle)))
                    cleanup.callback(driver.call, "cuMemFreeAsync", pointers[-1], handle)
                else:
                    pointers.append(library.pointer(scratch))
            _launch_among(sized.prepare((*pointers, handle)), handle, others)
            if any(item.synchronous for item in libraries.values()):
                driver.call("cuStreamSynchronize", handle)
            for array, place, memory in results:
                array[...] = place.view(memory.download()).view(array.dtype).reshape(array.shape)

        if key is not None and shapes and like is not None and set(libraries.values()) == {TORCH}:
            names = [*signature.parameters[: len(inputs)], *named, *(() if out is None else shapes)]
            places = {name: at for at, name in enumerate(names) if name in described or name in scalars}
            new = {name: arrays[name] for name in shapes if name not in described}
            if len(set(names)) == len(names):
                remember(self._shortcuts, key, _torch_shortcut(sized, signature, places, new, like.device))
        outputs = tuple(arrays[name] for name in shapes)
        return outputs[0] if len(outputs) == 1 else outputs


def _layout_key(arguments: tuple[Any, ...], positional: int, names: Iterable[str]) -> tuple[Any, ...]:
    key: list[Any] = [positional, *names]
    for value in arguments:
        if (kind := type(value)) in _PLAIN:
            key += (kind, value if kind is int else None)  # an integer may be a size
        else:
            key += (value.stride(), value.shape, value.dtype, value.get_device())
    return tuple(key)


def output_shapes(
    signature: Signature, placed: Mapping[str, Placement], given: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    """Where the first input leaves out leading axes of extent 1, so do the outputs."""
    omitted = next((len(placed[name].shape) - len(shape) for name, shape in given.items()), 0)
    shapes = {tensor.name: placed[tensor.name].shape for tensor in signature.outputs}
    return {
        name: shape[omitted:] if len(shape) > omitted and set(shape[:omitted]) == {1} else shape
        for name, shape in shapes.items()
    }


def _common_device(described: Mapping[str, Described], leader: str | None) -> Device:
    ordinal = None if leader is None else described[leader].device
    for name, item in described.items():
        if item.device not in (None, ordinal):
            raise InputError(f"{name} is on device {item.device}, but {leader} is on device {ordinal}")
    return driver.get_device(ordinal)


def _launch_among(launch: Callable[[], None], stream: int, others: set[int]) -> None:
    """After what the other streams hold now, and before what they get later. A graph's user orders its replays."""
    if others and driver.is_capturing(stream):
        others = set()
    for other in others:
        driver.wait_for(stream, other)
    launch()
    for other in others:
        driver.wait_for(other, stream)


def _torch_shortcut(
    sized: Sized, signature: Signature, places: Mapping[str, int], new: Mapping[str, Any], device: Any
) -> Shortcut:
    """`places` says where each argument stands among a call's, and `new` has the outputs that it left out."""
    torch, ordinal = sys.modules["torch"], sized.device.ordinal
    # The raw getter, which torch's own compiler uses, saves building a Stream object.
    current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", partial(TORCH.stream, None))
    makers = [
        partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=device)
        for like in new.values()
    ]
    # What a call allocates is appended to its arguments, so it is counted from their end.
    made = [*new, *[""] * bool(sized.workspace_bytes)]
    places = {**places, **{name: at - len(made) for at, name in enumerate(made)}}
    if sized.workspace_bytes:
        makers.append(partial(torch.empty, sized.workspace_bytes, dtype=torch.uint8, device=device))
    pointed = [places[place.tensor.name] for place in sized.arrays] + [-1] * bool(sized.workspace_bytes)
    floats = {name: places[name] for name in signature.scalars if name not in signature.sizes}
    results = itemgetter(*(places[tensor.name] for tensor in signature.outputs))
    address = torch.Tensor.data_ptr
    prepared: dict[Any, Prepared] = {}

    def run(arguments: tuple[Any, ...], stream: Any) -> Any:
        if stream is not None and makers:
            return None  # what is allocated must belong to that stream
        for make in makers:
            arguments += (make(),)
        handle = current_stream(ordinal) if stream is None else stream_handle(stream)
        key = (*[address(arguments[at]) for at in pointed], handle)
        bits = packed("f", [arguments[at] for at in floats.values()]).tobytes() if floats else b""
        if (launch := prepared.get((key, bits))) is None:
            for place, at in zip(sized.arrays, pointed, strict=False):
                TORCH.check_storage(place.tensor.name, arguments[at], place.nbytes)
            launch = sized.build(key, dict(zip(floats, packed("I", bits), strict=True)))
            remember(prepared, (key, bits), launch)
        launch()
        return results(arguments)

    return run
