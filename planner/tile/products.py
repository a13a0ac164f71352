"""The product of two shared tiles into accumulators, with one loop for each family of tensor cores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tileproof.constraints.expr import (
    FALSE,
    TRUE,
    Expr,
    ExprLike,
    ceil_div,
    lift,
    maximum,
    minimum,
    round_up,
    select,
    total,
)
from tileproof.constraints.families import tiling
from tileproof.constraints.layout import Layout
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.builder import RegisterArray
from tileproof.planner.ir.memory import Fragment, MatrixDescriptor
from tileproof.planner.ir.program import WARP
from tileproof.planner.ir.values import apply
from tileproof.planner.operations.accuracy import PROMOTED_TERMS
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import InstructionChoice, known
from tileproof.planner.tile.fragments import Accumulator, Finish, load_operand
from tileproof.planner.tile.lag import Lag
from tileproof.planner.tile.program import TilePart
from tileproof.planner.tile.tiles import LDMATRIX_ROWS, SharedTile

if TYPE_CHECKING:
    from tileproof.planner.tile.fragment_conversion import FragmentConversion

_FULL_RATE_WIDTH = 64  # fetching its left operand from registers slows a narrower wgmma
_WGMMA_OPERAND_WORDS = 4  # of a left operand that is in registers
# Here ptxas builds an FP8 mma.sync from f16 ones, and keeps the operands in both types.
_FP8_MMA_BY_F16 = ("sm_90", "sm_100", "sm_103")

T = TypeVar("T")


@dataclass(eq=False)
class TileProduct(TilePart, ABC):
    instruction: InstructionChoice
    a: SharedTile
    b: SharedTile
    warp_tile: tuple[Expr, Expr]
    scale: Finish | None = field(default=None, init=False)
    """What the next step's promoted sums are multiplied by, for each register of the accumulator."""
    lag: Lag | None = field(default=None, init=False)
    meanwhile: Callable[[], None] = field(default_factory=lambda: lambda: None, init=False)
    """With a lag, `multiply` calls it once, where it least delays the step's first reads."""

    @property
    @abstractmethod
    def issuers(self) -> Expr:
        """The warps or warpgroups that issue the instruction."""

    @property
    @abstractmethod
    def accumulator_registers(self) -> Expr: ...

    @property
    @abstractmethod
    def fragment_registers(self) -> Expr: ...

    @property
    def instruction_registers(self) -> Expr:
        return self.instruction.accumulator_words

    @abstractmethod
    def bank_ways(self, tile: SharedTile) -> Expr:
        """The degree of the bank conflict in its reads of operand `tile`."""

    @abstractmethod
    def accumulator(self, name: str) -> Accumulator: ...

    @abstractmethod
    def multiply(self, acc: Accumulator, slot: Expr, is_first: Expr) -> None:
        """Adds one slot's product to `acc`, which starts anew where `is_first`."""

    def start_lag(self, acc: Accumulator, spare_registers: int) -> None:
        """Sets `lag`, if the product can have one in so many registers beside its `fragment_registers`."""

    def finish(self, acc: Accumulator) -> None:
        """Call it after the steps, if `start_lag` was called before them."""
        if self.lag:
            self.lag.flush()

    def wait(self, pending: int, *accumulators: Accumulator) -> None:
        """Until at most `pending` calls of `multiply` are in flight. Only then is a slot read."""

    def rules(self) -> Iterator[Rule]:
        yield self.instruction.exists(self.t.target, self.b.dtype)
        tile = (self.a.extent, self.b.extent, self.b.depth)
        yield from tiling.tile_hierarchy(tile, self.warp_tile, self.instruction.shape, self.issuers)
        yield self.t.roles.whole_warpgroups(self.instruction.is_a("wgmma"))

    @property
    def math_clocks(self) -> Expr:
        return self.instruction.clocks(self.a.extent * self.b.extent * self.b.depth, self.t.target)


