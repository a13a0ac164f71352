"""No pin beats an optimum, and no call outruns its budget. benchmarks/planning_sweep.py runs thousands."""

import random
import time
from dataclasses import replace

import pytest
from planning_cases import cheaper_pins, planning_case

import tileproof as tp
from tileproof.constraints.outcome import Budget
from tileproof.constraints.rule import pruning
from tileproof.planner.search.question import Question
from tileproof.planner.search.solve.ranking import ranked_plans

DECODE = tp.Attention(batch=1, heads=32, seq_q=1, seq_kv=4661, head_dim=80, dtype="bf16")


def test_no_pin_among_the_searched_schedules_beats_an_optimum():
    optima = 0
    for seed in range(4):
        case = planning_case(seed) | {"where": []}
        if tp.check(case["op"], case["target"], lowering=case["lowering"]):
            best = tp.plan(**case)
            optima += best.status == "optimal"
            assert [pin for pin, plan in cheaper_pins(case, best, 2, seed) if not plan.warnings] == [], seed
    assert optima >= 2


@pytest.mark.parametrize(
    ("op", "target", "where", "pin"),
    [
        (tp.Conv2d(1, 24, 24, 128, 128, 5, 1, 2, dtype="bf16"), "h100", {"vector_b": 1}, {"repack_b": 1}),
        (tp.Matmul(m=2, n=68544, k=640, dtype="e4m3"), ["b200", "l4"], {}, {"repack_b": 0}),
        (tp.Matmul(m=6144, n=144, k=16, batch=32, dtype="i8"), "h100", {"tile_n": 80}, {"ping_pong": 1}),
        (
            tp.Matmul(m=3520, n=1280, k=256, batch=32, dtype="e4m3"),
            "h100",
            {"tile_m": 64},
            {"defer_store": 1},
        ),
    ],
)
def test_a_pin_that_gives_up_a_preference_beats_no_optimum(op, target, where, pin):
    best = tp.plan(op, target, where=where)
    assert best.status == "optimal"
    assert best.predicted_us <= tp.plan(op, target, where=where | pin).predicted_us


def test_a_narrow_block_may_have_several_rows_of_threads():
    op = tp.Matmul(m=8192, n=256, k=4096, dtype="bf16")
    narrow = tp.plan(op, "a100", lowering="hardware", where={"threads_x": 32})
    assert narrow.predicted_us == tp.plan(op, "a100", lowering="hardware").predicted_us


def test_no_searched_width_of_the_hardware_lowering_leads_to_an_unsearched_tile():
    op = tp.Attention(batch=4, heads=2, seq_q=145, seq_kv=145, head_dim=128, dtype="bf16", causal=True)
    fields = Question.of(op, "h100", "hardware").model.fields
    for pin in ({"warp_tile_kv": min(fields["warp_tile_kv"].search)}, {"qk_instruction": "wgmma_64x40x16"}):
        ((name, value),) = pin.items()
        tile = tp.plan(op, "h100", lowering="hardware", where=pin).schedule.tile_kv
        assert (tile in fields["tile_kv"].search) == (value in fields[name].search)


@pytest.mark.parametrize(
    ("m", "targets"), [(100, ["l40s"]), (tp.Range(1, 300), ["l40s"]), (100, ["a100", "l4"])], ids=str
)
def test_a_pruning_rule_that_loses_time_is_lifted(m, targets):
    question = Question.of(tp.Matmul(m=m, n=1024, k=2048, dtype="bf16"), targets, None)

    def first_plan(*conditions):
        rules = tuple(pruning(f"rule_{n}", "A test.", each) for n, each in enumerate(conditions))
        return next(ranked_plans(replace(question, model=replace(question.model, pruning=rules)), None))

    fields, free = question.model.names, first_plan()
    found = first_plan((fields["tile_m"] == 256) & (fields["split_k"] == 1), fields["index_bits"] == 64)
    assert (found.status, found.predicted_us) == ("optimal", free.predicted_us)
    assert (free.schedule.index_bits, found.schedule.index_bits) == (32, 64)  # the other one breaks the tie


def test_decoding_takes_little_work():
    rng = random.Random(0)
    for _ in range(8):
        keys = 2 ** rng.randint(12, 18)
        sizes = {"batch": rng.randint(8, 128), "seq_q": rng.choice((1, 16)), "heads": 8, "head_dim": 64}
        op = tp.Attention(**sizes, seq_kv=rng.choice((keys, tp.Range(128, keys))), dtype="bf16", causal=True)
        budget, start = Budget(1), time.process_time()
        assert tp.plan(op, rng.choice(("l40s", "h100", "a100")), budget=budget).status == "optimal"
        assert budget.used < 0.5 and time.process_time() - start < 2


@pytest.mark.parametrize(
    ("op", "target", "lowering", "pin"),
    [
        (tp.Matmul(m=182, n=2048, k=1856, batch=4, dtype="tf32"), "l4", None, {"load_b": "async"}),
        (
            tp.Attention(batch=1, heads=32, seq_q=16, seq_kv=384, head_dim=256, dtype="bf16"),
            "mi355x",
            None,
            {"tile_kv": 64},
        ),
        (DECODE, "l40s", "hardware", {"tile_q": 16, "warps": 4}),
    ],
    ids=["bank conflicts", "spills", "scores across warps"],
)
def test_a_pin_gains_nothing_by_what_a_preference_avoids(op, target, lowering, pin):
    best = tp.plan(op, target, lowering=lowering)
    assert best.status == "optimal"
    assert tp.plan(op, target, lowering=lowering, where=pin).predicted_us >= best.predicted_us
