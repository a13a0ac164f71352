"""Bounds on the shared memory of a Triton matmul."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from tileproof.constraints.expr import Expr, lift, maximum, minimum, round_up, select
from tileproof.constraints.rule import Part
from tileproof.planner.backends.triton.buffers import (
    VECTOR_BYTES,
    Footprint,
    Launch,
    Tile,
    beyond,
    is_hinted,
)
from tileproof.planner.backends.triton.padding import most_padding, operand_padding
from tileproof.planner.operations import Matmul
from tileproof.targets.dtypes import itemsize

# What a quantised kernel does in its loop besides multiplying. "block": it loads a scale for each row and
# column. "w8" and "w4": it widens 8- or 4-bit weights to the type of A, and may scale them by groups of K.
# "w8 channel": it only widens them.
Quantisation: TypeAlias = Literal["none", "block", "w8", "w8 channel", "w4"]

_BARRIER_BYTES = 16
_SWAPPED_BELOW = 64
_SCALES_ALIGNMENT = 128


@dataclass(frozen=True)
class Style:
    """The ways in which a kernel departs from a plain product of pointer loads."""

    quantisation: Quantisation = "none"
    swaps: Literal["never", "few rows", "always"] = "never"
    """When it computes the transposed product, which lets a tile of few rows take wgmma."""
    described: tuple[str, ...] = ()
    """The operands that it loads through tensor descriptors."""
    instruction_side: int = 0
    """AMD's `matrix_instr_nonkdim`. Zero leaves it to Triton."""


PLAIN = Style()


@dataclass(frozen=True, eq=False)
class _Operand:
    tile: Tile
    row_bytes: Expr
    """Along the axis that is contiguous in global memory."""
    k_major: bool
    aligned: Expr
    by_hand: Expr
    has_ring: Expr
    """True only where every way of writing the kernel gives it one."""
    sure_copies: Expr
    padding: tuple[Expr, Expr]
    """The least and the most, if it has a ring."""


