"""From accumulators to global memory: directly, or through shared memory with plain stores or TMA."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import TypeAlias

from tileproof.constraints.expr import (
    FALSE,
    Expr,
    ExprLike,
    all_of,
    ceil_div,
    implies,
    lift,
    maximum,
    minimum,
    select,
)
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.builder import Builder
from tileproof.planner.ir.memory import TensorMap
from tileproof.planner.ir.program import WARP, WARPGROUP
from tileproof.planner.tile.access import Access
from tileproof.planner.tile.bindings import Bindings
from tileproof.planner.tile.copies import SECTOR_BYTES, Boxing, tile_map
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import InstructionChoice, known
from tileproof.planner.tile.fragments import Accumulator, Finish, Piecewise, converted, store_fragments
from tileproof.planner.tile.program import GlobalTensor, TilePart
from tileproof.planner.tile.reads import first_registers
from tileproof.planner.tile.roles import STAGING_BARRIER
from tileproof.planner.tile.threads import ThreadLayout
from tileproof.planner.tile.tiles import ATOM_ROWS, BANK_LINE_BYTES, CHUNK_BYTES, SharedTile, panel_span
from tileproof.planner.tile.windows import Window
from tileproof.targets import instructions
from tileproof.targets.dtypes import itemsize

STAGING_ROWS = 16  # what one warp holds of an mma or wgmma accumulator
PARTIAL_BYTES = 4  # split-K partial sums are f32 or i32
_LANES_PER_CLOCK = 128
_PIECE_REGISTERS = 32  # whose other inputs are loaded together

Due: TypeAlias = Callable[[Expr], Expr]
"""Whether the time has come for a turn at staging, by its number."""


def each_run(
    k: Builder,
    acc: Accumulator,
    finish: Finish | Piecewise,
    width: int,
    store: Callable[[Expr, Finish], None],
) -> None:
    pieces, registers = Piecewise.of(finish), acc.layout.registers
    count = registers if pieces.whole else first_registers(acc.layout, _PIECE_REGISTERS).registers
    with k.unrolled("first", registers, step=count) as first:
        values = pieces.piece(first, count)
        with k.unrolled("i", count, step=width) as i:
            store(first + i, values)


def store_direct(k: Builder, acc: Accumulator, finish: Finish | Piecewise, out: Window, vector: int) -> None:
    """Each thread stores what it holds, at most `vector` elements at a time. `vector` divides a row of `out`."""

    def store(i: Expr, values: Finish) -> None:
        row, col = acc.position(i)
        row, col = k.let("row", row), k.let("col", col)
        result = converted(k, out.tensor.dtype, values, i, width)
        k.store(out.at(row, col), result.part(), out.holds(row, col))

    width = min(vector, acc.run)
    each_run(k, acc, finish, width, store)


@dataclass(eq=False)
class Epilogue(TilePart):
    """Stores a tensor-core accumulator. Each warp stages in slots of its own, so that none waits for another.

    A warp of a swapped wgmma holds only 16 columns, so there the warpgroup stages whole rows together.
    """

    suffix: str
    out: GlobalTensor
    path: Expr
    vector: Expr
    tile: tuple[Expr, Expr]
    warp_cols: Expr
    _: KW_ONLY
    overlays: Expr
    widest: Expr | int = BANK_LINE_BYTES
    """A staged row's bytes, at most."""
    several_pieces_down: Expr = FALSE
    align: Expr | None = None
    partial: Expr = FALSE
    """It stores split-K's sums instead."""
    instructions_each: int = 0
    """What finishing one result takes."""
    rows: Expr | None = None
    """How many rows of results there are, where a tile's rows do not run along one axis of `out`."""
    pitch: Expr | None = None
    """What each row of `out` starts and ends on a multiple of, where that is not its length."""
    boxing: Boxing | None = None
    instruction: InstructionChoice | None = None
    """Where it can be a swapped one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.swapped = self.instruction.swapped if self.instruction else FALSE
        self.size, self.staged = itemsize(self.out.dtype), self.path != "direct"
        self.cols = self.out.shape[-1] if self.pitch is None else self.pitch
        Access(self.t, self.suffix, "the output", self.path, self.vector, self.cols, self.size)
        self.staging = self._staging()

    def _staging(self) -> SharedTile:
        span, by_tma = panel_span(self.warp_cols * self.size, self.widest), self.path == "tma"
        # With two slots, one fills while TMA drains the other.
        several = self.swapped | self.several_pieces_down | (self.warp_cols * self.size != span)
        slots = self.t.roles.consumer_warps * select(by_tma & several, 2, select(self.staged, 1, 0))
        align = select(by_tma, maximum(span * ATOM_ROWS, BANK_LINE_BYTES), CHUNK_BYTES)
        return self._tile(
            (lift(STAGING_ROWS), span // self.size), span, slots, align if self.align is None else self.align
        )

    def _tile(self, shape: tuple[Expr, Expr], span: Expr, slots: Expr, align: Expr | int) -> SharedTile:
        given = {"span": span, "slots": slots, "overlays": self.overlays}
        return SharedTile(self.t, "staging", self.out.dtype, *shape, align=align, slot_word="slots", **given)  # type: ignore[arg-type]

    def rules(self) -> Iterator[Rule]:
        target, dtype = self.t.target, self.out.dtype
        yield Rule(
            "output_type",
            "lowering",
            "Results become bf16 or 8-bit floats by an instruction that only GPUs which multiply them have.",
            lift(dtype in ("f32", "f16", "i32") or bool(instructions(target, dtype))),
            detail=lambda _: f"{target.name} ({target.arch}) cannot convert to {dtype}",
        )
        sentence = "A row of the staging buffer holds a whole number of vector stores."
        yield Rule("staging_rows", "lowering", sentence, implies(self.staged, self._holds_vectors))
        if self.instruction and self.swapped is not FALSE:
            sentence = "A swapped wgmma's results are staged only as 16-bit elements, 16 rows at a time."
            whole = (self.instruction.width % STAGING_ROWS == 0) & (self.size == 2)
            yield Rule("swapped_staging", "lowering", sentence, implies(self.staged & self.swapped, whole))

    @property
    def _holds_vectors(self) -> Expr:
        return self.warp_cols * self.size % CHUNK_BYTES == 0

    def _piece_bytes(self, size: Expr) -> Expr:
        """Of a row, stored at once. Four lanes hold each row of an accumulator, and eight each column."""
        direct = select(self.swapped, 8, 4 * minimum(self.vector, 2))
        return select(self.staged, self.staging.span, direct * size)

    def work(self) -> Work:
        rows, cols = self.out.shape[-2] if self.rows is None else self.rows, self.cols
        results, size = (
            minimum(self.tile[0], rows) * self.tile[1],
            select(self.partial, PARTIAL_BYTES, self.size),
        )
        piece = self._piece_bytes(size)
        pieces = results * size // piece
        return Work(
            stored_bytes=results * size,
            stored_rows=select(self.swapped & ~self.staged, 2 * pieces, pieces),  # one element a lane
            partial_sectors=select((piece < SECTOR_BYTES) | (cols * size % SECTOR_BYTES != 0), pieces, 0),
            staged_stores=select(self.path == "staged", results // self.vector, 0),
            activation_clocks=select(self.partial, 0, results * self.instructions_each // _LANES_PER_CLOCK),
        )

    @cached_property
    def _map(self) -> TensorMap:
        return tile_map(self.out.ir, self.staging, boxing=self.boxing)

    def store(
        self, acc: Accumulator, finish: Finish | Piecewise, out: Window, is_due: Due | None = None
    ) -> None:
        """Call `drain` before the kernel ends."""
        k = self.k
        if not known(self.staged):
            store_direct(k, acc, finish, out, int(self.vector))
            return
        pieces, together = acc.layout.registers // self._per_piece, self._team // WARP
        rest = pieces % together

        def stage(piece: Expr, count: int) -> None:
            with k.when(is_due(piece // together) if is_due else True):
                self._stage(acc, Piecewise.of(finish), out, piece, count, is_due is not None)

        with k.unrolled("piece", pieces - rest, step=together) as piece:
            stage(piece, together)
        if rest:
            stage(lift(pieces - rest), rest)

    def turns(self, registers: ExprLike) -> Expr:
        """How often staging is filled for a tile of so many results in each thread."""
        return ceil_div(lift(registers) * WARP, maximum(STAGING_ROWS * self.staging.cols, 1))

    @property
    def _team(self) -> int:
        """The threads that stage a piece together. They have as many slots as their warps would."""
        return WARPGROUP if known(self.swapped) else WARP

    @property
    def _per_piece(self) -> int:
        return STAGING_ROWS * int(self.staging.cols) // self._team

    def _stage(
        self, acc: Accumulator, finish: Piecewise, out: Window, piece: Expr, count: int, alone: bool
    ) -> None:
        """`count` pieces from `piece` on, between one pair of barriers. If `alone`, they need only the last slot."""
        k, tile, warps, team = self.k, self.staging, int(self.t.roles.consumer_warps), self._team
        together, turns, member = team // WARP, int(tile.slots) // warps, k.thread % team
        own, by_tma = k.warp % warps // together, known(self.path) == "tma"
        meet = k.warp_barrier if team == WARP else partial(self._meet, own)
        slot = k.let(
            "staging_slot", (own * turns + (turns - 1 if alone else piece // together % turns)) * together
        )
        firsts = [(piece + at) * self._per_piece for at in range(count)]
        corners = [acc.layout(acc.lane // team * team, first) for first in firsts]
        windows = [
            out.shifted(k.let("piece_row", acc.row + row), k.let("piece_col", acc.col + col))
            for row, col in corners
        ]
        values = finish.piece(firsts[0], self._per_piece)
        if by_tma:
            # After an odd number of turns the last store read the slot that the next tile fills first.
            odd = self.turns(acc.layout.registers) % turns != 0
            reuses_last = ((piece == 0) & odd) | alone
            with k.when((member == 0) & reuses_last):
                k.tma_store_wait(0)
            with k.when((member == 0) & ~reuses_last):
                k.tma_store_wait(turns - 1)
            meet()
        for at, first in enumerate(firsts):
            values = finish.piece(first, self._per_piece) if at else values
            store_fragments(acc, values, first, self._per_piece, tile, slot + at)
        if not by_tma:
            meet()
            threads = ThreadLayout.along_panels(tile, int(self.vector), member, team)
            for at, window in enumerate(windows):
                self._copy_out(threads, slot + at, window, True)
            meet()
            return
        k.proxy_fence()
        meet()
        with k.when(member == 0):
            for at, window in enumerate(windows):
                k.tma_store(self._map, window.coords(0, 0), tile.corner(slot + at, 0, 0))
            k.tma_store_commit()

    def _meet(self, warpgroup: Expr) -> None:
        """A barrier whose number varies would take all 16, and an SM has only 64."""
        for number in range(warpgroup.hi + 1):
            with self.k.when(warpgroup == number):
                self.k.barrier(STAGING_BARRIER + number, self._team)

    def drain(self) -> None:
        """Shared memory must outlive the TMA stores that read it."""
        with self.k.when((self.path == "tma") & (self.k.lane == 0)):
            self.k.tma_store_wait(0)

    def _copy_out(self, threads: ThreadLayout, slot: Expr, out: Window, unroll: bool) -> None:
        k = self.k
        with threads.each(k, unroll) as (row, col):
            held = k.registers("staged", self.staging.dtype, int(self.vector))
            k.load(held.part(), self.staging.at(slot, row, col))
            k.store(out.at(row, col), held.part(), out.holds(row, col))


@dataclass(eq=False)
class BoundEpilogue(Epilogue):
    """Stores an fma accumulator. It stages the whole tile, so that the store stage can have its own binding."""

    bindings: Bindings

    def _staging(self) -> SharedTile:
        return self._tile(self.tile, lift(0), select(self.staged, 1, 0), CHUNK_BYTES)

    def rules(self) -> Iterator[Rule]:
        yield from super().rules()
        pairs = zip(self.bindings.bound["store"], self.bindings.bound["compute"], strict=True)
        yield Rule(
            "store_from_registers",
            "hardware",
            "A direct store has the compute phase's bindings: a thread stores only its own registers.",
            self.staged | all_of(*(store == compute for store, compute in pairs)),
            definition=True,
        )

    @property
    def _holds_vectors(self) -> Expr:
        return self.tile[1] % self.vector == 0

    def _piece_bytes(self, size: Expr) -> Expr:
        along_rows = self.bindings.bound["store"][0] == "n"
        return select(along_rows, BANK_LINE_BYTES, self.vector * size)

    def store(
        self, acc: Accumulator, finish: Finish | Piecewise, out: Window, is_due: Due | None = None
    ) -> None:
        def stage(i: Expr, values: Finish) -> None:
            result = converted(k, self.staging.dtype, values, i, acc.run)
            k.store(self.staging.at(0, *acc.position(i)), result.part())

        k, staged = self.k, known(self.staged)
        with k.when(self.bindings.active()):
            if not staged:
                store_direct(k, acc, finish, out, int(self.vector))
                return
            each_run(k, acc, finish, acc.run, stage)
        k.barrier()
        self._copy_out(
            self.bindings.thread_layout("store", self.staging, int(self.vector)), lift(0), out, False
        )
