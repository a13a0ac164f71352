"""The copy of a tile from global to shared memory: by TMA, by cp.async, or through registers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from tileproof.constraints.expr import FALSE, TRUE, Expr, ceil_div, lift, maximum, minimum, round_up, select
from tileproof.constraints.families.banks import by_case
from tileproof.constraints.families.tiling import divides
from tileproof.constraints.layout import Digit, Layout
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.memory import Ring, Tensor, TensorMap
from tileproof.planner.tile import access
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.program import GlobalTensor, TilePart
from tileproof.planner.tile.threads import ThreadLayout
from tileproof.planner.tile.tiles import ATOM_ROWS, BANK_LINE_BYTES, CHUNK_BYTES, SharedTile
from tileproof.planner.tile.windows import Box, Window
from tileproof.targets.target import Feature

SECTOR_BYTES = 32
_LOADS_IN_FLIGHT = 8  # of plain loads, which each hold registers until they land
_ONE = lift(1)


Boxing: TypeAlias = Callable[[int, int], Box]
"""The box of so many rows and columns of a tile, where these are not a tensor's last two axes."""


def tile_map(tensor: Tensor, tile: SharedTile, rows: int = 0, boxing: Boxing | None = None) -> TensorMap:
    """The tensor map whose box is a panel of `tile`, or so many rows of one."""
    shape = rows or int(tile.rows), tile.panel_cols
    box = boxing(*shape) if boxing else Box((*[1] * (len(tensor.shape) - 2), *shape))
    return tile.k.tensor_map(tensor, box.sides, tile.swizzle, box.steps)


