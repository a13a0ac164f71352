"""A local search for a solution near a given assignment. It is quick, and its failure proves nothing.

An explanation asks dozens of questions that differ by one rule, so the last answer is seldom more than a
few changes away from the next.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tileproof.constraints.evaluate import Evaluator
from tileproof.constraints.expr import Expr, Scalar, any_of
from tileproof.constraints.problem import Domains, conjuncts, variables_of
from tileproof.constraints.vectorized import vectorize

_MOST_MENDS = 3  # of one clause


def mend(
    start: Mapping[str, Scalar], conditions: Sequence[Expr], options: Domains
) -> tuple[dict[str, Scalar], list[Expr]]:
    """Where the search ends, and unless that is a solution, the conditions that broke on the way.

    Each step gives one variable another of its `options`: the first that mends a broken clause and breaks
    the least. A clause weighs more each time that it is mended, which leads the search out of a circle.
    """
    owners = {clause: condition for condition in conditions for clause in _clauses(condition)}
    names = {clause: variables_of(clause) for clause in owners}
    values, mends = dict(start), Counter[Expr]()
    value = Evaluator(values)
    broken = [clause for clause in owners if not value(clause)]
    while broken:
        target = broken[0]
        mends[target] += 1
        moves = [(name, option) for name in names[target] for option in options.get(name, ())]
        if moves and mends[target] <= _MOST_MENDS:
            moves = [
                moves[place] for place in np.flatnonzero(_holds(target, _columns(values, moves), len(moves)))
            ]
        if not moves or mends[target] > _MOST_MENDS:
            break
        columns, moved = _columns(values, moves), {name for name, _ in moves}
        held = {
            clause: _holds(clause, columns, len(moves))
            for clause in owners
            if not moved.isdisjoint(names[clause])
        }
        best = int(np.argmax(sum((1 + mends[clause]) * cells for clause, cells in held.items())))
        values.update([moves[best]])
        broken = [c for c in dict.fromkeys((*broken, *held)) if c not in held or not held[c][best]]
    return values, [owners[clause] for clause in (*mends, *broken)] if broken else []


@lru_cache(maxsize=512)
def _clauses(condition: Expr) -> tuple[Expr, ...]:
    """Splits an implication of several things, since no one change might mend them all."""
    clauses: list[Expr] = []
    for part in conjuncts(condition):
        *unless, then = part.args if part.op == "or" else (part,)
        clauses += (any_of(*unless, each) for each in conjuncts(then))
    return tuple(clauses)


def _columns(values: Mapping[str, Scalar], moves: Sequence[tuple[str, Scalar]]) -> dict[str, Any]:
    """Each variable's value after each of the moves."""
    columns: dict[str, Any] = dict(values)
    for name in dict(moves):
        columns[name] = np.array([option if moved == name else values[name] for moved, option in moves])
    return columns


def _holds(clause: Expr, columns: Mapping[str, Any], count: int) -> Any:
    (cells,) = vectorize(clause)(columns)
    return cells if isinstance(cells, np.ndarray) else np.full(count, cells)
