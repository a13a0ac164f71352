"""The one place where CP-SAT and Z3 take turns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tileproof.constraints import bounding
from tileproof.constraints.expr import Expr, walk
from tileproof.constraints.outcome import Budget, Outcome, Solver
from tileproof.constraints.problem import Domains, Narrowed, narrow

_FIRST_TURN = 0.18
_UNITS_PER_NODE = 1e-5  # for narrowing and encoding, which are Python's work


def solve(
    conditions: Sequence[Expr],
    *,
    domains: Domains | None = None,
    minimize: Sequence[Expr] = (),
    ordered: bool = False,
    budget: Budget | None = None,
    first: Solver = "cp-sat",
    branching: Sequence[str] = (),
) -> Outcome:
    """A solution of `conditions` that is least in `minimize`, compared lexicographically.

    `domains` narrows variables by name. With `ordered`, ties go to the solution that comes first when the
    variables of `domains` and their values are taken in the given order. `branching` names the
    variables that decide most of the first objective, which only makes such a search quicker.

    Turns grow ever longer. Over wide domains CP-SAT can only count through values, where Z3 may see an
    algebraic reason. Over short lists of values, Z3 is needed only for numbers past 64 bits.
    """
    budget = Budget.of(budget)
    if budget.exhausted:
        return Outcome("unknown")
    problem = narrow(conditions, domains, minimize)
    outcome = Outcome("infeasible", solver=first)
    if problem is not None:
        order = list(domains or ()) if ordered else []
        decide = partial(_take_turns, order=order, budget=budget, first=first)
        outcome = (
            bounding.least(problem, order, branching, budget, decide)
            if order and minimize
            else decide(problem)
        )
    budget.spend(_UNITS_PER_NODE * sum(1 for _ in walk(*conditions, *minimize)))
    return outcome


def _take_turns(problem: Narrowed, order: Sequence[str], budget: Budget, first: Solver) -> Outcome:
    best = Outcome("unknown")
    solvers: tuple[Solver, Solver] = (first, "z3" if first == "cp-sat" else "cp-sat")
    turn = _FIRST_TURN if problem.is_wide or first == "z3" else budget.remaining
    while not budget.exhausted:
        for solver in solvers:
            outcome = _turn(solver, problem, order, budget.part(turn))
            if outcome.decided:
                return replace(outcome, solver=solver)
            if outcome.found and not (best.found and best.objective <= outcome.objective):
                best = outcome
        turn *= 4
    return best


def _turn(solver: Solver, problem: Narrowed, order: Sequence[str], budget: Budget) -> Outcome:
    """Each solver is loaded when it is first needed, which many checks never do."""
    if not problem.conditions and all(objective.is_const for objective in problem.minimize):
        return problem.answer("optimal", {})
    if budget.exhausted:
        return Outcome("unknown")
    if solver == "z3":
        from tileproof.constraints import smt

        return smt.decide(problem, order, budget)
    from tileproof.constraints import cpsat

    return cpsat.decide(problem, order, budget)
