"""The copies of queries, keys and values into shared memory."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tileproof.constraints.expr import TRUE, Expr, ceil_div, lift, maximum, select
from tileproof.constraints.families.banks import by_case
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.memory import Ring, TensorMap
from tileproof.planner.ir.program import WARP
from tileproof.planner.kernels.attention.rows import Place, QueryTile, RowWindow
from tileproof.planner.tile.copies import Copy
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.threads import ThreadLayout
from tileproof.planner.tile.tiles import ATOM_ROWS, CHUNK_BYTES, SharedTile
from tileproof.planner.tile.windows import Window

if TYPE_CHECKING:
    from tileproof.planner.kernels.attention.program import AttentionProgram

_NO_PAGE = -1  # TMA gives zeros for it
_PAGES_AT_ONCE = 8


@dataclass(eq=False)
class PaddedTile(SharedTile):
    """The products read only its first `used` columns. The others make its rows whole, wide panels."""

    _: KW_ONLY
    used: Expr

    def __post_init__(self) -> None:
        super().__post_init__()
        self.extent = select(self.k_major, self.rows, self.used)
        self.depth = select(self.k_major, self.used, self.rows)
        self.nbytes = self.rows * self.used * self.size


@dataclass(eq=False)
class RowCopy(Copy):
    """By TMA it is one box for every `box_rows` rows, at the place of their first."""

    t: "AttentionProgram"
    tile: PaddedTile
    _: KW_ONLY
    parts: Expr
    """The tiles that lie side by side along the source's last axis."""

    @property
    def box(self) -> tuple[int, ...]:
        """Its extents on the source's outer axes."""
        return self.t.f.packing.box

    @property
    def box_rows(self) -> int:
        return math.prod(self.box)

    def step_work(self) -> Work:
        """Where rows start off a sector, TMA pays for each row of a panel, however narrow."""
        tile, work = self.tile, super().step_work()
        rows = tile.rows * tile.row_bytes // tile.span
        off_sector = (self.path == "tma") & (work.misaligned_lines > 0)
        return replace(work, rows=rows, misaligned_lines=select(off_sector, rows, work.misaligned_lines))

    def places(self, tile: QueryTile, step: Expr) -> Place:
        return partial(self.t.f.packing.place, tile)

    def window(self, work_tile: QueryTile, step: Expr) -> Window:
        column, last = work_tile.part % self.parts * self.tile.used, (self.parts - 1) * self.tile.used
        return RowWindow.of(self.source, self.places(work_tile, step), column, last + self.tile.cols)

    @cached_property
    def _boxes(self) -> TensorMap:
        return self.k.tensor_map(self.source, (*self.box, self.tile.panel_cols), self.tile.swizzle)

    def by_tma(self, slot: Expr, window: Window, ring: Ring) -> None:
        k, tile = self.k, self.tile
        for row in range(0, int(tile.rows), self.box_rows):
            with k.unrolled("col", int(tile.cols), step=tile.panel_cols) as col:
                k.tma_load(tile.corner(slot, row, col), self._boxes, window.coords(row, col), ring)


