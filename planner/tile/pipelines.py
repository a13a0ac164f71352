"""Pipelines, which keep copies ahead of the products that read them.

There are two kinds behind one interface: a ring that producer warps fill by TMA, and a multistage pipeline
in which every warp copies between block barriers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Generic

from tileproof.constraints.expr import Expr, ExprLike, all_of, implies, lift, maximum, minimum, select, total
from tileproof.constraints.rule import Part, Rule
from tileproof.planner.ir.memory import MBARRIER_BYTES
from tileproof.planner.ir.program import WARP, WARPGROUP
from tileproof.planner.tile.copies import Copy
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.prefetch import Prefetch
from tileproof.planner.tile.program import TilePart
from tileproof.planner.tile.roles import CONSUMER_BARRIER, STAGING_BARRIER
from tileproof.planner.tile.schedulers import Scheduler, W
from tileproof.planner.tile.turns import Turns

_MOST_PENDING = 63  # groups that a cp.async wait can count


@dataclass(frozen=True, eq=False)
class Stream:
    """Copies that fill a slot together: on every step, or `once` for a work tile that has steps."""

    name: str
    copies: Sequence[Copy]
    once: bool = False
    stages: Expr | None = None
    """By default, the slots of the first copy's tile."""

    @property
    def slots(self) -> Expr:
        return lift(self.copies[0].tile.slots if self.stages is None else self.stages)

    @property
    def made(self) -> list[Copy]:
        return [copy for copy in self.copies if known(copy.when)]


