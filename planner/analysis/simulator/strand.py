"""A strand: whole warps that the simulator moves in lockstep, as one coroutine."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import numpy as np

from tileproof.constraints.expr import Expr, variables
from tileproof.constraints.vectorized import vectorize
from tileproof.planner.analysis.simulator.faults import FaultKind, SimulationFault, at_loops
from tileproof.planner.analysis.simulator.formats import Array
from tileproof.planner.analysis.simulator.shared import SharedMemory
from tileproof.planner.ir.memory import Registers
from tileproof.planner.ir.program import BLOCK_AXES, THREAD_AXES, WARP, Program

if TYPE_CHECKING:
    from tileproof.planner.analysis.simulator.scheduler import Group

T = TypeVar("T")
EVERY = slice(None)


@dataclass(slots=True)
class Wait:
    """What a strand yields. With no `ready`, it can go on but lets everything else run first."""

    ready: Callable[[], bool] | None = None
    describe: Callable[[], str] = str


STALL = Wait()
Step: TypeAlias = "Callable[[Strand], Iterator[Wait] | None]"


class Lanes:
    """Threads `first` to `stop` of each of `blocks`, which count from the start of their group."""

    def __init__(self, program: Program, first: int, stop: int, blocks: range) -> None:
        self.first, self.stop, self.blocks = first, stop, blocks
        self.thread = np.tile(np.arange(first, stop), len(blocks))
        self.block = np.repeat(np.array(blocks), stop - first)
        self.size = len(self.thread)
        self.all = np.arange(self.size)
        self.actor = self.block * program.threads + self.thread
        self.shared_base = self.block * SharedMemory.stride_of(program)
        x, y, _ = program.block
        coords = self.thread % x, self.thread // x % y, self.thread // (x * y)
        self.axes = dict(zip(THREAD_AXES, map(collapse, coords), strict=True))


class Bank:
    """A register array: one row for each 32-bit word, one column for each thread."""

    __slots__ = ("accumulating", "fence_at_write", "operand", "shaped", "unfinished", "words")

    def __init__(self, registers: Registers, strand: Strand) -> None:
        self.words = np.empty((registers.words, strand.size), np.uint32)
        self.words.fill(0xFFFFFFFF)
        self.fence_at_write = [strand.fences] * registers.words
        """How many wgmma fences had passed when each word was last written."""
        self.shaped: dict[tuple[range, tuple[int, ...]], int] = {}
        """The same for when a wgmma of each shape last accumulated into some words."""
        self.accumulating: list[range] = []
        self.operand: list[range] = []
        """With `accumulating`, the words that wgmmas in flight are using."""
        self.unfinished: Array | None = None
        """The words that derive from blocks that the sample left out."""


class Groups:
    """Asynchronous operations in commit groups. Each is the function that completes it."""

    def __init__(self) -> None:
        self.open: list[Callable[[], None]] = []
        self.committed: deque[list[Callable[[], None]]] = deque()

    def commit(self) -> None:
        self.committed.append(self.open)
        self.open = []

    def finish(self, pending: int) -> None:
        while len(self.committed) > pending:
            for complete in self.committed.popleft():
                complete()


class ThreadGroups:
    """Commit groups that each thread counts for itself."""

    def __init__(self, size: int) -> None:
        self.commits = np.zeros(size, np.int64)
        self.flying: list[tuple[Array, Array, Callable[[Array | slice, bool], None]]] = []

    def add(self, by: Array, complete: Callable[[Array | slice, bool], None]) -> None:
        """`complete` is told which of `by` have waited, and whether they are the last."""
        self.flying.append((by, self.commits.take(by), complete))

    def finish(self, strand: Strand, pending: int) -> None:
        limit = self.commits - pending
        if strand.mask is not None:
            limit = np.where(strand.mask, limit, 0)
        remaining = []
        for entry in self.flying:
            by, group, complete = entry
            done = group < limit.take(by)
            count = np.count_nonzero(done)
            if count == len(by):
                complete(EVERY, True)
                continue
            if count:
                group[done] = _FINISHED
                last = bool((group == _FINISHED).all())
                complete(done, last)
                if last:
                    continue
            remaining.append(entry)
        self.flying = remaining


_FINISHED = 1 << 62


class Strand:
    """`mask` is None while every thread is active. `on` indexes the active ones, and `active` lists them."""

    def __init__(self, group: Group, lanes: Lanes) -> None:
        self.group, self.lanes, self.size = group, lanes, lanes.size
        self.shared, self.races = group.shared, group.races
        self.values: dict[str, Any] = {**group.launch.sizes, **lanes.axes}
        for name, coords in zip(BLOCK_AXES, group.blocks[lanes.blocks].T, strict=True):
            value = collapse(coords)
            self.values[name] = value if type(value) is int else np.repeat(value, lanes.stop - lanes.first)
        self.banks: dict[Registers, Bank] = {}
        self.loops: list[str] = []
        self.role = ""
        self.cursors: dict[tuple[str, str], Array] = {}
        self.copies, self.stores, self.wgmmas = ThreadGroups(self.size), ThreadGroups(self.size), Groups()
        self.fences: int = 0
        self.mask: Array | None = None
        self.on: Array | slice = EVERY
        self.active: Array = lanes.all

    def narrow(self, condition: Any) -> bool:
        """Keeps the active threads for which `condition` holds. If there are none it changes nothing."""
        if not isinstance(condition, np.ndarray):
            return bool(condition)
        mask = condition if self.mask is None else condition & self.mask
        count = np.count_nonzero(mask)
        if 0 < count < len(self.active):
            self.mask = mask
            self.on = self.active = mask.nonzero()[0]
        return bool(count)

    def save(self) -> tuple[Array | None, Array | slice, Array]:
        return self.mask, self.on, self.active

    def restore(self, saved: tuple[Array | None, Array | slice, Array]) -> None:
        self.mask, self.on, self.active = saved

    def each(self, value: Any) -> Array:
        """The value of each active thread."""
        return value[self.on] if isinstance(value, np.ndarray) else np.full(len(self.active), value)

    def uniform(self, value: Any, what: str) -> int:
        if isinstance(value, np.ndarray):
            value = collapse(value[self.on])
            if isinstance(value, np.ndarray):
                raise self.fault("divergence", f"{what} differs between threads that must agree on it")
        return int(value)

    def distinct(self, *values: Any) -> list[tuple[tuple[int, ...], Array]]:
        """Each combination of `values` among the active threads, and the threads that have it."""
        held = [collapse(value[self.on]) if isinstance(value, np.ndarray) else value for value in values]
        if not any(isinstance(value, np.ndarray) for value in held):
            return [(tuple(map(int, held)), self.active)]
        rows, which = np.unique(np.stack(np.broadcast_arrays(*held), 1), axis=0, return_inverse=True)
        return [(tuple(row), self.active[which.ravel() == i]) for i, row in enumerate(rows.tolist())]

    def whole_warps(self, what: str, full: bool = True) -> None:
        """Checks that each warp runs `what` with all its threads or none. It may be short unless `full`."""
        width = self.lanes.stop - self.lanes.first
        if self.mask is None and not (full and width % WARP):
            return
        mask = np.ones(self.size, np.bool_) if self.mask is None else self.mask
        starts = np.arange(0, width, WARP)
        counts = np.add.reduceat(mask.reshape(-1, width), starts, axis=1, dtype=np.int64)
        partial = (counts > 0) & (counts < (WARP if full else np.minimum(width - starts, WARP)))
        if partial.any():
            block, warp = np.argwhere(partial)[0]
            start = block * width + warp * WARP
            lane = int(start + mask[start:].argmax())
            raise self.fault("divergence", f"{what} is run by {counts[block, warp]} lanes of a warp", lane)

    def loop_values(self, lane: int) -> dict[str, int]:
        return {name: at_lane(self.values[name], lane) for name in self.loops}

    def fault(
        self,
        kind: FaultKind,
        text: str,
        lane: int | None = None,
        buffer: str | None = None,
        address: tuple[int, ...] | None = None,
    ) -> SimulationFault:
        lane = int(self.active[0]) if lane is None else lane
        thread, loops = self.group.thread_id(int(self.lanes.actor[lane])), self.loop_values(lane)
        message = f"{text}, in {thread}{at_loops(loops)}"
        return SimulationFault(
            kind, message, self.group.launch.program.name, (thread,), buffer, address, loops
        )


def at_lane(value: Any, lane: int) -> int:
    return int(value[lane] if isinstance(value, np.ndarray) else value)


def collapse(value: Any) -> Any:
    """A Python scalar in place of an array of equal items, since scalars are far cheaper to compute with."""
    if isinstance(value, np.ndarray) and value[0] == value[-1] and not np.count_nonzero(value != value[0]):
        return value.item(0)
    return value


class Memo(Generic[T]):
    """Remembers `derive(strand, *values of exprs)`, since most addresses recur at every trip of a loop.

    Arrays are told apart by identity, which works because a remembered `Let` gives the same array again.
    """

    _CAPACITY = 1 << 19  # threads, summed over entries

    def __init__(self, exprs: tuple[Expr, ...], derive: Callable[..., T]) -> None:
        self._evaluate, self._derive = vectorize(*exprs), derive
        names = [name for name in variables(*exprs) if name not in THREAD_AXES]
        self._inputs = itemgetter(*names, names[0]) if names else lambda _: ()
        self._known: dict[tuple[Any, ...], tuple[T, Any]] = {}
        self._held, self._useful, self._enabled = 0, False, True

    def __call__(self, strand: Strand) -> T:
        if not self._enabled:
            return self._derive(strand, *self._evaluate(strand.values))
        inputs = self._inputs(strand.values)
        key = (strand.lanes, *[value if type(value) is int else (id(value),) for value in inputs])
        found = self._known.get(key)
        if found is not None:
            self._useful = True
            return found[0]
        result = self._derive(strand, *self._evaluate(strand.values))
        self._held += strand.size
        if self._held > self._CAPACITY:
            self._known.clear()
            self._held, self._enabled, self._useful = 0, self._useful, False
        self._known[key] = result, inputs  # holding the inputs keeps their ids from being reused
        return result