@dataclass(eq=False)
class KeyCopy(RowCopy):
    """Of keys or values. Nothing past a sequence's end is read, since a NaN there would survive a weight of 0.

    Threads guard each row. TMA cannot, so the last box starts early and ends with the sequence. What it
    takes in before its own keys is zeros, outside the page, or earlier tokens. The mask hides that `gap`.
    """

    def rules(self) -> Iterator[Rule]:
        yield from super().rules()
        size = self.t.op.page_size or ATOM_ROWS
        yield Rule(
            "page_rows",
            "lowering",
            "TMA fills a tile in whole 8-row swizzle atoms, so its pages hold a multiple of 8 keys.",
            lift(size % ATOM_ROWS == 0),
            detail=lambda _: f"these hold {size}",
        ).when(self.path == "tma")

    @property
    def box(self) -> tuple[int, ...]:
        op, rows = self.t.op, int(self.tile.rows)
        if op.page_size:
            return 1, math.gcd(rows, op.page_size), 1
        return (rows, 1) if op.varlen else (1, 1, rows)

    @property
    def _starts_early(self) -> bool:
        return self.t.op.ragged and known(self.path) == "tma"

    def gap(self, tile: QueryTile) -> tuple[Expr, Expr] | None:
        """Where the last box begins, and by how many rows its keys are moved."""
        if not self._starts_early:
            return None
        keys, rows = tile.sequence.keys, self.box_rows
        return keys // rows * rows, (rows - keys % rows) % rows

    def clear_other_sequences(self, tile: QueryTile, slot: Expr) -> None:
        """A packed sequence shorter than the box comes with the end of those before it, which may hold NaN."""
        if not self._starts_early or self.t.op.page_size:
            return
        k, keys, vector = self.k, tile.sequence.keys, CHUNK_BYTES // self.tile.size
        threads = int(self.t.roles.consumer_warps) * WARP
        with k.when(keys < self.box_rows):
            zeros = k.registers("zeros", self.tile.dtype, vector)
            zeros.fill(0)
            layout = ThreadLayout.along_panels(self.tile, vector, k.thread % threads, threads)
            with layout.each(k, unroll=False) as (row, col):
                k.store(self.tile.at(slot, row, col), zeros.part(), row + keys < self.box_rows)
            k.proxy_fence()
            k.barrier(threads=threads)

    def step_work(self) -> Work:
        """Threads wait for their page numbers: once, or where there are many, before each copy."""
        size, rows, work = self.t.op.page_size, self.tile.rows, super().step_work()
        if not size:
            return work
        few = (rows <= _PAGES_AT_ONCE * size) & ((rows % size == 0) | (size % rows == 0))
        waits = select(few, 1, ceil_div(work.copies, self.t.threads * _PAGES_AT_ONCE))
        return work + Work(load_batches=select(self.path == "tma", 0, waits))

    def places(self, tile: QueryTile, step: Expr) -> Place:
        """Rows are set against bounds that count from the step's first key, which saves a producer's registers."""
        k, op, order, sequence = self.k, self.t.op, self.t.order, tile.sequence
        first, head = order.first_key(tile, step), tile.first_head // self.t.f.packing.group
        whole = not order.has_empty_tiles and sequence.keys.factor % int(self.tile.rows) == 0
        end = sequence.keys - first
        if not op.ragged:
            return lambda row: ((sequence.number, head, first + row), TRUE if whole else row < end)
        begin = k.let("rows_begin", order.keys_begin(sequence, tile.first_query) - first) if op.window else 0
        end, moved, rows, size = k.let("rows_end", end), self._starts_early, self.box_rows, op.page_size

        def is_used(row: Expr, count: int) -> Expr:
            """Whether any of so many rows is."""
            return (row < end) & (row + count > begin)

        def page_of(row: Expr, count: int) -> Expr:
            at = first // size + row // size if rows == size else (first + row) // lift(size or 1)
            entry = self.t.arguments.use(k, "page_table")[sequence.number, at]
            return k.index(k.read(entry, is_used(row, count)), "page")

        # A step's few page numbers load together, and a producer's while it waits for a slot.
        boxes = range(0, int(self.tile.rows), rows)
        ahead = size and (moved or len(boxes) <= _PAGES_AT_ONCE)
        pages = [page_of(lift(row), rows) for row in boxes] if ahead else []

        def place(row: Expr) -> tuple[tuple[Expr, ...], Expr]:
            inside = is_used(row, rows if moved else 1)
            early = maximum(row + rows - end, 0) if moved else lift(0)
            if not size:
                token = sequence.kv_start + first + row - early
                return (select(inside, token, -rows) if moved else token, head), inside
            earlier = [(row < start + rows, page) for start, page in zip(boxes, pages[:-1], strict=False)]
            page = by_case(earlier, pages[-1]) if pages else page_of(row, 1)
            page = select(inside, page, _NO_PAGE) if moved else k.let("row_page", page)
            return (page, (first + row) % size - early, head), inside & self.has_page(page)

        return place

    def has_page(self, page: Expr) -> Expr:
        return (page >= 0) & (page < self.source.shape[0])
