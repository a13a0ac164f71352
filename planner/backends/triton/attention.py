"""The model of a Triton attention kernel."""

from tileproof.constraints.expr import ceil_div, maximum, minimum, select
from tileproof.constraints.formulation import Cost, Formulation
from tileproof.planner.backends.plain import plain_attention
from tileproof.planner.backends.triton import cost, rules
from tileproof.planner.backends.triton.attention_memory import AttentionMemory
from tileproof.planner.backends.triton.buffers import MATRIX_SIDE, Launch
from tileproof.planner.backends.triton.dialect import backend, padded_dims
from tileproof.planner.backends.triton.releases import Release
from tileproof.planner.operations import Attention
from tileproof.planner.tile.cost import Work
from tileproof.targets.dtypes import itemsize
from tileproof.targets.target import Target

_OTHER_REGISTERS = 64


def attention_model(op: Attention, target: Target, release: Release) -> Formulation:
    fields = {
        "tile_q": rules.tile_field("tile_q", (128, 64, 32, 16), "Queries of one block."),
        "tile_kv": rules.tile_field("tile_kv", (64, 128, 32, 16), "Keys of one step."),
        **rules.launch_fields(target),
    }
    tile_q, tile_kv = fields["tile_q"].var, fields["tile_kv"].var
    launch = Launch(target, release, fields["warps"].var, fields["stages"].var)
    memory = AttentionMemory(op, launch, tile_q, tile_kv)
    footprint = memory.footprint()
    blocks = op.size("batch") * op.heads * ceil_div(op.size("seq_q"), tile_q)

    size, (dim, dim_v) = itemsize(op.dtype), padded_dims(op)
    scores, step_bytes = tile_q * tile_kv, tile_kv * (dim + dim_v) * size
    # Each 16-byte load has an address of two registers. AMD also holds Q and the loaded data there.
    loading = step_bytes // 8 * 3 + tile_q * dim * size // 4 if launch.on_amd else step_bytes // 8
    live_registers = _OTHER_REGISTERS + ceil_div(scores + tile_q * dim_v + loading, launch.threads)

    widest = max(dim, dim_v)
    own = rules.product_rules(op.dtype, launch, tile_kv, tile_q * widest, tile_kv * widest, scores)
    guarantees = []
    if backend(target) == "wgmma":
        wider = maximum(tile_kv, dim_v)
        own = (*own, rules.wgmma_registers(launch, op.dtype, "f32", tile_q, wider, memory.reads_shared))
    if backend(target) == "tcgen05":
        own = (*own, rules.tensor_memory(tile_q, tile_kv + dim_v, memory.reads_shared))
        guarantees.append(rules.tensor_memory_bound(tile_q, 2 * tile_kv + dim_v, memory.reads_shared))

    def build_cost() -> Cost:
        keys = op.size("seq_kv")
        if op.causal:  # the average block stops at the diagonal's middle
            keys = minimum(keys, maximum(keys - op.size("seq_q") // 2, keys // 2) + tile_q // 2 + 1)
        rows = maximum(tile_q, MATRIX_SIDE * launch.warps)  # spare warps repeat the others' work
        readers = select(memory.reads_shared, maximum(tile_q // 64, 1), launch.warps)
        reads = step_bytes * readers + select(memory.moves_scores, scores * size * launch.warps, 0)
        products = cost.products(launch, op.dtype, rows * tile_kv * (dim + dim_v), memory.reads_shared, reads)
        registers = minimum(live_registers, rules.register_budget(launch))
        spilled = maximum(live_registers - registers, 0)
        return cost.loop_cost(
            op,
            launch,
            products
            + Work(scores=scores, rescaled=tile_q * dim_v, statistics=tile_q, spilled_registers=spilled),
            blocks=blocks,
            resident=rules.resident_blocks(launch, registers, footprint),
            steps=ceil_div(keys, tile_kv),
            loaded=step_bytes,
            stored=tile_q * (dim * size + dim_v * itemsize(op.out_dtype)),
        )

    return rules.assemble(
        op,
        launch,
        fields,
        footprint,
        blocks=blocks,
        live_registers=live_registers,
        rules=(plain_attention(op), *own),
        guarantees=guarantees,
        build_cost=build_cost,
    )
