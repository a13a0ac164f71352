"""What both back ends promise about budgets, domains, large numbers and threads."""

import operator
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from random_problems import RandomProblem, first_best

from tileproof.constraints import engine, smt
from tileproof.constraints.cpsat import encoder
from tileproof.constraints.errors import InputError
from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import ceil_div, choice, integer, maximum, round_up, table, total
from tileproof.constraints.outcome import Budget, SolverError
from tileproof.constraints.problem import narrow

both = pytest.mark.parametrize("solver", [engine, smt], ids=["cpsat", "z3"])


def market_split(count):
    """Equations with random weights over 0/1 variables: a solution is unlikely, and hard to rule out."""
    rng, items = random.Random(0), [integer(f"x{index}", 0, 1) for index in range(count)]
    rows = [[rng.randrange(100) for _ in items] for _ in range(count // 10 + 1)]
    return [total(map(operator.mul, items, row)) == sum(row) // 2 for row in rows]


@both
def test_a_spent_budget_is_unknown_and_counts_the_same_each_time(solver):
    budgets = []
    for _ in range(2):
        budgets.append(Budget(0.02))
        assert solver.solve(market_split(50), budget=budgets[-1]).status == "unknown"
    assert budgets[0].exhausted
    assert budgets[0].used == budgets[1].used


def test_work_that_is_not_counted_ends_on_the_clock():
    whole, start = Budget(0.05), time.process_time()
    part, stop = whole.part(5), threading.Event()

    def spin():
        while not stop.is_set() and time.process_time() - start < 5:
            pass

    part.run(spin, stop.set)
    assert 1 <= time.process_time() - start < 1.5
    assert whole.exhausted and whole.used == 0


@both
def test_ctrl_c_stops_a_solver_at_once(solver):
    conditions = market_split(60)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    solver.solve(conditions, budget=Budget(0.001))
    start = time.process_time()
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            solver.solve(conditions, budget=Budget(20))
    finally:
        signal.signal(signal.SIGINT, before)
    assert time.process_time() - start < 1


@both
def test_a_solution_without_a_proof_is_only_feasible(solver):
    solved = integer("solved", 0, 1)
    conditions = [(solved == 0) | equation for equation in market_split(50)]
    outcome = solver.solve(
        conditions, domains={"solved": (0, 1)}, minimize=[-solved], ordered=True, budget=Budget(0.2)
    )
    assert (outcome.status, outcome.objective) == ("feasible", (0,))


@pytest.mark.parametrize("before", [0, 1])
def test_cpsat_finds_the_least_of_an_objective_whose_bounds_pass_64_bits(before, monkeypatch):
    monkeypatch.delattr(smt, "decide")
    rows, cols, depth = (choice(name, [2**power for power in range(9)]) for name in ("rows", "cols", "depth"))
    steps = ceil_div(2**18 + 1, rows) * ceil_div(2**18 - 1, cols) * ceil_div(3**8, depth)
    problem = [rows * cols * depth <= 2**19], {var.name: var.domain for var in (rows, cols, depth)}
    time = steps * (rows * cols * depth + 7) * 3 // 5
    assert time.hi > 2**68
    goals = [*[rows + depth] * before, time]
    outcome = engine.solve(problem[0], domains=problem[1], minimize=goals, ordered=True)
    assert (outcome.status, outcome.values, outcome.objective) == ("optimal", *first_best(*problem, goals))


def test_an_optimum_above_the_ceiling_is_neither_missed_nor_called_infeasible():
    x, y = choice("x", (1, 2, 3)), choice("y", (5, 7, 2**30))
    time = (4 - x) * y * 2**48
    assert engine.solve([x + y > 6], minimize=[time]).objective == (5 * 2**48,)
    assert engine.solve([x + y > 6], minimize=[x, time]).objective == (1, 21 * 2**48)


def test_rounding_up_again_and_again_keeps_its_bounds_near():
    end = start = integer("start", 0, 40)
    unit = choice("unit", (1, 6, 1024))
    for _ in range(8):
        end = round_up(end, unit) + 5
    values = [evaluate(end, {"start": at, "unit": each}) for at in start.domain for each in unit.domain]
    assert end.lo <= min(values) and max(values) <= end.hi < 2 * max(values)


@pytest.mark.parametrize("cancels", [True, False])
def test_bounds_that_tighten_each_other_do_not_creep(cancels, monkeypatch):
    """Most tiles wait for memory, so they tie."""
    tile, stages = choice("tile", range(16, 400, 16)), choice("stages", range(1, 20))
    launches = choice("launches", (1, 2, 3))
    work, memory = ceil_div(2**22, tile) * (tile + 999) // stages, 2**25
    time = work + maximum(memory - work, 0) + launches
    if not cancels:
        monkeypatch.setattr(encoder, "cancelled", lambda node: node)
    domains, budget = (
        {"launches": launches.domain, "tile": tile.domain[::-1], "stages": stages.domain},
        Budget(1),
    )
    outcome = engine.solve([], domains=domains, minimize=[time], ordered=True, budget=budget)
    assert (outcome.status, outcome.values, outcome.objective) == (
        "optimal",
        *first_best([], domains, [time]),
    )
    assert budget.used < 0.2


def test_one_value_out_of_a_long_range_leaves_it_a_range():
    size = integer("size", 1, 8000)
    assert narrow([size != 77]).domains["size"] == range(1, 8001)
    assert engine.solve([size != 77, size > 76], minimize=[size]).values == {"size": 78}


def test_a_part_of_a_budget_is_charged_to_the_whole():
    whole = Budget(3)
    part = whole.part(2)
    part.spend(1.5)
    whole.spend(1.25)
    assert (whole.remaining, part.remaining) == (0.25, 0.25)


@pytest.mark.parametrize("units", [-1, float("nan"), "5", True])
def test_a_bad_budget_is_refused(units):
    with pytest.raises(InputError, match="budget"):
        Budget(units)


@both
def test_wide_domains(solver):
    depth, stages = integer("depth", 1, 65536), integer("stages", 1, 256)
    conditions = [depth % 48 == 0, depth * stages >= 1000, ceil_div(5000, depth) <= 7, stages >= 2]
    expected = min(
        (d * s, s) for d in range(48, 2000, 48) for s in range(2, 9) if d * s >= 1000 and -(-5000 // d) <= 7
    )
    assert solver.solve(conditions, minimize=[depth * stages, stages]).objective == expected


@both
def test_numbers_past_int64_do_not_wrap(solver):
    x, y, z = (integer(name, 1, 2**31 - 1) for name in "xyz")
    near_top = range(2**31 - 3, 2**31)
    domains = dict.fromkeys("xyz", near_top)
    assert solver.solve([x * y * z < 2**92], domains=domains).status == "infeasible"
    assert solver.solve([], domains=domains, minimize=[-(x * y * z)]).objective == (-((2**31 - 1) ** 3),)


@both
def test_a_table_over_a_wide_variable(solver):
    key = integer("key", 1, 100)
    looked_up = table(key, {value: (value * 37) % 101 for value in key.domain})
    expected = min((value * 37) % 101 + value for value in range(1, 101))
    assert solver.solve([], minimize=[looked_up + key]).objective == (expected,)


@both
def test_domains_narrow_and_never_widen(solver):
    size = integer("size", 8, 64, multiple_of=8)
    assert solver.solve([size > 8], domains={"size": [12, 72]}).status == "infeasible"
    outcome = solver.solve([size > 8], domains={"size": range(20, 100), "idle": ["b", "a"]}, minimize=[size])
    assert outcome.values == {"size": 24, "idle": "b"}


def test_a_wrong_answer_is_caught_by_evaluation():
    x, y = integer("x", 0, 9), integer("y", 0, 9)
    problem = narrow([x + y == 9])
    assert problem.answer("optimal", {"x": 4, "y": 5}).found
    with pytest.raises(SolverError, match="breaks"):
        problem.answer("optimal", {"x": 4, "y": 4})


def test_z3_confirms_only_values_inside_their_domains():
    size, path = integer("size", 8, 64, multiple_of=8), choice("path", ["tma", "sync"])
    rules = [(path == "sync") | (size >= 16)]
    assert smt.confirm(rules, {"size": 16, "path": "tma"})
    for values in ({"size": 8, "path": "tma"}, {"size": 20, "path": "tma"}, {"size": 16, "path": "async"}):
        assert not smt.confirm(rules, values)


@both
def test_threads_get_the_answers_of_one_thread(solver):
    problems = [RandomProblem(random.Random(seed)) for seed in range(16)]

    def answer(problem):
        outcome = solver.solve(problem.conditions, domains=problem.domains, minimize=problem.minimize)
        return outcome, outcome.found and smt.confirm(problem.conditions, outcome.values)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, problems)) == [answer(problem) for problem in problems]
