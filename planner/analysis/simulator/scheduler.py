"""Runs the strands of some blocks until all have finished or none can move.

The order is unkind on purpose. A strand runs as far ahead as it can; a TMA load or a send completes only
when no strand can move; and a wgmma or TMA store completes only when nothing else at all can happen.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tileproof.planner.analysis.simulator.barriers import MBarrier, Meeting
from tileproof.planner.analysis.simulator.faults import SimulationFault, ThreadId, at_loops
from tileproof.planner.analysis.simulator.formats import Array
from tileproof.planner.analysis.simulator.shared import SharedMemory
from tileproof.planner.analysis.simulator.strand import Strand, Wait
from tileproof.planner.analysis.simulator.trades import Pool
from tileproof.planner.ir.memory import MBARRIER_BYTES, MBarriers, Ring
from tileproof.planner.ir.program import WARP, WARPGROUP
from tileproof.planner.ir.statements import AnyStatement

if TYPE_CHECKING:
    from tileproof.planner.analysis.simulator.launch import SimulatedLaunch

_START = Wait(lambda: True)
_WAITERS_SHOWN = 8
_WARPS = WARPGROUP // WARP


class Group:
    """Blocks that run together: one cluster, or a batch of blocks that do not communicate.

    `blocks` has a row of (x, y, z) for each. `trips` are the trips of the tile loops to run, or None for all.
    """

    def __init__(self, launch: SimulatedLaunch, blocks: Array, trips: Sequence[int] | None = None) -> None:
        self.launch, self.blocks, self.trips = launch, blocks, trips
        self.shared, self.races = SharedMemory(launch.program, len(blocks)), launch.races
        self.meetings: dict[Any, Meeting] = {}
        self.pools: defaultdict[int, Pool] = defaultdict(Pool)
        self.transfers: deque[Callable[[], bool]] = deque()
        """TMA loads and sends in flight. Each completes when called, and says whether that ended a phase."""
        self.unfinished = False
        """Something was read that the sample left unwritten, so later writes are not results."""
        self._mbarriers: dict[tuple[int, int], MBarrier] = {}
        self._collectives: defaultdict[tuple[int, int], list[AnyStatement]] = defaultdict(list)
        self._running: dict[Strand, tuple[Iterator[Wait], Wait]] = {}

    def thread_id(self, actor: int) -> ThreadId:
        return self.launch.thread_id(self.blocks, actor)

    def mbarrier(
        self, strand: Strand, owner: Ring | MBarriers, index: int, block: int, lane: int
    ) -> MBarrier:
        count = 2 * owner.stages if isinstance(owner, Ring) else owner.count
        if not 0 <= index < count or not 0 <= block < len(self.blocks):
            text = f"there is no mbarrier {owner.name}[{index}] in a block of rank {block}"
            raise strand.fault("out_of_bounds", text, lane, owner.name, (index,))
        if block not in strand.lanes.blocks and not any(block in each.lanes.blocks for each in self._running):
            text = f"{owner.name} is signalled in the block of rank {block}, which may already have exited"
            raise strand.fault("race", text, lane, owner.name, (index,))
        key = block, owner.offset + index * MBARRIER_BYTES
        if key not in self._mbarriers:
            if isinstance(owner, MBarriers):
                name, arrivals = f"{owner.name}[{index}]", owner.arrivals
            elif index < owner.stages:
                name, arrivals = f"{owner.name}.full[{index}]", owner.full_arrivals
            else:
                name, arrivals = f"{owner.name}.empty[{index - owner.stages}]", owner.empty_arrivals
            self._mbarriers[key] = MBarrier(name, arrivals)
        return self._mbarriers[key]

    def note_collective(self, strand: Strand, statement: AnyStatement) -> None:
        """These warps run an instruction that the others of their warpgroups must run too."""
        for lane in strand.active[::WARP].tolist():
            self._collectives[int(strand.lanes.block[lane]), int(strand.lanes.thread[lane]) // WARP].append(
                statement
            )

    def _check_collectives(self) -> None:
        for (block, warp), run in self._collectives.items():
            mates = range(warp - warp % _WARPS, warp - warp % _WARPS + _WARPS)
            if any(self._collectives.get((block, mate)) != run for mate in mates):
                text = f"warp {warp} runs a wgmma or a setmaxnreg without all 128 threads of its warpgroup"
                raise self.launch.fault("divergence", text)

    def run(self) -> None:
        if self.races:
            self.races.start(self)
        for lanes in self.launch.lanes(len(self.blocks)):
            strand = Strand(self, lanes)
            self._running[strand] = self.launch.body(strand), _START
        while self._running:
            strand = self._next()
            coroutine, _ = self._running.pop(strand)  # it goes to the back of the queue
            wait = next(coroutine, None)
            if wait is not None:
                self._running[strand] = coroutine, wait
            elif strand.stores.flying:
                text = "a thread exits without waiting for its TMA store, which may still be reading"
                raise strand.fault("race", text, int(strand.stores.flying[0][0][0]))
            elif strand.wgmmas.open or any(strand.wgmmas.committed):
                raise strand.fault("race", "a warpgroup exits without waiting for its wgmma")
        self._check_collectives()
        if self.races:
            self.races.finish()

    def _next(self) -> Strand:
        while True:
            for strand, (_, wait) in self._running.items():
                if wait.ready is not None and wait.ready():
                    return strand
            if not self.transfers:
                break
            while self.transfers and not self.transfers.popleft()():
                pass
        for strand, (_, wait) in self._running.items():
            if wait.ready is None:
                return strand
        raise self._deadlock()

    def _deadlock(self) -> SimulationFault:
        stuck = sorted(self._running, key=lambda strand: int(strand.lanes.actor[0]))
        waiters: dict[tuple[Any, ...], list[int]] = {}
        threads = []
        for strand in stuck:
            lane = int(strand.active[0])
            threads.append(self.thread_id(int(strand.lanes.actor[lane])))
            awaited = self._running[strand][1].describe() + at_loops(strand.loop_values(lane))
            warps = sorted(set((strand.lanes.thread[strand.on] // WARP).tolist()))
            waiters.setdefault((threads[-1].block, strand.role, awaited), []).extend(warps)
        lines = [
            f"warps {warps}{f' ({role})' if role else ''} of block {block} wait for {awaited}"
            for (block, role, awaited), warps in waiters.items()
        ]
        message = "; ".join(lines[:_WAITERS_SHOWN]) + ("; and more" if len(lines) > _WAITERS_SHOWN else "")
        loops = stuck[0].loop_values(int(stuck[0].active[0]))
        return SimulationFault("deadlock", message, self.launch.program.name, threads, loops=loops)
