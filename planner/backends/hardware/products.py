"""The hardware's rules for anyone's matrix product."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations

from tileproof.constraints.expr import (
    TRUE,
    Expr,
    all_of,
    any_of,
    ceil_div,
    implies,
    lift,
    minimum,
    select,
    table,
    total,
)
from tileproof.constraints.families import binding, scaling
from tileproof.constraints.families.binding import GUARD, UNBOUND
from tileproof.constraints.families.tiling import divides
from tileproof.constraints.formulation import Formulation
from tileproof.constraints.rule import Part, Rule
from tileproof.planner.backends.hardware.block import Block
from tileproof.planner.backends.hardware.tiling import ProductTiling
from tileproof.planner.backends.plain import PlainTile, with_sizes_of
from tileproof.planner.operations import FormulaOperation, Product
from tileproof.planner.operations.formulas.contraction import Contraction
from tileproof.planner.operations.restated import restate
from tileproof.planner.tile import access
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import Fields, needs_feature
from tileproof.planner.tile.prefetch import PREFETCHES
from tileproof.targets.dtypes import bits
from tileproof.targets.target import Target

_GRID_ORDERS = ("flat", "persistent", *map(",".join, permutations(("m", "n", "batch"))))
_AUTO = "auto"
_PARTIAL_BYTES = 4


class _Threads:
    """A block's two axes, and the loop that each takes in each stage."""

    def __init__(self, fields: Fields, op: Product, tiling: ProductTiling, warps: Expr) -> None:
        self.tiling, self.warps, self.by_fma = tiling, warps, "fma" in tiling.first.offered
        whole = sorted(32 * int(count) for count in fields.all["warps"].search)
        widths, heights = ((16, 8, 32), (16, 8)) if self.by_fma else (whole, (1,))
        self.x = fields.number("threads_x", 1, 32768, widths, "Threads along the block's x axis.", False)
        self.y = fields.number("threads_y", 1, 1024, heights, "Threads along the block's y axis.", False)
        self.count = self.x * self.y
        stages = {"load_a": op.layout("a"), "load_b": op.layout("b"), "compute": "mn", "store": "mn"}
        self.bound: dict[str, dict[str, tuple[Expr, Expr]]] = {stage: {} for stage in stages}
        for stage, (outer, inner) in stages.items():
            for axis, extent, loops in (("x", self.x, (inner, outer)), ("y", self.y, (outer, inner))):
                meaning = f"The loop that threadIdx.{axis} indexes in the {stage} phase. auto: the instruction decides."
                values, tried = (*loops, GUARD, UNBOUND, _AUTO), loops[:1] if self.by_fma else (_AUTO,)
                var = fields.one_of(f"bindings.{stage}.{axis}", values, meaning, tried, False)
                self.bound[stage][axis] = extent, var

    def on(self, loop: str) -> Expr:
        """How many threads share out a loop of the compute stage."""
        (x, on_x), (y, on_y) = self.bound["compute"].values()
        return select(on_x == loop, x, 1) * select(on_y == loop, y, 1)

    @property
    def all_compute(self) -> Expr:
        """Whether the block is whole warps that each have a tile."""
        guarded = ((extent > 1) & (loop == GUARD) for extent, loop in self.bound["compute"].values())
        return (self.count % 32 == 0) & ~any_of(*guarded) if self.by_fma else TRUE

    def rules(self, store: Expr) -> Iterator[Rule]:
        yield from (binding.stage_binding(stage, axes) for stage, axes in self.bound.items())
        sentence = "`warps` counts the block's threads in warps."
        yield Rule("block_warps", "hardware", sentence, ceil_div(self.count, 32) == self.warps)
        if not self.by_fma:
            sentence = "A matrix instruction takes all 32 lanes of a warp, so the block is whole warps."
            yield divides("whole_warps", "hardware", sentence, 32, self.count)
            return
        yield Rule(
            "thread_tiles_cover",
            "hardware",
            "The threads along m divide the tile's rows evenly, and those along n its columns.",
            (self.tiling.tile_m % self.on("m") == 0) & (self.tiling.tile_n % self.on("n") == 0),
        )
        same = all_of(*(self.bound["store"][axis][1] == self.bound["compute"][axis][1] for axis in "xy"))
        sentence = "A direct store has the compute phase's bindings: a thread stores only its own registers."
        yield Rule(
            "store_from_registers", "hardware", sentence, implies(store == "direct", same), definition=True
        )
        sentence = "A block is whole warps, so that no lanes stand idle."
        yield divides("no_idle_lanes", "preference", sentence, 32, self.count)


