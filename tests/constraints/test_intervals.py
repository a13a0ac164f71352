"""Bounds over arrays hold at every solution, and floors leave CP-SAT little to search."""

import random

import numpy as np
import pytest
from random_problems import RandomProblem, first_best, solutions

from tileproof.constraints import engine
from tileproof.constraints.cpsat import floors
from tileproof.constraints.expr import ceil_div, choice, implies, select
from tileproof.constraints.intervals import Intervals


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1, 2**21 + 1, 3**41])
def test_every_solution_lies_within_its_cells_bounds(scale):
    exact = 0
    for seed in range(60):
        rng = random.Random(seed)
        problem = RandomProblem(rng, scale)
        variables = problem.numbers + problem.names
        chosen = rng.sample(variables, rng.randint(1, 5))
        shape = [len(var.domain) for var in chosen]
        intervals = Intervals(dict(zip(chosen, np.indices(shape, sparse=True), strict=True)))
        for _ in range(2):
            intervals.assume(problem.conditions)
        terms = [problem.number(3), problem.condition(2), *problem.conditions]
        ends = [
            [np.broadcast_to(end(term), shape) for end in (intervals.least, intervals.most)] for term in terms
        ]
        domains = {var.name: rng.sample(list(var.domain), min(len(var.domain), 3)) for var in variables}
        for value in solutions(problem.conditions, domains):
            cell = tuple(var.domain.index(value(var)) for var in chosen)
            for term, (least, most) in zip(terms, ends, strict=True):
                assert least[cell].item() <= value(term) <= most[cell].item(), seed
            exact += ends[0][0][cell] == ends[0][1][cell]
    assert exact > 100


def test_bounds_follow_a_chain_of_rules_and_a_quotient_that_rounds_up():
    cluster, producers, room = choice("cluster", (1, 2)), choice("producers", (0, 4)), choice("room", (1, 8))
    load = choice("load", ("tma", "async"))
    intervals = Intervals({cluster: np.arange(2)})
    for _ in range(2):
        intervals.assume([implies(cluster > 1, producers > 0), implies(producers > 0, load == "tma")])
    assert intervals.least(select(load == "tma", 100, 0) + ceil_div(cluster, room)).tolist() == [1, 101]


def test_floors_that_are_divided_and_cut_short_lose_no_optimum(monkeypatch):
    for name, value in {"_CELLS": 8, "_DIVIDED": 2, "_PARTS": 30, "_CONSTRAINTS": 9}.items():
        monkeypatch.setattr(floors, name, value)
    for seed in range(100, 160):
        problem = RandomProblem(random.Random(seed))
        goals = [problem.number(2) + problem.number(3)]
        found = engine.solve(problem.conditions, domains=problem.domains, minimize=goals, ordered=True)
        expected = first_best(problem.conditions, problem.domains, goals)
        assert found.decided and (found.values, found.objective) == (expected or ({}, ())), seed


def test_ends_that_round_past_zero_do_not_multiply_to_a_false_bound():
    x, y = choice("x", (1, 2**60)), choice("y", (1, 2**60))
    assert Intervals({x: np.array([1]), y: np.array([1])}).least((2**60 - x) * (2**60 - y)) <= 0