@dataclass(eq=False)
class TensorCoreProduct(TileProduct):
    _: KW_ONLY
    a_in_registers: Expr = FALSE
    promotes: bool = False
    """FP8 instructions keep few bits of a sum, so short sums are added into f32 by ordinary instructions."""
    rounds: Expr = FALSE
    """mma.sync's tf32 operands arrive unrounded, and the instruction would only cut them short."""
    converted: Sequence["FragmentConversion | None"] = (None, None)
    """For A and for B, what may make its fragments where no shared tile holds them."""
    b_at_once: int = 0
    """How many mma.syncs' B is loaded together, where not the whole warp tile's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_wgmma = self.instruction.is_a("wgmma")
        self.swap = self.instruction.swapped
        self.held: RegisterArray | None = None

    @property
    def issuers(self) -> Expr:
        return self.t.roles.tile_warps // select(self.is_wgmma, 4, 1)

    @property
    def accumulator_registers(self) -> Expr:
        (rows, cols), (m, n, _), words = (
            self.warp_tile,
            self.instruction.shape,
            self.instruction.accumulator_words,
        )
        return ceil_div(rows * cols * words, m * n)

    @property
    def fragment_registers(self) -> Expr:
        """A warp's part of both operands, one mma deep; and the sums that wait to be promoted."""
        words, widened = lift(0), self.b.dtype != "i8" and self.t.target.arch in _FP8_MMA_BY_F16
        for tile, extent in zip((self.a, self.b), self.warp_tile, strict=True):
            # Bytes that are read one by one take a register each until they are packed.
            spread = select(tile.k_major, 3 if widened else 1, 4) if tile.size == 1 else 1
            words += extent * self.instruction.shape[2] * tile.size // (WARP * 4) * spread
        # The compiler keeps many mma.syncs in flight, each with sums of its own.
        sums = select(
            self.is_wgmma, self.instruction.accumulator_words, minimum(self.accumulator_registers, 64)
        )
        return select(self.is_wgmma, 0, words) + sums * int(self.promotes)

    @property
    def instruction_registers(self) -> Expr:
        operand = select(self.is_wgmma & self.a_in_registers, _WGMMA_OPERAND_WORDS, 0)
        words = super().instruction_registers
        if self.instruction.accumulator_words.factor % 4:  # among several, each is given whole groups of four
            words = select(self.is_wgmma & (self.accumulator_registers > words), round_up(words, 4), words)
        return words + operand

    def bank_ways(self, tile: SharedTile) -> Expr:
        ways = tile.bank_ways(LDMATRIX_ROWS)
        shape = next((item for item in self.instruction.offered.values() if item.b), None)
        if tile.size != 2 and shape and shape.b:
            one_by_one = tile.bank_ways(shape.a.transposed() if tile is self.a else shape.b, tile.size)
            ways = select(tile.k_major, ways, one_by_one)
        return select(self.is_wgmma, 1, ways)

    def work(self) -> Work:
        a, b, (rows, cols), (height, width, _) = self.a, self.b, self.warp_tile, self.instruction.shape
        # Each issuer reads its own rows of A and columns of B, and each wgmma reads both for itself.
        reads: Sequence[Expr] = (
            select(
                self.a_in_registers, 0, a.nbytes * maximum(b.extent // select(self.is_wgmma, width, cols), 1)
            ),
            b.nbytes * maximum(a.extent // select(self.is_wgmma, height, rows), 1),
        )
        reads = tuple(select(by.when, 0, n) if by else n for n, by in zip(reads, self.converted, strict=True))
        # A read of one element for each lane takes a whole turn of the banks, like an ldmatrix of 128 bytes.
        turns = (self.bank_ways(x) * select(x.k_major | (x.size == 2), 1, 4 // x.size) for x in (a, b))
        slowed = select(self.is_wgmma & self.a_in_registers, maximum(_FULL_RATE_WIDTH * 4 // width, 4), 4)
        sums = ceil_div(b.depth, select(self.is_wgmma, PROMOTED_TERMS, self.instruction.shape[2]))
        return Work(
            is_wgmma=self.is_wgmma,
            math_clocks=self.math_clocks if self.a_in_registers is FALSE else self.math_clocks * slowed // 4,
            chained=select(self.is_wgmma, 0, ceil_div(b.depth, self.instruction.shape[2])),
            shared_bytes=total(count * each for count, each in zip(reads, turns, strict=True)),
            rescaled=a.extent * b.extent * sums * int(self.promotes),
        )

    def accumulator(self, name: str) -> Accumulator:
        k, shape, (rows, cols) = self.k, self.instruction.chosen, map(int, self.warp_tile)
        layout = shape.d.tiled(cols, rows).transposed() if known(self.swap) else shape.d.tiled(rows, cols)
        issuer, down = k.thread // shape.lanes, self.a.extent // rows
        array = k.registers(name, shape.acc_dtype, layout.registers)
        if self.promotes or not known(self.is_wgmma):  # else the very first instruction overwrites
            array.fill(0)
        if self.promotes and known(self.is_wgmma):
            self._sums = k.registers("sums", "f32", shape.d.registers)
            self._sums.fill(0)  # so that ptxas does not keep its registers from the kernel's start
        row, col = issuer % down * rows, issuer // down % (self.b.extent // cols) * cols
        return Accumulator(
            array, layout, k.thread % shape.lanes, k.let("warp_row", row), k.let("warp_col", col)
        )

    def hold_a(self, name: str) -> Layout:
        """Declares the registers for this issuer's rows of A, which `multiply` then reads."""
        layout = self.instruction.chosen.a.tiled(int(self.warp_tile[0]), int(self.a.depth))
        self.held = self.k.registers(name, self.a.dtype, layout.registers)
        return layout

    def load_a(self, name: str, acc: Accumulator) -> None:
        layout = self.hold_a(name)
        assert self.held is not None
        load_operand(self.held, layout, self.a, 0, acc.warp_corner[0], 0)

    def multiply(self, acc: Accumulator, slot: Expr, is_first: Expr) -> None:
        k, shape, depth = self.k, self.instruction.chosen, int(self.b.depth)
        # From here on, rows and columns are the instruction's own.
        (rows, cols), (row, col) = self._in_order(*self.warp_tile), self._in_order(acc.row, acc.col)
        down, across = int(rows) // shape.m, int(cols) // shape.n
        if not known(self.is_wgmma):
            if is_first is TRUE:
                acc.array.fill(0)
            self._mma(acc, slot, down, across)
        elif not self.promotes:
            self._wgmma(acc.array, slot, is_first, (row, col, 0), (down, across, depth))
        else:
            terms = max(size for size in range(shape.k, PROMOTED_TERMS + 1, shape.k) if depth % size == 0)
            with (
                k.unrolled("first", depth, step=terms) as first,
                k.unrolled("i", down) as i,
                k.unrolled("j", across) as j,
            ):
                corner = (row + i * shape.m, col + j * shape.n, first)
                self._wgmma(self._sums, slot, TRUE, corner, (1, 1, terms))
                k.wgmma_wait(0, self._sums)
                self._promote(acc, i * across + j, self._sums)

    def _in_order(self, of_a: T, of_b: T) -> tuple[T, T]:
        return (of_b, of_a) if known(self.swap) else (of_a, of_b)

    def wait(self, pending: int, *accumulators: Accumulator) -> None:
        if known(self.is_wgmma) and not self.promotes:
            self.k.wgmma_wait(pending, *(acc.array for acc in accumulators))

    def _wgmma(
        self,
        result: RegisterArray,
        slot: Expr,
        is_first: Expr,
        corner: tuple[Expr, Expr, ExprLike],
        extent: tuple[int, int, int],
    ) -> None:
        """One committed group: `extent` counts instructions down and across, and elements of K."""
        k, shape, (row, col, first), (down, across, depth) = self.k, self.instruction.chosen, corner, extent
        left, right = self._in_order(self.a, self.b)
        k.wgmma_fence(result, *([self.held] if self.held else []))
        with k.unrolled("d", depth // shape.k) as d, k.unrolled("i", down) as i, k.unrolled("j", across) as j:
            inner = d * shape.k + first
            a: Fragment | MatrixDescriptor
            a = self._held_part(i, d) if self.held else left.descriptor(slot, row + i * shape.m, inner)
            b = right.descriptor(slot, col + j * shape.n, inner)
            part = result.part((i * across + j) * shape.d.registers, shape.d.registers)
            k.wgmma(shape, part, a, b, ~is_first | (d > 0))
        k.wgmma_commit()

    def start_lag(self, acc: Accumulator, spare_registers: int) -> None:
        converts = any(each and known(each.when) for each in self.converted)
        if known(self.is_wgmma | (self.fragment_registers > spare_registers)) or self.promotes or converts:
            return
        shape, (rows, cols) = self.instruction.chosen, map(int, self.warp_tile)
        assert shape.b is not None
        counts = rows // shape.m * shape.a.registers, cols // shape.n * shape.b.registers
        self.lag = Lag(self.k, self.a.dtype, counts, partial(self._add, acc, lift(0), lift(0)))

    def _mma(self, acc: Accumulator, slot: Expr, down: int, across: int) -> None:
        k, shape = self.k, self.instruction.chosen
        assert shape.b is not None
        together = self.b_at_once if self.b_at_once and across % self.b_at_once == 0 else across
        with k.unrolled("d", int(self.b.depth) // shape.k) as d:
            tiled = shape.a.tiled(down * shape.m, shape.k)
            a = self.held or self._fragments("a", tiled, self.a, slot, acc.row, d)
            with k.unrolled("first", across, step=together) as first:
                layout = shape.b.transposed().tiled(together * shape.n, shape.k)
                b = self._fragments("b", layout, self.b, slot, acc.col + first * shape.n, d)
                if not self.lag:
                    self._add(acc, d, first, a, b)
                    return
                self.lag.push(a, b)
            with k.when(d == 0):
                self.meanwhile()

    def _add(self, acc: Accumulator, d: Expr, first: Expr, a: RegisterArray, b: RegisterArray) -> None:
        """Slice `d` of the step, for the instructions from column `first` on that `b` holds."""
        k, shape = self.k, self.instruction.chosen
        assert shape.b is not None
        a_size, b_size, size = shape.a.registers, shape.b.registers, shape.d.registers
        down, across = int(self.warp_tile[0]) // shape.m, int(self.warp_tile[1]) // shape.n
        with k.unrolled("i", down) as i, k.unrolled("j", len(b) // b_size) as j:
            left = self._held_part(i, d) if self.held else a.part(i * a_size, a_size)
            number, right = i * across + first + j, b.part(j * b_size, b_size)
            if not self.promotes:
                k.mma(shape, acc.array.part(number * size, size), left, right)
                return
            sums = k.registers("sums", "f32", size)
            sums.fill(0)
            k.mma(shape, sums.part(), left, right)
            self._promote(acc, number, sums)

    def _fragments(
        self, name: str, layout: Layout, tile: SharedTile, slot: Expr, mn: Expr, d: Expr
    ) -> RegisterArray:
        if (conversion := self.converted[tile is self.b]) and known(conversion.when):
            return conversion.fragments(name, layout, slot, mn, d, self.instruction.chosen.k)
        held = self.k.registers(f"{name}_fragments", tile.dtype, layout.registers)
        load_operand(held, layout, tile, slot, mn, d * self.instruction.chosen.k)
        if known(self.rounds):
            with self.k.unrolled("e", layout.registers) as e:
                held[e] = held.view("f32")[e].to("tf32")
        return held

    def _held_part(self, i: Expr, d: Expr) -> Fragment:
        assert self.held is not None
        shape = self.instruction.chosen
        return self.held.part((i * (self.a.depth // shape.k) + d) * shape.a.registers, shape.a.registers)

    def _promote(self, acc: Accumulator, number: Expr, sums: RegisterArray) -> None:
        count = sums.registers.count
        with self.k.unrolled("e", count) as e:
            at = number * count + e
            acc.array[at] = (
                apply("fma", sums[e], self.scale(at), acc.array[at])
                if self.scale
                else acc.array[at] + sums[e]
            )
