"""Timing that compares fairly.

Each candidate is captured in a CUDA graph, so that no host time counts. Its calls rotate over several sets of
inputs, so that they come from memory and not from L2. Candidates take turns, since a busy GPU's clock drifts.
"""

from __future__ import annotations

import importlib
import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tileproof.constraints.errors import InputError
from tileproof.planner.runtime import driver
from tileproof.planner.runtime.driver import Device
from tileproof.planner.runtime.memory import allocate
from tileproof.planner.runtime.runner import Runner

MOST_SETS = 256
_GRAPH_US = 1000
_MOST_CALLS = 256

Replay: TypeAlias = Callable[[], object]
Capture: TypeAlias = Callable[[int], Replay]
"""Makes a graph of so many calls."""


@dataclass(frozen=True)
class Timing:
    samples_us: tuple[float, ...]
    """The mean time of a call in each round."""
    paces: tuple[float, ...] = ()
    """How long each round took all the candidates, over the median round."""

    @property
    def us(self) -> float:
        """The median, at the pace of the median round."""
        return float(np.median(np.divide(self.samples_us, self.paces or 1)))

    @property
    def spread(self) -> float:
        """The slowest round less the fastest, over the median. A smaller difference is noise."""
        return (max(self.samples_us) - min(self.samples_us)) / self.us


def compared(samples_us: Mapping[str, Sequence[float]]) -> dict[str, Timing]:
    """A GPU's clock drops by a step when it reaches its power limit. Plain medians could lie on either side of it."""
    rounds = [statistics.geometric_mean(each) for each in zip(*samples_us.values(), strict=True)]
    paces = tuple(each / statistics.median(rounds) for each in rounds)
    return {name: Timing(tuple(values), paces) for name, values in samples_us.items()}


def input_sets(bytes_per_set: int, device: Device | None = None) -> int:
    """How many sets of arrays together fill L2 twice. Tiny problems stop at `MOST_SETS`, and stay in L2."""
    l2_bytes = (device or driver.get_device()).l2_bytes
    return min(math.ceil(2 * l2_bytes / bytes_per_set), MOST_SETS)


