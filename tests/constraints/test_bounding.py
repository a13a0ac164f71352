"""Floors hold at every solution, and a search box by box answers as enumeration does."""

import itertools
import math
import random

import numpy as np
import pytest
from random_problems import RandomProblem, first_best, solutions

import tileproof as tp
from tileproof.constraints import bounding, engine
from tileproof.constraints.bounding import division, frontier, intervals
from tileproof.constraints.bounding.tables import OPEN, PLACE, Spans
from tileproof.constraints.expr import ceil_div, choice, lift, round_up
from tileproof.constraints.outcome import Budget


@pytest.fixture(params=["tables", "arithmetic"])
def method(request, monkeypatch):
    """These problems are so small that tables would otherwise do nearly all the work."""
    monkeypatch.setattr(intervals, "_tables", {})
    monkeypatch.setattr(division, "_filters", {})
    if request.param == "arithmetic":
        monkeypatch.setattr(intervals, "_TABLE_CELLS", 14)
        monkeypatch.setattr(division, "_FILTER_CELLS", 30)
        monkeypatch.setattr(division, "_JOINT_CELLS", 30)


def floors_of(variables, conditions, numbers, cells):
    compiled = intervals.Intervals(variables, Spans(variables), conditions, numbers)
    return compiled.floors(np.array(cells, PLACE).T)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1, 2**21 + 1, 3**41])
def test_no_solution_is_below_the_floor_of_a_cell_that_holds_it(scale, method):
    exact = 0
    for seed in range(40):
        rng = random.Random(seed)
        problem = RandomProblem(rng, scale)
        variables, number = problem.numbers + problem.names, problem.number(3)
        domains = {var.name: rng.sample(list(var.domain), min(len(var.domain), 2)) for var in variables}
        for value in itertools.islice(solutions(problem.conditions, domains), 4):
            places = [(OPEN, var.domain.index(value(var)) + 1) for var in variables]
            named = [var for var in variables if not var.is_const]
            cells = [
                *itertools.product(
                    *(each for each, var in zip(places, variables, strict=True) if not var.is_const)
                )
            ]
            least, negated = floors_of(named, problem.conditions, [number, 0 - number], cells)
            assert least.max().item() <= value(number) <= -negated.max().item(), seed
            exact += least[-1].item() == value(number)
    assert exact > 30


def test_a_quotient_that_rounds_up_has_an_exact_floor(method):
    blocks, room = choice("blocks", range(1, 9)), choice("room", (1, 2, 8))
    cells = [(1, OPEN), (8, OPEN), (OPEN, 1), (5, 2)]
    assert floors_of([blocks, room], [], [ceil_div(blocks, room)], cells).tolist() == [[1, 1, 1, 3]]
    assert floors_of([blocks, room], [blocks * room > 16], [blocks], cells)[0, 0] == math.inf


