"""TMA: boxes of a tensor, to and from swizzled shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tileproof.constraints.expr import lift
from tileproof.constraints.vectorized import vectorize
from tileproof.planner.analysis.simulator.addressing import SharedSite
from tileproof.planner.analysis.simulator.barriers import produced_slot
from tileproof.planner.analysis.simulator.formats import UNITS, Array, encode
from tileproof.planner.analysis.simulator.shared import CHUNK, SharedAccess, swizzled
from tileproof.planner.analysis.simulator.strand import STALL, Step, Strand, Wait, at_lane
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.memory import Address, Ring, TensorMap

if TYPE_CHECKING:
    from tileproof.planner.analysis.simulator.launch import SimulatedLaunch


class _Box:
    def __init__(self, what: str, tensor_map: TensorMap, address: Address, launch: SimulatedLaunch) -> None:
        self.what, self.shape, self.memory = what, tensor_map.box, launch.memory(tensor_map.tensor)
        self.nbytes, self._swizzle, self._steps = tensor_map.nbytes, tensor_map.swizzle, tensor_map.each_step
        self.site = SharedSite(what, address, 1, max(128, 8 * tensor_map.swizzle))
        self._known: dict[int, Array] = {}

    def access(self, strand: Strand, start: int, block: int, lane: int) -> SharedAccess:
        """The box's chunks in their dense order."""
        if start not in self._known:
            byte = swizzled(np.arange(start, start + self.nbytes, CHUNK), self._swizzle)
            self.site.check_extent(strand, start, start, int(byte.max()) + CHUNK, lane)
            self._known[start] = byte // CHUNK
        index = self._known[start] + block * strand.shared.stride // CHUNK
        return SharedAccess(self.what, self.site.buffer, CHUNK, index, lane)

    def overlap(self, strand: Strand, corner: list[int], lane: int) -> tuple[tuple[slice, ...], ...]:
        """The part of the box that is inside the tensor, as slices of the tensor and of the box."""
        name = self.memory.tensor.name
        if any(not -(2**31) <= coord < 2**31 for coord in corner):
            text = f"{self.what} at {name}{corner} has a coordinate past 32 bits"
            raise strand.fault("out_of_bounds", text, lane, name, tuple(corner))
        if corner[-1] * self.memory.itemsize % CHUNK:
            text = f"{self.what} at {name}{corner} does not start a multiple of 16 bytes into its row"
            raise strand.fault("misaligned", text, lane, name, tuple(corner))
        in_tensor, in_box = [], []
        for coord, side, step, extent in zip(corner, self.shape, self._steps, self.memory.shape, strict=True):
            low = max(-(coord // step), 0)
            high = max(min(side, -((coord - extent) // step)), low)
            in_tensor.append(slice(coord + low * step, coord + high * step, step))
            in_box.append(slice(low, high))
        return tuple(in_tensor), tuple(in_box)

    def offsets(self, region: tuple[slice, ...]) -> Array:
        axes = np.ix_(*[np.arange(axis.start, axis.stop, axis.step) for axis in region])
        return np.ravel(sum(axis * stride for axis, stride in zip(axes, self.memory.strides, strict=True)))


def tma_load(statement: s.TmaLoad, launch: SimulatedLaunch) -> Step:
    box = _Box("a TMA load", statement.source, statement.target, launch)
    memory, signal, cluster = box.memory, statement.signal, launch.program.cluster
    mask = lift(0) if statement.multicast is None else statement.multicast
    arguments = vectorize(statement.signal_index, mask, *statement.coords)

    def step(strand: Strand) -> None:
        starts, values, group = box.site.bytes(strand), arguments(strand.values), strand.group
        for lane in strand.active.tolist():
            index, ranks, *corner = (at_lane(value, lane) for value in values)
            if isinstance(signal, Ring):
                index = produced_slot(strand, signal, lane)
            blocks = [strand.lanes.blocks[0]]
            if statement.multicast is not None:
                if not 0 < ranks < 1 << cluster:
                    raise strand.fault(
                        "invalid", f"the multicast mask {ranks:#b} is not of {cluster} ranks", lane
                    )
                blocks = [rank for rank in range(cluster) if ranks >> rank & 1]
            in_tensor, in_box = box.overlap(strand, corner, lane)
            dense = np.zeros(box.shape, memory.elements.dtype)
            dense[in_box] = memory.elements[in_tensor]
            if statement.source.tensor.dtype == "tf32":  # its map has the type that rounds
                dense = encode(dense.view(np.float32), "tf32")
            chunks = dense.reshape(-1).view(UNITS[CHUNK])
            group.unfinished |= memory.partial and not memory.shaped(memory.written)[in_tensor].all()
            if strand.races and strand.races.watches(memory):
                strand.races.global_access(strand, box.what, memory, box.offsets(in_tensor), 1, lane=lane)
            for block in blocks:
                barrier = group.mbarrier(strand, signal, index, block, lane)
                access = box.access(strand, at_lane(starts, lane), block, lane)
                clock = strand.races.tma_write(strand, access, chunks, barrier) if strand.races else None
                strand.shared.write(strand, access, chunks, in_flight=True)
                group.transfers.append(partial(barrier.complete, box.nbytes, access, clock))

    return step


def tma_store(statement: s.TmaStore, launch: SimulatedLaunch) -> Step:
    box = _Box("a TMA store", statement.target, statement.source, launch)
    memory, coords = box.memory, vectorize(*statement.coords)

    def issue(strand: Strand, lane: int, start: int, corner: list[int]) -> None:
        if min(corner) < 0:  # a load may, but a store is clipped only at the far edges
            text = f"a TMA store starts before {memory.tensor.name}, at {corner}"
            raise strand.fault("out_of_bounds", text, lane, memory.tensor.name, tuple(corner))
        in_tensor, in_box = box.overlap(strand, corner, lane)
        whole = box.access(strand, start, strand.lanes.blocks[0], lane)
        inside = np.zeros(box.shape, np.bool_)
        inside[in_box] = True
        used = inside.reshape(len(whole.index), -1)
        # What is clipped need not have been written, so only the elements that leave are checked.
        elements = whole.index[:, None] * used.shape[1] + np.arange(used.shape[1])
        leaving = SharedAccess(box.what, whole.buffer, memory.itemsize, elements[used], lane)
        values = strand.shared.read(strand, leaving)
        held = SharedAccess(box.what, whole.buffer, CHUNK, whole.index[used.any(axis=1)], lane)
        strand.shared.hold(held, 1)
        if strand.races:
            strand.races.tma_read(strand, held)
            strand.races.global_access(strand, box.what, memory, box.offsets(in_tensor), 1, values, lane)
        memory.elements[in_tensor] = values.reshape(inside[in_box].shape)
        memory.shaped(memory.written)[in_tensor] = not strand.group.unfinished

        def complete(which: Array | slice, last: bool) -> None:
            strand.shared.hold(held, -1)
            if strand.races:
                strand.races.tma_read(strand, held)

        strand.stores.add(np.array([lane]), complete)

    def step(strand: Strand) -> None:
        starts, values = box.site.bytes(strand), coords(strand.values)
        for lane in strand.active.tolist():
            issue(strand, lane, at_lane(starts, lane), [at_lane(value, lane) for value in values])

    return step


def tma_store_commit(statement: s.TmaStoreCommit, launch: SimulatedLaunch) -> Step:
    def step(strand: Strand) -> None:
        strand.stores.commits[strand.on] += 1

    return step


def tma_store_wait(statement: s.TmaStoreWait, launch: SimulatedLaunch) -> Step:
    def step(strand: Strand) -> Iterator[Wait]:
        if strand.stores.flying:
            yield STALL
            strand.stores.finish(strand, statement.pending)

    return step


def proxy_fence(statement: s.ProxyFence, launch: SimulatedLaunch) -> Step:
    return lambda strand: strand.races.proxy_fence(strand) if strand.races else None
