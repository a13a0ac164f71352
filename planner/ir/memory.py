"""Where a kernel keeps data: global tensors, shared buffers, registers, and the barriers that guard them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, TypeVar

from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import Expr, ExprLike, lift, total
from tileproof.targets.dtypes import bits, itemsize

MBARRIER_BYTES = 8
MBARRIER_COUNTS = 1 << 20  # its arrivals and its bytes are each counted in 20 bits

N = TypeVar("N", int, Expr)


def integer_range(dtype: str) -> range | None:
    """The values of an integer type, or of a condition."""
    if dtype == "bool":
        return range(2)
    half = 1 << bits(dtype) - 1
    return {"i": range(-half, half), "u": range(2 * half)}.get(dtype[0])


@dataclass(frozen=True, eq=False)
class Buffer:
    """Axes are in memory order and strides count elements. An access runs along the last axis, of stride 1."""

    name: str
    dtype: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    def __getitem__(self, coords: ExprLike | tuple[ExprLike, ...]) -> Address:
        given = coords if isinstance(coords, tuple) else (coords,)
        if len(given) != len(self.shape):
            raise InputError(f"{self.name} has {len(self.shape)} axes, but was given {len(given)} indices")
        return Address(self, tuple(map(lift, given)))

    __iter__ = None  # or Python would take addresses for ever

    @property
    def nbytes(self) -> Expr:
        """The bytes spanned, with the padding after the last row."""
        return self.shape[0] * self.strides[0] * itemsize(self.dtype)


@dataclass(frozen=True, eq=False)
class Tensor(Buffer):
    """An array in global memory."""

    role: Literal["input", "output", "workspace"] = "input"
    align: int = 16
    """Bytes that the base address must be a multiple of."""
    index_bits: int = 32
    """The signed width in which an element's offset from the base is computed."""
    transposed: bool = False
    """The caller's array has the last two axes the other way round."""
    values: tuple[Expr, Expr] | None = None
    """The least and the greatest element of an input of integers, as the caller promises."""
    partial: bool = False
    """An output of which some elements may stay unwritten."""
    arbitrary: bool = False
    """A workspace that one launch writes, and whose readers are to be safe whatever that one wrote."""
    view_of: tuple[tuple[Expr, ...], tuple[Expr, ...]] | None = None
    """The shape and strides of the caller's array, where the kernel reorders or merges its axes."""

    @property
    def given(self) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        """The shape and strides of the caller's array."""
        shape, strides = self.view_of or (self.shape, self.strides)
        if not self.transposed:
            return shape, strides
        return (*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2])


@dataclass(frozen=True, eq=False)
class SharedBuffer(Buffer):
    """`offset` counts bytes from the start of the block's shared memory, which is 1,024-byte aligned."""

    offset: int = 0


@dataclass(frozen=True, eq=False)
class Address:
    buffer: Buffer
    coords: tuple[Expr, ...]

    def terms(self, unit: int = 1) -> list[Expr]:
        """What each axis adds, where an element counts as `unit`. The proofs and the source both sum these."""
        return [at * (stride * unit) for at, stride in zip(self.coords, self.buffer.strides, strict=True)]

    @property
    def offset(self) -> Expr:
        """Elements from the buffer's base."""
        return total(self.terms())


@dataclass(frozen=True, eq=False)
class Registers:
    """An array private to each thread, packed into 32-bit registers. It starts undefined."""

    name: str
    dtype: str
    count: int

    @property
    def words(self) -> int:
        return -(-self.count * bits(self.dtype) // 32)


@dataclass(frozen=True, eq=False)
class Fragment:
    """`count` consecutive elements of a register array. `start` is constant once loops are unrolled."""

    registers: Registers
    start: Expr
    count: int

    @property
    def nbytes(self) -> int:
        return self.count * bits(self.registers.dtype) // 8


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A TMA descriptor. A box is dense in shared memory, then swizzled; `box` is in the tensor's axis order.

    Under a `swizzle` of 32, 64 or 128 bytes, shared byte address x moves to
    `x ^ (x // 128 % (swizzle // 16) * 16)`. Zero means none.
    """

    name: str
    tensor: Tensor
    box: tuple[int, ...]
    swizzle: int = 0
    steps: tuple[int, ...] = ()
    """If given, a load takes every so-manyth element of each axis. `box` counts those that it takes."""

    @property
    def each_step(self) -> tuple[int, ...]:
        return self.steps or (1,) * len(self.box)

    @property
    def reach(self) -> tuple[int, ...]:
        """The elements that a box spans in the tensor, which is what the driver is told."""
        return tuple((side - 1) * step + 1 for side, step in zip(self.box, self.each_step, strict=True))

    @property
    def nbytes(self) -> int:
        return math.prod(self.box) * bits(self.tensor.dtype) // 8


@dataclass(frozen=True, eq=False)
class MatrixDescriptor:
    """A wgmma operand in shared memory. `start` is its first element before swizzling.

    With s the swizzle span in bytes (16 for none), byte b of a row lies, before swizzling, at:

        K-major, row r of M or N:  r // 8 * stride_bytes + r % 8 * s + b          (swizzled)
                                   r // 8 * stride_bytes + r % 8 * s + b % 16 + b // 16 * leading_bytes
        M- or N-major, row k:      k // 8 * stride_bytes + k % 8 * s + b % s + b // s * leading_bytes  (swizzled)
                                   k // 8 * leading_bytes + k % 8 * s + b % s + b // s * stride_bytes
    """

    start: Address
    leading_bytes: int
    stride_bytes: int
    swizzle: int
    k_major: bool = True


@dataclass(frozen=True, eq=False)
class MBarriers:
    """An array of mbarriers for free-form code, each set to expect `arrivals` before the body starts."""

    name: str
    offset: int
    count: int
    arrivals: int


@dataclass(frozen=True, eq=False)
class Ring:
    """A pipeline of `stages` slots between producers and consumers, set up before the body starts.

    The first axis of each of `buffers` is the slot. At `offset` lie `stages` full barriers, then `stages`
    empty ones. Each thread keeps a cursor for each of Produce, Acquire and Release, which visits slots in
    turn; the parity it waits for starts at the phase given here and flips at every wrap.
    """

    name: str
    stages: int
    buffers: tuple[SharedBuffer, ...]
    offset: int
    full_arrivals: int
    """The threads that run each Produce."""
    empty_arrivals: int
    """The warps that run each Release, over all the blocks that it signals."""
    cluster_wide: bool = False
    """Release signals every block of the cluster, as multicast needs."""
    producer_phase: int = 1
    consumer_phase: int = 0

    @property
    def nbytes(self) -> int:
        return 2 * self.stages * MBARRIER_BYTES


def cursor_place(passed: N, stages: N) -> tuple[N, N]:
    """The slot of a ring's cursor that has passed so many, and 1 if its parity has flipped."""
    return passed % stages, passed // stages % 2
