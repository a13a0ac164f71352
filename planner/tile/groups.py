"""Work tiles of a product whose rows are cut into groups, at ends that only the GPU reads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tileproof.constraints.expr import TRUE, Expr, ceil_div, lift, maximum, minimum, select
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.builder import RegisterArray
from tileproof.planner.ir.program import WARP, Program
from tileproof.planner.ir.values import Value, apply, as_value, choose, shuffle_idx, shuffle_up
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.program import GlobalTensor
from tileproof.planner.tile.scans import last_lane_within, running
from tileproof.planner.tile.schedulers import GRID_ORDERS, USUAL_SIDE, OutputTile, Raster

_THREADS = 128
_LOADS_AT_ONCE = 4
_WARP_ROWS = 16


@dataclass(frozen=True, eq=False)
class GroupTile(OutputTile):
    """Its `entry` is its group."""

    number: Expr
    """Of its row of tiles."""
    is_spare: Expr
    """Its rows lie after the last group's."""


@dataclass(eq=False)
class GroupedRaster(Raster):
    """Each group starts a new row of tiles. A launch before lists those rows, and the one that owns each row.

    The main launch trusts nothing in these tables: it clamps what it reads, and stores only rows that it owns.
    """

    ends: GlobalTensor
    element_bytes: int
    skips: Expr
    """A warpgroup that lies wholly below its group leaves out its products."""

    def __post_init__(self) -> None:
        t, rows, self.groups = self.t, self.sizes[0], self.ends.shape[0]
        self.height = self.tile[0] * self.cluster[0]
        self.most = rows // self.height + minimum(self.groups + 1, rows)
        self._down = self.most
        self._fetched: Value | None = None
        super().__post_init__()
        self.first_rows, self.tile_groups, self.owners, self.count = (
            GlobalTensor(t, t.unique(name), "i32", (length,), "workspace", arbitrary=True)
            for name, length in (
                ("first_rows", self.most),
                ("tile_groups", self.most),
                ("owners", rows),
                ("tile_count", lift(1)),
            )
        )

    @property
    def clusters(self) -> list[Expr]:
        return [self._down, super().clusters[1]]

    def rules(self) -> Iterator[Rule]:
        yield from super().rules()
        sentence = "A grouped product has a flat or persistent grid, and does not split K."
        yield Rule(
            "grouped_grid", "lowering", sentence, (self.split_k == 1) & self.grid_order.is_in(GRID_ORDERS[:2])
        )

    def work(self) -> Work:
        """With uneven groups, the last tile of each is half empty, and a third of that can be skipped."""
        rows, across = self.sizes[0], self.clusters[1]
        down = ceil_div(rows, self.height) + select(self.skips, self.groups // 3, self.groups // 2)
        blocks = maximum(down, minimum(self.groups, rows)) * across * self.t.cluster
        return self.dealt(blocks) + Work(steps=self.k_steps, passes=lift(1), dram_bytes=self._read_again())

    def _read_again(self) -> Expr:
        """Tiles that share rows or columns each read them from memory, unless they run in the same round.

        It is less the columns of the groups that must be empty.
        """
        (rows, cols, depth), count = self.sizes, self.t.target.sm_count
        down, across = (
            maximum(ceil_div(rows, USUAL_SIDE) + self.groups // 2, self.groups),
            ceil_div(cols, 2 * USUAL_SIDE),
        )
        # In rounds, of which a whole one is `count`:
        between_columns = minimum(self.group_m, down) * (across - 1)
        between_rows = minimum(ceil_div(count, self.group_m), across)
        loaded = maximum(rows, minimum(self.groups, rows) * USUAL_SIDE // 2)
        again = loaded * between_columns + (down - self.groups) * cols * between_rows
        unread = (self.groups - minimum(self.groups, rows)) * cols
        return (again // count - unread) * (depth * self.element_bytes)

    @contextmanager
    def each_tile(self) -> Iterator[OutputTile]:
        k, size = self.k, int(self.t.cluster)
        self._down = k.let("tile_rows", self._read(self.count, lift(0), 1, self.most))
        first = k.block_x // size
        if known(self.persistent):
            with self.each_item() as item, self.tiles_of(item) as tile:
                yield tile
        else:
            with k.when(first < self.items), self.tiles_of(first) as tile:
                yield tile
        self._down = self.most

    @contextmanager
    def tiles_of(self, item: Expr) -> Iterator[OutputTile]:
        k, (cluster_m, cluster_n), (down, across, _) = self.k, self.cluster, self._grouped(item)
        number = k.let("tile_number", down)
        first = self._read(self.first_rows, number, 0, self.sizes[0] - 1)
        group = k.let("group", self._read(self.tile_groups, number, 0, self.groups))
        row = k.let("tile_row", first + k.cluster_rank % cluster_m * self.tile[0])
        col = k.let("tile_col", (across * cluster_n + k.cluster_rank // cluster_m) * self.tile[1])
        steps = k.let("steps", select(group < self.groups, self.k_steps, 1))
        yield GroupTile(
            steps, row, col, minimum(group, self.groups - 1), lift(0), lift(0), number, group >= self.groups
        )

    def reaches(self, tile: GroupTile, row: Expr) -> Expr:
        """Whether the tile has rows from this one on. They end where the next tile's start."""
        if not known(self.skips):
            return TRUE
        after = self._read(self.first_rows, minimum(tile.number + 1, self.most - 1), 0, self.sizes[0])
        return self.k.let("has_rows", (tile.row + row < after) | (tile.number + 1 >= self._down))

    def fetch_owners(self, first: Expr | None) -> None:
        """Brings the owners of a warp's rows into the cache while the steps run, if `first` is the first of them."""
        self._fetched = None
        if first is not None:
            row = first + self.k.lane % _WARP_ROWS
            self._fetched = self.k.read(self.owners.ir[row], row < self.sizes[0])

    def ownership(self, tile: GroupTile) -> Callable[[Expr], Expr]:
        """Whether a row is the tile's. None of a warp's is if its first is not, and that use keeps the fetch."""
        k, fetched = self.k, self._fetched
        has_rows = TRUE if fetched is None else k.index(shuffle_idx(fetched, 0), "first_owner") == tile.number
        return lambda row: (
            has_rows & (k.index(k.read(self.owners.ir[row], row < self.sizes[0]), "owner") == tile.number)
        )

    def _read(self, table: GlobalTensor, at: Expr, least: int, most: Expr) -> Expr:
        return minimum(maximum(self.k.index(self.k.read(table.ir[at])), least), most)

    def tables(self) -> Program:
        """Each warp scans the groups, one a lane. Thread i finds row i among them, and the i-th row of tiles."""
        rows, height = self.sizes[0], int(self.height)
        k = self.t.helper("group_tables", ceil_div(maximum(rows, self.most), _THREADS), _THREADS)
        i = k.let("i", k.block_x * _THREADS + k.thread)
        own, last = as_value(i, "i32"), as_value(rows, "i32")

        def whole_tiles(count: Value) -> Value:
            return (count.to("u32") / height).to("i32")

        def kept(name: str, value: Value | int) -> RegisterArray:
            held = k.registers(name, "i32")
            held[0] = value
            return held

        start, tiles, owner, first_row, group = (
            kept(name, 0) for name in ("start", "tiles", "owner", "first_row", "group")
        )
        with k.loop("first_group", self.groups + 1, step=WARP * _LOADS_AT_ONCE) as first:
            ends = k.registers("group_ends", "i32", _LOADS_AT_ONCE)
            with k.unrolled("j", _LOADS_AT_ONCE) as j:
                mine = first + j * WARP + k.lane
                k.load(ends.part(j, 1), self.ends.ir[mine], mine < self.groups)
            with k.unrolled("j", _LOADS_AT_ONCE) as j, k.when(first + j * WARP <= self.groups):
                given = choose(first + j * WARP + k.lane < self.groups, ends[j], last)
                end = kept("end", apply("min", running(k, "max", apply("max", given, start[0])), last))
                begin = kept("begin", shuffle_up(end[0], 1))
                begin[0] = choose(k.lane > 0, begin[0], start[0])
                count = kept("count", whole_tiles(end[0] - begin[0] + (height - 1)))
                after = kept("after", running(k, "add", count[0]) + tiles[0])
                before = kept("before", after[0] - count[0])

                def found(rising: Value) -> tuple[Expr, Value, Value]:
                    lane = last_lane_within(k, rising, i)
                    row, tile = (kept("found", shuffle_idx(each[0], lane)) for each in (begin, before))
                    return lane, row[0], tile[0]

                _, row, tile = found(begin[0])
                owner[0] = choose(start[0] <= own, tile + whole_tiles(own - row), owner[0])
                lane, row, tile = found(before[0])
                first_row[0] = choose(tiles[0] <= own, row + (own - tile) * height, first_row[0])
                group[0] = choose(tiles[0] <= own, as_value(first + j * WARP + lane, "i32"), group[0])
                start[0], tiles[0] = shuffle_idx(end[0], WARP - 1), shuffle_idx(after[0], WARP - 1)
        k.write(self.owners.ir[i], owner[0], i < rows)
        k.write(self.first_rows.ir[i], first_row[0], i < self.most)
        k.write(self.tile_groups.ir[i], group[0], i < self.most)
        k.write(self.count.ir[0], tiles[0], i == 0)
        return k.program()
