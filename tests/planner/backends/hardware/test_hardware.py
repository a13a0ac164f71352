from dataclasses import replace

import pytest
from matmul_settings import RING, tile

import tileproof as tp
from tileproof.testing import assert_feasible, assert_infeasible

MATMUL = tp.Matmul(m=4096, n=4096, k=4096, dtype="f16")
ATTENTION = tp.Attention(batch=1, heads=8, seq_q=4096, seq_kv=4096, head_dim=128, dtype="bf16")
TILE = {"tile_m": 128, "tile_n": 256, "tile_k": 64}


def check(op, target, schedule, **more):
    return tp.check(op, target, schedule, lowering="hardware", **more)


@pytest.mark.parametrize(
    ("op", "target", "schedule"),
    [
        (ATTENTION, "h100", {"producer_warps": 4, "load": "async"}),
        (ATTENTION, "a100", {"overlap": 1, "grid_order": "persistent", "padding": 16}),
        (ATTENTION.replace(head_dim=256), "l40s", {"tile_q": 128, "tile_kv": 64, "q_operand": "registers"}),
        (
            ATTENTION.replace(dtype="e4m3"),
            "h100",
            {"p_operand": "permuted", "qk_instruction": "wgmma_64x128x32"},
        ),
        (
            MATMUL,
            "h100",
            TILE | {"stages": 4, "store": "tma", "reuse_shared": 1, "load_a": "tma", "load_b": "async"},
        ),
        (ATTENTION.replace(head_dim=72, head_dim_v=72), "h100", {"pv_instruction": "wgmma_64x72x16"}),
        (MATMUL, "a100", {"load_a": "async", "vector_a": 2, "padding": 4}),
        (MATMUL, "h100", TILE | {"split_k": 3, "store": "staged", "cluster_n": 2, "grid_order": "m,n,batch"}),
    ],
)
def test_kernels_that_our_generator_cannot_write_are_legal(op, target, schedule):
    assert_feasible(op, target, schedule, lowering="hardware")


@pytest.mark.parametrize(
    ("op", "target"), [(MATMUL, "h100"), (MATMUL.replace(dtype="f32"), "l4"), (ATTENTION, "a100")]
)
def test_what_our_generator_plans_is_legal(op, target):
    plan = tp.plan(op, target)
    verdict = check(op, target, plan)
    assert verdict.status == "feasible", str(verdict)
    assert verdict.resources.shared_bytes <= plan.resources.shared_bytes


def test_a_swapped_wgmma_may_add_its_slices_in_a_cluster():
    setting = RING.but(tile(24, 64), instruction="wgmma_64x24x16_swapped", split_k=4, cluster_k=4)
    verdict = check(setting.op, "h100", setting.schedule)
    assert (setting.broken(), verdict.status, verdict.resources.workspace_bytes) == ([], "feasible", 0)
    for change, rule in (({"cluster_n": 4}, "cluster_size"), ({"split_k": 6}, "cluster_k_divides")):
        assert replace(setting.but(change), lowering="hardware").broken() == [rule]


def test_every_answer_says_which_buffers_it_assumed():
    for answer in (
        check(MATMUL, "a100", TILE),
        check(MATMUL, "a100", TILE | {"stages": 4}),
        tp.audit(MATMUL, "a100", TILE, lowering="hardware"),
        tp.prove(MATMUL, "a100", "stages <= 3", assume=TILE, lowering="hardware"),
    ):
        assert "only a tile of A and one of B for each stage" in str(answer)
        assert "only a tile of A" in answer.to_json() and "only a tile of A" in tp.report(answer).html


