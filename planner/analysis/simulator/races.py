"""A happens-before race detector, with a vector clock for each thread of a cluster.

It finds two accesses that nothing orders, whichever way the simulator happened to interleave them. Two
writes of the same value are redundant, not a race. A location remembers its last write and its last two
readers (of each warp, in shared memory), so every report is real but a race among more readers can hide.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tileproof.planner.analysis.simulator.faults import FaultKind, SimulationFault, ThreadId, at_loops
from tileproof.planner.analysis.simulator.formats import UNITS, Array
from tileproof.planner.analysis.simulator.shared import CHUNK, SharedAccess
from tileproof.planner.analysis.simulator.strand import Strand, at_lane
from tileproof.planner.analysis.simulator.tensors import GlobalMemory
from tileproof.planner.ir.memory import SharedBuffer
from tileproof.planner.ir.program import WARP, WARPGROUP, Program, all_statements

if TYPE_CHECKING:
    from collections.abc import Callable

    from tileproof.planner.analysis.simulator.barriers import MBarrier
    from tileproof.planner.analysis.simulator.scheduler import Group


class _Shadow:
    """Who last wrote and read each cell of a memory, and when. Time 0 is never."""

    def __init__(self, cells: int, reader_rows: int) -> None:
        self.writer, self.written = np.zeros(cells, np.int16), np.zeros(cells, np.int32)
        self.reader = np.zeros((cells, 2 * reader_rows), np.int16)
        self.read = np.zeros((cells, 2 * reader_rows), np.int32)
        self.atomics: _Shadow | None = None
        """Atomics do not clash with each other, so they are kept as that shadow's readers."""


@dataclass(frozen=True)
class _Event:
    """What ran at one time. `thread` stands for an actor that is not a thread."""

    what: str
    blocks: Array
    first_actor: int
    thread: int
    loops: dict[str, Any]


@dataclass
class _Touch:
    """One operation's cells, and the actor behind each. `known` is their one clock, if not their own."""

    shadow: _Shadow
    cells: Array
    actors: Array
    name: str
    coordinates: Callable[[int], tuple[int, ...]]
    known: Array | None = None


def _granule(program: Program) -> int:
    """The narrowest access to shared memory."""
    uses = (use for each in all_statements(program.body) for use in each.effects.memory)
    by_threads = (use for use in uses if use.kind in ("plain", "atomic", "copy", "send"))
    return math.gcd(
        CHUNK, *(use.nbytes for use in by_threads if isinstance(use.address.buffer, SharedBuffer))
    )