@dataclass(eq=False)
class Copy(TilePart):
    """Fills a slot of `tile` from whichever of `sources` is the last to be there, with zeros outside it."""

    name: str
    """In its rules' ids. One that never goes by TMA needs none."""
    tile: SharedTile
    sources: Sequence[GlobalTensor]
    origin: Callable[[Any, Expr], Sequence[Expr] | Window]
    """The tile's first element, or its whole window, from the work tile and the step."""
    path: Expr
    vector: Expr
    _: KW_ONLY
    when: Expr = TRUE
    covers: tuple[Expr, Expr] | None = None
    """Along the tile's extent: the tensor's size, and the tiles that cover it, where they can overhang much."""
    spare_rows: bool = False
    """That size is fixed, and the tile's rows past it may hold anything."""
    blocks: Expr = _ONE
    """Of a cluster, side by side along the tile's extent."""
    sharers: Expr = _ONE
    """Blocks of a cluster that need the same tile. Their ranks are `rank_step` apart."""
    rank_step: Expr = _ONE
    threads: Callable[[SharedTile, int], ThreadLayout] | None = None
    boxing: Boxing | None = None
    """For the first of `sources`."""
    _maps: dict[int, TensorMap] = field(default_factory=dict, init=False)

    def rules(self) -> Iterator[Rule]:
        if not self.name:
            return
        by_tma, label = self.path == "tma", self.tile.label
        yield access.tma_box(f"tma_box_{self.name}", label, self.tile.rows // self.sharers).when(by_tma)
        if self.sharers.hi > 1:
            sentence = f"Each block's share of a multicast tile of {label} is whole 8-row swizzle atoms."
            unit = self.sharers * ATOM_ROWS
            yield divides(f"multicast_share_{self.name}", "lowering", sentence, unit, self.tile.rows).when(
                by_tma
            )

    def uses(self, feature: Feature) -> Expr:
        return self.when & (self.path == access.PATHS[feature])

    def bank_ways(self) -> Expr:
        """Of its writes: as many threads as divide a row lie along it, and the next ones on the rows below."""
        chunk, ways = CHUNK_BYTES // self.tile.size, []
        for across in (8, 4, 2, 1):
            lanes = Layout((Digit(across, col=chunk), Digit(8 // across, row=1)), ())
            ways.append((self.tile.row_bytes % (across * CHUNK_BYTES) == 0, self.tile.bank_ways(lanes)))
        return select(self.tile.span == 0, by_case(ways, 1), 1)

    def step_work(self) -> Work:
        """The pipeline counts it, if the copy is made on every step."""
        tile, by_tma = self.tile, self.when & (self.path == "tma")
        nbytes, line_bytes = select(self.when, tile.nbytes, 0), tile.depth * tile.size
        piece = select(tile.span > 0, maximum(tile.span, 1), minimum(tile.row_bytes, BANK_LINE_BYTES))
        size, count = self.covers or (tile.extent, _ONE)
        count = select(self._stays_inside, 1, count)
        outside = maximum(tile.extent - ceil_div(size, maximum(count, 1)), 0)
        misaligned = FALSE
        for source in self.sources:
            pitch = (*source.shape, *source.strides)[-2]
            misaligned = select(source.when, pitch * tile.size % SECTOR_BYTES != 0, misaligned)
        copies = nbytes // (self.vector * tile.size)
        return Work(
            shared_bytes=nbytes,
            l2_bytes=select(self.when, minimum(tile.extent, size) * line_bytes // self.sharers, 0),
            rows=nbytes // piece,
            short_rows=select(tile.row_bytes < BANK_LINE_BYTES, nbytes // piece, 0),
            filled_rows=select(by_tma, outside * line_bytes // piece, 0),
            misaligned_lines=select(misaligned, nbytes // self.sharers // BANK_LINE_BYTES, 0),
            copies=select(by_tma, 0, copies),
            load_batches=select(self.path == "sync", ceil_div(copies, self.t.threads * _LOADS_IN_FLIGHT), 0),
        )

    @property
    def source(self) -> Tensor:
        return [source for source in self.sources if known(source.when)][-1].ir

    def window(self, work_tile: Any, step: Expr) -> Window:
        reach = self.tile.place(self.tile.extent * self.blocks, self.tile.depth)
        origin = self.origin(work_tile, step)
        return origin if isinstance(origin, Window) else Window.stepping(self.source, origin, reach)

    @property
    def _stays_inside(self) -> Expr:
        return lift(self.tile.k_major) & self.spare_rows

    def _share(self, window: Window) -> Iterator[tuple[TensorMap, Expr, Expr]]:
        """This block's share of a panel: each box, its row in the tile, and the row of the window that it reads.

        TMA fills rows outside the tensor slowly, and one slow block keeps its neighbours' requests from merging.
        So a share is cut where the tensor ends in the last tile, and a box past that end reads the last rows again.
        """
        share = int(self.tile.rows // self.sharers)
        own = self.k.cluster_rank // self.rank_step % self.sharers * share
        if not (self.covers and known(self._stays_inside & (self.covers[0] >= share))) or share % ATOM_ROWS:
            yield self._map(share), own, own
            return
        size, count = self.covers
        end = int(round_up(size, ATOM_ROWS))
        cut = end % share
        for first, rows in ((0, cut), (cut, share - cut)):
            overhangs = known(count * self.tile.rows - share + first + rows > end)
            if rows:
                last = end - rows - window.first_row
                yield self._map(rows), own + first, minimum(own + first, last) if overhangs else own + first

    def _map(self, rows: int) -> TensorMap:
        if rows not in self._maps:
            boxing = self.boxing if self.source is self.sources[0].ir else None
            self._maps[rows] = tile_map(self.source, self.tile, rows, boxing)
        return self._maps[rows]

    def prefetch(self, window: Window) -> None:
        with self.k.unrolled("col", int(self.tile.cols), step=self.tile.panel_cols) as col:
            for box, _, row in self._share(window):
                self.k.tma_prefetch(box, window.coords(row, col))

    def by_tma(self, slot: Expr, window: Window, ring: Ring) -> None:
        """Loads each panel; under multicast, this block's share of its rows for all the sharers."""
        k, tile, sharers, apart = self.k, self.tile, int(self.sharers), int(self.rank_step)
        mask = None
        if sharers > 1:
            first = k.cluster_rank % apart + k.cluster_rank // (apart * sharers) * (apart * sharers)
            ranks = sum(1 << (number * apart) for number in range(sharers))
            mask = by_case([(first == rank, ranks << rank) for rank in range(1, first.hi + 1)], ranks)
        with k.unrolled("col", int(tile.cols), step=tile.panel_cols) as col:
            for box, to, row in self._share(window):
                k.tma_load(tile.corner(slot, to, col), box, window.coords(row, col), ring, multicast=mask)

    def by_threads(self, slot: Expr, window: Window) -> None:
        """With cp.async, the caller commits and waits."""
        tile, vector = self.tile, int(self.vector)
        if self.threads:
            threads = self.threads(tile, vector)
        else:
            threads = ThreadLayout.along_panels(tile, vector, self.k.thread, int(self.t.threads))
        (self._async if known(self.path) == "async" else self._sync)(slot, window, vector, threads)

    def _async(self, slot: Expr, window: Window, vector: int, threads: ThreadLayout) -> None:
        k, tile, (*_, rows, cols) = self.k, self.tile, (lift(1), *window.tensor.shape)
        with threads.each(k) as (row, col):
            *_, at_row, at_col = lift(0), *window.coords(row, col)
            valid, overhangs = lift(vector), FALSE
            if window.cuts(vector):
                valid = minimum(maximum(cols - at_col, 0), vector)
                # compute-sanitizer counts a cut vector as read whole, and the last row need have no padding.
                overhangs = (at_row == rows - 1) & (at_col < cols) & (at_col + vector > cols)
            with k.when(~overhangs):
                valid_bytes = select(window.holds(row, col), valid * tile.size, 0)
                k.async_copy(tile.at(slot, row, col), window.at(row, col), vector * tile.size, valid_bytes)
            with k.when(overhangs):
                held = k.registers("last", tile.dtype, vector)
                held.fill(0)
                window.load_cut(k, held, 0, row, col, vector)
                k.store(tile.at(slot, row, col), held.part())

    def _sync(self, slot: Expr, window: Window, vector: int, threads: ThreadLayout) -> None:
        """Several loads at a time, so that their latencies overlap."""
        k, tile = self.k, self.tile
        room = max(vector, 4 // tile.size)
        most = _LOADS_IN_FLIGHT * 8 // max(vector * tile.size, 8)
        batch = max(size for size in range(1, most + 1) if threads.turns % size == 0)
        with k.loop("first_turn", threads.turns, step=batch) as first:
            held = k.registers("in_flight", tile.dtype, batch * room)
            held.fill(0)
            with k.unrolled("turn", batch) as turn, threads.turn(k, first + turn) as (row, col):
                window.load(k, held, turn * room, row, col, vector)
            with k.unrolled("turn", batch) as turn, threads.turn(k, first + turn) as (row, col):
                k.store(tile.at(slot, row, col), held.part(turn * room, vector))
