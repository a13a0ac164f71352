"""Estimates about a program without running it: its cost, and the parts of tensors that its blocks reach.

They only steer the choice of a sample. What a sample has really finished is tracked as it runs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileproof.constraints.expr import Expr, variables
from tileproof.constraints.vectorized import vectorize
from tileproof.planner.analysis.simulator.formats import Array
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.memory import Tensor
from tileproof.planner.ir.program import BLOCK_AXES, THREAD_AXES, WARP, WARPGROUP, Program, all_statements
from tileproof.targets.dtypes import itemsize

# Rough costs of simulating a statement, in microseconds: (for each strand, for each thread).
_COSTS: dict[type[s.Statement], tuple[float, float]] = {
    s.Comment: (0, 0),
    s.Let: (3, 0.002),
    s.Assign: (6, 0.004),
    s.Load: (20, 0.03),
    s.Store: (20, 0.03),
    s.Send: (40, 0.06),
    s.AsyncCopy: (40, 0.06),
    s.LoadMatrix: (15, 0.03),
    s.Mma: (15, 0.05),
    s.Wgmma: (60, 0.4),
    s.TmaLoad: (50, 0),
    s.TmaStore: (200, 0),
}
_OTHER_COST = (5, 0.002)


def uses_wgmma(statement: s.AnyStatement) -> bool:
    effects = statement.effects
    return effects.body is None and any(each.threads == WARPGROUP for each in effects.collectives)


def is_elementwise(program: Program) -> bool:
    """Its threads never exchange data, and each result follows from its own thread's loads alone."""
    return not program.shared and not any(
        each.effects.syncs or each.effects.collectives or isinstance(each, s.Role | s.Index | s.Atomic)
        for each in all_statements(program.body)
    )


