"""Loads, stores, sends and cp.async."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tileproof.constraints.expr import TRUE, Expr
from tileproof.constraints.vectorized import vectorize
from tileproof.planner.analysis.simulator.addressing import GlobalSite, SharedSite
from tileproof.planner.analysis.simulator.formats import UNITS, Array
from tileproof.planner.analysis.simulator.registers import RegisterSite
from tileproof.planner.analysis.simulator.shared import SharedAccess
from tileproof.planner.analysis.simulator.strand import Step, Strand
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.memory import SharedBuffer

if TYPE_CHECKING:
    from tileproof.planner.analysis.simulator.launch import SimulatedLaunch


def _guarded(guard: Expr, action: Callable[[Strand], None], first: Callable[[Strand], None] | None) -> Step:
    """Runs `action` where the guard holds. If it fails anywhere, all the threads run `first` before that."""
    if guard is TRUE:
        return action
    condition = vectorize(guard)

    def step(strand: Strand) -> None:
        (holds,) = condition(strand.values)
        if first is not None and holds is not True and np.count_nonzero(holds) < strand.size:
            first(strand)
        saved = strand.save()
        if strand.narrow(holds):
            action(strand)
            strand.restore(saved)

    return step


def _unfinished(site: GlobalSite, offsets: Array) -> Array:
    count = site.width // site.memory.itemsize
    marks = site.memory.written_units(site.width).take(site.units(offsets))
    found: Array = marks != np.ones(count, np.bool_).view(marks.dtype)
    return found


def load(statement: s.Load, launch: SimulatedLaunch) -> Step:
    width, target = statement.target.nbytes, RegisterSite.of(statement.target)

    def clear(strand: Strand) -> None:
        target.write(strand, 0)
        if launch.tracks_threads:
            target.mark(strand, False)

    if isinstance(statement.source.buffer, SharedBuffer):
        shared = SharedSite("a load", statement.source, width)

        def from_shared(strand: Strand) -> None:
            access = shared.access(strand)
            if strand.races:
                strand.races.shared_access(strand, access)
            target.write_items(strand, strand.shared.read(strand, access))

        return _guarded(statement.guard, from_shared, clear)

    memory = launch.memory(statement.source.buffer)
    site = GlobalSite("a load", statement.source, width, memory)

    def from_global(strand: Strand) -> None:
        offsets = site.offsets(strand)
        if strand.races:
            strand.races.global_access(strand, "a load", memory, offsets, width // memory.itemsize)
        target.write_items(strand, memory.units(width).take(site.units(offsets)))
        if launch.tracks_threads:
            target.mark(strand, _unfinished(site, offsets) if memory.partial else False)
        elif memory.partial and _unfinished(site, offsets).any():
            strand.group.unfinished = True

    return _guarded(statement.guard, from_global, clear)


def store(statement: s.Store, launch: SimulatedLaunch) -> Step:
    width, source = statement.source.nbytes, RegisterSite.of(statement.source)
    if isinstance(statement.target.buffer, SharedBuffer):
        shared = SharedSite("a store", statement.target, width)

        def to_shared(strand: Strand) -> None:
            access, items = shared.access(strand), source.read_items(strand)
            if strand.races:
                strand.races.shared_access(strand, access, items)
            strand.shared.write(strand, access, items)

        return _guarded(statement.guard, to_shared, None)

    memory = launch.memory(statement.target.buffer)
    site, count = GlobalSite("a store", statement.target, width, memory), width // memory.itemsize
    marks = np.repeat([True, False], count).view(UNITS[count])  # finished, unfinished

    def to_global(strand: Strand) -> None:
        offsets, items = site.offsets(strand), source.read_items(strand)
        if strand.races:
            strand.races.global_access(strand, "a store", memory, offsets, count, items)
        units = site.units(offsets)
        memory.units(width)[units] = items
        unfinished = (
            source.unfinished(strand)[strand.on] if launch.tracks_threads else strand.group.unfinished
        )
        memory.written_units(width)[units] = marks.take(unfinished)

    return _guarded(statement.guard, to_global, None)


def send(statement: s.Send, launch: SimulatedLaunch) -> Step:
    width, source = statement.source.nbytes, RegisterSite.of(statement.source)
    target, signal = (
        SharedSite("a send", statement.target, width),
        vectorize(statement.signal_index, statement.rank),
    )

    def step(strand: Strand) -> None:
        here, items = target.access(strand), source.read_items(strand)
        for (index, rank), lanes in strand.distinct(*signal(strand.values)):
            barrier = strand.group.mbarrier(strand, statement.signal, index, rank, int(lanes[0]))
            which = np.searchsorted(strand.active, lanes)
            away = (rank - strand.lanes.blocks[0]) * strand.shared.stride // width
            access = SharedAccess(here.what, here.buffer, width, here.index[which] + away, lanes)
            clock = strand.races.send(strand, access, items[which], barrier) if strand.races else None
            strand.shared.write(strand, access, items[which], in_flight=True)
            strand.group.transfers.append(partial(barrier.complete, width * len(lanes), access, clock))

    return step


def async_copy(statement: s.AsyncCopy, launch: SimulatedLaunch) -> Step:
    width = statement.nbytes
    memory = launch.memory(statement.source.buffer)
    source = GlobalSite("a cp.async", statement.source, width, memory)
    target, valid_bytes = SharedSite("a cp.async", statement.target, width), vectorize(statement.valid_bytes)
    positions = np.arange(width)

    def fetch(strand: Strand, valid: Array | int) -> Array:
        """The active threads' items, each of which has some valid bytes."""
        whole = (
            not np.count_nonzero(strand.each(valid) != width) if type(valid) is not int else valid == width
        )
        count = width // memory.itemsize if whole else -(-valid // memory.itemsize)
        offsets = source.offsets(strand, count)
        if strand.races:
            strand.races.global_access(strand, "a cp.async", memory, offsets, strand.each(count))
        if whole:
            strand.group.unfinished |= memory.partial and bool(_unfinished(source, offsets).any())
            return memory.units(width).take(source.units(offsets))
        byte, wanted = offsets[:, None] * memory.itemsize + positions, positions < strand.each(valid)[:, None]
        strand.group.unfinished |= (
            memory.partial and not memory.written[byte[wanted] // memory.itemsize].all()
        )
        items: Array = (memory.bytes.take(byte, mode="clip") * wanted).view(UNITS[width]).reshape(-1)
        return items

    def step(strand: Strand) -> None:
        access, (valid,) = target.access(strand), valid_bytes(strand.values)
        if type(valid) is int and valid == width:
            items = fetch(strand, valid)
        else:
            each = strand.each(valid)
            if np.count_nonzero(wrong := each.view(np.uint64) > width):
                text = f"a cp.async of {width} bytes is told to read {each[wrong][0]}"
                raise strand.fault("invalid", text, int(strand.active[wrong.argmax()]))
            items, saved = np.zeros(len(each), UNITS[width]), strand.save()
            if strand.narrow(valid > 0):
                items[each > 0] = fetch(strand, valid)
                strand.restore(saved)
        if strand.races:
            strand.races.shared_access(strand, access, items)
        strand.shared.write(strand, access, items, in_flight=True)
        by = strand.active

        def complete(which: Array | slice, last: bool) -> None:
            landed = SharedAccess(access.what, access.buffer, width, access.index[which], by[which])
            strand.shared.land(landed, last)
            if strand.races:
                strand.races.copy_landed(strand, landed)

        strand.copies.add(by, complete)

    return step


def async_commit(statement: s.AsyncCommit, launch: SimulatedLaunch) -> Step:
    def step(strand: Strand) -> None:
        strand.copies.commits[strand.on] += 1

    return step


def async_wait(statement: s.AsyncWait, launch: SimulatedLaunch) -> Step:
    return lambda strand: strand.copies.finish(strand, statement.pending)
