"""ldmatrix, stmatrix, mma.sync and wgmma."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from tileproof.constraints.layout import Layout
from tileproof.constraints.vectorized import vectorize
from tileproof.planner.analysis.simulator.addressing import SharedSite
from tileproof.planner.analysis.simulator.formats import TF32_BITS, UNITS, Array, decode
from tileproof.planner.analysis.simulator.registers import RegisterSite
from tileproof.planner.analysis.simulator.shared import CHUNK, SharedAccess, swizzled
from tileproof.planner.analysis.simulator.strand import STALL, Lanes, Step, Strand, Wait
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.memory import Address, Fragment, MatrixDescriptor
from tileproof.planner.ir.program import WARP, WARPGROUP
from tileproof.targets.dtypes import bits, itemsize, numpy_dtype

if TYPE_CHECKING:
    from tileproof.planner.analysis.simulator.launch import SimulatedLaunch

_ROWS = 8  # of the 8 x 16-byte matrices that ldmatrix moves and that wgmma operands are made of


class _MatrixRows:
    """The rows that an ldmatrix or stmatrix reaches. Only the first lanes of each warp give an address."""

    def __init__(self, what: str, address: Address, fragment: Fragment) -> None:
        self.site, self.matrices = SharedSite(what, address, CHUNK), fragment.nbytes // 4

    def access(self, strand: Strand) -> SharedAccess:
        strand.whole_warps(self.site.what)
        if self.matrices * _ROWS == WARP:
            return self.site.access(strand)
        saved = strand.save()
        strand.narrow(strand.lanes.all & (WARP - 1) < self.matrices * _ROWS)
        access = self.site.access(strand)
        strand.restore(saved)
        return access


@lru_cache(maxsize=64)
def _halves(warps: int, matrices: int, transpose: bool) -> Array:
    """For each 16-bit half of each lane's registers, its position among the rows' elements.

    Lane 4g + t holds elements 2t and 2t + 1 of row g, or with `.trans` element g of rows 2t and 2t + 1.
    """
    matrix, warp, group, pair, half = np.indices((matrices, warps, _ROWS, 4, 2))
    row, col = (2 * pair + half, group) if transpose else (group, 2 * pair + half)
    found: Array = (((warp * matrices + matrix) * _ROWS + row) * 8 + col).reshape(matrices, -1)
    return found


def load_matrix(statement: s.LoadMatrix, launch: SimulatedLaunch) -> Step:
    rows = _MatrixRows("an ldmatrix", statement.source, statement.target)
    target = RegisterSite.of(statement.target)

    def step(strand: Strand) -> None:
        access = rows.access(strand)
        if strand.races:
            strand.races.shared_access(strand, access)
        elements = strand.shared.read(strand, access).view(np.uint16)
        order = _halves(len(strand.active) // WARP, rows.matrices, statement.transpose)
        target.write(strand, elements.take(order).view(np.uint32))

    return step


def store_matrix(statement: s.StoreMatrix, launch: SimulatedLaunch) -> Step:
    rows = _MatrixRows("an stmatrix", statement.target, statement.source)
    source = RegisterSite.of(statement.source)

    def step(strand: Strand) -> None:
        access = rows.access(strand)
        order = _halves(len(strand.active) // WARP, rows.matrices, statement.transpose)
        elements = np.empty(order.size, np.uint16)
        elements[order] = np.ascontiguousarray(source.read(strand)[:, strand.on]).view(np.uint16)
        if strand.races:
            strand.races.shared_access(strand, access, elements.view(UNITS[CHUNK]))
        strand.shared.write(strand, access, elements.view(UNITS[CHUNK]))

    return step


@lru_cache(maxsize=64)
def _positions(layout: Layout, element_bits: int, threads: int) -> tuple[Array, Array]:
    """Where each element of a bank's words lies in a stack of matrices, and the reverse."""
    per_word, (rows, cols) = 32 // element_bits, layout.shape
    word, thread, part = np.indices((layout.registers // per_word, threads, per_word))
    row, col = layout(thread % layout.lanes, word * per_word + part)
    in_matrices = ((thread // layout.lanes * rows + row) * cols + col).reshape(len(word), -1)
    in_words = np.empty(threads // layout.lanes * rows * cols, np.intp)
    in_words[in_matrices.reshape(-1)] = np.arange(in_matrices.size)
    return in_matrices, in_words.reshape(-1, rows, cols)


def _operand_values(raw: Array, dtype: str) -> Array:
    return decode(raw & TF32_BITS if dtype == "tf32" else raw, dtype)


class _Operand:
    """A fragment that holds one matrix for each warp or warpgroup."""

    def __init__(self, fragment: Fragment, layout: Layout | None, dtype: str) -> None:
        assert layout is not None
        self.site, self._layout, self._dtype = RegisterSite.of(fragment), layout, dtype
        self._unit, self._type = UNITS[itemsize(dtype)], numpy_dtype(dtype)
        self._known: dict[int, tuple[Array, Array]] = {}

    def _order(self, threads: int) -> tuple[Array, Array]:
        if threads not in self._known:
            self._known[threads] = _positions(self._layout, bits(self._dtype), threads)
        return self._known[threads]

    def matrices(self, words: Array) -> Array:
        return _operand_values(words.view(self._unit).take(self._order(words.shape[1])[1]), self._dtype)

    def added(self, product: Array, words: Array, accumulate: bool = True) -> Array:
        """The accumulator's next words. f32 holds one instruction's sum of i8 products exactly."""
        total = product.take(self._order(words.shape[1])[0])
        if self._dtype == "i32":
            total = total.astype(np.int32)
        if accumulate:
            total += words.view(self._type)
        return total.astype(self._type, copy=False).view(np.uint32)


def mma(statement: s.Mma, launch: SimulatedLaunch) -> Step:
    instruction = statement.instruction
    a = _Operand(statement.a, instruction.a, instruction.dtype)
    b = _Operand(statement.b, instruction.b, instruction.dtype)
    d = _Operand(statement.d, instruction.d, instruction.acc_dtype)

    def step(strand: Strand) -> None:
        strand.whole_warps("an mma")
        held = [a.site.read(strand), b.site.read(strand), d.site.read(strand)]
        if strand.mask is not None:
            held = [words.take(strand.active, axis=1) for words in held]
        d.site.write(strand, d.added(a.matrices(held[0]) @ b.matrices(held[1]), held[2]))

    return step


class _Descriptor:
    """A wgmma operand of `rows` (M or N) by `k` in shared memory, in the PTX ISA's canonical layouts."""

    def __init__(self, descriptor: MatrixDescriptor, rows: int, k: int, dtype: str) -> None:
        leading, stride = descriptor.leading_bytes, descriptor.stride_bytes
        self._descriptor, self._dtype, self._unit = descriptor, dtype, UNITS[itemsize(dtype)]
        self._site = SharedSite("a wgmma", descriptor.start, itemsize(dtype), CHUNK)
        # A line is contiguous in the matrix: along K if K-major, else along M or N. Eight lines make an atom.
        lines, length = (rows, k) if descriptor.k_major else (k, rows)
        line, chunk = np.indices((lines, length * itemsize(dtype) // CHUNK))
        span = descriptor.swizzle or CHUNK
        across, within = np.divmod(chunk * CHUNK, span)
        next_lines, next_span = (
            (stride, leading) if descriptor.k_major or descriptor.swizzle else (leading, stride)
        )
        self._offsets = line // _ROWS * next_lines + line % _ROWS * span + across * next_span + within
        self._known: dict[tuple[Lanes, int], SharedAccess] = {}

    def access(self, strand: Strand) -> SharedAccess:
        start = strand.uniform(self._site.bytes(strand), "a wgmma descriptor")
        access = self._known.get((strand.lanes, start))
        if access is None:
            byte = swizzled(start + self._offsets, self._descriptor.swizzle)
            self._site.check_extent(strand, start, int(byte.min()), int(byte.max()) + CHUNK, 0)
            index = (byte.reshape(-1) + strand.lanes.shared_base[0]) // CHUNK
            access = self._known[strand.lanes, start] = SharedAccess(
                "a wgmma", self._site.buffer, CHUNK, index, 0
            )
        return access

    def matrix(self, chunks: Array) -> Array:
        """Shaped (rows, k)."""
        lines = _operand_values(chunks.view(self._unit), self._dtype).reshape(len(self._offsets), -1)
        return lines if self._descriptor.k_major else lines.T


def _with_its_warpgroup(strand: Strand, statement: s.AnyStatement) -> None:
    """A strand that is only some warps of a warpgroup runs their share."""
    first, stop = strand.lanes.first, strand.lanes.stop
    if strand.mask is not None or stop % WARP or first // WARPGROUP != (stop - 1) // WARPGROUP:
        raise strand.fault("divergence", "a wgmma needs all 128 threads of an aligned warpgroup")
    if strand.size < WARPGROUP:
        strand.group.note_collective(strand, statement)


def _in_warpgroup(strand: Strand, words: Array) -> Array:
    """The strand's words, with zeros for the warpgroup's other threads."""
    before = strand.lanes.first % WARPGROUP
    return (
        words
        if strand.size == WARPGROUP
        else np.pad(words, ((0, 0), (before, WARPGROUP - before - strand.size)))
    )


def wgmma(statement: s.Wgmma, launch: SimulatedLaunch) -> Step:
    instruction, dtype, k = statement.instruction, statement.instruction.dtype, statement.instruction.k
    a: _Descriptor | _Operand
    if isinstance(statement.a, Fragment):
        a = _Operand(statement.a, instruction.a, dtype)
    else:
        a = _Descriptor(statement.a, instruction.m, k, dtype)
    b = _Descriptor(statement.b, instruction.n, k, dtype)
    d = _Operand(statement.d, instruction.d, instruction.acc_dtype)
    accumulate = vectorize(statement.accumulate)

    def from_shared(strand: Strand, operand: _Descriptor) -> Array:
        access = operand.access(strand)
        chunks = strand.shared.read(strand, access)
        if strand.races:
            strand.races.wgmma_read(strand, access)
        strand.shared.hold(access, 1)

        def complete() -> None:
            strand.shared.hold(access, -1)
            if strand.races:
                strand.races.wgmma_finished(strand, access)

        strand.wgmmas.open.append(complete)
        return operand.matrix(chunks)

    def claim(strand: Strand, operand: _Operand) -> Array:
        bank, word, _ = operand.site.locate(strand)
        words, name = range(word, word + operand.site.words), operand.site.registers.name
        if strand.fences in bank.fence_at_write[word : words.stop]:
            text = (
                f"a wgmma uses the registers {name} with no wgmma fence since they were declared or written"
            )
            raise strand.fault("missing_fence", text, None, name)
        if operand is d:
            for (others, shape), fences in bank.shaped.items():
                overlap = others.start < words.stop and words.start < others.stop
                if overlap and shape != statement.effects.shape and fences == strand.fences:
                    text = f"wgmmas of two shapes accumulate into {name} with no wgmma fence between them"
                    raise strand.fault("missing_fence", text, None, name)
            bank.shaped[words, statement.effects.shape] = strand.fences
        in_use = bank.accumulating if operand is d else bank.operand
        in_use.append(words)
        strand.wgmmas.open.append(lambda: in_use.remove(words))
        return bank.words[word : words.stop]

    def step(strand: Strand) -> None:
        _with_its_warpgroup(strand, statement)
        if isinstance(a, _Operand):
            left = a.matrices(_in_warpgroup(strand, a.site.read(strand)))
            claim(strand, a)
        else:
            left = from_shared(strand, a)
        # One product for each warp: BLAS would start threads for a larger one, at a net loss.
        product = left.reshape(WARPGROUP // WARP, -1, k) @ from_shared(strand, b).T
        words = claim(strand, d)
        adds = bool(strand.uniform(accumulate(strand.values)[0], "scale-d"))
        total, before = d.added(product, _in_warpgroup(strand, words), adds), strand.lanes.first % WARPGROUP
        words[...] = total[:, before : before + strand.size]

    return step


def wgmma_fence(statement: s.WgmmaFence, launch: SimulatedLaunch) -> Step:
    def step(strand: Strand) -> None:
        _with_its_warpgroup(strand, statement)
        strand.fences += 1

    return step


def wgmma_commit(statement: s.WgmmaCommit, launch: SimulatedLaunch) -> Step:
    def step(strand: Strand) -> None:
        _with_its_warpgroup(strand, statement)
        strand.wgmmas.commit()

    return step


def wgmma_wait(statement: s.WgmmaWait, launch: SimulatedLaunch) -> Step:
    def step(strand: Strand) -> Iterator[Wait]:
        _with_its_warpgroup(strand, statement)
        if len(strand.wgmmas.committed) > statement.pending:
            yield STALL
            strand.wgmmas.finish(statement.pending)

    return step
