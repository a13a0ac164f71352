"""Named barriers, mbarriers, and the rings that are built on mbarriers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tileproof.constraints.expr import lift
from tileproof.constraints.vectorized import vectorize
from tileproof.planner.analysis.simulator.formats import Array
from tileproof.planner.analysis.simulator.shared import SharedAccess
from tileproof.planner.analysis.simulator.strand import Step, Strand, Wait, at_lane, collapse
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.memory import MBarriers, Ring
from tileproof.planner.ir.program import WARP

if TYPE_CHECKING:
    from tileproof.planner.analysis.simulator.launch import SimulatedLaunch

_MAX_TRANSACTION_BYTES = (1 << 20) - 1


def _joined(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else np.maximum(a, b)


class Meeting:
    """One use of a named barrier or of the cluster's barrier. `clock` is for the race detector."""

    def __init__(self, name: str, expected: int) -> None:
        self.name, self.expected, self.arrived = name, expected, 0
        self.clock: Array | None = None

    def over(self) -> bool:
        return self.arrived >= self.expected

    def describe(self) -> str:
        return f"{self.name}, which {self.arrived} of {self.expected} threads have reached"


class MBarrier:
    """A phase is over when no arrivals and no transaction bytes are outstanding."""

    def __init__(self, name: str, arrivals: int) -> None:
        self.name, self.arrivals = name, arrivals
        self.phase, self.pending, self.bytes = 0, arrivals, 0
        self.landed: list[SharedAccess] = []
        """Copies of finished phases, which stay unreadable until somebody waits."""
        self.clock: Array | None = None
        self._landing: list[SharedAccess] = []
        self._gathering: Array | None = None

    def arrive(self, strand: Strand, lanes: Array, expect_bytes: int) -> None:
        self.bytes += expect_bytes * len(lanes)
        clock = strand.races.release(strand, lanes) if strand.races else None
        count = len(lanes)
        while count:
            if not self.pending or not 0 <= expect_bytes <= _MAX_TRANSACTION_BYTES:
                text = f"{self.name} gets more than its {self.arrivals} arrivals in one phase"
                text = f"{self.name} cannot expect {expect_bytes:,} bytes" if self.pending else text
                raise strand.fault("invalid", text, int(lanes[-count]))
            taken = min(count, self.pending)
            self.pending, count = self.pending - taken, count - taken
            self._advance(clock)

    def complete(self, nbytes: int, access: SharedAccess, clock: Array | None) -> bool:
        self.bytes -= nbytes
        self._landing.append(access)
        return self._advance(clock)

    def _advance(self, clock: Array | None) -> bool:
        self._gathering = _joined(self._gathering, clock)
        if self.pending or self.bytes:
            return False
        self.phase, self.pending, self.clock = self.phase + 1, self.arrivals, self._gathering
        self.landed += self._landing
        self._landing = []
        return True

    def passed(self, parity: int) -> bool:
        return self.phase & 1 != parity

    def describe(self) -> str:
        lacks = [f"{self.pending} of {self.arrivals} arrivals"] if self.pending else []
        if self.bytes > 0:
            lacks.append(f"{self.bytes:,} bytes")
        elif self.bytes < 0:
            lacks.append(f"an announcement of {-self.bytes:,} bytes that have come")
        return f"{self.name}, whose phase {self.phase} lacks {' and '.join(lacks)}"


def _meet(strand: Strand, arrivals: list[tuple[Any, str, int, Array, int]], wait: bool) -> Iterator[Wait]:
    """Each arrival is (key, name, threads expected, lanes, threads that they count as)."""
    meetings, joined = strand.group.meetings, []
    for key, name, expected, lanes, count in arrivals:
        while count:  # more warps than a barrier expects pass it in turns
            meeting = meetings.get(key)
            if meeting is None or meeting.over():
                meeting = meetings[key] = Meeting(name, expected)
            if meeting.expected != expected:
                text = f"{name} is given a count of {expected} while others gave it {meeting.expected}"
                raise strand.fault("deadlock", text, int(lanes[0]))
            taken = min(count, expected - meeting.arrived)
            meeting.arrived, count = meeting.arrived + taken, count - taken
            if strand.races:
                meeting.clock = _joined(meeting.clock, strand.races.release(strand, lanes[:taken]))
            joined.append((meeting, lanes[:taken]))
            lanes = lanes[taken:]
    for meeting, lanes in joined if wait else ():
        if not meeting.over():
            yield Wait(meeting.over, meeting.describe)
        if strand.races:
            strand.races.acquire(strand, lanes, meeting.clock)


