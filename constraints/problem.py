"""A problem as both solvers take it: folded under its domains, and able to check an answer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tileproof.constraints.evaluate import Evaluator, Substitution
from tileproof.constraints.expr import FALSE, Expr, Scalar, all_of, choice, integer, lift, table, variables
from tileproof.constraints.outcome import Outcome, SolverError, Status
from tileproof.constraints.tabulate import Tabulator

Domains: TypeAlias = Mapping[str, Sequence[Scalar]]
T = TypeVar("T")

_PRUNING_CELLS = 8192
SHORT_LIST, _LONGEST_LIST = 64, 256

# Most rules do not name a size, and an explanation asks about the same ones many times, so what is worked
# out about one condition is remembered between calls.
# What is remembered keeps its graph alive, and the garbage collector's pauses grow with that.
_REMEMBERED = 1024
_variables = lru_cache(384)(variables)
_folds: dict[tuple[Expr, ...], Expr] = {}
_tables: dict[Expr, _Allowed | None] = {}


class _Allowed(NamedTuple):
    """The combinations of values that a condition allows, with an axis for each variable."""

    axes: tuple[Expr, ...]
    cells: Any
    always: bool
    prunes: bool
    """Whether some value of a variable is in no allowed combination."""


@dataclass(frozen=True, eq=False)
class Narrowed:
    """Has the same solutions as what was asked, over variables whose domains are narrower."""

    conditions: tuple[Expr, ...]
    minimize: tuple[Expr, ...]
    domains: Domains
    """What is left of each variable's values, in order. One with a single value is folded away."""
    asked: tuple[Sequence[Expr], Sequence[Expr]]

    @property
    def is_wide(self) -> bool:
        """Whether a variable that still matters has more than a short list of values."""
        long = {name for name, values in self.domains.items() if not is_short(values)}
        return bool(long) and not long.isdisjoint(variables_of(*self.conditions, *self.minimize))

    @property
    def combinations(self) -> int:
        """Of the values of the variables that still matter and have a short list of them."""
        named = variables_of(*self.conditions, *self.minimize).values()
        return math.prod(len(var.domain) for var in named if is_short(var.domain))

    def ranked(self, order: Sequence[str]) -> Narrowed:
        """With ties broken by further objectives: the place of each variable's value in its domain."""
        return replace(self, minimize=(*self.minimize, *(_rank(name, self.domains[name]) for name in order)))

    def within(self, domains: Domains, conditions: Sequence[Expr]) -> Narrowed | None:
        """The part that has only these values, and meets these conditions too."""
        part = narrow([*self.conditions, *conditions], {**self.domains, **domains}, self.minimize)
        return part and replace(part, asked=self.asked)

    def answer(self, status: Status, found: Mapping[str, Scalar]) -> Outcome:
        """A solver's solution, completed and then checked against what was asked."""
        values = {name: found.get(name, domain[0]) for name, domain in self.domains.items()}
        value = Evaluator(values)
        conditions, minimize = self.asked
        for name, domain in self.domains.items():
            if values[name] not in domain:
                raise SolverError(f"the solver gave {name} the value {values[name]}, outside its domain")
        for condition in conditions:
            if not value(condition):
                raise SolverError(f"the solver's answer {values} breaks {str(condition)[:200]}")
        return Outcome(status, values, tuple(int(value(objective)) for objective in minimize))


def is_short(values: Sequence[Scalar]) -> bool:
    return not values[SHORT_LIST : SHORT_LIST + 1]


def _rank(name: str, values: Sequence[Scalar]) -> Expr:
    var = variable(name, values)
    if isinstance(values, range):
        return var if values.step > 0 else -var
    return table(var, {value: position for position, value in enumerate(values)})


def narrow(
    conditions: Sequence[Expr], domains: Domains | None = None, minimize: Sequence[Expr] = ()
) -> Narrowed | None:
    """Drops the values that one condition alone rules out, to a fixed point. None if that leaves nothing."""
    declared = variables_of(*conditions, *minimize)
    current = {name: _within(values, declared.get(name)) for name, values in (domains or {}).items()}
    changed = {name: current[name] for name in current if name in declared}
    for name, var in declared.items():
        if name not in current:
            current[name] = var.domain
            if var.domain[0] == var.domain[-1]:
                changed[name] = var.domain
    if not all(current.values()):
        return None
    tabulate = Tabulator(_PRUNING_CELLS)
    remaining: Sequence[Expr] = conditions
    while True:
        whole = all_of(*_fold(remaining, changed))
        if whole is FALSE:
            return None
        remaining, changed = _prune(conjuncts(whole), tabulate)
        if not all(changed.values()):
            return None
        if not changed:
            break
        current.update(changed)
    objectives = _fold(minimize, {name: current[name] for name in variables_of(*minimize)})
    return Narrowed(tuple(remaining), tuple(objectives), current, (conditions, minimize))


def variables_of(*roots: Expr) -> dict[str, Expr]:
    """`variables`, for expressions that are asked about again and again."""
    found: dict[str, Expr] = {}
    for root in roots:
        found |= _variables(root)
    return found


