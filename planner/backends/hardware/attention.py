"""The hardware's rules for anyone's attention."""

from __future__ import annotations

import math

from tileproof.constraints.expr import ceil_div, lift, maximum, minimum, select
from tileproof.constraints.formulation import Formulation
from tileproof.constraints.rule import Part, Rule
from tileproof.planner.backends.hardware.block import Block
from tileproof.planner.backends.hardware.tiling import attention_tiling
from tileproof.planner.backends.plain import PlainTile
from tileproof.planner.kernels.attention.fields import DIM_UNITS, MEANINGS, padded_dims, v_parts
from tileproof.planner.operations import Attention
from tileproof.planner.tile import access
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import Fields
from tileproof.targets.dtypes import bits
from tileproof.targets.target import Target


def attention_model(op: Attention, target: Target) -> Formulation:
    fields, width, out_size = Fields(), bits(op.dtype), bits(op.out_dtype) // 8
    t = attention_tiling(fields, op, target)
    block = Block(fields, target, t, "Shared buffers for keys, and as many for values.", target.has("tma"))
    load = fields.one_of(
        "load", block.paths, "How queries, keys and values reach shared memory.", None, False
    )
    vector = block.widths("vector", width, "Elements in one load.")
    vector_out = block.widths("vector_out", 8 * out_size, "Elements in one store.")
    meaning = "One block for each work item, or resident blocks that loop."
    persistent = fields.one_of("grid_order", ("flat", "persistent"), meaning, None, False) == "persistent"
    meaning = "Whether a work item is a late and an early query tile, which evens out causal work."
    paired = fields.number("pair_tiles", 0, 1, (0,), meaning, False) == 1
    # No rule of the hardware turns on these.
    meaning = "Whether a step's softmax runs during the second product of the step before."
    fields.number("overlap", 0, 1, (0,), meaning, False)
    meaning = "Whether warpgroups take turns on the tensor cores, by named barriers."
    fields.number("ping_pong", 0, 1, (0,), meaning, False)
    fields.one_of(
        "store_swizzle", (128, 64, 32), "The widest row of a staging buffer, in bytes.", (128,), False
    )
    tile_heads = fields.number("tile_heads", 1, 256, (1,), MEANINGS["tile_heads"], False)
    split_kv = fields.number("split_kv", 1, 1024, (1,), MEANINGS["split_kv"], False)
    fields.number("work_table", 0, 1, (0,), MEANINGS["work_table"], False)
    if block.on_nvidia:
        parts = fields.one_of("split_v", v_parts(op), MEANINGS["split_v"], (1,), False)
        fields.one_of("dim_unit", DIM_UNITS, MEANINGS["dim_unit"], DIM_UNITS[:1], False)
        t.dim_v = select(parts == 1, t.dim_v, padded_dims(op, DIM_UNITS[0], parts)[1])

    keys = PlainTile("k", "K", ceil_div(t.tile_kv, t.qk.blocks), lift(t.dim_qk), width, block.stages)
    values = PlainTile("v", "V", t.tile_kv, ceil_div(t.dim_v, t.pv.blocks), width, block.stages)
    queries = PlainTile("q", "Q", t.tile_q, lift(t.dim_qk), width, select(t.q_in_shared, 1, 0))
    scores = PlainTile("p", "P", t.tile_q, t.tile_kv, width, select(t.p_in_shared, 1, 0))
    barriers = select(load == "tma", 2 * block.stages, 0)
    shared = block.shared_map([queries, keys, values, scores], barriers, t.tile_q * t.dim_v * out_size)

    size, stride = width // 8, math.gcd(op.head_dim, op.head_dim_v)
    rules = (
        *t.rules(block.warps, block.consumers),
        access.access_width(
            "access_width", "Q, K and V", load if block.on_nvidia else lift("sync"), vector * size
        ),
        block.padding_alignment(t.qk, (load, vector * size)),
        access.vector_alignment("vector_alignment", "Q, K and V", vector, stride, size),
        access.access_width("access_width_out", "the output", block.store, vector_out * out_size),
        access.vector_alignment("vector_alignment_out", "the output", vector_out, op.head_dim_v, out_size),
        *(block.no_bank_conflicts(tile, t.qk) for tile in (keys, values)),
    )
    sentence = "The rules describe attention with both products in tensor memory, or with neither."
    one_kind = Rule(
        "one_kind_of_product", "hardware", sentence, t.qk.in_tensor_memory == t.pv.in_tensor_memory
    )

    sentence = "The rules describe keys and queries that lie along an axis, and not pages or `varlen`."
    dense = Rule("dense_attention", "hardware", sentence, lift(not op.ragged))

    rows, held = t.warp_rows(block.consumers), ~t.q_in_shared & ~t.qk.in_tensor_memory
    live = (
        Part("output accumulators", rows * t.dim_v // 32),
        Part("scores", rows * t.warp_kv // 32),
        Part("queries", select(held & block.on_nvidia, rows * (t.dim_qk * size) // 128, 0)),
        Part("operands and row statistics", lift(16)),
    )
    q_tiles = ceil_div(op.size("seq_q"), maximum(t.tile_q // tile_heads, 1))
    per_head = select(paired, ceil_div(q_tiles, 2), q_tiles) * ceil_div(op.head_dim_v, t.dim_v)
    items = op.size("batch") * ceil_div(op.heads, tile_heads) * per_head * split_kv

    def work() -> Work:
        pairs = t.tile_q * t.tile_kv
        math_clocks = block.clocks(t.qk, pairs * t.dim_qk) + block.clocks(t.pv, pairs * t.dim_v)
        loaded = t.tile_kv * (t.dim_v + t.dim_qk) * size
        steps, stored = ceil_div(op.size("seq_kv"), t.tile_kv * split_kv), t.tile_q * t.dim_v * out_size
        moves = select(t.p_in_shared, 1, 0)
        own = Work(scores=pairs, shared_bytes=moves * pairs * (2 * size), barriers=moves)
        return block.loop(items, steps, loaded, stored, math_clocks) + own

    return block.model(
        op,
        rules=rules,
        shared=shared,
        buffers="a tile of K and one of V for each stage, Q and P where they are read from it",
        loads=[load],
        live=live,
        grid=(select(persistent, minimum(items, target.sm_count), items), lift(1), lift(1)),
        derived={},
        work=work,
        guarantees=[one_kind, dense],
    )
