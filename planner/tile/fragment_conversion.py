"""The conversion of a narrow operand on its way from shared memory into mma.sync's registers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tileproof.constraints.expr import Expr, lift, maximum, round_up, select
from tileproof.constraints.layout import Layout
from tileproof.planner.ir.builder import RegisterArray
from tileproof.planner.ir.values import Function, Value, apply, as_value, choose, pack, shuffle
from tileproof.planner.operations.formulas.notation import Call, Node, Number, Read
from tileproof.planner.tile.axes import Frame
from tileproof.planner.tile.cost import SCHEDULERS, Work
from tileproof.planner.tile.fragments import Finish
from tileproof.planner.tile.pointwise import Pointwise, ReadsAhead, evaluate
from tileproof.planner.tile.program import TilePart
from tileproof.planner.tile.tiles import BANK_LINE_BYTES, CHUNK_BYTES, SharedTile

# For each type: a power of two whose last place is 1, its bits, and the fma of two such values at once.
_WHOLE: dict[str, tuple[int, int, Function]] = {
    "bf16": (128, 0x4300, "fma_bf16x2"),
    "f16": (1024, 0x6400, "fma_f16x2"),
}
_SMALL = ("u4", "i4")
_THROUGH_SHARED = 13  # the instructions for each element that the cost of a conversion stands for


@dataclass(eq=False)
class FragmentConversion(TilePart):
    """Each thread computes its own elements of `value`, from those of `lead` in `packed`.

    What else that reads is the same throughout an instruction's depth, and is loaded ahead.
    """

    value: Pointwise
    lead: Read
    packed: SharedTile
    dtype: str
    frame: Callable[[Any, Expr], Frame]
    when: Expr
    readers: Expr
    """The warps that each need an element."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.view = self.value.views[self.lead]
        self.others = ReadsAhead(self.value, [read for read in self.value.widths if read != self.lead])
        self.affine = self._affine()

    def _affine(self) -> tuple[Node, Node] | None:
        """(offset, scale), if the value is (lead - offset) * scale and 16 bits hold all but the result exactly."""
        node, scale, views = self.value.node, Number(1), self.value.views  # type: Node, Node, Any
        if isinstance(node, Call) and node.function == "mul":
            scale, node = sorted(node.args, key=lambda arg: not isinstance(arg, Read) or arg == self.lead)
            if not isinstance(scale, Read) or views[scale].dtype != self.dtype or scale == self.lead:
                return None
        if self.view.dtype not in _SMALL:
            return None
        match node:
            case Call("sub", (self.lead, Number(offset))) if offset in range(-64, 65):
                return node.args[1], scale
            case Call("sub", (self.lead, Read() as zero)) if (
                views[zero].dtype in _SMALL and zero != self.lead
            ):
                return zero, scale
        return (Number(0), scale) if node == self.lead else None

    def work(self) -> Work:
        elements = select(
            self.when, self.packed.rows * self.packed.cols * self.view.packing * self.readers, 0
        )
        instructions = 4 if self.affine else 8 + self.value.instructions
        warps = maximum(self.t.roles.consumer_warps, SCHEDULERS)
        busiest = round_up(warps, SCHEDULERS)  # five warps take as long as eight
        even = elements * instructions // _THROUGH_SHARED  # never the larger, but known before the warps are
        # A warp's read of a pair for each lane takes a whole turn of the banks.
        return Work(
            converted=maximum(even * busiest // warps, even),
            shared_bytes=elements * BANK_LINE_BYTES // 64,
        )

    def start(self, work_tile: Any, whole: Layout, first: Expr) -> None:
        """`whole` is the layout of a warp's operand for a step, which starts at row `first` of the tile."""
        self.whole = whole
        self.frame_at: Callable[[Expr], Frame] = lambda step: self.frame(work_tile, step).shifted(first, 0)
        if self.affine:
            # Out of ptxas's sight, this stays in a register, and one instruction both masks and sets bits.
            self.exponents = self.k.registers("exponents", "u32")
            bits, lane = _WHOLE[self.dtype][1] + 8 * (self.view.dtype == "i4"), as_value(self.k.lane, "u32")
            self.exponents[0] = shuffle(lane + bits * 0x10001, 1) - (lane ^ 1)
        self.others.start(self.k, whole, self.k.lane, self.frame_at, work_tile.steps)

    def advance(self, step: Expr) -> None:
        self.given, self.here = self.others.advance(step), self.frame_at(step)

    def fragments(
        self, name: str, layout: Layout, slot: Expr, first: Expr, d: Expr, depth: int
    ) -> RegisterArray:
        """For the step's `d`-th instruction, which is `depth` deep. `layout` is `whole`, only that deep."""
        k, tile, view, pair = self.k, self.packed, self.view, 2 // self.view.packing
        held, steps = (
            k.registers(f"{name}_fragments", self.dtype, layout.registers),
            self.whole.shape[1] // depth,
        )
        each = self.whole.registers // steps // self.whole.register[-1].extent
        with k.unrolled("e", layout.registers, step=2) as e:
            (row, col), (down, across) = layout(k.lane, 0), layout(0, e)
            start, per_chunk = (d * depth + across) // view.packing, CHUNK_BYTES // tile.size
            chunk = tile.at(slot, first + row, start // per_chunk * per_chunk)
            source = tile.past(chunk, down, (start % per_chunk + col // view.packing) * tile.size)
            codes = k.registers("codes", tile.dtype, max(pair, 4 // tile.size))
            codes.fill(0)
            k.load(codes.part(0, pair), source)
            number = (e // each * steps + d) * each + e % each
            held.view("u32")[e // 2] = self._pair(codes, number)
        return held

    def _pair(self, codes: RegisterArray, number: Expr) -> Value:
        def position(i: Expr) -> Any:
            return self.here(*self.whole(self.k.lane, i))

        depth = self.here.axes[1]
        if self.affine is None:
            given: dict[Node, Finish] = {
                **self.given,
                self.lead: lambda i: codes.view(self.view.dtype)[i % 2],
            }
            values = self.value.within_sum(given, position, depth)
            return pack(self.dtype, values(number), values(number + 1))
        base, _, fma = _WHOLE[self.dtype]
        offset, scale = (evaluate(node, lambda read: self.given[read](number)) for node in self.affine)
        half = 8 * (self.view.dtype == "i4")
        raised = codes.view("u32")[0] * 0x1001 & 0x000F000F ^ self.exponents[0]
        less = -(offset + (base + half))
        exact = apply(fma, raised, pack(self.dtype, 1, 1), pack(self.dtype, less, less))
        scaled = apply(fma, exact, pack(self.dtype, scale, scale), 0x80008000)
        inside = position(lift(number)).is_within(depth)
        return choose(inside, exact if self.affine[1] == Number(1) else scaled, 0)
