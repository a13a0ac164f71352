"""What each statement reads and writes in memory, in one form for all the checks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from tileproof.constraints.expr import TRUE, Expr, maximum
from tileproof.planner.analysis.verifier.sites import Site, SymbolicLaunch
from tileproof.planner.analysis.verifier.terms import Ints
from tileproof.planner.analysis.verifier.work import spend
from tileproof.planner.ir.effects import Kind, MemoryUse
from tileproof.planner.ir.memory import Address, Buffer, MatrixDescriptor, SharedBuffer, TensorMap
from tileproof.planner.ir.program import WARP
from tileproof.targets.dtypes import bits

CHUNK = 16  # bytes in a row of an 8 x 8 matrix, and in what a swizzle moves as one
MATRIX_ROWS = 8
LINE = 128

_VERBS = {
    ("plain", False): "reads", ("plain", True): "writes",
    ("matrix", False): "reads by ldmatrix", ("matrix", True): "writes by stmatrix",
    ("copy", False): "reads by cp.async", ("copy", True): "writes by cp.async",
    ("tma", False): "reads by TMA", ("tma", True): "writes by TMA",
    ("wgmma", False): "reads by wgmma", ("atomic", True): "updates atomically",
    ("send", True): "writes by st.async",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Access:
    site: Site
    use: MemoryUse
    address: Address
    kind: Kind
    writes: bool
    nbytes: int
    """From the address to the end of what is touched, at most."""
    alignment: int
    active: Expr = TRUE
    length: Expr | None = None
    """The bytes that are really touched, where they vary."""
    tensor_map: TensorMap | None = None
    chunks: Ints | None = None
    """For TMA and wgmma in shared memory: where each 16 bytes lie from the address, before swizzling."""
    swizzle: int = 0

    @property
    def buffer(self) -> Buffer:
        return self.address.buffer

    @property
    def shared(self) -> bool:
        return isinstance(self.buffer, SharedBuffer)

    @property
    def byte(self) -> Expr:
        """The address, in bytes from the start of the buffer."""
        return in_bytes(self.address.offset, self.buffer.dtype)

    @property
    def position(self) -> Expr:
        """The address, in bytes from the start of shared memory or of the tensor."""
        return self.byte + (self.buffer.offset if isinstance(self.buffer, SharedBuffer) else 0)

    @property
    def extents(self) -> tuple[int, ...]:
        """How many elements it spans along each axis of a tensor."""
        if self.tensor_map:
            return self.tensor_map.reach
        return (*[1] * (len(self.address.coords) - 1), -(-self.nbytes * 8 // bits(self.buffer.dtype)))

    @property
    def verb(self) -> str:
        return _VERBS[self.kind, self.writes]

    def __str__(self) -> str:
        verb, *how = self.verb.split(" ", 1)
        return " ".join([verb, self.buffer.name, *how])


def in_bytes(elements: Expr, dtype: str) -> Expr:
    return elements * (bits(dtype) // 8) if bits(dtype) >= 8 else maximum(elements, 0) // (8 // bits(dtype))


def accesses(launch: SymbolicLaunch, site: Site) -> Iterator[Access]:
    for use in site.effects.memory:
        spend(10 + use.nbytes / 100)
        access = partial(Access, site, use, use.address, use.kind, use.writes)
        if use.kind == "matrix":
            yield access(CHUNK, CHUNK, launch.thread % WARP < use.nbytes // 4 * MATRIX_ROWS)
        elif use.descriptor:
            chunks = _operand_chunks(use.descriptor, use.lines, use.nbytes // use.lines)
            yield access(int(chunks.max()) + CHUNK, CHUNK, chunks=chunks, swizzle=use.descriptor.swizzle)
        elif use.tensor_map and use.space == "shared":
            chunks, swizzle = np.arange(0, use.nbytes, CHUNK), use.tensor_map.swizzle
            yield access(use.nbytes, max(LINE, MATRIX_ROWS * swizzle), chunks=chunks, swizzle=swizzle)
        elif use.tensor_map:
            yield access(use.nbytes, CHUNK, tensor_map=use.tensor_map)
        else:
            yield access(use.nbytes, use.nbytes, use.guard, use.length)


def _operand_chunks(operand: MatrixDescriptor, lines: int, line_bytes: int) -> Ints:
    """The formulas of `MatrixDescriptor`, worked out apart from the simulator so that each checks the other."""
    span = operand.swizzle or CHUNK
    line, byte = np.arange(lines)[:, None], np.arange(0, line_bytes, CHUNK)
    next_atom, next_span = operand.stride_bytes, operand.leading_bytes
    if operand.k_major and operand.swizzle:
        next_span = span
    elif not operand.k_major and not operand.swizzle:
        next_atom, next_span = next_span, next_atom
    found: Ints = (
        line // MATRIX_ROWS * next_atom + line % MATRIX_ROWS * span + byte % span + byte // span * next_span
    )
    return found.ravel()


def swizzled(position: Ints, swizzle: int) -> Ints:
    return position ^ (position // LINE % (swizzle // CHUNK) * CHUNK) if swizzle else position