@pytest.mark.parametrize("rounded", [round_up, lambda size, unit: size // unit * unit])
def test_a_number_rounded_to_an_open_unit_stays_near_itself(rounded, monkeypatch):
    monkeypatch.setattr(intervals, "_tables", {})
    monkeypatch.setattr(intervals, "_TABLE_CELLS", 6)
    size, unit = choice("size", (0, 1, 1000, 1024, 1025)), choice("unit", (1, 16, 24))
    cells = [(place + 1, OPEN) for place in range(5)]
    least, negated = floors_of([size, unit], [], [rounded(size, unit), 0 - rounded(size, unit)], cells)
    for given, floor, ceiling in zip(size.domain, least, -negated, strict=True):
        values = [int(rounded(lift(given), each)) for each in unit.domain]
        assert given - 24 < floor <= min(values) <= max(values) <= ceiling < given + 24


@pytest.mark.filterwarnings("error")
def test_a_divisor_that_only_its_declared_bounds_keep_from_zero(monkeypatch):
    monkeypatch.setattr(intervals, "_tables", {})
    monkeypatch.setattr(intervals, "_TABLE_CELLS", 6)
    size, unit = choice("size", (40, 60)), choice("unit", (1, 32))
    blocks = 100 // round_up(size, unit)
    assert floors_of([size, unit], [], [0 - 7 // blocks], [(OPEN, OPEN)]).tolist() == [[-7]]


def test_ends_that_round_past_zero_do_not_multiply_to_a_false_bound(monkeypatch):
    monkeypatch.setattr(intervals, "_tables", {})
    monkeypatch.setattr(intervals, "_TABLE_CELLS", 6)
    x, y = choice("x", (1, 2**60)), choice("y", (1, 2**60))
    assert floors_of([x, y], [], [(2**60 - x) * (2**60 - y)], [(2, 2)]) <= 0


@pytest.mark.parametrize(
    ("scale", "wide", "most_cells"), [(1, False, 10**6), (3**41, False, 10**6), (1, True, 20)]
)
def test_the_boxes_lose_neither_an_optimum_nor_a_tie(scale, wide, most_cells, method, monkeypatch):
    monkeypatch.setattr(bounding, "_FEW_COMBINATIONS", 1)
    monkeypatch.setattr(bounding, "_MOST_CELLS", most_cells)
    for name, value in {"_CELLS_PER_ROUND": 4, "_PARTS": 2, "_FIRST_PROBE": 5, "_BETWEEN_PROBES": 10}.items():
        monkeypatch.setattr(frontier, name, value)
    for seed in range(100, 125):
        rng = random.Random(seed)
        problem = RandomProblem(rng, scale, wide)
        goals = [problem.number(2) + problem.number(1), *problem.minimize[:1]]
        branching = rng.sample(list(problem.domains), 2)
        found = engine.solve(
            problem.conditions, domains=problem.domains, minimize=goals, ordered=True, branching=branching
        )
        expected = first_best(problem.conditions, problem.domains, goals)
        assert found.decided and (found.values, found.objective) == (expected or ({}, ())), seed


def test_requirements_that_rule_out_the_usual_best_still_leave_few_cells(monkeypatch):
    counted, bound = [], frontier.Frontier._bound
    monkeypatch.setattr(
        frontier.Frontier, "_bound", lambda *given: counted.append(given[1].shape[1]) or bound(*given)
    )
    op = tp.Conv2d(8, 32, 32, 384, 512, 5, 1, 2, dtype="bf16")
    assert tp.plan(op, "l40s", where={"box.b": 32}).status == "optimal"
    assert (
        tp.plan(tp.Matmul(m=4096, n=4096, k=4096, dtype="bf16"), "h100", where={"stages": 1}).status
        == "optimal"
    )
    assert sum(counted) < 300_000


def test_a_tie_is_kept_where_a_wide_variable_breaks_it():
    fields = {"wide": range(1, 101)} | {f"f{at}": range(1, 9) for at in range(6)}
    model = tp.Model(fields=fields, rules={"enough": " + ".join(fields) + " >= 60"}, cost="max(f0, 2)")
    found = [tuple(plan.schedule.values()) for plan in tp.shortlist(model, "h100", 3)]
    assert found == [(18, 2, 8, 8, 8, 8, 8), (19, 1, 8, 8, 8, 8, 8), (19, 2, 7, 8, 8, 8, 8)]


@pytest.mark.parametrize("cost", ["100000000000000000 + f0", "wide + 7 * (f0 + f1 + f2)"])
def test_floors_that_say_little_leave_the_problem_to_the_solver(cost):
    fields = {f"f{at}": range(1, 9) for at in range(8)} | {"wide": range(1, 5000)}
    rule = f"wide * ({' + '.join(list(fields)[:-1])}) >= 100000"
    assert tp.plan(tp.Model(fields=fields, rules={"enough": rule}, cost=cost), "h100").status == "optimal"


@pytest.mark.parametrize(("target", "minimize"), [("h100", "time"), ("a100", "time"), ("a100", "stages")])
def test_a_plan_is_the_one_that_the_solver_finds_alone(target, minimize, monkeypatch):
    op, where = tp.Matmul(m=520, n=1000, k=768, dtype="bf16"), "tile_m in (64, 128) and tile_n in (64, 128)"
    boxed = tp.plan(op, target, where=where, minimize=minimize)
    monkeypatch.setattr(bounding, "_FEW_COMBINATIONS", math.inf)
    alone = tp.plan(op, target, where=where, minimize=minimize, budget=Budget(100))
    assert (boxed.status, boxed.schedule) == (alone.status, alone.schedule)
    assert alone.status == "optimal"