@dataclass(eq=False)
class Pipeline(TilePart):
    """Create it after the shared tiles. A step acquires the streams in the order given."""

    streams: Sequence[Stream]
    prefetch: Prefetch | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.has_ring = self.t.roles.producer_warps > 0
        self.stepped = [stream for stream in self.streams if not stream.once]
        self.stages = self.stepped[0].slots
        slots = total(stream.slots for stream in self.streams)
        nbytes = select(self.has_ring, slots * (2 * MBARRIER_BYTES), 0)
        part = Part("barriers", nbytes, f"{{}} slots x 2 x {MBARRIER_BYTES} B", (slots,))
        self.t.shared = self.t.shared.then("barriers", part, MBARRIER_BYTES)
        self.offset = self.t.shared.regions[-1].offset

    def rules(self) -> Iterator[Rule]:
        copies = [copy for stream in self.streams for copy in stream.copies]
        yield Rule(
            "producer_issues_tma",
            "lowering",
            "With producer warps, every operand is loaded by TMA. Without them, none is.",
            all_of(*(implies(copy.when, (copy.path == "tma") == self.has_ring) for copy in copies)),
        )

    def work(self) -> Work:
        streams = lift(len(self.stepped))
        # No legal schedule has more. With this the solver can bound the waits before it has chosen the stages.
        largest = total(select(copy.when, copy.tile.nbytes, 0) for copy in self.stepped[0].copies)
        stages = minimum(
            self.stages, maximum(self.t.target.limits.shared_per_block // maximum(largest, 1), 1)
        )
        own = Work(stages=stages, streams=streams, barriers=select(self.has_ring, 0, streams))
        return sum((copy.step_work() for stream in self.stepped for copy in stream.copies), own)

    def consumers(self, scheduler: Scheduler[W]) -> AbstractContextManager["Feed[W]"]:
        """Writes the producers, if there are any, and enters the warps that compute."""
        ring = PingPongFeed if known(self.t.roles.own_tiles) else RingFeed
        return (ring if known(self.has_ring) else MultistageFeed)(self, scheduler).consumers()


class Feed(ABC, Generic[W]):
    """A pipeline as the warps that compute see it."""

    def __init__(self, pipeline: Pipeline, scheduler: Scheduler[W]) -> None:
        self.pipeline, self.scheduler, self.k = pipeline, scheduler, pipeline.k

    @abstractmethod
    def consumers(self) -> AbstractContextManager["Feed[W]"]: ...

    @abstractmethod
    def each_tile(self) -> AbstractContextManager[W]: ...

    @abstractmethod
    def acquire(self, stream: Stream, step: ExprLike = 0) -> Expr:
        """Waits for the stream's next slot, and gives it."""

    def acquire_early(self, stream: Stream, step: Expr) -> tuple[Expr, Callable[[], None]]:
        """The slot, and what remains of `acquire`: the caller runs that once it has begun to read."""
        return self.acquire(stream, step), lambda: None

    @abstractmethod
    def release(self, stream: Stream) -> None:
        """Gives back its oldest slot."""

    @abstractmethod
    def barrier(self) -> None:
        """Among all the warps that compute."""

    @abstractmethod
    def drain(self) -> None:
        """Waits until the tiles' bytes are free for something else."""

    def start_steps(self) -> None:
        """Call it just before a tile's first step."""

    def end_steps(self) -> None:
        """Call it once the last step's products are issued."""


class RingFeed(Feed[W]):
    @contextmanager
    def consumers(self) -> Iterator[Feed[W]]:
        k, t, offset = self.k, self.pipeline.t, int(self.pipeline.offset)
        self.warps, self.rings = int(t.roles.consumer_warps), {}
        for stream in self.pipeline.streams:
            buffers = [copy.tile.buffer for copy in stream.made]
            self.rings[stream] = k.ring(
                t.unique(f"{stream.name}_ring"),
                buffers,
                consumer_warps=int(t.roles.tile_warps),
                cluster_wide=int(t.cluster) > 1,
                offset=offset,
            )
            offset += self.rings[stream].nbytes
        if self.pipeline.prefetch:
            self.pipeline.prefetch.first_steps()
        with k.role(
            "producer", self.warps, int(t.roles.producer_warps), int(t.roles.producer_registers) or None
        ):
            # Each ring has its own thread, so that no load waits for a slot of another ring.
            for warp, stream in enumerate(self.pipeline.streams, self.warps):
                with k.when(k.thread == warp * WARP):
                    self._produce(stream)
        with k.role("consumer", 0, self.warps, int(t.roles.consumer_registers) or None):
            yield self

    def _produce(self, stream: Stream) -> None:
        k, ring = self.k, self.rings[stream]
        with (
            self.scheduler.each_tile() as tile,
            k.loop("step", minimum(tile.steps, 1) if stream.once else tile.steps) as step,
        ):
            windows = {copy: copy.window(tile, step) for copy in stream.made}
            with k.produce(ring, sum(int(copy.tile.buffer.shape[1]) for copy in windows)) as slot:
                for copy, window in windows.items():
                    copy.by_tma(slot, window, ring)
            if self.pipeline.prefetch:
                self.pipeline.prefetch.ahead_of(tile, step)
        if ring.cluster_wide:
            # A cluster barrier would do as well, but on an H100 it adds 0.7 us to every launch.
            k.comment("Wait for every slot once more: no block may leave while another still signals it.")
            with k.loop("last", ring.stages), k.produce(ring):
                pass

    def each_tile(self) -> AbstractContextManager[W]:
        return self.scheduler.each_tile()

    def acquire(self, stream: Stream, step: ExprLike = 0) -> Expr:
        return self.k.acquire(self.rings[stream], f"{stream.name}_slot")

    def release(self, stream: Stream) -> None:
        if not all(known(copy.tile.read_by_wgmma) for copy in stream.made):
            self.k.comment("Without this fence, TMA can refill the slot while a read of it is still queued.")
            self.k.proxy_fence()
        self.k.release(self.rings[stream])

    def barrier(self) -> None:
        self.k.barrier(CONSUMER_BARRIER, self.warps * WARP)

    def drain(self) -> None:
        """Nothing can: the producers run ahead into the next tile. A rule keeps these bytes apart."""


class PingPongFeed(RingFeed[W]):
    """Warpgroups take the block's tiles in turn from one ring, so that one multiplies while another stores.

    A wait on a slot tells only two phases apart. So a warpgroup starts when the one before has all its slots.
    """

    @contextmanager
    def each_tile(self) -> Iterator[W]:
        k, scheduler, count = self.k, self.scheduler, self.warps * WARP // WARPGROUP
        self.turns = Turns(k, count, STAGING_BARRIER + count)
        with scheduler.each_tile() as tile:
            is_mine = scheduler.round % count == self.turns.mine
            with k.when(~is_mine):
                for ring in self.rings.values():
                    k.skip(ring, tile.steps)
            with k.when(is_mine):
                yield tile

    def start_steps(self) -> None:
        self.turns.wait(self.scheduler.round > 0)

    def end_steps(self) -> None:
        self.turns.pass_on(self.scheduler.has_next)


class MultistageFeed(Feed[W]):
    """Each acquisition starts the copy into the slot that the one before it has finished with.

    So with two streams, even a single stage overlaps copies with arithmetic. Every start commits a group,
    even an empty one past the last step, which keeps the waits uniform.
    """

    @contextmanager
    def consumers(self) -> Iterator[Feed[W]]:
        self.stepped, self.stages = self.pipeline.stepped, int(self.pipeline.stages)
        self.slots = self.stages * len(self.stepped)
        copies = [copy for stream in self.pipeline.streams for copy in stream.made]
        self.asynchronous = any(known(copy.path) == "async" for copy in copies)
        self.fences = any(known(copy.tile.read_by_wgmma) for copy in copies)
        yield self

    @contextmanager
    def each_tile(self) -> Iterator[W]:
        with self.scheduler.each_tile() as self.tile:
            for stream in self.pipeline.streams:
                if stream.once:
                    with self.k.when(self.tile.steps > 0):
                        self._copy(stream, lift(0))
            with self.k.loop("step", self.stages - 1) as step:
                for stream in self.stepped:
                    self._start(stream, step)
            for stream in self.stepped[:-1]:
                self._start(stream, lift(self.stages - 1))
            yield self.tile
            if known(self.scheduler.persistent):
                self.k.barrier()

    def acquire(self, stream: Stream, step: ExprLike = 0) -> Expr:
        slot, refill = self.acquire_early(stream, lift(step))
        refill()
        return slot

    def acquire_early(self, stream: Stream, step: Expr) -> tuple[Expr, Callable[[], None]]:
        k = self.k
        if self.slots == 1:
            k.barrier()
            if not stream.once:
                self._start(stream, step)
        self._await(max(self.slots - 2, 0))
        if stream.once or self.slots == 1:
            return lift(0), lambda: None

        def refill() -> None:
            k.comment("The last barrier showed that every warp is done with the slot that is refilled here.")
            turn = self.stepped.index(stream)
            self._start(self.stepped[turn - 1], k.let("next_step", step + (self.stages - (turn == 0))))

        return k.let("slot", step % self.stages), refill

    def release(self, stream: Stream) -> None:
        """The next acquisition's barrier does it."""

    def barrier(self) -> None:
        self.k.barrier()

    def drain(self) -> None:
        self._await(0)

    def _start(self, stream: Stream, step: Expr) -> None:
        with self.k.when(step < self.tile.steps):
            self._copy(stream, step)
        if self.asynchronous:
            self.k.async_commit()

    def _copy(self, stream: Stream, step: Expr) -> None:
        slot = self.k.let("fill_slot", step % stream.slots)
        # Asynchronous copies go first, to be under way while plain loads wait.
        for copy in sorted(stream.made, key=lambda copy: known(copy.path) == "sync"):
            copy.by_threads(slot, copy.window(self.tile, step))

    def _await(self, pending: int) -> None:
        if self.asynchronous:
            self.k.async_wait(min(pending, _MOST_PENDING))
        if self.fences:
            self.k.proxy_fence()
        self.k.barrier()
