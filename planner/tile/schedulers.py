"""Work schedulers: which work tiles each block takes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import permutations
from typing import Generic, TypeVar

from tileproof.constraints.expr import Expr, any_of, ceil_div, implies, lift, maximum, minimum, select, table
from tileproof.constraints.families import binding
from tileproof.constraints.families.banks import by_case
from tileproof.constraints.rule import Rule, limit
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.program import TilePart
from tileproof.targets.loader import filled_sms

GRID_ORDERS = ("persistent", "flat", *(",".join(order) for order in permutations(("m", "n", "batch"))))
USUAL_SIDE = 128  # stands for a tile's in costs that are not to steer the choice of the tile


@dataclass(frozen=True, eq=False)
class WorkTile:
    steps: Expr


W = TypeVar("W", bound=WorkTile)


@dataclass(eq=False)
class Scheduler(TilePart, ABC, Generic[W]):
    """Deals `items` to clusters: one each, or in turn to those that are resident. Create it last."""

    grid_order: Expr

    def __post_init__(self) -> None:
        super().__post_init__()
        t, filled = self.t, filled_sms(self.t.target)
        self.persistent = self.grid_order == "persistent"
        self.blocks = t.cluster * t.cluster_k
        cases = [(self.blocks == size, sms) for size, sms in enumerate(filled, 1) if sms != filled[-1]]
        self.usable_sms = by_case(cases, filled[-1])
        self.resident = maximum(self.usable_sms // t.cluster * t.blocks_per_sm, 1)
        clusters = select(self.persistent, minimum(self.items, self.resident), self.items)
        t.grid = self.grid(clusters * t.cluster)

    @property
    @abstractmethod
    def items(self) -> Expr: ...

    @property
    def covered(self) -> Iterable[tuple[Expr, Expr]]:
        """The size of each axis that tiles can overhang, and the step in which they cover it."""
        return ()

    @abstractmethod
    def tiles_of(self, item: Expr) -> AbstractContextManager[W]: ...

    def grid(self, blocks: Expr) -> tuple[Expr, ...]:
        return (blocks,)

    def rules(self) -> Iterator[Rule]:
        t = self.t
        yield from binding.grid_rules(t.target.limits.grid, t.grid)
        end = maximum(0, *(size - 1 - (size - 1) % step + step for size, step in self.covered))
        sentence = (
            "TMA's coordinates are signed 32-bit numbers, so its last tile ends by element 2^31 of an axis."
        )
        by_tma = any_of(*(part.uses("tma") for part in t.parts))
        yield limit("tma_coordinates", "lowering", sentence, end, 2**31, "elements").when(by_tma)

    def dealt(self, blocks: Expr, tiles_each: Expr | int = 1) -> Work:
        """The work of `blocks` items, counted for each block of a cluster."""
        per_sm = ceil_div(blocks, self.usable_sms)
        return Work(
            cluster=self.blocks,
            runs_ahead=self.persistent & (self.t.roles.producer_warps > 0),
            tiles=blocks * tiles_each,
            tiles_per_sm=per_sm * tiles_each,
            rounds=ceil_div(per_sm, maximum(self.t.blocks_per_sm, 1)) * tiles_each,
        )

    @contextmanager
    def each_tile(self) -> Iterator[W]:
        """Every block of a cluster takes the same number of tiles and steps, as multicast needs."""
        k, size = self.k, int(self.t.cluster)
        if not known(self.persistent):
            with self.tiles_of(k.block_x // size) as tile:
                yield tile
            return
        with self.each_item() as item, self.tiles_of(item) as tile:
            yield tile

    @contextmanager
    def each_item(self) -> Iterator[Expr]:
        """Of a persistent grid. Inside, `round` counts the cluster's items, and `has_next` says if more follow."""
        k, step = self.k, self.resident  # a smaller grid has only one round
        with k.loop("item", self.items, start=k.block_x // int(self.t.cluster), step=step) as item:
            self.item, self.round, self.has_next = item, item // step, item + step < self.items
            yield item


@dataclass(frozen=True, eq=False)
class OutputTile(WorkTile):
    row: Expr
    col: Expr
    entry: Expr
    """Of the batch."""
    slice: Expr
    first_step: Expr


@dataclass(eq=False)
class Raster(Scheduler[OutputTile]):
    """Tiles of a batch of (m, n) outputs, each in `split_k` slices of the steps."""

    sizes: tuple[Expr, Expr, Expr]
    batch: Expr
    tile: tuple[Expr, Expr, Expr]
    cluster: tuple[Expr, Expr]
    split_k: Expr
    group_m: Expr

    @property
    def covered(self) -> list[tuple[Expr, Expr]]:
        axes = zip(self.sizes, self.tile, (*self.cluster, lift(1)), strict=True)
        return [(size, tile * blocks) for size, tile, blocks in axes]

    @property
    def clusters(self) -> list[Expr]:
        """Along m and n."""
        return [ceil_div(*axis) for axis in self.covered[:2]]

    @property
    def group_height(self) -> Expr:
        """In clusters."""
        return maximum(self.group_m // self.cluster[0], 1)

    @property
    def k_steps(self) -> Expr:
        return ceil_div(*self.covered[2])

    @property
    def items(self) -> Expr:
        down, across = self.clusters
        return down * across * (self.batch * self.split_k)

    def grid(self, blocks: Expr) -> tuple[Expr, ...]:
        down, across = (count * size for count, size in zip(self.clusters, self.cluster, strict=True))
        extents = {"m": down, "n": across, "batch": self.batch * self.split_k}
        found = []
        for axis, otherwise in enumerate((blocks, lift(1), lift(1))):
            loop = table(self.grid_order, {order: [*order.split(","), "", ""][axis] for order in GRID_ORDERS})
            found.append(by_case([(loop == name, extent) for name, extent in extents.items()], otherwise))
        return tuple(found)

    def rules(self) -> Iterator[Rule]:
        t, in_cluster = self.t, self.t.cluster > 1
        sentence = "Every slice of K has at least one step."
        yield limit("split_k_steps", "lowering", sentence, self.split_k, self.k_steps, "steps")
        yield from super().rules()
        yield binding.cluster_size(t.target.limits.cluster_size, self.blocks)
        yield Rule(
            "cluster_multicasts",
            "lowering",
            "The blocks of a cluster share their tiles by TMA multicast.",
            implies(in_cluster, (t.roles.producer_warps > 0) & t.target.has("multicast")),
            definition=True,
        )
        sentence = "Clusters lie along the x axis of a flat or persistent grid."
        yield Rule(
            "cluster_grid", "lowering", sentence, implies(in_cluster, self.grid_order.is_in(GRID_ORDERS[:2]))
        )
        sentence = "`cluster_k` above 1 needs a flat grid."
        holds = implies(t.cluster_k > 1, self.grid_order == "flat")
        yield Rule("cluster_k_grid", "lowering", sentence, holds)
        sentence = "With both multicast and `cluster_k`, all slices of K have the same number of steps."
        holds = implies(in_cluster & (t.cluster_k > 1), self.k_steps % self.split_k == 0)
        yield Rule("cluster_k_steps", "lowering", sentence, holds)

    def work(self) -> Work:
        least = self.batch * ceil_div(self.sizes[0], self.tile[0]) * ceil_div(self.sizes[1], self.tile[1])
        # The second is never the larger, but the solver can bound it before it has chosen a cluster.
        blocks = maximum(self.items * self.t.cluster, least * self.split_k)
        steps = Work(steps=ceil_div(self.k_steps, self.split_k), least_steps=least * self.k_steps)
        return self.dealt(blocks) + steps

    @contextmanager
    def tiles_of(self, item: Expr) -> Iterator[OutputTile]:
        k, order, split = self.k, known(self.grid_order), int(self.split_k)
        together, sharers = int(self.t.cluster_k) > 1, int(self.t.cluster)
        if order in GRID_ORDERS[:2]:
            down, across, layer = self._grouped(item // split if together else item)
        else:
            index = dict(zip(order.split(","), (k.block_x, k.block_y, k.block_z), strict=True))
            down, across, layer = index["m"], index["n"], index["batch"]
        (tile_m, tile_n, _), (cluster_m, cluster_n), rank = self.tile, self.cluster, k.cluster_rank % sharers
        row = k.let("tile_row", (down * cluster_m + rank % cluster_m) * tile_m)
        col = k.let("tile_col", (across * cluster_n + rank // cluster_m) * tile_n)
        entry = k.let("entry", layer if together else layer // split)
        part = k.let("k_slice", k.cluster_rank // sharers if together else layer % split)
        if self.k_steps.factor % split == 0:
            steps = self.k_steps // split
            first = k.let("first_step", part * steps)
        else:
            first = k.let("first_step", part * self.k_steps // split)
            steps = maximum((part + 1) * self.k_steps // split - first, 1)
        yield OutputTile(k.let("steps", steps), row, col, entry, part, first)

    def _grouped(self, item: Expr) -> tuple[Expr, Expr, Expr]:
        """Down a group of rows, then across: the tiles in flight form a near square that shares L2."""
        k, (down, across) = self.k, self.clusters
        layer, within = item // (down * across), k.let("tile", item % (down * across))
        group = int(self.group_height)
        if down.hi <= group:
            return within % down, within // down, layer
        first = k.let("group_start", within // (across * group) * group)
        whole = down.factor % group == 0
        height = lift(group) if whole else k.let("group_rows", minimum(maximum(down - first, 1), group))
        place = within % (across * group)
        return first + place % height, place // height, layer
