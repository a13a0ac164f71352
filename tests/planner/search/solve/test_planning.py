"""`plan` as its users meet it."""

import dataclasses
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from matmul_cases import random_case

import tileproof as tp
from tileproof.constraints.evaluate import Evaluator
from tileproof.constraints.outcome import Budget, SolverError
from tileproof.planner.backends import get_model
from tileproof.planner.operations import MAX_SIZE
from tileproof.planner.search.question import Question
from tileproof.planner.search.requirements import read_requirements
from tileproof.planner.search.solve.ranking import ranked_plans

OP = tp.Matmul(m=4096, n=4096, k=4096, dtype="bf16")


def broken_rules(op, target, schedule):
    value = Evaluator(schedule)
    return [rule.id for rule in get_model(op, tp.get_target(target)).rules if not value(rule.holds)]


def test_a_plan_keeps_every_rule_and_says_how_far_it_is_confirmed():
    plan = tp.plan(OP, "h100")
    assert (plan.status, plan.confirmed, plan.warnings) == ("optimal", "solved", ())
    assert broken_rules(OP, "h100", plan.schedule) == []
    assert plan.predicted_us == pytest.approx(sum(plan.cost_terms.values()))
    assert max(offset + size for _, offset, size in plan.regions) == plan.resources.shared_bytes


def test_the_same_input_gives_the_same_plan_in_any_process():
    calls = (
        '[tp.plan(tp.Matmul(m=1000, n=3000, k=520, dtype="f16"), target, where=where).to_json() '
        'for target, where in [("h100", []), (["a100", "h100"], []), ("l4", ["tile_n == 72"])]]'
    )
    here = "".join(eval(calls))
    script = f"import tileproof as tp; print(*{calls}, sep='', end='')"
    environment = {**os.environ, "PYTHONHASHSEED": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == here


def test_threads_get_the_plans_of_one_thread():
    ops = [tp.Matmul(m=200 * index, n=776, k=1048, dtype="f16") for index in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda op: tp.plan(op, "a10"), ops)) == [tp.plan(op, "a10") for op in ops]


@pytest.mark.parametrize("target", ["h100", "l4"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"m": 1, "n": 1, "k": 1},
        {"m": MAX_SIZE, "n": 512, "k": 512},
        {"m": 1, "n": 1, "k": MAX_SIZE},
        {"m": 2**17, "n": 2**17, "k": 2**18},
        {"m": 2**20 - 1, "n": 2**20 - 1, "k": 4095},
        {"m": 8, "n": 8, "k": 8, "batch": MAX_SIZE},
    ],
    ids=str,
)
@pytest.mark.sample(ids=["-l4", "4095}-h100"])
def test_sizes_up_to_the_limits(sizes, target):
    op = tp.Matmul(**sizes, dtype="bf16")
    plan = tp.plan(op, target)
    assert plan.status == "optimal"
    assert broken_rules(op, target, plan.schedule) == []


@pytest.mark.parametrize(
    ("target", "where", "holds"),
    [
        ("h100", "tile_m == 96", lambda s: s.tile_m == 96),
        ("h100", "stages >= 9", lambda s: s.stages >= 9),
        ("h100", "swizzle == 64", lambda s: s.swizzle == 64),
        ("a100", ["tile_m == 48", "tile_n == 40"], lambda s: (s.tile_m, s.tile_n) == (48, 40)),
        ("a100", "tile_m * tile_n == 1920", lambda s: s.tile_m * s.tile_n == 1920),
        ("l40s", "threads == 224", lambda s: s.warps == 7),
    ],
)
def test_requirements_outside_the_usual_values_widen_the_search(target, where, holds):
    plan = tp.plan(OP, target, where=where)
    assert holds(plan.schedule)
    assert broken_rules(OP, target, plan.schedule) == []


def test_an_unusual_tile_gets_the_instruction_that_suits_it():
    assert tp.plan(OP, "h100", where="tile_n == 200").schedule.instruction == "wgmma_64x200x16"


def test_plan_finds_a_schedule_exactly_where_check_accepts_one():
    verdicts = []
    for seed in range(7):
        op, target, pins = random_case(seed)
        some = dict(random.Random(seed).sample(sorted(pins.items()), min(len(pins), 5)))
        some |= {"warps": 3 if seed else 33} if seed % 3 == 0 else {}
        verdicts.append(tp.check(op, target, some).status)
        if verdicts[-1] == "feasible":
            plan = tp.plan(op, target, where=some)
            assert some.items() <= plan.schedule.items()
            assert tp.check(op, target, plan.schedule).status == "feasible"
        else:
            with pytest.raises(tp.Infeasible):
                tp.plan(op, target, where=some)
    assert set(verdicts) == {"feasible", "infeasible"}


def test_a_plan_among_picked_values_is_not_called_optimal():
    plan = tp.plan(OP, "a100", where="tile_m * tile_n == 1920")
    assert plan.status == "feasible"
    assert "better ones may exist" in plan.warnings[0]


def test_a_preference_that_cannot_be_kept_becomes_a_warning():
    plan = tp.plan(OP, "h100", where={"tile_m": 256, "tile_n": 256})
    assert broken_rules(OP, "h100", plan.schedule) == ["no_spills"]
    assert plan.warnings[0].startswith("no_spills is not kept")
    assert "warning: no_spills" in str(plan)