@dataclass(frozen=True, eq=False)
class MatmulMemory:
    op: Matmul
    launch: Launch
    tile_m: Expr
    tile_n: Expr
    tile_k: Expr
    style: Style = PLAIN

    def footprint(self) -> Footprint:
        a, b = self._operand("a"), self._operand("b")
        return Footprint(self._least(a, b), self._most(a, b))

    @property
    def swapped(self) -> Expr:
        if self.style.swaps == "few rows":
            return (self.tile_m < _SWAPPED_BELOW) & (self.tile_n >= _SWAPPED_BELOW)
        return lift(self.style.swaps == "always")

    @property
    def sides(self) -> tuple[Expr, Expr]:
        """The rows and columns of the product that `tl.dot` is given."""
        return select(self.swapped, self.tile_n, self.tile_m), select(self.swapped, self.tile_m, self.tile_n)

    @property
    def reads_shared(self) -> Expr:
        """For f32 this holds only if the kernel lets `tl.dot` round to tf32, as it does by default."""
        return self.launch.reads_shared(self.op.dtype, *self.sides)

    @property
    def surely_reads_shared(self) -> Expr:
        return self.reads_shared & (self.op.dtype != "f32")

    @property
    def is_whole(self) -> Expr:
        return self.launch.is_whole(self.op.dtype, self.tile_m, self.tile_n, self.tile_k)

    @property
    def warp_rows(self) -> Expr:
        """Warps along m. mma.sync deals them to whichever side has more instruction tiles left."""
        count = warps = self.launch.warps
        for fewer in (16, 8, 4, 2, 1):
            enough = 2 * fewer * fewer * self.tile_n >= warps * self.tile_m
            count = select(enough & (warps > fewer), fewer, count)
        return count

    @property
    def _widens_weights(self) -> bool:
        return self.style.quantisation in ("w8", "w8 channel", "w4")

    @property
    def _widened_weights(self) -> Expr:
        return self.tile_k * self.tile_n * (itemsize(self.op.dtype) if self._widens_weights else 0)

    def _operand(self, name: str) -> _Operand:
        op, launch = self.op, self.launch
        is_widened = name == "b" and self._widens_weights
        shape = (self.tile_m, self.tile_k) if name == "a" else (self.tile_k, self.tile_n)
        tile = Tile(name.upper(), *shape, 1 if is_widened else itemsize(op.dtype))
        contiguous = op.layout(name)[1]
        row_bytes = {"m": self.tile_m, "n": self.tile_n, "k": self.tile_k}[contiguous] * tile.itemsize
        aligned = is_hinted(op.size(contiguous), op.stride(name))
        by_hand = launch.transposes_by_hand(op.dtype, self.reads_shared) & (contiguous != "k")
        # With a constant K of one step there is no loop to pipeline.
        has_ring = launch.pipelines(tile, row_bytes, aligned) & (op.size("k") > self.tile_k) & self.is_whole
        has_ring &= ~by_hand & (name == "a" or self.style.quantisation != "w4")
        # A lone warp may already hold what it multiplies, if that is f32 or anything is widened first.
        widens = launch.widens(op.dtype, self.reads_shared) | self._widens_weights
        held = (launch.warps == 1) & (widens | (itemsize(op.dtype) == 4))
        # A load of short K-major rows may give each warp the eight that mma.sync wants from it.
        short = (row_bytes <= 64) & (contiguous == "k") & ~self.reads_shared
        held |= short & ((launch.warps == 1) | (name == "b"))
        single = select(launch.passes_through_shared(row_bytes, aligned) & self.is_whole & ~held, 1, 0)
        ring = launch.ring(self.surely_reads_shared & (not is_widened))
        if is_widened and self.style.quantisation == "w4":
            single *= itemsize(op.dtype)  # it is stored after it is widened
        if name in self.style.described and not launch.target.has("tma"):
            has_ring, single = lift(False), lift(0)  # a descriptor becomes pointers that may go unbuffered
        k_major, copies = contiguous == "k", select(has_ring, ring, single)
        least, most = operand_padding(launch, tile, ring, row_bytes, k_major, *self._mfma)
        if is_widened and launch.copies_async:  # its lanes read half as many bytes
            least, most = lift(0), most_padding(launch, tile, ring, row_bytes, k_major)
        padding = select(has_ring, least, 0), select(launch.stages > 1, most, 0)
        return _Operand(tile, row_bytes, k_major, aligned, by_hand, has_ring, copies, padding)

    @property
    def _mfma(self) -> tuple[Expr, Expr]:
        """The side of gfx950's instruction, and whether K is long enough for its 16 bytes a lane."""
        side = lift(self.style.instruction_side or select(minimum(self.tile_m, self.tile_n) >= 32, 32, 16))
        is_fp8 = self.op.dtype in ("e4m3", "e5m2")
        return side, self.tile_k * itemsize(self.op.dtype) * side >= (2048 if is_fp8 else 1024)

    @property
    def _one_at_a_time(self) -> Expr:
        """Whether operands that have no ring take turns in one buffer."""
        return self.launch.widens(self.op.dtype, self.reads_shared) | self.launch.on_amd

    def _least(self, a: _Operand, b: _Operand) -> tuple[Part, ...]:
        take_turns = (self._one_at_a_time | self._widens_weights) & ~a.has_ring & ~b.has_ring
        a_is_larger = a.tile.bytes * a.sure_copies >= b.tile.bytes * b.sure_copies
        # tcgen05 may wait for each product if only one operand has a ring, which then needs a buffer fewer.
        waits = self.launch.in_tensor_memory(self.surely_reads_shared) & ~(a.has_ring & b.has_ring)
        copies_a, copies_b = (
            select(waits & each.has_ring, self.launch.ring(False), each.sure_copies) for each in (a, b)
        )
        return (
            a.tile.part(select(take_turns & ~a_is_larger, 0, copies_a)),
            b.tile.part(select(take_turns & a_is_larger, 0, copies_b)),
            Part("widened operands", select(b.has_ring & self.surely_reads_shared, self._widened_weights, 0)),
            Part("padding", a.padding[0] + b.padding[0]),
        )

    def _most(self, a: _Operand, b: _Operand) -> tuple[Part, ...]:
        launch = self.launch
        ring = launch.ring(self.reads_shared)
        take_turns = (launch.stages == 1) & self._one_at_a_time & self.is_whole & (not self._widens_weights)
        a_is_larger = a.tile.bytes >= b.tile.bytes
        copies_b = 0 if self.style.quantisation == "w4" else select(b.by_hand, 1, ring)
        if self.style.quantisation in ("w8", "w8 channel"):
            copies_b = launch.ring(False)
        alignment = _SCALES_ALIGNMENT if self.style.quantisation == "block" else VECTOR_BYTES
        arrivals = len(self.style.described) * round_up(8 * ring, _BARRIER_BYTES)
        parts = (
            a.tile.part(select(take_turns & ~a_is_larger, 0, select(a.by_hand, 1, ring))),
            b.tile.part(select(take_turns & a_is_larger, 0, copies_b)),
            Part("widened operands", self._widened_bytes(a, b)),
            Part("transposing", self._transposing_bytes(a) + self._transposing_bytes(b)),
            Part("scales", self._scale_bytes()),
            Part(
                "barriers", select(launch.in_tensor_memory(self.reads_shared), _BARRIER_BYTES, 0) + arrivals
            ),
            Part("padding", round_up(a.padding[1], alignment) + round_up(b.padding[1], alignment)),
        )
        return beyond("output staging", self._store_scratch(), parts)

    def _scale_bytes(self) -> Expr:
        """A vector of scales may change its layout through shared memory, on AMD only a long one."""
        if self.style.quantisation != "block":
            return lift(0)
        launch, longest = self.launch, maximum(self.tile_m, self.tile_n)
        is_long = longest >= minimum(launch.warps, 4) * launch.target.warp_size
        moved = select(is_long | (not launch.on_amd), 4 * longest, 0)
        loaded_ahead = 4 * (self.tile_m + self.tile_n) * launch.ring(False)
        return moved + select(launch.in_tensor_memory(self.reads_shared), loaded_ahead, 0)

    def _widened_bytes(self, a: _Operand, b: _Operand) -> Expr:
        """Operands that may be converted before they are stored, and not after they are read back."""
        launch = self.launch
        widens = launch.widens(self.op.dtype, self.reads_shared)
        amount = select(self.is_whole, 0, (self.tile_m + self.tile_n) * self.tile_k * 4)
        for operand in (a, b):
            early = (operand.row_bytes <= VECTOR_BYTES) | (
                launch.on_amd & (launch.stages > 1) & ~operand.has_ring
            )
            amount += select(widens & early, 2 * operand.tile.bytes, 0)
        if self._widens_weights:
            # AMD also pipelines the tile of scales that grouped weights come with: in a ring, or in registers,
            # which it may leave through LDS as f32.
            on_amd = {"w8": launch.ring(False), "w4": select(launch.stages > 1, 2, 1)}
            copies = on_amd.get(self.style.quantisation, 1) if launch.on_amd else 1
            in_registers = b.has_ring & ~self.reads_shared & (self.style.quantisation == "w8 channel")
            amount += select(in_registers, 0, self._widened_weights * copies)
        return amount

    def _transposing_bytes(self, operand: _Operand) -> Expr:
        """What else it may take to turn an 8-bit operand K-major."""
        launch, tile = self.launch, operand.tile
        if operand.k_major or tile.itemsize > 1:
            return lift(0)
        if launch.target.arch == "gfx942":  # unaligned rows send a 32-bit offset for each element through LDS
            return select(operand.aligned, 0, 4 * tile.bytes)
        return select(launch.in_tensor_memory(self.reads_shared) & (launch.stages == 1), tile.bytes, 0)

    def _store_scratch(self) -> Expr:
        op, launch = self.op, self.launch
        tile = Tile("output", self.tile_m, self.tile_n, itemsize(op.out_dtype))
        if launch.on_amd:  # stores straight from the accumulators, unless a bias brings another layout
            return select(self.is_whole & (not op.bias), 0, tile.bytes)
        warp_rows = select(self.reads_shared, launch.warps, self.warp_rows)
        scratch = launch.store_scratch(tile, warp_rows, is_hinted(op.size("n")))
        return select(launch.in_tensor_memory(self.reads_shared) | self.swapped, tile.bytes, scratch)
