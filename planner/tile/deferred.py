"""A tile's results wait in registers, packed, and are stored piece by piece while the next tile's steps run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tileproof.constraints.expr import Expr, implies, maximum, select
from tileproof.constraints.rule import Rule, limit
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.epilogue import Epilogue, each_run
from tileproof.planner.tile.fragments import Accumulator, Finish, Packed, Piecewise, converted
from tileproof.planner.tile.program import TilePart
from tileproof.planner.tile.schedulers import OutputTile, Raster
from tileproof.planner.tile.windows import Window

_MOST_STEPS_APART = 3  # enough for TMA to read one piece before the next is staged
_NARROWEST = 96
_MOST_INSTRUCTIONS = 6  # that finish a result: a bias, scales and relu, but no exponential


@dataclass(eq=False)
class DeferredStore(TilePart):
    when: Expr
    epilogue: Epilogue
    raster: Raster
    window: Callable[[OutputTile], Window]
    results: Expr
    """Of one tile, in each thread."""

    @property
    def registers(self) -> Expr:
        return select(self.when, self.results // 2, 0)

    def rules(self) -> Iterator[Rule]:
        roles, epilogue = self.t.roles, self.epilogue
        follows = self.raster.persistent & (roles.producer_warps > 0) & ~roles.own_tiles
        sentence = "`defer_store` needs a persistent grid and a producer warp, and excludes `ping_pong`."
        yield Rule(
            "deferred_has_next_tile", "lowering", sentence, implies(self.when, follows), definition=True
        )
        packs = (epilogue.path == "tma") & (epilogue.size == 2)
        sentence = "`defer_store` needs a 16-bit output and TMA stores."
        yield Rule("deferred_by_tma", "lowering", sentence, implies(self.when, packs), definition=True)
        sentence, turns = (
            "`defer_store` stores one piece per step at most, so a tile has enough steps.",
            epilogue.turns(self.results),
        )
        yield limit("deferred_steps", "lowering", sentence, turns, self.raster.k_steps, "steps").when(
            self.when
        )
        sentence = (
            "`defer_store` is used with a large tile and instruction, 8 warps or more, and no gelu or silu."
        )
        yield Rule(
            "useful_defer_store", "preference", sentence, implies(self.when, self._pays), definition=True
        )

    @property
    def _pays(self) -> Expr:
        """Stores that are not deferred already overlap a long activation, and on an H100 do better."""
        epilogue = self.epilogue
        pays = (self.t.roles.consumer_warps >= 8) & (epilogue.tile[0] * epilogue.tile[1] >= 128 * 128)
        if epilogue.instruction:  # promoted sums would otherwise make room by narrow instructions
            pays &= epilogue.instruction.width >= _NARROWEST
        return pays & (epilogue.instructions_each <= _MOST_INSTRUCTIONS)

    def work(self) -> Work:
        return Work(defers_stores=self.when & self._pays)

    def declare(self) -> None:
        """Call it before the loop over tiles."""
        self.held = Packed(self.k.registers("held", self.epilogue.out.dtype, int(self.results)))
        self.held.array.fill(0)

    def start_steps(self) -> None:
        """Finding a tile takes divisions, which would hold up every step. So it is done once, before them."""
        with self.raster.tiles_of(maximum(self.raster.item - self.raster.resident, 0)) as tile:
            self.earlier = self.window(tile)

    def store_earlier(self, acc: Accumulator, step: Expr, steps: Expr) -> None:
        """Call it in every step, once its products are issued."""
        turns = int(self.epilogue.turns(self.results))
        apart = min(max(steps.lo // turns, 1), _MOST_STEPS_APART)
        # The last test spares the other steps a branch for each piece.
        with self.k.when((self.raster.round > 0) & (step < turns * apart) & (step % apart == apart // 2)):
            self.epilogue.store(acc, self.held, self.earlier, lambda turn: step == turn * apart + apart // 2)

    def keep(self, acc: Accumulator, finish: Finish | Piecewise, tile: OutputTile) -> None:
        """Only the block's last tile is stored at once."""

        def pack(i: Expr, values: Finish) -> None:
            word = converted(self.k, self.held.array.dtype, values, i, 2).view("u32")[0]
            self.held.array.view("u32")[i // 2] = word

        each_run(self.k, acc, finish, 2, pack)
        with self.k.when(~self.raster.has_next):
            self.epilogue.store(acc, self.held, self.window(tile))
