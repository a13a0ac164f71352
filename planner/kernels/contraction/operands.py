"""The way of an operand from the user's tensors to the product: gathered or not, copied, and perhaps converted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tileproof.constraints.evaluate import Evaluator
from tileproof.constraints.expr import (
    FALSE,
    TRUE,
    Expr,
    all_of,
    ceil_div,
    implies,
    lift,
    maximum,
    round_up,
    select,
    total,
)
from tileproof.constraints.families import scaling
from tileproof.constraints.families.banks import no_bank_conflicts
from tileproof.constraints.families.tiling import divides
from tileproof.constraints.rule import Rule, pruning
from tileproof.planner.kernels.contraction.sources import Source
from tileproof.planner.operations.formulas.notation import Read, reads
from tileproof.planner.tile.access import TMA_BOX_SIDE, Access, vector_alignment
from tileproof.planner.tile.axes import Axes, Frame
from tileproof.planner.tile.conversions import Conversion, Expansion, Rounding
from tileproof.planner.tile.copies import SECTOR_BYTES, Copy
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.fragment_conversion import FragmentConversion
from tileproof.planner.tile.fragments import Accumulator
from tileproof.planner.tile.passes import Gather
from tileproof.planner.tile.pointwise import Pointwise
from tileproof.planner.tile.products import TileProduct
from tileproof.planner.tile.program import GlobalTensor, TilePart
from tileproof.planner.tile.schedulers import USUAL_SIDE, OutputTile
from tileproof.planner.tile.tiles import ATOM_ROWS, BANK_LINE_BYTES, CHUNK_BYTES, SharedTile, panel_span
from tileproof.planner.tile.windows import Window
from tileproof.targets.dtypes import itemsize

if TYPE_CHECKING:
    from tileproof.planner.kernels.contraction.program import ContractionProgram


@dataclass(eq=False)
class Operand(TilePart):
    """Its `lead` is stored and copied as `size` bytes for every `packing` elements."""

    t: "ContractionProgram"
    source: Source

    def __post_init__(self) -> None:
        super().__post_init__()
        t, f, source, lead = self.t, self.t.f, self.source, self.source.lead
        self.f, self.name, self.label, self.dtype = f, source.name, source.name.upper(), t.c.multiplied_dtype
        self.axis, self.side = ("m", f.rows) if source.is_a else ("n", f.cols)
        self.size, self.packing = (lead.tensor.size, lead.packing) if lead else (itemsize(self.dtype), 1)
        self.load, width = f.load[self.name], f.vector[self.name]
        self.repacks = f.repack[self.name] if source.is_stored or source.converts else TRUE
        self.vector = select(width % self.packing == 0, width // self.packing, 0)
        self.pitch = lead.pitch if lead and (source.along_k or source.along_side) else lift(1)
        Access(t, f"_{self.name}", self.label, self.load, self.vector, self.pitch, self.size)
        self.value = Pointwise(source.factor.value, t.views, width)
        if lead and source.factor.lead:
            self.value.widths[source.factor.lead] = width
            lead.tensor.align = maximum(lead.tensor.align, self.vector * self.size)
        used = {name for read in reads(self.value.node) for name in t.views[read].names}
        self.batch = Axes.whole(
            [dim for dim in t.batch.dims if used & Axes.whole([dim], {}).names], t.c.extents
        )
        # Tensor cores read other than 16-bit operands K-major, so a copy of those is turned on the way.
        # For fma it is the other way round: a K-major tile is slower.
        k_outer = source.layout[0] == "k"
        if f.by_fma:
            self.packs_k_outer = (self._fits_k_outer | k_outer) & source.is_stored
        else:
            self.packs_k_outer = lift(k_outer and self.size == 2)
        self.turns = (~self.packs_k_outer if k_outer else self.packs_k_outer) | (source.along_side != k_outer)
        self.k_major = select(self.repacks, ~self.packs_k_outer, not k_outer)
        self.in_registers = f.in_registers.get(self.name, FALSE)
        self.converts = ~self.repacks & ~self.in_registers & source.converts
        self.fragments: FragmentConversion | None = None
        self.gather = self._gather(width)
        self.copies: list[Copy] = []
        self.conversions: list[Conversion] = []

    def _packed_shape(self, rows: Axes, cols: Axes) -> tuple[Expr, ...]:
        entries = (self.batch.size,) if self.batch.dims else ()
        return (*entries, rows.size, round_up(cols.size, BANK_LINE_BYTES // itemsize(self.dtype)))

    @property
    def _fits_k_outer(self) -> Expr:
        """Whether a schedule that is legal with K along the rows is so with K down the columns."""
        f, extent = self.f, self.side.tile
        elements = math.prod(size.hi for size in self._packed_shape(f.depth, self.side))
        return all_of(
            extent * self.size % CHUNK_BYTES == 0,
            (f.padding == 0) | (f.tile_k <= extent),  # or there would be more padding
            (f.index_bits == 64) | (elements <= 1 << 31),
        )

    def _gather(self, width: Expr) -> Gather:
        t, depth, side, k_outer = self.t, self.f.depth, self.side, self.packs_k_outer
        shapes = zip(self._packed_shape(depth, side), self._packed_shape(side, depth), strict=True)
        shape = tuple(select(k_outer, *sizes) for sizes in shapes)
        packed = GlobalTensor(
            t, t.unique(f"{self.name}_packed"), self.dtype, shape, "workspace", when=self.repacks
        )
        given = (self.value, self.batch, side, depth, k_outer, self.turns, width)
        return Gather(t, f"repack_{self.name}", packed, shape, *given)

    # Each of these places a buffer, so the program calls them for every operand in turn.

    def place_expanded(self) -> None:
        f = self.f
        if self.source.converts:
            self.tile = SharedTile(
                self.t,
                f"{self.name}_expanded",
                self.dtype,
                self.side.tile,
                f.tile_k,
                span=panel_span(f.tile_k * itemsize(self.dtype), f.swizzle),
                slots=select(self.repacks, f.stages, select(self.in_registers, 0, 1)),
                read_by_wgmma=f.is_wgmma,
                align=select(
                    f.is_wgmma | (self.repacks & f.has_ring), ATOM_ROWS * BANK_LINE_BYTES, CHUNK_BYTES
                ),
                label=f"{self.label} as {self.dtype}",
            )

    def place_stages(self) -> None:
        t, f, lead, raw = self.t, self.f, self.source.lead, self.source.converts
        dtype, extent = lead.tensor.dtype if lead and raw else self.dtype, self.side.tile
        depth, by_wgmma = ceil_div(f.tile_k, self.packing if raw else 1), f.is_wgmma & (not raw)
        rows, cols = select(self.k_major, extent, depth), select(self.k_major, depth, extent)
        # One wgmma reads whole panels of an M- or N-major tile.
        unit = select(by_wgmma & ~self.k_major, f.instruction.shape[not self.source.is_a], cols) * itemsize(
            dtype
        )
        by_hardware = by_wgmma | f.has_ring
        # fma reads an M- or N-major tile along its rows, where a swizzle would only cost address arithmetic.
        swizzled = (f.swizzle > 0) & (self.in_registers | (not raw)) & (self.k_major | (not f.by_fma))
        span = select(by_hardware | swizzled, panel_span(unit, f.swizzle), 0)
        self.staged = SharedTile(
            t,
            f"{self.name}_packed" if raw else self.label,
            dtype,
            rows,
            cols,
            span=span,
            slots=select(self.repacks & raw, 0, f.stages),
            padding=f.padding,
            k_major=self.k_major,
            read_by_wgmma=by_wgmma,
            # Whole swizzle atoms keep every later buffer aligned; other tiles only need whole vectors.
            align=maximum(select(by_hardware, span * ATOM_ROWS, 0), CHUNK_BYTES),
            label=self.label,
        )
        if raw:
            self.copies = [
                self._copy(self.name, self.staged, ~self.repacks),
                self._copy("", self.tile, self.repacks),
            ]
            return
        self.tile, self.copies = self.staged, [self._copy(self.name, self.staged, TRUE)]
        if self.dtype == "tf32":
            self.conversions.append(Rounding(t, self.tile, f.is_wgmma & ~f.has_ring))

    def _copy(self, name: str, tile: SharedTile, when: Expr) -> Copy:
        t, f, lead, is_a = self.t, self.f, self.source.lead, self.source.is_a
        size, blocks, plain = (
            self.side.size,
            self.side.blocks,
            "async" if t.target.has("cp_async") else "sync",
        )
        return Copy(
            t,
            name,
            tile,
            (*([lead.tensor] if lead else []), self.gather.workspace),
            partial(self._window, tile),
            select(self.repacks, select(f.has_ring, "tma", plain), self.load),
            select(self.repacks, CHUNK_BYTES // tile.size, maximum(self.vector, 1)),
            when=when,
            covers=(size, ceil_div(size, self.side.tile * blocks) * blocks),
            spare_rows=size.is_const and self.side.in_step and not self.side.is_box,
            blocks=blocks,
            sharers=f.cluster_n if is_a else f.cluster_m,
            rank_step=f.cluster_m if is_a else lift(1),
            threads=partial(f.bindings.thread_layout, f"load_{self.name}") if f.by_fma else None,
            boxing=partial(lead.box, self._stored_axes[0]) if lead else None,
        )

    def place_scales(self) -> None:
        """Their rows are too short for TMA, so beside a ring they stay in global memory."""
        t, f, read, scales = self.t, self.f, self.source.block_scales, None
        if read:
            tensor, vector, copied = t.views[read].tensor, f.vector_scales, ~f.has_ring & self.converts
            tensor.align, block = maximum(tensor.align, vector), read.subscripts[-1].divisor
            shape, slots = (self.side.tile, ceil_div(f.tile_k, block)), select(copied, f.stages, 0)
            tile = SharedTile(
                t,
                f"{self.name}_scales",
                "u8",
                *shape,
                span=lift(0),
                slots=slots,
                align=vector,
                label=f"{self.label} scales",
            )
            path, origin = select(vector >= 4, self.load, "sync"), partial(self._origin, tile, block)
            self.copies.append(
                Copy(t, "", tile, (tensor,), origin, path, vector, when=copied, blocks=self.side.blocks)
            )
            scales = read, self.copies[-1], block
        if self.source.converts and (lead := self.source.factor.lead):
            self.conversions.append(
                Expansion(t, self.tile, self.converts, self.value, lead, self.staged, self.frame, scales)
            )
            if self.source.converts_fragments:
                readers = f.tile_n // f.warp_tile_n if self.source.is_a else f.tile_m // f.warp_tile_m
                given = (
                    self.value,
                    lead,
                    self.staged,
                    self.dtype,
                    self.frame,
                    self.in_registers,
                    maximum(readers, 1),
                )
                self.fragments = FragmentConversion(t, *given)

    def start_fragments(self, work_tile: OutputTile, acc: Accumulator) -> FragmentConversion | None:
        if self.fragments is None or not known(self.in_registers):
            return None
        f, shape = self.f, self.f.instruction.chosen
        assert shape.b is not None
        if self.source.is_a:
            self.fragments.start(work_tile, shape.a.tiled(int(f.warp_tile_m), int(f.tile_k)), acc.row)
        else:
            self.fragments.start(
                work_tile, shape.b.transposed().tiled(int(f.warp_tile_n), int(f.tile_k)), acc.col
            )
        return self.fragments

    @property
    def _stored_axes(self) -> tuple[Axes, Axes]:
        return (self.f.depth, self.side) if self.source.layout[0] == "k" else (self.side, self.f.depth)

    def frame(self, work_tile: OutputTile, step: Expr) -> Frame:
        """Of its tile, with K along the columns."""
        k, depth = self.k, self.f.depth
        first, start = (
            work_tile.row if self.source.is_a else work_tile.col,
            (work_tile.first_step + step) * depth.tile,
        )
        corners = self.side.corner(k, first), depth.corner(k, start)
        return Frame(self.t.batch.entry(k, work_tile.entry), (self.side, depth), corners)

    def _window(self, tile: SharedTile, work_tile: OutputTile, step: Expr) -> Window:
        if self.source.lead and not known(self.repacks):
            frame = self.frame(work_tile, step)
            return self.source.lead.window(frame if known(tile.k_major) else frame.transposed())
        entry = self.batch.index(self.t.batch.entry(self.k, work_tile.entry))
        origin = (*[entry][: len(self.batch.dims)], *self._origin(tile, 1, work_tile, step))
        reach = tile.place(self.side.tile * self.side.blocks if self.side.in_step else 2**62, tile.depth)
        return Window.stepping(self.gather.workspace.ir, origin, reach)

    def _origin(
        self, tile: SharedTile, per_element: int, work_tile: OutputTile, step: Expr
    ) -> Sequence[Expr]:
        depth = (work_tile.first_step + step) * self.f.tile_k // per_element
        return tile.place(work_tile.row if self.source.is_a else work_tile.col, depth)

    def rules(self) -> Iterator[Rule]:
        f, name, label, apart = self.f, self.name, self.label, self.pitch * self.size
        yield Rule(
            f"tma_stride_{name}",
            "hardware",
            f"TMA needs the rows of {label} to be a multiple of 16 bytes apart.",
            implies(self.load == "tma", apart % CHUNK_BYTES == 0),
            detail=lambda value: f"they are {value(apart):,} bytes apart",
        ).implied(f"access_width_{name}", f"vector_alignment_{name}")
        yield Rule(
            f"operand_order_{name}",
            "hardware",
            f"wgmma reads {label} with K contiguous, unless its elements are 16 bits wide.",
            implies(f.is_wgmma, self.tile.k_major | (self.tile.size == 2)),
        )
        staged, vector = self.staged, maximum(self.vector, 1)
        by_ldmatrix = staged is self.tile and not f.by_fma
        yield Rule(
            f"shared_rows_{name}",
            "lowering",
            f"Shared rows of {label} and their padding are whole vectors (16 bytes if swizzled or for tensor cores).",
            all_of(
                staged.cols % vector == 0,
                f.padding % (vector * self.size) == 0,
                implies((staged.span > 0) | by_ldmatrix | self.repacks, staged.row_bytes % CHUNK_BYTES == 0),
                implies(self.repacks | (not f.by_fma), f.padding % CHUNK_BYTES == 0),
            ),
        )
        sentence = f"The launch that repacks {label} reads it with plain loads."
        yield Rule(
            f"repack_reads_{name}",
            "lowering",
            sentence,
            implies(self.repacks, self.load == "sync"),
            definition=True,
        )
        yield from self._path_rules()
        if self.fragments:
            sentence = f"{label} is converted in registers only for mma.sync, and only if it is not repacked."
            holds = implies(self.in_registers, f.is_mma & ~self.repacks)
            yield Rule(f"register_conversion_{name}", "lowering", sentence, holds, definition=True)
        if self.source.block_scales:
            yield from self._scale_rules(self.source.block_scales)

    def _path_rules(self) -> Iterator[Rule]:
        name, label, source, lead = self.name, self.label, self.source, self.source.lead
        if not lead or not (source.is_stored or source.converts):
            sentence = f"{label} is not contiguous in any tensor, so a separate launch must repack it first."
            yield Rule(f"gathered_{name}", "lowering", sentence, self.f.repack[name])
            return
        outer, inner = self._stored_axes
        is_boxed, steps = lead.is_boxed(outer, inner), lead.steps(outer)
        if not is_boxed or outer.is_box or max(steps.values()) > 1:
            reaches = ((side - 1) * steps.get(dim, 1) < TMA_BOX_SIDE for dim, side in outer.sides.items())
            yield Rule(
                f"tma_subscripts_{name}",
                "hardware",
                f"TMA needs a tile of {label} to be a box: at most 5 axes, sides of 256 and element strides of 8.",
                implies(self.load == "tma", all_of(is_boxed, *reaches)),
            )
        if source.is_stored and is_boxed:
            sentence = f"{label} is repacked only to transpose it, or to align its rows to 32-byte sectors."
            misaligned = (self.pitch * self.size).factor % SECTOR_BYTES != 0  # at some size of a range
            useful = self.turns | misaligned
            holds = implies(self.repacks, useful)
            rule = Rule(f"useful_repack_{name}", "preference", sentence, holds, definition=True)
            # Only narrow reads make the copy pay. A required kind of load would be met in name alone.
            yield rule.yielding(lambda named: f"vector_{name}" in named and f"load_{name}" not in named)

    def _scale_rules(self, read: Read) -> Iterator[Rule]:
        scales, depth, block = self.copies[-1], self.f.tile_k, read.subscripts[-1].divisor
        yield vector_alignment(
            "vector_alignment_scales", "scales", scales.vector, self.t.views[read].pitch, 1
        )
        sentence = "A K tile's scales along one row are a multiple of `vector_scales`."
        yield divides("shared_rows_scales", "lowering", sentence, scales.vector, scales.tile.cols).when(
            scales.when
        )
        yield Rule(
            "tile_k_scale_blocks",
            "lowering",
            "A K tile is whole scale blocks, or lies inside one.",
            (depth % block == 0) | (block % depth == 0),
            detail=lambda value: f"the tile is {value(depth):,} deep and a block {block}",
        )
        if self.f.depth.size.factor % block == 0:
            yield scaling.split_on_scale_blocks(self.f.depth.size, self.f.split_k, block)

    def no_bank_conflicts(self, product: TileProduct) -> Iterator[Rule]:
        tile = self.tile
        if tile is not self.staged:  # an expanded tile is always in panels
            return

        def cause(value: Evaluator) -> str:
            return (
                "it is read one element at a time"
                if value(tile.span)
                else f"its rows are {value(tile.pitch):,} bytes apart"
            )

        ways = maximum(product.bank_ways(tile), 1 if self.f.by_fma else self.copies[0].bank_ways())
        yield no_bank_conflicts(self.name, self.label, ways, cause).yielding()

    def work(self) -> Work:
        """The fewer blocks share a tile, the more of their requests miss L2. So the larger tensor is multicast."""
        c = self.t.c
        readers = math.prod(map(c.extent, c.cols if self.source.is_a else c.rows), start=lift(1))
        if c.groups or readers.hi <= USUAL_SIDE:
            return Work()
        asked = total(copy.step_work().l2_bytes for copy in self.copies)
        missed = asked * (USUAL_SIDE // 2) // maximum(readers, 4 * USUAL_SIDE)
        return Work(l2_bytes=select(readers > USUAL_SIDE, missed, 0))

    def pruning(self) -> Iterator[Rule]:
        if self.t.target.has("cp_async"):
            sentence = "An operand is loaded asynchronously wherever it can be."
            needed = self.repacks | (self.vector * self.size < 4)
            yield pruning(f"async_load_{self.name}", sentence, implies(self.load == "sync", needed))
