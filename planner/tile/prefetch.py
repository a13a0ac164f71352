"""Prefetches into L2, which take device memory's latency out of a ring.

Blocks that share a tile all ask for it at once, and so all wait for memory. Here they take turns to ask early.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tileproof.constraints.expr import Expr, ceil_div, implies, maximum, minimum, select
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.program import WARP
from tileproof.planner.tile.copies import Copy
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.groups import GroupedRaster
from tileproof.planner.tile.program import TilePart
from tileproof.planner.tile.schedulers import GRID_ORDERS, OutputTile, Raster, WorkTile

PREFETCHES = ("none", "first", "all")
_STEPS_PAST_THE_RING = 3


@dataclass(eq=False)
class Prefetch(TilePart):
    """Of the `first` steps, while the kernel before this one finishes; or of `all`, ahead of the ring."""

    steps: Expr
    raster: Raster
    copies: tuple[Sequence[Copy], Sequence[Copy]]
    """Those of A and those of B."""
    stages: Expr

    def rules(self) -> Iterator[Rule]:
        sentence = "Prefetching needs a producer warp, and a flat or persistent grid whose tiles are known at launch."
        able = (self.t.roles.producer_warps > 0) & self.raster.grid_order.is_in(GRID_ORDERS[:2])
        able &= not isinstance(self.raster, GroupedRaster)
        yield Rule(
            "prefetch_by_tma", "lowering", sentence, implies(self.steps != "none", able), definition=True
        )

    @property
    def _turns(self) -> tuple[Expr, Expr]:
        """How many of the clusters that run together read each tile of A, and each tile of B."""
        raster = self.raster
        down, across = raster.clusters
        down = minimum(down, raster.group_height)
        together = maximum(self.t.target.sm_count // self.t.cluster, 1)
        return maximum(minimum(across, ceil_div(together, maximum(down, 1))), 1), maximum(down, 1)

    def work(self) -> Work:
        t, ring, always = self.t, self.t.roles.producer_warps > 0, self.steps == "all"
        # Where a block finds room beside the last launch's, it starts long before its turn.
        has_room = (t.blocks_per_sm > 1) | (self.raster.items * t.cluster * 4 <= t.target.sm_count * 3)
        return Work(
            starts_cold=self.steps == "none",
            misses=ring & ~(always & (self.raster.items * t.cluster <= t.target.sm_count)),
            early_prefetches=select((self.steps != "none") & has_room, 1, 0) + select(always, 1, 0),
        )

    @property
    def _distance(self) -> int:
        return min(int(self.stages) + _STEPS_PAST_THE_RING * (known(self.steps) == "all"), WARP)

    def first_steps(self) -> None:
        """The kernel's first statement. Each lane of one warp takes a step."""
        k = self.k
        if known(self.steps) != "none":
            with (
                k.when(k.thread < self._distance),
                self.raster.tiles_of(k.block_x // int(self.t.cluster)) as tile,
            ):
                self._issue(tile, k.thread)

    def ahead_of(self, tile: WorkTile, step: Expr) -> None:
        if known(self.steps) == "all":
            assert isinstance(tile, OutputTile)
            self._issue(tile, step + self._distance)

    def _issue(self, tile: OutputTile, step: Expr) -> None:
        (tile_m, tile_n, _), (cluster_m, cluster_n) = self.raster.tile, self.raster.cluster[:2]
        places = tile.col // (tile_n * cluster_n), tile.row // (tile_m * cluster_m)
        for copies, place, turns in zip(self.copies, places, self._turns, strict=True):
            with self.k.when((step < tile.steps) & (step % turns == place % turns)):
                for copy in copies:
                    if known(copy.when):
                        copy.prefetch(copy.window(tile, step))
