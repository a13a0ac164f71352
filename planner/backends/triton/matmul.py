"""The model of a Triton matmul."""

from dataclasses import replace

from tileproof.constraints.expr import ceil_div, integer, maximum, minimum, select
from tileproof.constraints.formulation import Cost, Field, Formulation
from tileproof.constraints.rule import Rule
from tileproof.planner.backends.triton import cost, rules
from tileproof.planner.backends.triton.buffers import Launch
from tileproof.planner.backends.triton.dialect import backend, promotes
from tileproof.planner.backends.triton.matmul_memory import PLAIN, MatmulMemory, Style
from tileproof.planner.backends.triton.releases import Release
from tileproof.planner.operations import Matmul
from tileproof.planner.tile.cost import Work
from tileproof.targets.dtypes import itemsize
from tileproof.targets.target import Target

_OTHER_REGISTERS = 48


def matmul_model(op: Matmul, target: Target, release: Release, style: Style = PLAIN) -> Formulation:
    size = itemsize(op.dtype)
    fields = {
        "tile_m": rules.tile_field("tile_m", (128, 64, 256, 32, 16), "Rows of a block's tile."),
        "tile_n": rules.tile_field("tile_n", (128, 256, 64, 32, 16), "Columns of a block's tile."),
        "tile_k": rules.tile_field("tile_k", [row // size for row in (128, 64, 256)], "The K of one step."),
        **rules.launch_fields(target),
        "group_m": Field(integer("group_m", 1, 1024), (8,), "Rows of tiles that run together.", False),
    }
    tile_m, tile_n, tile_k = (fields[name].var for name in ("tile_m", "tile_n", "tile_k"))
    launch = Launch(target, release, fields["warps"].var, fields["stages"].var)
    memory = MatmulMemory(op, launch, tile_m, tile_n, tile_k, style)
    footprint = memory.footprint()
    blocks = op.size("batch") * ceil_div(op.size("m"), tile_m) * ceil_div(op.size("n"), tile_n)

    a_bytes, b_bytes = tile_m * tile_k * size, tile_k * tile_n * size
    # Each 16-byte load has an address of two registers; on AMD its data takes four more.
    loading = (a_bytes + b_bytes) // 8 * (3 if launch.on_amd else 1)
    accumulators = tile_m * tile_n * itemsize(op.acc_dtype) // 4 * (2 if promotes(op, target) else 1)
    live_registers = _OTHER_REGISTERS + ceil_div(accumulators + loading, launch.threads)

    own = rules.product_rules(op.dtype, launch, tile_k, tile_m * tile_k, tile_k * tile_n, tile_m * tile_n)
    guarantees = []
    if backend(target) == "wgmma":
        fits = rules.wgmma_registers(launch, op.dtype, op.acc_dtype, *memory.sides, memory.reads_shared)
        if op.dtype == "f32":  # which takes wgmma only where the kernel lets it round
            guarantees.append(replace(fits, id="wgmma_registers_bound"))
        else:
            own = (*own, fits)
    if backend(target) == "tcgen05":
        own = (
            *own,
            rules.tensor_memory(tile_m, tile_n, memory.surely_reads_shared & (op.acc_dtype != "f16")),
        )
        guarantees.append(rules.tensor_memory_bound(tile_m, tile_n, memory.reads_shared))
    if (target.arch, op.dtype) == ("gfx942", "tf32"):
        sentence = "A tf32 tile fills an instruction; on gfx942 Triton fails to compile some that do not."
        guarantees.append(Rule("whole_instruction", "lowering", sentence, memory.is_whole))

    def build_cost() -> Cost:
        in_place = memory.surely_reads_shared
        # Every warp reads its rows of A and its columns of B. wgmma reads B once for each 64 rows.
        reads = select(
            in_place,
            a_bytes + b_bytes * maximum(tile_m // 64, 1),
            a_bytes * (launch.warps // memory.warp_rows) + b_bytes * memory.warp_rows,
        )
        products = cost.products(launch, op.dtype, tile_m * tile_n * tile_k, in_place, reads)
        registers = minimum(live_registers, rules.register_budget(launch))
        return cost.loop_cost(
            op,
            launch,
            products + Work(spilled_registers=maximum(live_registers - registers, 0)),
            blocks=blocks,
            resident=rules.resident_blocks(launch, registers, footprint),
            steps=ceil_div(op.size("k"), tile_k),
            loaded=a_bytes + b_bytes,
            stored=tile_m * tile_n * itemsize(op.out_dtype),
        )

    return rules.assemble(
        op,
        launch,
        fields,
        footprint,
        blocks=blocks,
        live_registers=live_registers,
        rules=own,
        guarantees=guarantees,
        build_cost=build_cost,
    )
