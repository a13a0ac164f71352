"""Turns statements into steps once, so that running them interprets nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, assert_never

import numpy as np

from tileproof.constraints.vectorized import vectorize
from tileproof.planner.analysis.simulator import atomics, barriers, copies, matrix, registers, tma, trades
from tileproof.planner.analysis.simulator.strand import Memo, Step, Strand, Wait, collapse
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.program import WARP

if TYPE_CHECKING:
    from tileproof.planner.analysis.simulator.launch import SimulatedLaunch


def _steps(body: Sequence[s.AnyStatement], launch: SimulatedLaunch) -> list[Step]:
    return [step for each in body if (step := _step(each, launch)) is not None]


def compile_body(
    body: Sequence[s.AnyStatement], launch: SimulatedLaunch
) -> Callable[[Strand], Iterator[Wait]]:
    steps = _steps(body, launch)

    def run(strand: Strand) -> Iterator[Wait]:
        for step in steps:
            if (waits := step(strand)) is not None:
                yield from waits

    return run


def _let(statement: s.Let, launch: SimulatedLaunch) -> Step:
    name, value = statement.var.name, Memo((statement.value,), lambda strand, found: collapse(found))

    def step(strand: Strand) -> None:
        strand.values[name] = value(strand)

    return step


def _if(statement: s.If, launch: SimulatedLaunch) -> Step:
    condition = Memo((statement.condition,), lambda strand, found: collapse(found))
    body = compile_body(statement.body, launch)

    def step(strand: Strand) -> Iterator[Wait]:
        saved = strand.save()
        if strand.narrow(condition(strand)):
            yield from body(strand)
            strand.restore(saved)

    return step


def _diverging(
    strand: Strand, start: Any, stop: Any, stride: Any, trips: Sequence[int] | None
) -> Iterator[Any]:
    """The values of a loop whose bounds differ between threads, which drop out as they finish."""
    saved = strand.save()
    for trip in itertools.count() if trips is None else trips:
        value = start + trip * stride
        if not strand.narrow(value < stop):
            break
        yield value
    strand.restore(saved)


def _for(statement: s.For, launch: SimulatedLaunch) -> Step:
    name, steps = statement.var.name, _steps(statement.body, launch)
    bounds = vectorize(statement.start, statement.stop, statement.step)
    sampled = statement in launch.tile_loops

    def run(strand: Strand) -> Iterator[Wait]:
        start, stop, stride = map(collapse, bounds(strand.values))
        trips = strand.group.trips if sampled else None
        values: Any
        if trips is not None or np.ndarray in (type(start), type(stop), type(stride)):
            values = _diverging(strand, start, stop, stride, trips)
        else:
            values = range(start, stop, stride)
        strand.loops.append(name)
        for value in values:
            strand.values[name] = value
            for step in steps:
                if (waits := step(strand)) is not None:
                    yield from waits
        strand.loops.pop()

    return run


def _role(statement: s.Role, launch: SimulatedLaunch) -> Step:
    body, first = compile_body(statement.body, launch), statement.first_warp * WARP
    trade = trades.trade(statement, statement.registers, launch) if statement.registers else None

    def step(strand: Strand) -> Iterator[Wait]:
        if first <= strand.lanes.first < first + statement.warps * WARP:  # no strand crosses a role's edge
            outer, strand.role = strand.role, statement.name
            yield from (trade and trade(strand)) or ()
            yield from body(strand)
            strand.role = outer

    return step


def _produce(statement: s.Produce, launch: SimulatedLaunch) -> Step:
    return barriers.produce(statement, compile_body(statement.body, launch))


def _step(statement: s.AnyStatement, launch: SimulatedLaunch) -> Step | None:
    match statement:
        case s.Comment() | s.TmaPrefetch():
            return None
        case s.Let():
            return _let(statement, launch)
        case s.If():
            return _if(statement, launch)
        case s.For():
            return _for(statement, launch)
        case s.Role():
            return _role(statement, launch)
        case s.Declare():
            return registers.declare(statement, launch)
        case s.Assign():
            return registers.assign(statement, launch)
        case s.Load():
            return copies.load(statement, launch)
        case s.Store():
            return copies.store(statement, launch)
        case s.Send():
            return copies.send(statement, launch)
        case s.AsyncCopy():
            return copies.async_copy(statement, launch)
        case s.AsyncCommit():
            return copies.async_commit(statement, launch)
        case s.AsyncWait():
            return copies.async_wait(statement, launch)
        case s.LoadMatrix():
            return matrix.load_matrix(statement, launch)
        case s.StoreMatrix():
            return matrix.store_matrix(statement, launch)
        case s.Mma():
            return matrix.mma(statement, launch)
        case s.Wgmma():
            return matrix.wgmma(statement, launch)
        case s.WgmmaFence():
            return matrix.wgmma_fence(statement, launch)
        case s.WgmmaCommit():
            return matrix.wgmma_commit(statement, launch)
        case s.WgmmaWait():
            return matrix.wgmma_wait(statement, launch)
        case s.TmaLoad():
            return tma.tma_load(statement, launch)
        case s.TmaStore():
            return tma.tma_store(statement, launch)
        case s.TmaStoreCommit():
            return tma.tma_store_commit(statement, launch)
        case s.TmaStoreWait():
            return tma.tma_store_wait(statement, launch)
        case s.ProxyFence():
            return tma.proxy_fence(statement, launch)
        case s.Barrier():
            return barriers.barrier(statement, launch)
        case s.WarpBarrier():
            return barriers.warp_barrier(statement, launch)
        case s.ClusterBarrier():
            return barriers.cluster_barrier(statement, launch)
        case s.MBarrierArrive():
            return barriers.mbarrier_arrive(statement, launch)
        case s.MBarrierWait():
            return barriers.mbarrier_wait(statement, launch)
        case s.Produce():
            return _produce(statement, launch)
        case s.Acquire():
            return barriers.acquire(statement, launch)
        case s.Release():
            return barriers.release(statement, launch)
        case s.Skip():
            return barriers.skip(statement)
        case s.Index():
            return registers.index(statement, launch)
        case s.Atomic():
            return atomics.atomic(statement, launch)
    assert_never(statement)
