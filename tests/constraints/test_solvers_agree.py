"""CP-SAT, Z3 and plain enumeration give the same answers on seeded random problems."""

import random

import pytest
from random_problems import RandomProblem, first_best

from tileproof.constraints import engine, smt
from tileproof.constraints.cpsat.program import Creeping, Program
from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import all_of
from tileproof.constraints.outcome import Budget

KINDS = {"small": {}, "wide": {"wide": True}, "large": {"scale": 2**21 + 1}, "past int64": {"scale": 3**41}}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("solver", "seeds"), [(engine, 50), (smt, 12)], ids=["cpsat", "z3"])
def test_feasibility_optimum_and_ties_match_enumeration(solver, seeds, kind):
    statuses = set()
    for seed in range(seeds):
        problem = RandomProblem(random.Random(seed), **KINDS[kind])
        expected = first_best(problem.conditions, problem.domains, problem.minimize)
        for ordered in (False, True):
            outcome = solver.solve(
                problem.conditions, domains=problem.domains, minimize=problem.minimize, ordered=ordered
            )
            statuses.add(outcome.status)
            assert outcome.status == ("optimal" if expected else "infeasible"), seed
            if expected:
                assert outcome.objective == expected[1], seed
                assert not ordered or outcome.values == expected[0], seed
    assert statuses == {"optimal", "infeasible"}


def test_an_ordered_search_that_stalls_gives_the_same_answer(monkeypatch):
    watched = Program._watched

    def stalling(self, budget, in_order):
        if in_order:
            raise Creeping
        return watched(self, budget, in_order)

    monkeypatch.setattr(Program, "_watched", stalling)
    for seed in range(30):
        problem = RandomProblem(random.Random(seed))
        expected = first_best(problem.conditions, problem.domains, problem.minimize)
        found = engine.solve(
            problem.conditions, domains=problem.domains, minimize=problem.minimize, ordered=True
        )
        assert found.decided and (found.values, found.objective) == (expected or ({}, ())), seed


@pytest.mark.parametrize("bit_vectors", [False, True])
def test_z3_terms_mean_what_evaluation_computes(bit_vectors):
    for seed in range(40):
        rng = random.Random(seed)
        problem = RandomProblem(rng, scale=rng.choice((1, 3**41)))
        variables = problem.numbers + problem.names
        values = {var.name: rng.choice(var.domain) for var in variables}
        session = smt.Session(Budget(), bit_vectors=bit_vectors)
        session.add(*(var == values[var.name] for var in variables))
        terms = [problem.number(3), problem.condition(3), problem.name(2)]
        same = all_of(*(term == evaluate(term, values) for term in terms))
        assert (session.check(~same), session.check(same)) == ("unsat", "sat"), seed
        assert smt.confirm(problem.conditions, values) == evaluate(all_of(*problem.conditions), values), seed