class RaceDetector:
    """Actors are the cluster's threads, then the sends to each mbarrier, then the TMA behind each.

    `clocks[t, a]` is the time up to which actor a's accesses are ordered before thread t's next. The second
    half of a row says the same of the asynchronous proxy, to which only a proxy fence carries writes.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._granule = program, _granule(program)
        self._threads = program.threads * program.cluster
        self._warps = -(-program.threads // WARP)
        self._ordinary = self._threads + sum(each.count for each in program.mbarriers) * program.cluster
        """The actors below this are outside the asynchronous proxy."""
        self._actors = self._ordinary + sum(each.count for each in program.all_mbarriers) * program.cluster
        self._watched = program.written
        self._tensors: dict[str, _Shadow] = {}
        self._events: list[_Event] = []

    def start(self, group: Group) -> None:
        self._clocks = np.zeros((self._threads, 2 * self._actors), np.int32)
        self._started = len(self._events)
        self._fences: list[tuple[int, Array]] = []
        self._trades: list[list[int]] = [[] for _ in range(self._threads)]
        self._async_reads: list[int] = []
        cells = len(group.shared.data[self._granule])
        self._shared = _Shadow(cells, self._warps)
        self._send_actors: dict[MBarrier, int] = {}
        self._tma_actors: dict[MBarrier, int] = {}
        self._signals: dict[tuple[int, int], tuple[Strand, str, int]] = {}

    def signal(self, strand: Strand, lanes: Array, block: int, name: str) -> None:
        """These threads are about to arrive on an mbarrier in another block."""
        self._tick(strand, "an arrival", 0)
        for actor in strand.lanes.actor[lanes].tolist():
            self._signals[block, actor] = strand, name, len(self._events)

    def finish(self) -> None:
        """A block must outlive the signals that other blocks and TMA send it."""
        threads = self._program.threads
        for (block, actor), (strand, name, time) in self._signals.items():
            if self._clocks[block * threads : (block + 1) * threads, actor].max() < time:
                arrival, thread, loops = self._who(strand, actor, time)
                message = f"{arrival} signals {name} in the block of rank {block}, which may have exited"
                raise SimulationFault("race", message, self._program.name, (thread,), name, loops=loops)

    # Synchronisation

    def _publish(self, actors: Array) -> None:
        self._clocks[actors, actors] = len(self._events)

    def release(self, strand: Strand, lanes: Array) -> Array:
        actors = strand.lanes.actor[lanes]
        self._publish(actors)
        clock: Array = self._clocks[actors].max(axis=0)
        return clock

    def acquire(self, strand: Strand, lanes: Array, clock: Array | None) -> None:
        if clock is not None:
            actors = strand.lanes.actor[lanes]
            self._clocks[actors] = np.maximum(self._clocks[actors], clock)

    def sync_warps(self, strand: Strand) -> None:
        for first in range(0, len(strand.active), WARP):
            lanes = strand.active[first : first + WARP]
            self._clocks[strand.lanes.actor[lanes]] = self.release(strand, lanes)

    def trade(self, strand: Strand) -> None:
        """A setmaxnreg must be ordered after the one before it in every warp of the warpgroup."""
        self._tick(strand, "a setmaxnreg", 0)
        for lane in strand.active[::WARP].tolist():
            actor = int(strand.lanes.actor[lane])
            turn, first = len(self._trades[actor]), actor - int(strand.lanes.thread[lane]) % WARPGROUP
            for mate in range(first, min(first + WARPGROUP, self._threads), WARP) if turn else ():
                times = self._trades[mate][turn - 1 : turn]
                if not times or self._clocks[actor, mate] < times[0]:
                    raise strand.fault(
                        "race", "a warpgroup runs setmaxnreg twice with no barrier between", lane
                    )
            self._trades[actor].append(len(self._events))

    def proxy_fence(self, strand: Strand) -> None:
        actors = strand.lanes.actor[strand.on]
        self._tick(strand, "a proxy fence", 0)
        self._publish(actors)
        self._fences.append((len(self._events), actors))
        self._clocks[actors, self._actors :] = self._clocks[actors, : self._actors]

    # Accesses

    def watches(self, memory: GlobalMemory) -> bool:
        return memory.tensor.name in self._watched

    def global_access(
        self,
        strand: Strand,
        what: str,
        memory: GlobalMemory,
        offsets: Array,
        count: Array | int,
        items: Array | None = None,
        lane: int | None = None,
        atomic: bool = False,
    ) -> None:
        """Reads, or writes `items`: `count` elements from each offset, by the active threads or by `lane`."""
        if not self.watches(memory) or not len(offsets):
            return
        name = memory.tensor.name
        if name not in self._tensors:
            self._tensors[name] = _Shadow(memory.span, 1)
        steps = np.arange(np.max(count))
        wanted = np.broadcast_to(steps < np.reshape(count, (-1, 1)), (len(offsets), len(steps)))
        by = strand.lanes.actor[strand.on if lane is None else [lane]]
        cells, actors = (offsets[:, None] + steps)[wanted], np.broadcast_to(by[:, None], wanted.shape)[wanted]
        touch = _Touch(self._tensors[name], cells, actors, name, memory.coordinates)
        self._tick(strand, what, lane or 0)
        if atomic:
            self._update(strand, touch, 0)
        elif items is None:
            self._read(strand, touch, 0)
        else:
            self._write(strand, touch, items.view(UNITS[memory.itemsize]), memory.units(memory.itemsize))

    def _touch(self, strand: Strand, access: SharedAccess) -> _Touch:
        self._tick(strand, access.what, next(iter(np.ravel(access.by)), 0))
        count = access.width // self._granule
        cells = (access.index[:, None] * count + np.arange(count)).reshape(-1)
        actors = np.repeat(np.broadcast_to(strand.lanes.actor[access.by], access.index.shape), count)
        return _Touch(self._shared, cells, actors, access.buffer.name, partial(self._place, strand, access))

    def _place(self, strand: Strand, access: SharedAccess, cell: int) -> tuple[int, ...]:
        return strand.shared.coordinates(access.buffer, cell * self._granule)

    def _warp_rows(self, touch: _Touch) -> Array:
        rows: Array = touch.actors % self._program.threads // WARP
        return rows

    def shared_access(
        self, strand: Strand, access: SharedAccess, items: Array | None = None, atomic: bool = False
    ) -> None:
        touch = self._touch(strand, access)
        if atomic:
            self._update(strand, touch, self._warp_rows(touch))
        elif items is None:
            self._read(strand, touch, self._warp_rows(touch))
        else:
            self._write(strand, touch, items.view(UNITS[self._granule]), strand.shared.data[self._granule])

    def copy_landed(self, strand: Strand, access: SharedAccess) -> None:
        """A cp.async counts as made when its thread has waited, so a barrier before that orders nothing."""
        touch = self._touch(strand, access)
        self._shared.writer[touch.cells], self._shared.written[touch.cells] = touch.actors, len(self._events)

    def tma_write(self, strand: Strand, access: SharedAccess, chunks: Array, barrier: MBarrier) -> Array:
        touch = self._touch(strand, access)
        actor = self._tma_actors.setdefault(barrier, self._ordinary + len(self._tma_actors))
        readers, times = self._shared.reader[touch.cells], self._shared.read[touch.cells]
        clock = self._deliver(strand, touch, chunks, barrier, actor)
        self._check_reads_fenced(strand, touch, readers, times)
        return clock

    def send(self, strand: Strand, access: SharedAccess, items: Array, barrier: MBarrier) -> Array:
        actor = self._send_actors.setdefault(barrier, self._threads + len(self._send_actors))
        return self._deliver(strand, self._touch(strand, access), items, barrier, actor)

    def _deliver(self, strand: Strand, touch: _Touch, items: Array, barrier: MBarrier, actor: int) -> Array:
        """Gives the clock that the barrier gains when the write completes."""
        self._write(strand, touch, items.view(UNITS[self._granule]), strand.shared.data[self._granule])
        self._shared.writer[touch.cells] = actor
        block = int(touch.cells[0]) * self._granule // strand.shared.stride
        self._signals[block, actor] = strand, barrier.name, len(self._events)
        clock = np.zeros(2 * self._actors, np.int32)
        clock[actor] = len(self._events)
        return clock

    def tma_read(self, strand: Strand, access: SharedAccess) -> None:
        """Called when a TMA store starts, and again when its thread has waited."""
        touch = self._touch(strand, access)
        if len(touch.cells):
            self._async_reads.append(len(self._events))
            self._read(strand, touch, self._warp_rows(touch))
            self._check_fenced(strand, touch, self._clocks[touch.actors[0]])

    def wgmma_read(self, strand: Strand, access: SharedAccess) -> None:
        touch = self._touch(strand, access)
        touch.actors[:] = self._threads  # no one thread makes it, and all must be ordered after the writes
        self._publish(strand.lanes.actor)
        touch.known = known = self._clocks[strand.lanes.actor].min(axis=0)
        self._check_writer(strand, touch, "reads")
        self._check_readers(strand, touch, self._shared.atomics, ("reads", "updates"))
        self._check_fenced(strand, touch, known)

    def wgmma_finished(self, strand: Strand, access: SharedAccess) -> None:
        """A warp's wait covers its own share only, so the read counts as made by each warp."""
        touch, firsts = self._touch(strand, access), strand.lanes.actor[::WARP]
        self._async_reads.append(len(self._events))
        touch.cells, touch.actors = np.tile(touch.cells, len(firsts)), np.repeat(firsts, len(touch.cells))
        self._remember_read(touch, self._warp_rows(touch))

    # Checks

    def _tick(self, strand: Strand, what: str, lane: int) -> None:
        loops, actors = {name: strand.values[name] for name in strand.loops}, strand.lanes.actor
        self._events.append(_Event(what, strand.group.blocks, int(actors[0]), int(actors[lane]), loops))

    def _check(
        self, strand: Strand, touch: _Touch, at: Array, actor: Array, time: Array, verbs: tuple[str, str]
    ) -> None:
        """The earlier accesses by `actor` at `time` must be ordered before items `at` of `touch`."""
        own = touch.actors[at]
        known = self._clocks[own, actor] if touch.known is None else touch.known[actor]
        racing = (time <= self._started) | ((actor != own) & (known < time))
        if racing.any():
            i = int(racing.argmax())
            raise self._fault("race", strand, touch, int(at[i]), int(actor[i]), int(time[i]), verbs)

    def _check_writer(self, strand: Strand, touch: _Touch, verb: str) -> None:
        time = touch.shadow.written[touch.cells]
        at = time.nonzero()[0]
        self._check(strand, touch, at, touch.shadow.writer[touch.cells[at]], time[at], (verb, "writes"))

    def _check_readers(
        self, strand: Strand, touch: _Touch, shadow: _Shadow | None, verbs: tuple[str, str]
    ) -> None:
        if shadow is not None:
            times = shadow.read[touch.cells]
            at, row = times.nonzero()
            self._check(strand, touch, at, shadow.reader[touch.cells[at], row], times[at, row], verbs)

    def _read(self, strand: Strand, touch: _Touch, rows: Array | int) -> None:
        self._check_writer(strand, touch, "reads")
        self._check_readers(strand, touch, touch.shadow.atomics, ("reads", "updates"))
        self._remember_read(touch, rows)

    def _update(self, strand: Strand, touch: _Touch, rows: Array | int) -> None:
        shadow = touch.shadow
        self._check_writer(strand, touch, "updates")
        self._check_readers(strand, touch, shadow, ("updates", "reads"))
        shadow.atomics = shadow.atomics or _Shadow(len(shadow.read), shadow.read.shape[1] // 2)
        self._remember_read(replace(touch, shadow=shadow.atomics), rows)

    def _remember_read(self, touch: _Touch, rows: Array | int) -> None:
        reader, read, now = touch.shadow.reader.reshape(-1), touch.shadow.read.reshape(-1), len(self._events)
        latest = touch.cells * touch.shadow.read.shape[1] + 2 * rows
        earlier_reader, earlier = reader[latest], read[latest]
        reader[latest], read[latest] = touch.actors, now
        winner = reader[latest]
        displaced = (earlier > 0) & ((earlier_reader != winner) | (earlier <= self._started))
        reader[latest[displaced] + 1], read[latest[displaced] + 1] = (
            earlier_reader[displaced],
            earlier[displaced],
        )
        alongside = touch.actors != winner
        reader[latest[alongside] + 1], read[latest[alongside] + 1] = touch.actors[alongside], now

    def _write(self, strand: Strand, touch: _Touch, values: Array, memory: Array) -> None:
        shadow, cells, now = touch.shadow, touch.cells, len(self._events)
        time = shadow.written[cells]
        at = ((time > 0) & (memory[cells] != values)).nonzero()[0]
        self._check(strand, touch, at, shadow.writer[cells[at]], time[at], ("writes", "writes"))
        for earlier, verb in ((shadow, "reads"), (shadow.atomics, "updates")):
            if earlier is not None:
                self._check_readers(strand, touch, earlier, ("writes", verb))
                earlier.read[cells] = 0
        shadow.written[cells], shadow.writer[cells] = now, touch.actors
        if (shadow.writer[cells] != touch.actors).any():  # several threads of this statement meet in a cell
            order = np.argsort(cells, kind="stable")
            first, second = order[:-1], order[1:]
            clash = (cells[first] == cells[second]) & (values[first] != values[second])
            if clash.any():
                i, j = int(first[clash][0]), int(second[clash][0])
                raise self._fault("race", strand, touch, j, int(touch.actors[i]), now, ("writes", "writes"))

    def _check_fenced(self, strand: Strand, touch: _Touch, clock: Array) -> None:
        writer, time = self._shared.writer[touch.cells], self._shared.written[touch.cells]
        unfenced = (writer < self._ordinary) & (clock[self._actors :][writer] < time)
        if unfenced.any():
            i = int(unfenced.argmax())
            raise self._fault(
                "missing_fence", strand, touch, i, int(writer[i]), int(time[i]), ("reads", "writes")
            )
        if (atomics := self._shared.atomics) is not None:
            actors, times = atomics.reader[touch.cells], atomics.read[touch.cells]
            for i, row in np.argwhere(clock[self._actors :][actors] < times)[:1].tolist():
                raise self._fault(
                    "missing_fence",
                    strand,
                    touch,
                    i,
                    int(actors[i, row]),
                    int(times[i, row]),
                    ("reads", "updates"),
                )

    def _check_reads_fenced(self, strand: Strand, touch: _Touch, readers: Array, times: Array) -> None:
        """A TMA load can overtake an ordinary read unless its thread's fence is ordered between the two."""
        at, row = ((times > 0) & (readers < self._threads)).nonzero()
        reader, time = readers[at, row], times[at, row]
        unfenced, known = ~np.isin(time, self._async_reads), self._clocks[touch.actors[0], reader]
        for fenced_at, actors in reversed(self._fences):
            if not (open_reads := unfenced & (time < fenced_at)).any():
                break
            unfenced &= ~(open_reads & (fenced_at <= known) & np.isin(reader, actors))
        if unfenced.any():
            i = int(unfenced.argmax())
            verbs = ("writes", "reads")
            raise self._fault("missing_fence", strand, touch, int(at[i]), int(reader[i]), int(time[i]), verbs)

    def _who(self, strand: Strand, actor: int, time: int) -> tuple[str, ThreadId, dict[str, int]]:
        event = self._events[time - 1]
        actor = actor if actor < self._threads else event.thread
        thread = strand.group.launch.thread_id(event.blocks, actor)
        loops = {name: at_lane(value, actor - event.first_actor) for name, value in event.loops.items()}
        return f"{event.what} by {thread}{at_loops(loops)}", thread, loops

    def _fault(
        self,
        kind: FaultKind,
        strand: Strand,
        touch: _Touch,
        i: int,
        actor: int,
        time: int,
        verbs: tuple[str, str],
    ) -> SimulationFault:
        later, thread, loops = self._who(strand, int(touch.actors[i]), len(self._events))
        earlier, other, _ = self._who(strand, actor, time)
        coords = touch.coordinates(int(touch.cells[i]))
        lack = "nothing orders the two" if kind == "race" else "no proxy fence comes between"
        message = f"{later} {verbs[0]} {touch.name}{list(coords)}, which {earlier} {verbs[1]}, and {lack}"
        return SimulationFault(kind, message, self._program.name, (thread, other), touch.name, coords, loops)