def batch_size(program: Program) -> int:
    """How many clusters move in lockstep: enough to hide Python's overhead, few enough to stay in cache."""
    if program.cluster > 1 or program.rings or program.mbarriers:
        return 1
    if any(
        uses_wgmma(each) or each.effects.feature in ("tma", "cluster")
        for each in all_statements(program.body)
    ):
        return 1
    return max(8192 // program.threads, 1)


@dataclass(frozen=True)
class _GlobalAccess:
    tensor: Tensor
    coords: tuple[Expr, ...]
    extent: tuple[int, ...]
    writes: bool


def _global_access(statement: s.AnyStatement) -> _GlobalAccess | None:
    for use in statement.effects.memory:
        if isinstance(tensor := use.address.buffer, Tensor):
            extent = (*[1] * (len(tensor.shape) - 1), use.nbytes // itemsize(tensor.dtype))
            return _GlobalAccess(
                tensor, use.address.coords, use.tensor_map.reach if use.tensor_map else extent, use.writes
            )
    return None


def tile_loops(program: Program) -> list[s.For]:
    """The loops in which a persistent block takes one tile after another, if trips can safely be left out.

    That needs trips to share nothing but rings, whose cursors do not depend on the loop's variable.
    """
    loops: list[s.For] = []
    axes = {name: {name} for name in (*BLOCK_AXES, *THREAD_AXES)}

    def depends(*exprs: Expr) -> set[str]:
        return set().union(*(axes.get(name, ()) for name in variables(*exprs)))

    def independent(body: Sequence[s.AnyStatement]) -> bool:
        for each in body:
            if isinstance(each, s.Let):
                axes[each.var.name] = depends(each.value)
            if isinstance(each, s.For):
                used = depends(each.start, each.stop, each.step)
                if not depends(each.start) or used & set(THREAD_AXES):
                    return False
                loops.append(each)
                continue
            carries = isinstance(each, s.Declare | s.Index | s.Acquire | s.Produce) or _global_access(each)
            if carries or not independent(each.effects.body or ()):
                return False
        return True

    takes_turns = any(isinstance(each, s.Skip) for each in all_statements(program.body))
    if program.mbarriers or takes_turns or not independent(program.body):
        return []
    return loops if len({tuple(map(id, (each.start, each.stop, each.step))) for each in loops}) == 1 else []


@dataclass(frozen=True)
class Boxes:
    """A box of a tensor for each of several blocks: `low` and `high` (included) are shaped (axes, blocks)."""

    low: Array
    high: Array


@dataclass(frozen=True)
class Survey:
    program: Program
    sizes: Mapping[str, int]
    tile_loops: Collection[s.For] = ()

    def _visit(
        self, blocks: Array, trips: Array | None, threads: Array, progress: float
    ) -> Iterator[tuple[s.AnyStatement, dict[str, Any], Any, int]]:
        """Each statement once, ignoring conditions, with loops `progress` of the way through their trips.

        Gives the variables, shaped (threads, blocks), how often it runs, and how many threads run it.
        """
        x, y, _ = self.program.block
        thread = threads[:, None]
        values: dict[str, Any] = {**self.sizes, **dict(zip(BLOCK_AXES, blocks.T[:, None], strict=True))}
        values.update(zip(THREAD_AXES, (thread % x, thread // x % y, thread // (x * y)), strict=True))

        def visit(body: Sequence[s.AnyStatement], times: Any, width: int) -> Iterator[Any]:
            for each in body:
                yield each, values, times, width
                inner = times
                if isinstance(each, s.Let):
                    (values[each.var.name],) = vectorize(each.value)(values)
                elif isinstance(each, s.For):
                    start, stop, step = vectorize(each.start, each.stop, each.step)(values)
                    count = np.maximum(-((start - stop) // step), 0)
                    trip = (np.maximum(count - 1, 0) * progress).astype(np.int64)
                    if trips is not None and each in self.tile_loops:
                        count, trip = 1, trips
                    values[each.var.name], inner = start + trip * step, times * count
                elif isinstance(var := each.effects.binds, Expr):  # a slot, or a value that is not known yet
                    values[var.name] = min(max(var.lo, 0), var.hi)
                inside = each.warps * WARP if isinstance(each, s.Role) else width
                yield from visit(each.effects.body or (), inner, inside)

        return visit(self.program.body, 1.0, self.program.threads)

    def trip_counts(self, blocks: Array) -> Array:
        """Of the tile loops, in each block."""
        for each, values, _, _ in self._visit(blocks, None, np.array([0]), 0):
            if isinstance(each, s.For) and each in self.tile_loops:
                start, stop, step = vectorize(each.start, each.stop, each.step)(values)
                return np.broadcast_to(np.maximum(-((start - stop) // step), 0), (1, len(blocks))).ravel()
        return np.ones(len(blocks), np.int64)

    def seconds(self, blocks: Array, trips: Array | None, batch: int) -> float:
        """The mean time to simulate one of these blocks, or one of its `trips`, in batches of `batch`."""
        total = 0.0
        for each, _, times, width in self._visit(blocks, trips, np.array([0]), 0.5):
            fixed, per_thread = _COSTS.get(type(each), _OTHER_COST)
            strands = 2 if batch > 1 else -(-width // WARPGROUP)
            total += float(np.mean(times)) * (fixed * strands / batch + per_thread * width)
        return total / 1e6

    def region(
        self, tensor: str, writes: bool, blocks: Array, trips: Array | None, threads: Sequence[int]
    ) -> Boxes | None:
        """The box around what `threads` read or write at the first and last trips of their loops."""
        found: Boxes | None = None
        shape = (len(threads), len(blocks))
        for progress in (0, 1):
            for each, values, _, _ in self._visit(blocks, trips, np.array(threads), progress):
                access = _global_access(each)
                if access is None or access.tensor.name != tensor or access.writes != writes:
                    continue
                coords = np.stack([np.broadcast_to(c, shape) for c in vectorize(*access.coords)(values)])
                low, high = coords.min(axis=1), coords.max(axis=1) + np.array(access.extent)[:, None] - 1
                if found is not None:
                    low, high = np.minimum(low, found.low), np.maximum(high, found.high)
                found = Boxes(low, high)
        return found
