"""The model of Matmul and ScaledMatmul on AMD GPUs."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tileproof.constraints.expr import Expr, all_of, any_of, ceil_div, lift, maximum, select, total
from tileproof.constraints.families import scaling, tiling
from tileproof.constraints.formulation import Formulation
from tileproof.constraints.rule import Part, Rule, limit, pruning
from tileproof.planner.backends.iree.dialect import HARDWARE_BLOCK, is_offered, looped
from tileproof.planner.backends.iree.workgroup import (
    Workgroup,
    instruction_field,
    iree_padding,
    operand_copies,
)
from tileproof.planner.backends.plain import PlainTile, lay_out
from tileproof.planner.operations import Product
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import Fields, needs_feature
from tileproof.targets import instructions
from tileproof.targets.dtypes import bits, itemsize
from tileproof.targets.instruction import Instruction
from tileproof.targets.target import Target

_LARGEST_TILE = 16384
_WIDEST_READ = 16  # bytes
# With a fused epilogue, by its activation.
_MOST_ACCUMULATORS = {None: 64, "relu": 64, "gelu": 32, "silu": 32}
_TILES = (128, 256, 64, 32, 16)


def available(op: Product, target: Target) -> dict[str, Instruction]:
    """tf32 operands go through the f32 instructions, which only adds precision."""
    return instructions(target, "f32" if op.dtype == "tf32" else op.dtype, op.acc_dtype)


class _Product:
    def __init__(self, op: Product, target: Target) -> None:
        self.op, self.target, self.bits = op, target, bits(op.dtype)
        self.m, self.n, self.k = (op.size(name) for name in "mnk")
        self.batch = op.sizes.get("batch", lift(1))
        self._decide()
        self.direct = self._loads_directly()
        self.operands = [self._operand("a", self.tile_m), self._operand("b", self.tile_n)]
        self.tiles = [*self.operands, *self._scales()]
        # IREE would pad each 32-element block of a scaled operand, so there it is told not to pad.
        self.padding = select(self.direct | bool(op.scale_block), 0, iree_padding(self.tiles, target))
        staged = [PlainTile("c", "C", self.tile_m, self.tile_n, bits(op.acc_dtype))] * op.accumulates
        self.shared = lay_out([*self.tiles, *staged], self.padding, 16)
        self.slice_k = ceil_div(self.k, self.split_k)
        self.outputs = self.batch * self.m * self.n
        self.grid = self.batch * ceil_div(self.m, self.tile_m) * ceil_div(self.n, self.tile_n) * self.split_k
        self.partials = select(self.split_k > 1, self.split_k, 0) * self.outputs
        edges = ((self.m, self.tile_m), (self.n, self.tile_n), (self.slice_k, self.tile_k))
        ranging = any(not size.is_const for size in (self.m, self.n, self.k))
        self.ragged = any_of(ranging, *(size % tile != 0 for size, tile in edges))

    def _decide(self) -> None:
        fields = Fields()
        number = fields.number
        depths = [nbytes * 8 // self.bits for nbytes in (128, 64, 32, 256)]
        self.tile_m = number("tile_m", 1, _LARGEST_TILE, _TILES, "Rows of the output that a block computes.")
        self.tile_n = number(
            "tile_n", 1, _LARGEST_TILE, _TILES, "Columns of the output that a block computes."
        )
        self.tile_k = number("tile_k", 1, 4 * _LARGEST_TILE, depths, "Elements of K in one step.")
        self.warp_m = number("warp_tile_m", 1, _LARGEST_TILE, (64, 128, 32, 16), "Rows of one wave's tile.")
        self.warp_n = number(
            "warp_tile_n", 1, _LARGEST_TILE, (64, 128, 32, 16), "Columns of one wave's tile."
        )
        offered = available(self.op, self.target)
        self.instruction = instruction_field(fields, "instruction", offered, "The matrix instruction.")
        self.group = Workgroup(fields, self.target, (4, 8, 2, 1))
        self.split_k = number("split_k", 1, 1024, (1, 2, 4, 8, 16), "Equal slices of K, summed afterwards.")
        self.clusters = [
            number(f"cluster_{x}", 1, 16, (1,), f"Workgroups clustered along {x}.") for x in "mn"
        ]
        paths = ("sync", "async", "tma")
        self.loads = [
            fields.one_of(
                f"load_{x}",
                paths,
                f"How {x.upper()} is loaded: by tma, async copies or sync loads.",
                ("sync",),
            )
            for x in "ab"
        ]
        self.vectors = {} if self.op.scale_block else {x: self._vector(fields, x) for x in "ab"}

    def _loads_directly(self) -> Expr:
        """Where IREE was seen to keep a copy of each tile for each stage. Elsewhere it falls back in silence."""
        op, stages = self.op, self.group.stages
        fixed = all(looped(size).is_const for size in (self.m, self.n, self.k)) and self.batch.is_const
        if not (self.target.arch == "gfx950" and fixed) or op.scale_block:
            return lift(False)
        tiles = {"m": self.tile_m, "n": self.tile_n, "k": self.tile_k}
        return all_of(
            *(path == "async" for path in self.loads),
            stages.is_in((2, 3)),
            self.split_k == 1,
            self.k > stages * self.tile_k,
            *(op.size(axis) % tiles[axis] == 0 for axis in ("k", op.layout("a")[1], op.layout("b")[1])),
            *(op.stride(name) * self.bits % 32 == 0 for name in "ab"),
        )

    def _vector(self, fields: Fields, name: str) -> Expr:
        """IREE takes no width from a schedule, so the field only states the widest aligned one."""
        widest = math.gcd(self.op.stride(name).factor, _WIDEST_READ // itemsize(self.op.dtype))
        meaning = f"Elements per read of {name.upper()}, at most."
        return fields.one_of(f"vector_{name}", (widest,), meaning, shapes_kernel=False)

    def _operand(self, name: str, width: Expr) -> PlainTile:
        """LDS keeps the order that the operand has in memory."""
        k_major = self.op.layout(name)[1] == "k"
        rows, length = (width, self.tile_k) if k_major else (self.tile_k, width)
        return PlainTile(
            name, name.upper(), rows, length, self.bits, select(self.direct, self.group.stages, 1)
        )

    def _scales(self) -> Iterator[PlainTile]:
        for name, rows in (("a", self.tile_m), ("b", self.tile_n)) if self.op.scale_block else ():
            yield PlainTile(
                f"{name}_scales", f"{name.upper()} scales", rows, ceil_div(self.tile_k, HARDWARE_BLOCK), 8
            )

    @property
    def repeated_scale_bytes(self) -> Expr:
        """Scales of longer blocks are first written out once for each block of the instruction."""
        repeats = self.op.scale_block > HARDWARE_BLOCK
        return (self.m + self.n) * (self.k // HARDWARE_BLOCK) if repeats else lift(0)

    def elements(self, name: str) -> Expr:
        """As stored, two to a byte where they are smaller than one."""
        row = self.op.stride(name) // max(8 // self.bits, 1)
        return self.batch * self.op.size(self.op.layout(name)[0]) * row

    def rules(self) -> Iterator[Rule]:
        op, target, instruction = self.op, self.target, self.instruction
        exists = instruction.exists(target, op.dtype)
        # A kernel of one's own could multiply f32 in the vector unit, or expand MX operands first.
        yield replace(exists, kind="lowering") if op.dtype in ("f32", "tf32", "mxfp4", "mxfp8") else exists
        refused = [name for name, item in instruction.offered.items() if not is_offered(item)]
        sentence = "IREE can emit the instruction."
        yield Rule("iree_instruction", "lowering", sentence, ~instruction.var.is_in(refused))
        sentence = "IREE writes 8-bit floats only on a GPU that has them."
        converts = bits(op.out_dtype) > 8 or bool(instructions(target, op.out_dtype))
        yield Rule("iree_output_type", "lowering", sentence, lift(converts))
        tile = (self.tile_m, self.tile_n, self.tile_k)
        yield from tiling.tile_hierarchy(
            tile, (self.warp_m, self.warp_n), instruction.shape, self.group.warps
        )
        yield needs_feature(target, "cluster", "clusters", any_of(*(size > 1 for size in self.clusters)))
        yield needs_feature(target, "tma", "TMA", any_of(*(path == "tma" for path in self.loads)))
        sentence = (
            "IREE loads both operands straight into LDS or neither, and only for a Matmul on gfx950 with two or "
            "three stages, fixed sizes, whole tiles along K and along each row, and more steps than stages."
        )
        asked = any_of(*(path == "async" for path in self.loads))
        yield Rule("iree_loads", "lowering", sentence, ~asked | self.direct, definition=True)
        if op.accumulates:
            sentence = "A sum that starts from C is not split, and its operands pass through registers."
            yield Rule(
                "iree_accumulates", "lowering", sentence, (self.split_k == 1) & ~asked, definition=True
            )
        if op.dtype == "mxfp4":
            sentence = (
                "For 4-bit operands, IREE needs a fixed K of over one scale block, or else fixed m and n of "
                "over 1: it cannot mask both."
            )
            rows_fixed = looped(self.m).is_const and looped(self.n).is_const
            yield Rule(
                "iree_fp4_sizes",
                "lowering",
                sentence,
                lift(rows_fixed or looped(self.k, HARDWARE_BLOCK).is_const),
            )
        if op.scale_block:
            yield scaling.split_on_scale_blocks(self.k, self.split_k, op.scale_block)
        else:
            yield tiling.divides(
                "split_k_slices", "lowering", "K splits into equal slices.", self.split_k, self.k
            )
        sentence = "A split-K slice has at least two elements or scale blocks, or IREE would drop its loop."
        shortest = 2 * (HARDWARE_BLOCK if op.scale_block else 1)
        yield limit("split_k_length", "lowering", sentence, shortest, self.slice_k, "elements").when(
            self.split_k > 1
        )
        yield Rule(
            "iree_deep_prefetch",
            "lowering",
            "With over two stages, the threads share each tile's elements evenly; IREE crashes otherwise.",
            all_of(*(tile.rows * tile.length % self.group.threads == 0 for tile in self.tiles)),
        ).when(self.group.stages > 2)
        for operand in self.operands:
            yield self.group.no_bank_conflicts(operand, self.padding, instruction)
        yield self._no_scratch()

    @property
    def accumulators(self) -> Expr:
        return ceil_div(self.warp_m * self.warp_n, self.target.warp_size)

    @property
    def _most_accumulators(self) -> Expr | int:
        """The largest counts that compiled without scratch memory."""
        bias, activation = self.op.bias or self.op.accumulates, self.op.activation
        return _MOST_ACCUMULATORS[activation] if bias or activation else select(self.ragged, 128, 256)

    def _no_scratch(self) -> Rule:
        sentence = (
            "IREE unrolls the epilogue; past this many accumulators it passes them through scratch memory."
        )
        return limit(
            "no_scratch", "preference", sentence, self.accumulators, self._most_accumulators, "registers"
        )

    def live_registers(self) -> tuple[Part, ...]:
        """Per lane. The terms for IREE's copies are bounds on what its compiled kernels used."""
        lanes, group = self.target.warp_size, self.group
        accumulators = Part("accumulators", self.accumulators)
        holders = operand_copies(self.instruction)
        fragments = ceil_div((self.warp_m + self.warp_n) * self.tile_k * (self.bits * holders), 32 * lanes)
        words = ceil_div(total(tile.nbytes for tile in self.tiles), 4 * group.threads)
        return (
            accumulators,
            Part("operand fragments", fragments),
            Part("loads in flight", words * select(group.stages > 2, 2, 1)),
            Part("edge masks and single elements", select(self.ragged, words * 2, 0)),
            Part("addresses", lift(48)),
        )

    def work(self) -> Work:
        group, split, repeats = self.group, self.split_k > 1, self.repeated_scale_bytes
        read = group.warps * (self.warp_m + self.warp_n) * self.tile_k * self.bits // 8
        out_size = itemsize(self.op.out_dtype)
        loaded = total(tile.rows * tile.row_bytes for tile in self.tiles)
        stored = self.tile_m * self.tile_n * select(split, 4, out_size)
        steps = ceil_div(self.slice_k, self.tile_k)
        ways = (
            x.bank_ways(self.padding, group.swizzle, self.instruction, self.target) for x in self.operands
        )
        return group.loop(self.grid, steps, loaded, stored, self.live_registers(), self.shared.end) + Work(
            math_clocks=self.instruction.clocks(self.tile_m * self.tile_n * self.tile_k, self.target),
            shared_bytes=read * maximum(*ways),
            # What scratch memory costs has not been measured, so it is charged as a spill.
            spilled_registers=maximum(self.accumulators - self._most_accumulators, 0),
            barriers=lift(2),
            dram_bytes=self.batch * (self.m + self.n) * self.k * self.bits // 8 + self.outputs * out_size,
            passes=select(split, 1, 0) + select(repeats > 0, 2, 0),
            partial_bytes=self.partials * 4,
            repacked_bytes=repeats,
        )


def matmul_model(op: Product, target: Target) -> Formulation:
    product = _Product(op, target)
    shape = dict(
        zip(("instruction_m", "instruction_n", "instruction_k"), product.instruction.shape, strict=True)
    )
    return product.group.model(
        op,
        rules=product.rules(),
        shared=product.shared,
        live=product.live_registers(),
        grid=product.grid,
        largest_tensor=maximum(
            product.elements("a"), product.elements("b"), product.outputs, product.partials
        ),
        workspace_bytes=product.partials * itemsize(op.acc_dtype) + product.repeated_scale_bytes,
        derived={**shape, "padding": product.padding, "ragged": select(product.ragged, 1, 0)},
        work=product.work,
        pruning=[
            pruning(
                "two_steps_per_split",
                "Each part of a split K has at least two steps.",
                (product.split_k == 1) | (product.slice_k >= 2 * product.tile_k),
            )
        ],
    )
