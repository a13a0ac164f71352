"""The loop that each thread axis takes in each stage of a kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tileproof.constraints.expr import Expr, Scalar, all_of, ceil_div, implies, lift, minimum, select
from tileproof.constraints.families import binding
from tileproof.constraints.families.banks import by_case
from tileproof.constraints.families.binding import GUARD, UNBOUND
from tileproof.constraints.families.tiling import divides
from tileproof.constraints.layout import Digit, Layout
from tileproof.constraints.rule import Rule
from tileproof.planner.ir.program import WARP
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.program import TilePart
from tileproof.planner.tile.threads import ThreadLayout
from tileproof.planner.tile.tiles import SharedTile

AUTO = "auto"


@dataclass(eq=False)
class Bindings(TilePart):
    """It declares its own fields. With a matrix instruction they are `automatic`: its layout binds the threads."""

    loops: Mapping[str, tuple[str, str]]
    """Each stage's, as (outer, contiguous)."""
    automatic: bool
    warps: Sequence[Scalar]
    """Those that `plan` searches."""

    def __post_init__(self) -> None:
        super().__post_init__()
        fields, auto = self.t.fields, self.automatic
        widths = sorted(int(count) * WARP for count in self.warps) if auto else (16, 8)
        self.x = fields.number(
            "threads_x", 1, 1024 * WARP, widths, "Threads along the block's x axis.", False
        )
        self.y = fields.number(
            "threads_y", 1, 1024, (1,) if auto else (16, 8), "Threads along the block's y axis.", False
        )
        self.bound: dict[str, list[Expr]] = {stage: [] for stage in self.loops}
        for stage, (outer, inner) in self.loops.items():
            for axis, loops in (("x", (inner, outer)), ("y", (outer, inner))):
                values = (*loops, GUARD, UNBOUND, *[AUTO] * auto)
                meaning = f"The loop that threadIdx.{axis} indexes in the {stage} phase. auto: the instruction decides."
                search = (AUTO,) if auto else loops if stage == "compute" else (*loops, GUARD)
                self.bound[stage].append(
                    fields.one_of(f"bindings.{stage}.{axis}", values, meaning, search, False)
                )

    def rules(self) -> Iterator[Rule]:
        threads = self.x * self.y
        for stage, (on_x, on_y) in self.bound.items():
            yield binding.stage_binding(stage, {"x": (self.x, on_x), "y": (self.y, on_y)})
        sentence = "`warps` counts the block's threads in warps."
        yield Rule("block_warps", "hardware", sentence, ceil_div(threads, WARP) == self.t.roles.warps)
        if not self.automatic:
            sentence = "A block is whole warps, so that no lanes stand idle."
            yield divides("no_idle_lanes", "preference", sentence, WARP, threads)
            return
        sentence = "A matrix instruction takes all 32 lanes of a warp, so the block is whole warps."
        yield divides("whole_warps", "hardware", sentence, WARP, threads)
        yield Rule(
            "instruction_binds",
            "lowering",
            "With a matrix instruction the block is one-dimensional, and every binding is auto.",
            all_of(*(loop == AUTO for loops in self.bound.values() for loop in loops), self.y == 1),
            definition=True,
        )

    def threads_on(self, loop: str, stage: str = "compute") -> Expr:
        """How many threads share out `loop`."""
        return self._along(stage, loop, self.x, self.y)

    def lanes_on(self, loop: str) -> Expr:
        """How many of those that compute are one warp's: a warp is a rectangle, as wide as x allows."""
        return self._along(
            "compute", loop, self.lanes_x, minimum(WARP // self.lanes_x, _power_of_two_in(self.y))
        )

    @property
    def lanes_x(self) -> Expr:
        return _power_of_two_in(self.x)

    def _along(self, stage: str, loop: str, x: Expr, y: Expr) -> Expr:
        on_x, on_y = self.bound[stage]
        return select(on_x == loop, x, 1) * select(on_y == loop, y, 1)

    def thread_on(self, loop: str, stage: str = "compute") -> Expr:
        """This thread's number among those that share out `loop`."""
        on_x, on_y = (known(taken) == loop for taken in self.bound[stage])
        return self.k.thread_x * int(on_x) + self.k.thread_y * (self.x if on_x else lift(1)) * int(on_y)

    def active(self, stage: str = "compute") -> Expr:
        pairs = zip(self.bound[stage], (self.k.thread_x, self.k.thread_y), strict=True)
        return all_of(*(implies(taken == GUARD, thread == 0) for taken, thread in pairs))

    def thread_layout(self, stage: str, tile: SharedTile, vector: int) -> ThreadLayout:
        down, across = (self.thread_on(loop, stage) for loop in self.loops[stage])
        height, width = (int(self.threads_on(loop, stage)) for loop in self.loops[stage])
        thread, per_row = down * width + across, int(ceil_div(tile.cols, vector))
        if width % per_row == 0:  # threads past the end of a row take the rows below
            height, width = height * width // per_row, per_row
        turns = (
            Digit(int(ceil_div(tile.cols, vector * width)), col=vector * width),
            Digit(int(ceil_div(tile.rows, height)), row=height),
        )
        layout = Layout((Digit(width, col=vector), Digit(height, row=1)), turns)
        return ThreadLayout(layout, thread, tile, self.active(stage))


def _power_of_two_in(count: Expr) -> Expr:
    """The largest that divides `count`, up to a warp."""
    return by_case([(count % power == 0, power) for power in (WARP, 16, 8, 4, 2)], 1)