@pytest.mark.parametrize(
    ("op", "target", "schedule"),
    [
        (ATTENTION, "h100", {"cluster_m": 2}),
        (MATMUL, "h100", {"producer_warps": 5}),
        (MATMUL, "mi300x", {"producer_warps": 4}),
        (MATMUL, "gfx1100", {"load_a": "async"}),
        (MATMUL, "a100", {"instruction": "mma_8x8x4", "tile_m": 8}),
        (ATTENTION, "b200", {"qk_instruction": "tcgen05_128x128x16", "pv_instruction": "mma_16x8x16"}),
    ],
)
def test_what_is_not_modelled_is_unknown_unless_a_rule_is_broken_anyway(op, target, schedule):
    assert check(op, target, schedule).status == "unknown"
    assert check(op, target, schedule | {"warps": 64}).status == "infeasible"
    with pytest.raises(tp.Undecided):
        tp.plan(op, target, where=schedule, lowering="hardware")


@pytest.mark.parametrize(
    ("schedule", "where", "lowering"),
    [
        ({"load_a": "dma"}, (), "hardware"),
        ({"instruction": "wgma_64x256x16"}, (), "hardware"),
        ({"store": ["tma", "stagged"]}, (), "hardware"),
        ({}, "grid_order == persistant", "hardware"),
        ({}, "family in ('wgmmma', 'mma')", "hardware"),
        ({"load_a": "asynch"}, (), "cuda"),
    ],
)
def test_a_misspelt_value_is_an_input_error(schedule, where, lowering):
    with pytest.raises(tp.InputError, match="unknown"):
        assert_infeasible(MATMUL, "h100", schedule, where=where, lowering=lowering)


@pytest.mark.parametrize(
    ("op", "schedule"),
    [
        (MATMUL, {"load_a": "async", "vector_a": 8}),
        (MATMUL, {"instruction": "wgmma_64x128x16"}),
        (ATTENTION, {"load": "tma"}),
    ],
)
def test_padding_may_not_misalign_the_rows(op, schedule):
    assert_infeasible(op, "h100", schedule | {"padding": 8}, lowering="hardware", because="padding_alignment")


def test_a_pair_of_blocks_splits_b():
    deep = TILE | {"stages": 6, "cluster_m": 2}
    paired = assert_feasible(
        MATMUL, "b200", deep | {"instruction": "tcgen05_256x256x16"}, lowering="hardware"
    )
    assert paired.resources.shared_bytes == 6 * (128 + 256 // 2) * 64 * 2
    for change, rule in [
        ({"instruction": "tcgen05_128x256x16"}, "shared_memory"),
        ({"instruction": "tcgen05_256x256x16", "cluster_m": 1}, "block_pairs"),
        ({"instruction": "tcgen05_256x256x16", "warps": 2}, "tensor_memory_warps"),
        ({"instruction": "tcgen05_256x256x16", "tile_m": 384, "stages": 1}, "tensor_memory"),
        ({"instruction": "tcgen05_256x24x16"}, "instruction_exists"),
    ]:
        assert_infeasible(MATMUL, "b200", deep | change, lowering="hardware", because=rule)
    assert_infeasible(MATMUL, "rtx5090", {"instruction": "tcgen05_128x256x16"}, because="instruction_exists")


def test_attention_keeps_scores_and_results_in_tensor_memory():
    both = {"qk_instruction": "tcgen05_128x128x16", "pv_instruction": "tcgen05_128x128x16", "tile_q": 256}
    assert check(ATTENTION, "b200", both | {"tile_kv": 128}).schedule.p_operand == "tensor_memory"
    assert check(ATTENTION, "b200", both | {"tile_kv": 256}).explanation.conflict[0].needed == 768
    assert_infeasible(ATTENTION, "b200", both | {"p_operand": "registers"}, lowering="hardware")


def test_a_plan_for_blackwell_says_what_it_leaves_unused():
    small = MATMUL.replace(m=128, n=128)
    assert "most of b200's speed unused" in " ".join(tp.plan(small, "b200").warnings)
    assert not tp.check(small, "rtx5090").notes and not tp.check(small.replace(dtype="f32"), "b200").notes
    assert tp.plan(MATMUL, "b200", lowering="hardware").schedule.instruction.startswith("tcgen05")