class _Product:
    """With `c`, the operands are that formula's, and `op` has only its sizes and types."""

    def __init__(self, op: Product, target: Target, c: Contraction | None) -> None:
        self.op, self.target, self.c, self.bits, fields = op, target, c, bits(op.dtype), Fields()
        self.m, self.n, self.k = (op.size(name) for name in "mnk")
        self.batch = op.sizes.get("batch", lift(1))
        self.tiling = t = ProductTiling(fields, op, target, swaps=True)
        self.block = block = Block(fields, target, t, "Tiles of A and B that shared memory holds.")
        number = fields.number
        self.split_k = number("split_k", 1, 1024, (1, 2, 4, 8), "Slices of K, which are summed afterwards.")
        pairs = (1, 2) if target.limits.tensor_memory_columns else (1,)
        self.cluster_m = number("cluster_m", 1, 64, pairs, "Blocks of a cluster along m, which share B.")
        self.cluster_n = number("cluster_n", 1, 64, (1,), "Blocks of a cluster along n, which share A.")
        self.tile_warps, self.cluster_k = block.consumers, lift(1)
        if block.on_nvidia:
            meaning = (
                "Blocks of a cluster along K: `split_k` if they add the slices, or 1 if a second launch does."
            )
            self.cluster_k = number("cluster_k", 1, 64, (1,), meaning)
            meaning = "Which steps' tiles are prefetched into L2: none, the first few, or all."
            fields.one_of("prefetch", PREFETCHES, meaning, PREFETCHES[:1], False)
            meaning = "1 if consumer warpgroups take whole tiles in turn, so that one stores while another multiplies."
            own_tiles = fields.one_of("ping_pong", (0, 1), meaning, (0,)) == 1
            meaning = "1 if a tile's results wait in registers, and are stored during the next tile's steps."
            fields.one_of("defer_store", (0, 1), meaning, (0,))
            self.tile_warps = select(own_tiles, minimum(block.consumers, 4), block.consumers)
        self.load = {
            x: fields.one_of(
                f"load_{x}",
                block.paths,
                f"How {x.upper()} is loaded: by tma, async copies or sync loads.",
                None,
                False,
            )
            for x in "ab"
        }
        self.vector = {
            x: block.widths(f"vector_{x}", self.bits, f"Elements per read of {x.upper()}.") for x in "ab"
        }
        self.vector_c = block.widths("vector_c", bits(op.out_dtype), "Elements per store, at most.")
        meaning = "1 if a separate launch first copies {} into aligned rows, which the main launch reads."
        self.repack = {
            x: number(f"repack_{x}", 0, 1, (0,), meaning.format(x.upper()), False) == 1 for x in "ab"
        }
        meaning = (
            "flat: a block per tile. persistent: blocks loop over tiles. Or the loops on grid x, y and z."
        )
        self.grid_order = fields.one_of("grid_order", _GRID_ORDERS, meaning, _GRID_ORDERS[:2], False)
        meaning = "Tiles are visited in groups of this many tile rows, so that they reuse L2."
        number("group_m", 1, 1024, (8,), meaning, False)
        self.threads = _Threads(fields, op, t, block.warps) if block.on_nvidia else None
        self.operands = [
            *self._operands("a", t.tile_m),
            *self._operands("b", ceil_div(t.tile_n, t.first.blocks)),
        ]
        self.scales: list[PlainTile] = []
        if op.scale_block:
            self.vector_scales = block.widths("vector_scales", 8, "Scales per read.")
            for x in "ab" * block.on_nvidia:
                meaning = f"Where {x.upper()} is converted, if no instruction takes it as it is."
                fields.one_of(f"convert_{x}", ("shared", "registers"), meaning, ("shared",), False)
            meaning = "Whether scales go through LDS."
            copies = block.stages * (1 if block.on_nvidia else number("stage_scales", 0, 1, (1, 0), meaning))
            self.scales = [
                PlainTile(
                    f"{x}_scales", f"{x.upper()} scales", rows, ceil_div(t.tile_k, op.scale_block), 8, copies
                )
                for x, rows in (("a", t.tile_m), ("b", t.tile_n))
            ]
        self.tiles = {
            "m": ceil_div(self.m, t.tile_m * self.cluster_m) * self.cluster_m,
            "n": ceil_div(self.n, t.tile_n * self.cluster_n) * self.cluster_n,
            "batch": self.batch * self.split_k,
        }
        self.blocks = self.tiles["m"] * self.tiles["n"] * self.tiles["batch"]
        self.apart = self.split_k > self.cluster_k
        slices = select(self.apart, self.split_k // self.cluster_k, 0)
        self.partials = slices * (self.batch * self.m * self.n)

    def _operands(self, name: str, width: Expr) -> Iterator[PlainTile]:
        """Shared memory keeps the order and the type that an operand has in global memory."""
        shape = (width, self.tiling.tile_k) if self.op.layout(name)[1] == "k" else (self.tiling.tile_k, width)
        widths = [self.bits]
        if self.c is not None:
            leads = dict.fromkeys(factor.lead for factor in self.c.factors[name == "b"])
            widths = [bits(self.c.arrays[read.tensor].dtype) for read in leads if read]
        for suffix, each in zip(("", *"234"), widths, strict=False):
            yield PlainTile(name + suffix, name.upper() + suffix, *shape, each, self.block.stages)

    def grid(self) -> Iterator[Expr]:
        cluster = self.cluster_m * self.cluster_n
        resident = ceil_div(self.target.sm_count, cluster) * cluster
        extents = {**self.tiles, "flat": self.blocks, "persistent": minimum(self.blocks, resident)}
        for axis in range(3):
            loop = table(
                self.grid_order, {order: [*order.split(","), "", ""][axis] for order in _GRID_ORDERS}
            )
            extent = lift(1)
            for name, candidate in extents.items():
                extent = select(loop == name, candidate, extent)
            yield extent

    def rules(self) -> Iterator[Rule]:
        block, instruction = self.block, self.tiling.first
        for rule in self.tiling.rules(block.warps, self.tile_warps):
            counts_warps = rule.id in ("warp_tiles_cover", "instruction_tiles")
            yield rule.when(self.threads.all_compute) if self.threads and counts_warps else rule
        if self.c is None:
            yield from self._accesses()
        cluster = self.cluster_m * self.cluster_n
        if self.threads:
            yield from self.threads.rules(block.store)
            yield binding.cluster_size(self.target.limits.cluster_size, cluster * self.cluster_k)
            sentence = "The blocks of a cluster along K each take one of the `split_k` slices."
            yield Rule(
                "cluster_k_divides", "hardware", sentence, self.split_k % self.cluster_k == 0, definition=True
            )
        else:
            yield needs_feature(self.target, "cluster", "clusters", cluster > 1)
        if self.target.limits.tensor_memory_columns:
            yield binding.block_pairs(self.cluster_m, instruction.blocks)
        yield from (block.no_bank_conflicts(tile, instruction) for tile in self.operands if self.c is None)

    def _accesses(self) -> Iterator[Rule]:
        op, block, instruction = self.op, self.block, self.tiling.first
        for name in "ab":
            yield from self._reads(name)
        yield block.padding_alignment(
            instruction, *((self.load[x], self.vector[x] * self.bits // 8) for x in "ab")
        )
        size = bits(op.out_dtype) // 8
        yield access.access_width("access_width_c", "the output", block.store, self.vector_c * size)
        yield access.vector_alignment("vector_alignment_c", "the output", self.vector_c, self.n, size)
        if op.scale_block:
            yield scaling.split_on_scale_blocks(self.k, self.split_k, op.scale_block)
            row = self.k // op.scale_block
            yield access.vector_alignment("vector_alignment_scales", "scales", self.vector_scales, row, 1)

    def _reads(self, name: str) -> Iterator[Rule]:
        label, load, vector = name.upper(), self.load[name], self.vector[name]
        width, stride = vector * self.bits, self.op.stride(name)
        path = load if self.block.on_nvidia else lift("sync")
        yield access.access_width(f"access_width_{name}", label, path, select(width % 8 == 0, width // 8, 0))
        if self.bits >= 8:  # rows of 4-bit elements are whole scale blocks, and so always aligned
            yield access.vector_alignment(f"vector_alignment_{name}", label, vector, stride, self.bits // 8)
        if not self.block.on_nvidia:
            return
        row_bytes = stride * self.bits // 8
        yield Rule(
            f"tma_stride_{name}",
            "hardware",
            f"TMA needs the rows of {label} to be a multiple of 16 bytes apart.",
            implies(load == "tma", row_bytes % 16 == 0),
            detail=lambda value: f"they are {value(row_bytes):,} bytes apart",
        ).implied(f"access_width_{name}", f"vector_alignment_{name}")
        can_turn = (load == "sync") | self.repack[name]  # only a copy through registers can transpose
        yield Rule(
            f"operand_order_{name}",
            "hardware",
            f"wgmma reads {label} with K contiguous, unless its elements are 16 bits wide.",
            implies(
                self.tiling.first.is_a("wgmma"),
                can_turn | (self.op.layout(name)[1] == "k") | (self.bits == 16),
            ),
        )

    def live(self) -> tuple[Part, ...]:
        t, instruction, lanes = self.tiling, self.tiling.first, self.target.warp_size
        holders = select(instruction.is_a("wgmma"), 4 * lanes, lanes)
        sums = ceil_div(t.warp_m * t.warp_n * bits(self.op.acc_dtype), 32 * holders)
        depth_bits = instruction.each(lambda x: x.a.registers * x.lanes // x.m * bits(x.dtype), 32)
        fragments = ceil_div((t.warp_m + t.warp_n) * depth_bits, 32 * lanes)
        return (
            Part("accumulators", select(instruction.in_tensor_memory, 0, sums)),
            Part("operand fragments", select(instruction.family.is_in(("wgmma", "tcgen05")), 0, fragments)),
        )

    def work(self) -> Work:
        t, steps = self.tiling, ceil_div(self.k, self.tiling.tile_k * self.split_k)
        math_clocks = self.block.clocks(t.first, t.tile_m * t.tile_n * t.tile_k)
        loaded = total(tile.rows * tile.row_bytes for tile in self.operands)
        stored = t.tile_m * t.tile_n * select(self.apart, _PARTIAL_BYTES, bits(self.op.out_dtype) // 8)
        return self.block.loop(self.blocks, steps, loaded, stored, math_clocks) + Work(
            passes=select(self.apart, 1, 0), partial_bytes=self.partials * _PARTIAL_BYTES
        )

    def derived(self) -> dict[str, Expr]:
        t = self.tiling
        edges = ((self.m, t.tile_m), (self.n, t.tile_n), (ceil_div(self.k, self.split_k), t.tile_k))
        found = {
            "k_steps": ceil_div(self.k, t.tile_k),
            "ragged": select(any_of(*(a % b != 0 for a, b in edges)), 1, 0),
        }
        for tile in self.operands if self.c is None else ():
            found[f"ld{tile.name}"] = self.op.stride(tile.name)
            found[f"span_{tile.name}"] = minimum(self.block.swizzle, tile.row_bytes)
        if self.threads and self.threads.by_fma:
            found |= {
                "thread_tile_m": t.tile_m // self.threads.on("m"),
                "thread_tile_n": t.tile_n // self.threads.on("n"),
            }
        return found


def product_model(formula: FormulaOperation, target: Target) -> Formulation:
    c = formula.contraction_on(target)
    restated = restate(formula, any_epilogue=True, dtype=c.multiplied_dtype)
    op, obstacle = restated.product, restated.obstacle
    p = _Product(op, target, c if obstacle else None)
    p.tiling.sums = len(c.products)
    sentence = "The formula is a matmul. The hardware rules do not cover how other formulas load."
    known = Rule("matmul_operands", "hardware", sentence, lift(not obstacle), detail=lambda _: obstacle)
    block, loads = p.block, list(p.load.values())
    barriers = select(any_of(*(load == "tma" for load in loads)), 2 * block.stages, 0)
    results = p.tiling.tile_m * p.tiling.tile_n * (bits(op.out_dtype) // 8)
    copied = select(p.repack["a"], p.m, 0) + select(p.repack["b"], p.n, 0)
    tiles = "a tile of each operand" if obstacle else "a tile of A and one of B"
    model = block.model(
        formula,
        rules=p.rules(),
        shared=block.shared_map([*p.operands, *p.scales], barriers, results),
        buffers=f"{tiles} for each stage{', with their scales' * bool(p.scales)}",
        loads=loads,
        live=p.live(),
        grid=tuple(p.grid()),
        workspace_elements=p.partials,
        workspace_bytes=p.partials * _PARTIAL_BYTES + copied * (p.batch * p.k * p.bits // 8),
        derived=p.derived(),
        work=p.work,
        threads=p.threads.count if p.threads else None,
        guarantees=[known],
    )
    return with_sizes_of(formula, model)