def _whole(threads: int) -> int:
    """A barrier counts a short warp as a full one."""
    return -(-threads // WARP) * WARP


def barrier(statement: s.Barrier, launch: SimulatedLaunch) -> Step:
    identifier = vectorize(statement.id)
    expected = _whole(launch.program.threads) if statement.threads is None else statement.threads

    def step(strand: Strand) -> Iterator[Wait]:
        strand.whole_warps("a barrier", full=False)
        (number,), blocks = identifier(strand.values), strand.lanes.blocks
        if strand.mask is None and type(number) is int:
            rows = strand.lanes.all.reshape(len(blocks), -1)
            found = [((number, block), lanes) for block, lanes in zip(blocks, rows, strict=True)]
        else:
            found = [((key[0], key[1]), lanes) for key, lanes in strand.distinct(number, strand.lanes.block)]
        for (each, _), lanes in found:
            if not 0 <= each < 16:
                raise strand.fault("invalid", f"barriers are numbered 0 to 15, not {each}", int(lanes[0]))
            if len(lanes) % WARP not in (0, launch.program.threads % WARP):
                raise strand.fault("divergence", "the lanes of a warp name different barriers", int(lanes[0]))
        arrivals = [(key, f"barrier {key[0]}", expected, lanes, _whole(len(lanes))) for key, lanes in found]
        return _meet(strand, arrivals, statement.wait)

    return step


def cluster_barrier(statement: s.ClusterBarrier, launch: SimulatedLaunch) -> Step:
    expected = launch.program.threads * launch.program.cluster

    def step(strand: Strand) -> Iterator[Wait]:
        strand.whole_warps("a cluster barrier", full=False)
        arrival = ("cluster", "the cluster's barrier", expected, strand.active, len(strand.active))
        return _meet(strand, [arrival], True)

    return step


def _sync_warps(strand: Strand, what: str) -> None:
    strand.whole_warps(what, full=False)
    if strand.races:
        strand.races.sync_warps(strand)


def warp_barrier(statement: s.WarpBarrier, launch: SimulatedLaunch) -> Step:
    return lambda strand: _sync_warps(strand, "a warp barrier")


def _wait(strand: Strand, owner: Ring | MBarriers, index: Any, parity: Any) -> Iterator[Wait]:
    for (each, bit), lanes in strand.distinct(index, parity):
        if bit not in (0, 1):
            raise strand.fault("invalid", f"a phase's parity is 0 or 1, not {bit}", int(lanes[0]))
        found = strand.group.mbarrier(strand, owner, each, strand.lanes.blocks[0], int(lanes[0]))
        if not found.passed(bit):
            yield Wait(partial(found.passed, bit), found.describe)
        while found.landed:
            strand.shared.land(found.landed.pop())
        if strand.races:
            strand.races.acquire(strand, lanes, found.clock)


def _arrive(strand: Strand, owner: Ring | MBarriers, index: Any, expect_bytes: Any, block: Any) -> None:
    # Those that announce bytes go first, or the others could end the phase before it expects any.
    for (each, nbytes, rank), lanes in strand.distinct(index, expect_bytes, block)[::-1]:
        found = strand.group.mbarrier(strand, owner, each, rank, int(lanes[0]))
        if strand.races and rank not in strand.lanes.blocks:
            strand.races.signal(strand, lanes, rank, owner.name)
        found.arrive(strand, lanes, nbytes)


def mbarrier_arrive(statement: s.MBarrierArrive, launch: SimulatedLaunch) -> Step:
    own = statement.rank is None
    arguments = vectorize(
        statement.index, statement.expect_bytes, lift(0) if statement.rank is None else statement.rank
    )

    def step(strand: Strand) -> None:
        index, expect_bytes, rank = arguments(strand.values)
        _arrive(strand, statement.barriers, index, expect_bytes, strand.lanes.blocks[0] if own else rank)

    return step


def mbarrier_wait(statement: s.MBarrierWait, launch: SimulatedLaunch) -> Step:
    arguments = vectorize(statement.index, statement.parity)
    return lambda strand: _wait(strand, statement.barriers, *arguments(strand.values))


def _advance(strand: Strand, ring: Ring, cursor: str, by: Any = 1) -> tuple[Any, Any]:
    """Moves the active threads' cursor on. Gives the slot where it was, and the parity of its wraps."""
    counts = strand.cursors.get((ring.name, cursor))
    if counts is None:
        counts = strand.cursors[ring.name, cursor] = np.zeros(strand.size, np.int64)
    count = collapse(counts[strand.on])
    wraps, slot = divmod(count if type(count) is int else counts, ring.stages)
    counts[strand.on] += np.broadcast_to(by, counts.shape)[strand.on]
    return slot, wraps & 1


def _slot_key(ring: Ring) -> str:
    return f"the slot of {ring.name}"  # no variable's name has a space


def produced_slot(strand: Strand, ring: Ring, lane: int) -> int:
    return at_lane(strand.values[_slot_key(ring)], lane)


def produce(statement: s.Produce, body: Step) -> Step:
    ring, expect_bytes = statement.ring, vectorize(statement.expect_bytes)

    def step(strand: Strand) -> Iterator[Wait]:
        slot, wraps = _advance(strand, ring, "produce")
        yield from _wait(strand, ring, ring.stages + slot, wraps ^ ring.producer_phase)
        strand.values[statement.slot.name] = strand.values[_slot_key(ring)] = slot
        yield from body(strand) or ()
        del strand.values[_slot_key(ring)]
        _arrive(strand, ring, slot, expect_bytes(strand.values)[0], strand.lanes.blocks[0])

    return step


def acquire(statement: s.Acquire, launch: SimulatedLaunch) -> Step:
    def step(strand: Strand) -> Iterator[Wait]:
        slot, wraps = _advance(strand, statement.ring, "acquire")
        strand.values[statement.slot.name] = slot
        return _wait(strand, statement.ring, slot, wraps ^ statement.ring.consumer_phase)

    return step


def release(statement: s.Release, launch: SimulatedLaunch) -> Step:
    ring = statement.ring

    def step(strand: Strand) -> None:
        _sync_warps(strand, "a ring's release")
        slot, _ = _advance(strand, ring, "release")
        saved = strand.save()
        strand.narrow(strand.lanes.thread & (WARP - 1) == 0)
        for block in range(launch.program.cluster) if ring.cluster_wide else strand.lanes.blocks:
            _arrive(strand, ring, ring.stages + slot, 0, block)
        strand.restore(saved)

    return step


def skip(statement: s.Skip) -> Step:
    count = vectorize(statement.count)

    def step(strand: Strand) -> None:
        for cursor in ("acquire", "release"):
            _advance(strand, statement.ring, cursor, *count(strand.values))

    return step