def test_infeasible_comes_with_its_explanation():
    with pytest.raises(tp.Infeasible) as caught:
        tp.plan(OP, "l40s", where=["tile_m == 128", "tile_n == 128", "tile_k >= 64", "stages >= 4"])
    assert "shared_memory" in [rule.id for rule in caught.value.explanation.conflict]


def test_minimize_takes_an_expression():
    fastest, deepest = tp.plan(OP, "a100"), tp.plan(OP, "a100", minimize="-tile_k")
    assert deepest.schedule.tile_k > fastest.schedule.tile_k
    assert deepest.predicted_us >= fastest.predicted_us


def test_a_spent_budget_is_never_a_proof():
    with pytest.raises(tp.Undecided, match="budget"):
        tp.plan(OP, "h100", budget=0)
    whole = Budget()
    best = tp.plan(OP, "h100", budget=whole)
    early = tp.plan(OP, "h100", budget=whole.used / 2)
    assert (early.status, early.confirmed) == ("feasible", "solved")
    assert early.predicted_us >= best.predicted_us
    unproved = tp.plan(OP, "h100", budget=whole.used * 2, prove_optimal=True)
    assert (unproved.status, unproved.confirmed) == ("optimal", "solved")
    assert "before Z3 could confirm" in unproved.warnings[0]


def test_z3_catches_a_false_optimum(monkeypatch):
    from tileproof.constraints import engine

    solve = engine.solve
    best = tp.plan(OP, "a100")
    time = sum(get_model(OP, best.target).cost.terms.values())
    worse = time > round(best.predicted_us * 1000)
    monkeypatch.setattr(engine, "solve", lambda conditions, **rest: solve([*conditions, worse], **rest))
    pins = {
        name: best.schedule[name] for name in ("tile_m", "tile_n", "warp_tile_m", "warp_tile_n", "split_k")
    }
    with pytest.raises(SolverError, match="beats"):
        tp.plan(OP, "a100", where=pins, prove_optimal=True)


def test_guarantees_are_kept_and_never_make_a_problem_infeasible():
    question = Question.of(OP, "a100", None)
    question = question.requiring(read_requirements("stages >= 3", question.model))
    rule, stages = question.model.rules[0], question.model.fields["stages"].var

    def first_plan(most):
        model = replace(question.model, guarantees=(replace(rule, holds=stages == most),))
        return next(ranked_plans(replace(question, model=model), None))

    assert first_plan(5).schedule.stages == 5
    with pytest.raises(tp.Undecided, match="sure to fit"):
        first_plan(2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tp.plan("matmul", "h100"), "expected an operation"),
        (lambda: tp.plan(OP, []), "from 1 to"),
        (lambda: tp.plan(OP, ["h100", "mi300x"]), "different lowerings"),
        (lambda: tp.plan(OP, "h100", minimize="shared_byte"), "shared_bytes"),
        (lambda: tp.plan(OP, "h100", minimize="times"), "time"),
        (lambda: tp.plan(OP, "h100", minimize="stages > 2"), "number"),
        (lambda: tp.plan(OP, "h100", budget=-1), "budget"),
        (lambda: tp.shortlist(OP, "h100", top=0), "top"),
        (lambda: tp.all_plans(OP, "h100", where="tile == 1"), "tile"),
    ],
)
def test_bad_input_names_its_cause(call, words):
    with pytest.raises(tp.InputError, match=words):
        call()


@pytest.mark.parametrize(
    ("requirement", "by_hand"),
    [
        ("warps == 8", ["family == 'wgmma'"]),
        ("load_a == 'async'", ["family == 'wgmma'"]),
        ("instruction == 'wgmma_64x8x16'", ["warp_tile_n == 128"]),
        ("load_a == 'sync'", ["family == 'wgmma'", "vector_a == 8", "repack_a == 0"]),
    ],
)
def test_a_requirement_does_not_leave_only_a_slow_kind_of_kernel(requirement, by_hand):
    plan = tp.plan(OP, "h100", where=requirement)
    helped = tp.plan(OP, "h100", where=[requirement, *by_hand])
    assert plan.status == "optimal"
    assert plan.predicted_us <= helped.predicted_us
    assert broken_rules(OP, "h100", plan.schedule) == []


def test_a_requirement_that_the_best_plan_meets_changes_nothing():
    best = tp.plan(OP, "h100")
    assert tp.plan(OP, "h100", where=f"warps == {best.schedule.warps}") == best


def test_a_requirement_that_repeats_a_search_condition_is_kept():
    where = {"instruction": "mma_16x8x8", "warp_tile_m": 32, "warp_tile_n": 24, "tile_m": 64, "tile_n": 24}
    where |= {"tile_k": 24, "swizzle": 128, "producer_warps": 0, "stages": 1, "split_k": 2, "store": "direct"}
    op = tp.Matmul(m=256, n=tp.Range(16, 8192, 16), k=tp.Range(1024, 8192, 16), batch=3, dtype="bf16")
    assert tp.plan(op, "b200", where=where).schedule.swizzle == 128


def test_a_plan_that_lost_a_field_is_refused_by_name():
    plan = tp.plan(tp.Matmul(m=64, n=64, k=64, dtype="f16"), "a100")
    fewer = tp.Schedule({name: value for name, value in plan.schedule.items() if name != "stages"})
    with pytest.raises(tp.InputError, match="no stages"):
        tp.lower(dataclasses.replace(plan, schedule=fewer))
