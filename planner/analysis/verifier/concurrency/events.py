"""The events whose order matters. Each has a bit, so that what a thread has seen finish is one integer.

An event stands for its latest occurrence. That loses nothing: the same threads made the earlier ones, so
whoever is ordered after the latest is ordered after them all.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from tileproof.constraints.errors import Undecided
from tileproof.planner.analysis.verifier.accesses import Access
from tileproof.planner.analysis.verifier.concurrency.agents import Agent
from tileproof.planner.analysis.verifier.concurrency.footprints import Footprint, Pattern
from tileproof.planner.analysis.verifier.work import spend
from tileproof.planner.ir.program import WARP

_MOST_BYTES_KEPT = 200_000_000


@dataclass(eq=False)
class Record:
    """One agent's access to certain bytes of one block's shared memory."""

    agent: int
    rank: int
    footprint: Footprint
    bit: int
    fenced: int
    """For an ordinary access, the bit of a second event: the proxy fence that follows it."""
    self_clash: int | None
    rivals: int = 0
    """The events that must be over before it: those on the same bytes, of which one is a write."""
    sources: int = 0
    """For a read, the rivals that surely write."""
    examined: int = 0
    across_threads: int = 0
    across_warps: int = 0
    """Of the `examined` rivals, those that reach one of its bytes from another thread, or another warp."""
    unwritten: dict[int, int] = field(default_factory=dict)

    @property
    def access(self) -> Access:
        return self.footprint.pattern.access

    @property
    def reads(self) -> bool:
        return not self.access.writes or self.access.kind == "atomic"

    @property
    def in_async_proxy(self) -> bool:
        return self.access.kind in ("tma", "wgmma")


def each_bit(mask: int) -> Iterator[int]:
    while mask:
        yield mask & -mask
        mask &= mask - 1


class Events:
    def __init__(self, agents: list[Agent], ranks: int) -> None:
        self._agents, self._next = agents, 1
        self._marks: dict[Hashable, int] = {}
        self._records: dict[Hashable, Record | None] = {}
        self._alike: dict[Hashable, Record] = {}
        self._footprints: dict[Hashable, Footprint] = {}
        self._writes: list[list[Record]] = [[] for _ in range(ranks)]
        self._reads: list[list[Record]] = [[] for _ in range(ranks)]
        self.by_bit: dict[int, Record] = {}
        self.ordinary_writes, self.ordinary_reads = 0, [0] * len(agents)
        self._kept = 0
        self.must_finish = [0] * ranks
        """What has to be over before a block exits, as its shared memory then goes to another."""

    def keep(self, nbytes: int) -> None:
        """Counts memory that is held for as long as these events are."""
        self._kept += nbytes
        if self._kept > _MOST_BYTES_KEPT:
            raise Undecided("its accesses and states take too much memory to follow")

    def mark(self, *key: Hashable) -> int:
        """The bit of an event that is not an access."""
        if key not in self._marks:
            self._marks[key] = self._new_bit()
        return self._marks[key]

    def record(self, pattern: Pattern, parameters: tuple[int, ...], agent: int, rank: int) -> Record | None:
        """None where the agent touches nothing."""
        key = (pattern, parameters, agent, rank)
        if key not in self._records:
            threads = self._agents[agent].threads
            part = (pattern, parameters, threads.tobytes())
            if part not in self._footprints:
                whole = pattern.footprint(parameters)
                self._footprints[part] = whole.of(threads)
                self.keep(1000 + whole.nbytes * len(threads) // pattern.launch.program.threads)
            footprint = self._footprints[part]
            same = (pattern, agent, rank, footprint.starts.tobytes(), footprint.runs.tobytes())
            if len(footprint.starts) and same not in self._alike:
                self._alike[same] = self._add(footprint, agent, rank)
            self._records[key] = self._alike.get(same)
        return self._records[key]

    def examine(self, record: Record, rivals: int) -> None:
        for bit in each_bit(rivals & ~record.examined):
            other = self.by_bit[bit].footprint
            self.keep(sum(each.list_owners() for each in (record.footprint, other)))
            if record.footprint.crossing(other, 1) is not None:
                record.across_threads |= bit
                record.across_warps |= bit if record.footprint.crossing(other, WARP) is not None else 0
        record.examined |= rivals

    def unwritten_bytes(self, read: Record, written: int) -> int:
        written &= read.sources
        if written not in read.unwritten:
            left = read.footprint.mask
            for bit in each_bit(written):
                spend(2 + left.bit_length() / 20_000)
                left &= ~self.by_bit[bit].footprint.mask
            read.unwritten[written] = left
        return read.unwritten[written]

    def _new_bit(self) -> int:
        self._next <<= 1
        return self._next >> 1

    def _add(self, footprint: Footprint, agent: int, rank: int) -> Record:
        record = Record(agent, rank, footprint, self._new_bit(), 0, footprint.self_clash())
        self.keep(footprint.nbytes + footprint.mask.bit_length() // 8 + record.bit.bit_length())
        earlier_records = len(self._writes[rank]) + len(self._reads[rank])
        spend(
            50 + len(footprint.starts) / 10 + earlier_records * (0.2 + footprint.mask.bit_length() / 100_000)
        )
        self.by_bit[record.bit] = record
        writes = record.access.writes
        if record.in_async_proxy or record.access.kind == "send":
            self.must_finish[rank] |= record.bit
        if not record.in_async_proxy:
            record.fenced = self._new_bit()  # the next bit, so that a shift maps accesses to their fences
            self.by_bit[record.fenced] = record
            if writes:
                self.ordinary_writes |= record.bit
            else:
                self.ordinary_reads[agent] |= record.bit
        (self._writes if writes else self._reads)[rank].append(record)
        for other in (*self._writes[rank], *(self._reads[rank] if writes else ())):
            if (
                footprint.mask & other.footprint.mask
                and not record.access.kind == other.access.kind == "atomic"
            ):
                for later, earlier in ((record, other), (other, record)):
                    later.rivals |= earlier.bit | (earlier.fenced if later.in_async_proxy else 0)
                    later.sources |= earlier.bit if later.reads and earlier.footprint.pattern.certain else 0
        return record