def _fold(expressions: Iterable[Expr], domains: Domains) -> Iterator[Expr]:
    narrowed = {name: variable(name, values) for name, values in domains.items()}
    substitute = Substitution(narrowed)
    for expr in expressions:
        own = [narrowed.get(name, var) for name, var in _variables(expr).items()]
        yield remembered(_folds, expr, substitute, *own)


def remembered(memory: dict[Any, T], expr: Expr, compute: Callable[[Expr], T], *context: Expr) -> T:
    key = (expr, *context) if context else expr
    try:
        return memory[key]
    except KeyError:
        if len(memory) > _REMEMBERED:
            memory.clear()
        result = memory[key] = compute(expr)
        return result


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    return condition.args if condition.op == "and" else (condition,)


def variable(name: str, values: Sequence[Scalar]) -> Expr:
    """A variable over `values`, or the constant where there is only one."""
    first = values[0]
    if first == values[-1]:
        return lift(first if isinstance(first, str) else int(first))
    if isinstance(values, range) and values.step > 0 and values.start % values.step == 0:
        return integer(name, values[0], values[-1], values.step)
    return choice(name, values)


def _within(values: Sequence[Scalar], var: Expr | None) -> Sequence[Scalar]:
    if var is None or values is var.domain:
        return values
    declared = var.domain
    if isinstance(values, tuple) and values[_LONGEST_LIST:] and values == tuple(declared[: len(values) + 1]):
        return declared
    if isinstance(values, range) and isinstance(declared, range) and values.step > 0:
        clipped = _clip(values, var.lo, var.hi)
        if all(value in declared for value in clipped[:2]):
            return clipped
        if values.step == 1:
            return _clip(declared, values.start, values.stop - 1)
        values = clipped
    is_name = var.sort == "name"
    return tuple(v for v in dict.fromkeys(values) if isinstance(v, str) == is_name and v in declared)


def _clip(values: range, lo: int, hi: int) -> range:
    first, last = -((values.start - lo) // values.step), (hi - values.start) // values.step
    return values[max(first, 0) : max(last + 1, 0)]


def _prune(conditions: Iterable[Expr], tabulate: Tabulator) -> tuple[list[Expr], dict[str, Sequence[Scalar]]]:
    """The conditions that may still fail, and the domains that shrank."""
    remaining, tables = [], []
    changed: dict[str, Sequence[Scalar]] = {}
    for condition in conditions:
        allowed = remembered(_tables, condition, partial(_allowed, tabulate))
        if allowed is None:
            _bound_wide_variable(condition, changed)
        elif allowed.always:
            continue
        else:
            tables.append(allowed)
        remaining.append(condition)
    alive: dict[Expr, Any] = {}
    due = [table for table in tables if table.prunes]
    while due:
        shrunk = set()
        for axes, cells, _, _ in due:
            for position, var in enumerate(axes):
                if var in alive:
                    cells = cells & alive[var].reshape((-1,) + (1,) * (len(axes) - position - 1))
            for var, supported in zip(axes, _supports(cells), strict=True):
                before = np.count_nonzero(alive[var]) if var in alive else len(supported)
                if np.count_nonzero(supported) < before:
                    alive[var] = supported
                    shrunk.add(var)
        due = [table for table in tables if len(table.axes) > 1 and not shrunk.isdisjoint(table.axes)]
    for var, supported in alive.items():
        if len(kept := _kept(var.domain, np.flatnonzero(supported).tolist())) < len(var.domain):
            changed[var.name] = kept
    return remaining, changed


def _allowed(tabulate: Tabulator, condition: Expr) -> _Allowed | None:
    table = tabulate(condition)
    if table is None:
        return None
    axes, cells = tuple(tabulate.variables[key] for key in table.keys), np.asarray(table.cells)
    return _Allowed(axes, cells, bool(cells.all()), not all(each.all() for each in _supports(cells)))


def _supports(cells: Any) -> list[Any]:
    """For each axis, which of its positions have a true cell."""
    axes = range(cells.ndim)
    return [cells.any(axis=tuple(other for other in axes if other != axis)) for axis in axes]


def _kept(domain: Sequence[Scalar], positions: list[int]) -> Sequence[Scalar]:
    """A long range keeps its gaps, since a solver takes a list one value at a time."""
    if isinstance(domain, range) and len(positions) > 1:
        evenly = range(positions[0], positions[-1] + 1, math.gcd(*(p - positions[0] for p in positions)))
        if len(positions) == len(evenly) or len(positions) > _LONGEST_LIST:
            return domain[evenly.start : evenly.stop : evenly.step]
    return tuple(domain[position] for position in positions)


def _bound_wide_variable(condition: Expr, changed: dict[str, Sequence[Scalar]]) -> None:
    """Applies `variable <comparison> constant` to a range that is too long to tabulate."""
    if condition.op not in ("eq", "lt", "le"):
        return
    left, right = condition.args
    var, bound = (right, left) if left.is_const else (left, right)
    if var.op != "var" or not bound.is_const:
        return
    values = changed.get(var.name, var.domain)
    if isinstance(values, range):
        strict = condition.op == "lt"
        lo = bound.lo + strict if var is right or condition.op == "eq" else var.lo
        hi = bound.lo - strict if var is left else var.hi
        changed[var.name] = _clip(values, lo, hi)