def _alternate(
    captures: Mapping[str, Capture], sets: int, stream: int, rounds: int, round_ms: float
) -> dict[str, Timing]:
    if sets < 1 or rounds < 1:
        raise InputError(f"timing needs at least one set of inputs and one round, not {sets} and {rounds}")
    with ExitStack() as cleanup:
        start, stop = (driver.call("cuEventCreate", 0) for _ in range(2))
        for event in (start, stop):
            cleanup.callback(driver.call, "cuEventDestroy", event)

        def measure(replay: Replay, times: int) -> float:
            replay()  # keeps the GPU busy while the host enqueues the rest
            driver.call("cuEventRecord", start, stream)
            for _ in range(times):
                replay()
            driver.call("cuEventRecord", stop, stream)
            driver.call("cuEventSynchronize", stop)
            return max(1000 * float(driver.call("cuEventElapsedTime", start, stop)), 0.5)

        graphs = {}
        for name, capture in captures.items():
            replay = capture(sets)
            once = measure(replay, 1)
            laps = max(min(round(_GRAPH_US / once), _MOST_CALLS // sets), 1)
            times = max(round(round_ms * 1000 / (once * laps)), 1)
            graphs[name] = replay if laps == 1 else capture(sets * laps), times, times * sets * laps
        samples: dict[str, list[float]] = {name: [] for name in graphs}
        order = random.Random(0)  # a candidate's clock depends on the power that the one before it drew
        for _ in range(rounds):
            for name in order.sample(list(graphs), len(graphs)):
                replay, times, calls = graphs[name]
                samples[name].append(measure(replay, times) / calls)
    return compared(samples)


def time_launches(
    candidates: Mapping[str, Callable[[int, int], object]],
    sets: int,
    *,
    device: Device | None = None,
    rounds: int = 7,
    round_ms: float = 10,
) -> dict[str, Timing]:
    """Times functions of (the index of an input set, a stream's handle) that enqueue work on that stream."""
    device = device or driver.get_device()
    with device.current(), ExitStack() as cleanup:
        driver.call("cuCtxSynchronize")
        stream = int(driver.call("cuStreamCreate", driver.cuda().CUstream_flags.CU_STREAM_NON_BLOCKING))
        cleanup.callback(driver.call, "cuStreamDestroy", stream)

        def capture(enqueue: Callable[[int, int], object], calls: int) -> Replay:
            enqueue(0, stream)
            mode = driver.cuda().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            driver.call("cuStreamBeginCapture", stream, mode)
            try:
                for number in range(calls):
                    enqueue(number % sets, stream)
            finally:
                graph = driver.call("cuStreamEndCapture", stream)
                cleanup.callback(driver.call, "cuGraphDestroy", graph)
            runnable = driver.call("cuGraphInstantiate", graph, 0)
            cleanup.callback(driver.call, "cuGraphExecDestroy", runnable)
            return partial(driver.call, "cuGraphLaunch", runnable, stream)

        captures = {name: partial(capture, enqueue) for name, enqueue in candidates.items()}
        return _alternate(captures, sets, stream, rounds, round_ms)


def time_torch(
    candidates: Mapping[str, Callable[[int], object]], sets: int, *, rounds: int = 7, round_ms: float = 10
) -> dict[str, Timing]:
    """Times functions of the index of an input set that work on torch's current stream."""
    cuda = importlib.import_module("torch").cuda
    cuda.synchronize()
    stream = cuda.Stream()

    def capture(function: Callable[[int], object], calls: int) -> Replay:
        for _ in range(2):  # compilation, autotuning and library handles cannot be captured
            function(0)
        graph = cuda.CUDAGraph()
        with cuda.graph(graph, stream=stream):
            for number in range(calls):
                function(number % sets)
        replay: Replay = graph.replay
        return replay

    with driver.get_device(cuda.current_device()).current(), cuda.stream(stream):
        captures = {name: partial(capture, function) for name, function in candidates.items()}
        return _alternate(captures, sets, stream.cuda_stream, rounds, round_ms)


def time_runners(
    runners: Mapping[str, Runner],
    inputs: Mapping[str, NDArray[Any]],
    *,
    device: Device | None = None,
    rounds: int = 7,
    round_ms: float = 10,
) -> dict[str, Timing]:
    """Times kernels of one operation (each `kernel.runner`) on copies of these inputs, with no framework."""
    device = device or driver.get_device()
    shapes = {name: np.shape(array) for name, array in inputs.items()}
    sized = {
        name: item.sized(device, item.signature.read_sizes(shapes, inputs)) for name, item in runners.items()
    }
    arrays = next(iter(sized.values())).arrays
    offsets = [0]
    for place in arrays:
        offsets.append(offsets[-1] + -(-place.nbytes // 1024) * 1024)
    set_bytes = offsets.pop()
    sets = input_sets(set_bytes, device)
    workspace_bytes = max(item.workspace_bytes for item in sized.values())
    with allocate(device, sets * set_bytes) as memory, allocate(device, workspace_bytes) as workspace:
        for place, offset in zip(arrays, offsets, strict=True):
            if place.tensor.role == "input":
                memory.part(offset, place.nbytes).upload(place.lay_out(inputs[place.tensor.name]))
        for index in range(1, sets):
            memory.part(index * set_bytes, set_bytes).copy_from(memory.part(0, set_bytes))

        def enqueue(name: str, index: int, stream: int) -> None:
            pointers = [memory.pointer + index * set_bytes + offset for offset in offsets]
            sized[name].prepare((*pointers, workspace.pointer, stream))()

        candidates = {name: partial(enqueue, name) for name in sized}
        return time_launches(candidates, sets, device=device, rounds=rounds, round_ms=round_ms)
