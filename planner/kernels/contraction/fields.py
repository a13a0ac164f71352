"""A contraction's fields, and where among their values `plan` looks first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tileproof.constraints.expr import Expr, ceil_div, implies, lift, maximum, minimum, select
from tileproof.constraints.rule import Kind, Rule, pruning
from tileproof.planner.kernels.contraction.sources import Source
from tileproof.planner.operations.formulas.contraction import Contraction, Dim
from tileproof.planner.tile.axes import Axes
from tileproof.planner.tile.bindings import Bindings
from tileproof.planner.tile.fields import NO_INSTRUCTION, SWAPPED, InstructionChoice, with_swapped
from tileproof.planner.tile.prefetch import PREFETCHES
from tileproof.planner.tile.program import TileProgram
from tileproof.planner.tile.roles import role_fields
from tileproof.planner.tile.schedulers import GRID_ORDERS
from tileproof.targets import instructions
from tileproof.targets.dtypes import bits, itemsize

_MAX_TILE = 8192
# For each SM. With more, loads decide the time, and blocks that take different slices of K share none.
_FEW_RESULTS = 2048
_NARROW = 96
_POWERS = (16, 32, 64, 128, 256)
_BOX_SIDES = (256, 128, 64, 32, 16, 8, 4, 2, 1)
_BOX_SIZES = tuple(2**bit for bit in range(_MAX_TILE.bit_length()))


class ContractionFields:
    """Each field is an attribute of its own name, or is kept by operand. Rows are called m, and columns n."""

    def __init__(self, t: TileProgram, c: Contraction, sources: Sequence[Source]) -> None:
        self.t, self.c, self.sources = t, c, sources
        self.lengths = {**c.extents, "no rows": lift(1), "no columns": lift(1)}
        self._outputs = math.prod(map(c.extent, (*c.batch, *c.rows, *c.cols)), start=lift(1))
        self._tiling()
        self._axes()
        self._memory()
        self.grid_order = t.fields.one_of(
            "grid_order",
            GRID_ORDERS,
            "flat: a block per tile. persistent: blocks loop over tiles. Or the loops on grid x, y and z.",
            ("n,m,batch", "batch,n,m", "flat") if self.by_fma else ("persistent", "flat"),
            shapes_kernel=False,
        )
        meaning = "Tiles are visited in groups of this many tile rows, so that they reuse L2."
        # Merged requests were measured on Hopper only.
        self._merges = t.target.has("tma") and not self.by_fma
        tried = (16, 4) if c.groups else (16, 8, *[4] * self._merges)
        self.group_m = t.fields.number("group_m", 1, 1024, tried, meaning, False)
        loops = {f"load_{x.name}": x.layout for x in sources} | dict.fromkeys(
            ("compute", "store"), ("m", "n")
        )
        self.bindings = Bindings(t, loops, not self.by_fma, t.fields.all["warps"].search)

    def _tiling(self) -> None:
        c, target, fields, number = self.c, self.t.target, self.t.fields, self.t.fields.number
        offered = with_swapped(instructions(target, c.multiplied_dtype, c.acc_dtype))
        families = {instruction.family for instruction in offered.values()}
        self.by_fma = "fma" in families
        if self.by_fma:
            heights = widths = [128, 64, 32, 16]
            warp_m = warp_n = [128, 64, 32, 16, 8, 4, 2]
            depths = [16, 32, 8]
        else:
            widths = list(range(256, 15, -16)) if "wgmma" in families else [256, 128, 64, 32, 16]
            heights = list(dict.fromkeys([128, 256, 64, *widths]))
            swapped = widths if "wgmma" in families else []
            warp_m, warp_n = list(dict.fromkeys([64, 128, 32, 16, *swapped])), [*widths, 8]
            size = itemsize(c.multiplied_dtype)
            # Rows of 32 bytes load slowly. They are for when K is no longer, or three stages would not fit otherwise.
            is_short = c.extent(c.summed[-1]).hi * size <= 32
            is_tight = 3 * len(self.sources) * widths[0] * 64 > target.limits.shared_per_block
            depths = [row_bytes // size for row_bytes in (128, 64, 256, 512, *[32] * (is_short or is_tight))]
        self.tile_m = number("tile_m", 1, _MAX_TILE, heights, "Rows of the output that a block computes.")
        self.tile_n = number("tile_n", 1, _MAX_TILE, widths, "Columns of the output that a block computes.")
        self.tile_k = number("tile_k", 1, 65536, depths, "Elements of K in one step.")
        tma, trades = (target.has(feature) and not self.by_fma for feature in ("tma", "setmaxnreg"))
        self._slices()
        sizes = (1, 2, 4) if tma and target.has("multicast") else (1,)
        self.cluster_m = number("cluster_m", 1, 64, sizes, "Blocks of a cluster along m, which share B.")
        self.cluster_n = number("cluster_n", 1, 64, sizes, "Blocks of a cluster along n, which share A.")
        meaning = (
            "1 if consumer warpgroups take whole tiles in turn, so that one stores while another multiplies."
        )
        results = self._outputs.hi * len(c.products)
        # It needs two tiles on an SM. And a lone warpgroup leaves the tensor cores idle while it promotes sums.
        gains = "wgmma" in families and results > target.sm_count * 128 * 128
        turns = (0, 1) if gains and not c.promotes else (0,)
        self.ping_pong = fields.one_of("ping_pong", (0, 1), meaning, turns) == 1
        meaning = "1 if a tile's results wait in registers, and are stored during the next tile's steps."
        gains &= bits(c.out.dtype) == 16 and c.groups is None
        self.defer_store = fields.one_of("defer_store", (0, 1), meaning, (0, 1) if gains else (0,)) == 1
        issuer = "of the warp or warpgroup that issues the instruction."
        self.warp_tile_m = number("warp_tile_m", 1, _MAX_TILE, warp_m, f"Rows {issuer}")
        self.warp_tile_n = number("warp_tile_n", 1, _MAX_TILE, warp_n, f"Columns {issuer}")
        deepest = {name: max(item.k for item in offered.values() if item.family == name) for name in families}
        tried = [
            name
            for name, item in offered.items()
            if item.k == deepest[item.family] and item.n in (1, *warp_n)
        ]
        tried.sort(key=lambda name: (-offered[name].lanes, name.endswith(SWAPPED), -offered[name].n))
        names = tuple(offered) or (NO_INSTRUCTION,)
        var = fields.one_of("instruction", names, "The multiply-add instruction.", tried or names)
        self.instruction = InstructionChoice(var, offered)
        self.is_wgmma, self.is_mma = map(self.instruction.is_a, ("wgmma", "mma"))
        self.swap = self.instruction.swapped
        self.warp_width = select(self.swap, self.warp_tile_m, self.warp_tile_n)
        """The side of a warp tile that lies along the instruction's own n."""
        self.roles = role_fields(
            fields,
            warps=(12, 8, 4, 16, 9, 5, 2) if tma else (8, 4, 2),
            # Without wgmma, tiles are powers of two, which the 12 consumers of a block of 16 warps do not divide.
            producer_warps=(4, 1, 0, *[8] * ("wgmma" not in families)) if tma else (0,),
            registers=(255, 168, 128, 96),
            producer_registers=(0, 40, 32) if trades else (0,),
            consumer_registers=(0, 232, 160) if trades else (0,),
        )
        self.roles = replace(self.roles, own_tiles=self.ping_pong)
        self.has_ring = self.roles.producer_warps > 0
        stages = (4, 3, 5, 6, *[7] * tma, 8, *[10] * tma, 2, 1)
        self.stages = number("stages", 1, 256, stages, "Tiles of A and B that shared memory holds.")

    def _slices(self) -> None:
        target, number, results = self.t.target, self.t.fields.number, self._outputs.lo
        few = target.has("cluster") and not self.by_fma and results <= _FEW_RESULTS * target.sm_count
        splits = (1, 2, 3, 4, *[5] * few, 6, 8, 12, 16, 32)
        self.split_k = number("split_k", 1, 1024, splits, "Slices of K, whose sums are added in order.")
        meaning = (
            "Blocks of a cluster along K: `split_k` if they add the slices, or 1 if a second launch does."
        )
        self.cluster_k = number(
            "cluster_k", 1, 8, [size for size in splits if size <= 8] if few else (1,), meaning
        )

    def _axes(self) -> None:
        c = self.c
        boxes = self._box(c.rows, self.tile_m, "rows"), self._box(c.cols, self.tile_n, "columns")
        rows, cols = c.rows or (("no rows",),), c.cols or (("no columns",),)
        self.rows = Axes(rows, self.lengths, boxes[0], self.tile_m, self.cluster_m, in_step=c.groups is None)
        self.cols = Axes(cols, self.lengths, boxes[1], self.tile_n, self.cluster_n)
        self.depth = Axes(
            c.summed, self.lengths, (*[lift(1)] * (len(c.summed) - 1), self.tile_k), self.tile_k, is_flat=True
        )

    def _box(self, dims: Sequence[Dim], tile: Expr, what: str) -> tuple[Expr, ...]:
        """Axes that do not nest in memory each have their own share of the tile."""
        if len(dims) < 2:
            return (tile,)
        sides = []
        for dim in dims[::-1]:
            tried = [side for side in _BOX_SIDES if side < 2 * self.c.extent(dim).hi or dim is dims[0]]
            meaning = f"A tile's {what} form a box. This is its side along {' and '.join(dim)}."
            sides.append(self.t.fields.one_of(f"box.{dim[0]}", _BOX_SIDES, meaning, tried, False))
        return tuple(sides[::-1])

    def box_rules(self) -> Iterator[Rule]:
        for axis, side in (("m", self.rows), ("n", self.cols)):
            if side.is_box:
                sentence = f"The sides of the box multiply to `tile_{axis}`."
                # The second half follows from the first, but rules tiles out before any side is chosen.
                holds = (math.prod(side.box, start=lift(1)) == side.tile) & side.tile.is_in(_BOX_SIZES)
                yield Rule(f"box_{axis}", "lowering", sentence, holds, definition=True)

    def ping_pong_rules(self, converts: Expr) -> Iterator[Rule]:
        def rule(id: str, kind: Kind, sentence: str, holds: Expr) -> Rule:
            return Rule(id, kind, sentence, implies(self.ping_pong, holds), definition=True)

        yield rule(
            "ping_pong_warpgroups",
            "lowering",
            "Taking turns needs two or more consumer warpgroups.",
            self.is_wgmma & (self.roles.consumer_warps >= 8),
        )
        yield rule(
            "ping_pong_ring",
            "lowering",
            "`ping_pong` needs a persistent grid and a producer warp.",
            self.has_ring & (self.grid_order == "persistent"),
        )
        if any(source.converts for source in self.sources):
            sentence = "`ping_pong` excludes converting in shared memory, which all consumers do together."
            yield Rule("ping_pong_unconverted", "lowering", sentence, implies(self.ping_pong, ~converts))
        yield rule(
            "useful_ping_pong",
            "preference",
            "`ping_pong` is used with two warpgroups, tiles of at least 96 by 96, and no split-K.",
            self.ping_pong_pays,
        )

    @property
    def ping_pong_pays(self) -> Expr:
        narrowest = minimum(self.tile_m, self.tile_n * len(self.c.products))
        return (self.roles.consumer_warps == 8) & (narrowest >= 96) & (self.split_k == 1)

    def _memory(self) -> None:
        c, fields, names = self.c, self.t.fields, [source.name for source in self.sources]

        def widths(name: str, dtype: str, meaning: str) -> Expr:
            sizes = [size // bits(dtype) for size in (128, 64, 32, 16, 8) if size >= bits(dtype)]
            return fields.number(name, 1, 256, sizes, meaning, False)

        self.load = {
            x: fields.one_of(
                f"load_{x}",
                ("tma", "async", "sync"),
                f"How {x.upper()} is loaded: by tma, async copies or sync loads.",
            )
            for x in names
        }
        self.vector = {
            x.name: widths(
                f"vector_{x.name}",
                x.lead.dtype if x.lead else c.multiplied_dtype,
                f"Elements per read of {x.name.upper()}.",
            )
            for x in self.sources
        }
        meaning = "1 if a separate launch first copies {} into aligned rows, which the main launch reads."
        self.repack = {
            x: fields.number(f"repack_{x}", 0, 1, (0, 1), meaning.format(x.upper())) == 1 for x in names
        }
        meaning = "Where the main launch converts {}: into a shared tile, or in the registers of mma.sync."
        self.in_registers = {
            x.name: fields.one_of(
                f"convert_{x.name}", ("shared", "registers"), meaning.format(x.name.upper())
            )
            == "registers"
            for x in self.sources
            if x.converts_fragments
        }
        if any(source.block_scales for source in self.sources):
            meaning = "Scales per copy. 4 or more use cp.async. With TMA, scales are read from global memory."
            self.vector_scales = fields.one_of("vector_scales", (1, 2, 4, 8, 16), meaning, (4, 2, 1), False)
        meaning = "Which steps' tiles are prefetched into L2: none, the first few, or all."
        able = self.t.target.has("tma") and not self.by_fma and c.groups is None
        self.prefetch = fields.one_of("prefetch", PREFETCHES, meaning, PREFETCHES[: 3 if able else 1], False)
        meaning = "The widest XOR swizzle of a shared tile, in bytes; a narrower tile takes less."
        # mma.sync reads a turned tf32 tile one element at a time, and only then from distinct banks.
        turned = c.multiplied_dtype == "tf32" and any(x.is_stored and x.along_side for x in self.sources)
        self.swizzle = fields.one_of("swizzle", (128, 64, 32, 0), meaning, (128, *[32] * turned, 0), False)
        self.padding = fields.number(
            "padding", 0, 1024, (0, 16), "Bytes after each unswizzled shared row.", False
        )
        meaning = "How results leave: from registers, or through shared memory by plain stores or by TMA."
        self.store = fields.one_of("store", ("tma", "direct", "staged"), meaning, shapes_kernel=False)
        self.vector_c = widths("vector_c", c.out.dtype, "Elements per store, at most.")
        meaning = "1 if results are staged in the bytes that held A and B."
        self.reuse_shared = fields.number("reuse_shared", 0, 1, (1, 0), meaning, False) == 1
        meaning = "The signed width of an element's offset from its tensor's base."
        self.index_bits = fields.one_of("index_bits", (32, 64), meaning, shapes_kernel=False)

    def pruning(self) -> Iterator[Rule]:
        roles, ring = self.roles, self.has_ring
        if not self.c.promotes:
            widest = implies(self.is_wgmma, self.instruction.width == self.warp_width)
            yield pruning("widest_wgmma", "One wgmma covers the warp tile's width.", widest)
        yield pruning("wgmma_has_ring", "wgmma is fed by a producer warp.", implies(self.is_wgmma, ring))
        small = (self.warp_tile_m <= 64) & self.warp_tile_n.is_in((8, 16, 32, 64))
        powers = self.tile_n.is_in(_POWERS) & self.tile_m.is_in(_POWERS)
        sentence = "With mma.sync, tiles are powers of two and warp tiles are small."
        yield pruning("mma_tiles", sentence, implies(self.is_mma, small & powers))
        sentence = "A persistent kernel has a producer warp."
        yield pruning("persistent_has_ring", sentence, implies(self.grid_order == "persistent", ring))
        if self.by_fma:
            rows, cols = (
                self.tile_m // self.bindings.threads_on("m"),
                self.tile_n // self.bindings.threads_on("n"),
            )
            yield pruning("small_thread_tile", "A thread's tile is at most 8 by 8.", maximum(rows, cols) <= 8)
            sentence = "Neighbouring threads store neighbouring results."
            yield pruning("threads_along_n", sentence, self.bindings.bound["compute"][0] == "n")
        yield pruning(
            "small_cluster", "A cluster has at most four blocks.", self.cluster_m * self.cluster_n <= 4
        )
        alone = implies(self.cluster_k > 1, (self.cluster_m == 1) & (self.cluster_n == 1))
        yield pruning("cluster_k_alone", "A cluster that adds slices of K does not multicast.", alone)
        if self.c.groups is None:
            sentence = "`group_m` makes the tiles that share their loads form roughly a square."
            # A wave's tiles share L2. Narrow ones gain more where a GPC's 16 or so blocks merge their requests.
            rows = select((self.tile_n < _NARROW) & self._merges, 4, select(self.tile_m > 128, 8, 16))
            yield pruning("square_group", sentence, self.group_m == rows)
        *outer, inner = (extent.hi for extent in self.depth.extents)
        steps = ceil_div(ceil_div(inner, self.tile_k) * math.prod(outer), self.split_k)
        sentence = "There are no more stages than steps, unless a ring loads ahead into the next tile."
        yield pruning("stages_within_steps", sentence, ring | (self.stages <= steps))
        trades = roles.producer_warps == 4
        yield pruning(
            "register_split",
            "Two or three consumer warpgroups take all the registers that the producers can spare.",
            (roles.consumer_registers == select(trades, select(roles.warps == 12, 232, 160), 0))
            & (roles.producer_registers == select(trades, select(roles.warps == 12, 40, 32), 0))
            & implies(trades, roles.warps >= 12),
        )
        sentence = "Tensor-core tiles have the 128-byte swizzle."
        yield pruning("widest_swizzle", sentence, implies(ring | self.is_mma, self.swizzle == 128))
        sentence = "Without a ring there is no TMA store, and at most six stages."
        yield pruning("without_ring", sentence, ring | ((self.store != "tma") & (self.stages <= 6)))
        sentence = "Only a staged store without a ring reuses the operands' shared memory."
        yield pruning("reuse_when_staged", sentence, self.reuse_shared == (~ring & (self.store == "staged")))
