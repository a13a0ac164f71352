"""A CP-SAT model, and the one way that it is run.

It is written as its protocol buffer's text, which takes half the time of a call for each field.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ortools.sat.python import cp_model_helper as sat  # `cp_model` wraps it, and imports pandas

from tileproof.constraints.outcome import Budget, SolverError, Status

# CP-SAT needs every value and sum to fit in half of int64, and the sum of all domains in the whole.
_LARGEST = 2**62 - 2
LARGEST_OBJECTIVE = 2**56
_CONFLICTS_PER_UNIT, _DETERMINISTIC_TIME_PER_UNIT = 7000, 1 / 3  # what takes about a second on these models
_LEAST_CHARGE, _UNITS_BEFORE_PRESOLVE = 0.001, 0.025
_FIRST_SECONDS_IN_ORDER = 0.7  # creeping takes about 350 MB a second
_MOST_STEPS_PER_BRANCH = 5000  # a sound search takes about a hundred
_STATUS: Mapping[Any, Status] = {
    sat.CpSolverStatus.OPTIMAL: "optimal",
    sat.CpSolverStatus.FEASIBLE: "feasible",
    sat.CpSolverStatus.INFEASIBLE: "infeasible",
    sat.CpSolverStatus.UNKNOWN: "unknown",
}


class TooLarge(OverflowError):
    """The problem's numbers may not fit in CP-SAT's integers."""


class Creeping(Exception):
    """Bounds are tightening each other in tiny steps. CP-SAT breaks out of that unless it searches in order."""


class Linear(NamedTuple):
    """A constant plus multiples of variables, which are keyed by index."""

    terms: Mapping[int, int]
    constant: int = 0

    def plus(self, other: Linear, times: int = 1) -> Linear:
        terms = dict(self.terms)
        for index, coefficient in other.terms.items():
            terms[index] = terms.get(index, 0) + times * coefficient
            if not terms[index]:
                del terms[index]
        return Linear(terms, self.constant + times * other.constant)

    def at(self, solution: Sequence[int]) -> int:
        return self.constant + sum(times * solution[index] for index, times in self.terms.items())


ZERO = Linear({})


def truth(literal: int) -> Linear:
    """1 where the literal holds, and 0 elsewhere."""
    return Linear({literal: 1}) if literal >= 0 else Linear({~literal: -1}, 1)


def _text(terms: Mapping[int, int]) -> str:
    return f"vars:{list(terms)} coeffs:{list(terms.values())}"


class Program:
    """A literal is a Boolean variable's index, or `~index` for its negation."""

    def __init__(self) -> None:
        self._proto: Any = sat.CpModelProto()
        self._unread: list[str] = []
        self._write = self._unread.append
        self._bounds: list[tuple[int, int]] = []
        self._total, self._presolves = 0, False
        self.true = self.variable(1, 1)

    def variable(self, *intervals: int) -> int:
        """A new variable over the ascending intervals lo, hi, lo, hi, ..."""
        lo, hi = intervals[0], intervals[-1]
        size = max(-lo, hi, hi - lo)
        self._total += size
        if size > _LARGEST or self._total > 2 * _LARGEST:
            raise TooLarge
        self._write(f"variables{{domain:{list(intervals)}}}")
        self._bounds.append((lo, hi))
        return len(self._bounds) - 1

    def variable_over(self, values: Iterable[int]) -> int:
        intervals: list[int] = []
        for value in sorted(values):
            if intervals and intervals[-1] + 1 == value:
                intervals[-1] = value
            else:
                intervals += (value, value)
        return self.variable(*intervals)

    def boolean(self) -> int:
        self._write("variables{domain:[0,1]}")
        self._bounds.append((0, 1))
        self._total += 1
        return len(self._bounds) - 1

    def bounds(self, linear: Linear) -> tuple[int, int]:
        lo = hi = linear.constant
        size = abs(lo)
        for index, coefficient in linear.terms.items():
            least, most = self._bounds[index]
            least, most = least * coefficient, most * coefficient
            if coefficient < 0:
                least, most = most, least
            lo, hi, size = lo + least, hi + most, size + max(-least, most, abs(coefficient))
        if size > _LARGEST:
            raise TooLarge
        return lo, hi

    def any_of(self, literals: list[int]) -> None:
        self._write(f"constraints{{bool_or{{literals:{literals}}}}}")

    def all_of(self, literals: list[int], when: list[int]) -> None:
        self._write(f"constraints{{enforcement_literal:{when} bool_and{{literals:{literals}}}}}")

    def exactly_one(self, literals: list[int]) -> None:
        self._write(f"constraints{{exactly_one{{literals:{literals}}}}}")

    def compare(self, linear: Linear, op: str, when: Sequence[int] = ()) -> None:
        """`linear <op> 0` wherever all of `when` hold."""
        lo, hi = self.bounds(linear)
        spans = [(lo, -1), (1, hi)] if op == "ne" else [(0 if op == "eq" else lo, -1 if op == "lt" else 0)]
        domain = [end - linear.constant for span in spans if span[0] <= span[1] for end in span]
        if not domain:
            self.any_of([~literal for literal in when])
            return
        self.within(linear.terms, domain, when)

    def within(self, terms: Mapping[int, int], domain: list[int], when: Sequence[int] = ()) -> None:
        self._write(
            f"constraints{{enforcement_literal:{list(when)} linear{{{_text(terms)} domain:{domain}}}}}"
        )

    def equal_where(self, index: int, value: int, literal: int) -> None:
        """A variable has this value exactly where `literal` holds."""
        lo, hi = self._bounds[index]
        others = [lo, value - 1] * (lo < value) + [value + 1, hi] * (value < hi)
        self._write(
            f"constraints{{enforcement_literal:{literal} linear{{vars:{index} coeffs:1 domain:[{value},{value}]}}}}"
            f"constraints{{enforcement_literal:{~literal} linear{{vars:{index} coeffs:1 domain:{others}}}}}"
        )

    def define(self, kind: str, target: Linear, a: Linear, b: Linear) -> None:
        """`target` is the int_prod, int_div, int_mod or lin_max of `a` and `b`."""
        self._write(
            f"constraints{{{kind}{{target{self._whole(target)} exprs{self._whole(a)} exprs{self._whole(b)}}}}}"
        )

    def _whole(self, linear: Linear) -> str:
        self.bounds(linear)
        return f"{{{_text(linear.terms)} offset:{linear.constant}}}"

    def keep(self, goal: Linear, solution: Sequence[int]) -> None:
        """Holds `goal` to its value in `solution`."""
        self.compare(goal.plus(Linear({}, goal.at(solution)), -1), "eq")

    def run(self, goal: Linear, budget: Budget, order: Sequence[Linear] = ()) -> tuple[Status, list[int]]:
        """Minimises `goal`. With an `order` of decisions, each at its least value first, it meets solutions in turn."""
        if budget.exhausted:
            return "unknown", []
        self._proto.clear_objective()
        self._proto.search_strategy.clear()
        if goal.terms:
            self.bounds(goal)
            self._write(f"objective{{{_text(goal.terms)}}}")
        if in_order := bool(order):
            self._write(f"search_strategy{{exprs:[{','.join(map(self._whole, order))}]}}")
        if not self._proto.merge_text_format("".join(self._unread)):
            raise SolverError("CP-SAT cannot read the model")
        self._unread.clear()
        # Presolving takes several times as long as most searches, so it waits for one that proves hard.
        self._presolves = False
        status, solution = self._watched(
            budget if in_order else budget.part(_UNITS_BEFORE_PRESOLVE), in_order
        )
        if in_order or status in ("optimal", "infeasible") or budget.exhausted:
            return status, solution
        self._presolves = True
        later, better = self._watched(budget, in_order)
        if later == "optimal" or not solution or (better and goal.at(better) < goal.at(solution)):
            return later, better
        return status, solution

    def _watched(self, budget: Budget, in_order: bool) -> tuple[Status, list[int]]:
        """CP-SAT looks at its count only between propagations, so only a clock can end one that creeps."""
        seconds = _FIRST_SECONDS_IN_ORDER if in_order else math.inf
        while True:
            status, response = self._search(budget, seconds, in_order)
            work = max(
                response.deterministic_time / _DETERMINISTIC_TIME_PER_UNIT,
                response.num_conflicts / _CONFLICTS_PER_UNIT,
            )
            decided = status in ("optimal", "infeasible")
            creeps = response.num_integer_propagations > _MOST_STEPS_PER_BRANCH * (response.num_branches + 1)
            if creeps and in_order and not decided and not budget.exhausted:
                raise Creeping
            if decided or work >= budget.remaining or response.wall_time < seconds / 2:
                budget.spend(max(work, _LEAST_CHARGE if decided else budget.remaining))
                return status, list(response.solution) if status in ("optimal", "feasible") else []
            seconds *= 4  # what is done again is not charged again, so that the count still repeats

    def _search(self, budget: Budget, seconds: float, in_order: bool) -> tuple[Status, Any]:
        solver: Any = sat.SolveWrapper()
        parameters = sat.SatParameters()
        parameters.num_workers = 1  # several would break ties differently from run to run
        parameters.linearization_level = parameters.cp_model_probing_level = parameters.symmetry_level = 0
        parameters.use_sat_inprocessing = False  # it takes several times as long as the search that it helps
        parameters.use_implied_bounds = parameters.auto_detect_greater_than_at_least_one_of = False
        # What it learns then names bounds on parts of the cost, and so holds for many schedules at once.
        parameters.use_new_integer_conflict_resolution = True
        parameters.catch_sigint_signal = False
        parameters.absolute_gap_limit = 0  # gaps are doubles, too coarse for large objectives
        parameters.max_deterministic_time = budget.remaining * _DETERMINISTIC_TIME_PER_UNIT
        parameters.max_number_of_conflicts = int(budget.remaining * _CONFLICTS_PER_UNIT) + 1
        if in_order:
            parameters.search_branching = sat.SatParameters.FIXED_SEARCH
            parameters.new_linear_propagation = False
        parameters.cp_model_presolve = self._presolves
        parameters.max_presolve_iterations, parameters.cp_model_use_sat_presolve = 1, False
        parameters.presolve_inclusion_work_limit = parameters.merge_at_most_one_work_limit = 0
        solver.set_parameters(parameters)
        response = budget.run(lambda: solver.solve(self._proto), solver.stop_search, seconds)
        if response.status not in _STATUS:
            complaint = sat.CpSatHelper.validate_model(self._proto) or response.solution_info
            if not complaint or "overflow" in complaint.lower():  # one in presolve comes with no words
                raise TooLarge
            raise SolverError(f"CP-SAT refused the model: {complaint[:300]}")
        return _STATUS[response.status], response
