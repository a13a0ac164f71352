"""Expressions as CP-SAT constraints.

A variable with few values gets one literal for each. A subexpression over a few such variables is looked
up from their literals, which propagates far better than arithmetic. The rest is integer arithmetic, whose
helper variables are defined unconditionally: only comparisons are ever guarded.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tileproof.constraints.cpsat.program import ZERO, Linear, Program, truth
from tileproof.constraints.expr import Expr, Scalar
from tileproof.constraints.outcome import SolverError
from tileproof.constraints.sums import cancelled, ceilings, monotone
from tileproof.constraints.tabulate import Table, Tabulator

_MOST_VALUES = 64
# Larger joint tables measured slower than arithmetic, whose bounds explain a conflict in fewer literals.
_MOST_JOINT_CELLS = 16
_LARGE, _WORTH_BOUNDING = 2**56, 2**50


class Encoder:
    def __init__(self, conditions: Sequence[Expr]) -> None:
        self.conditions, self.program = conditions, Program()
        self._tabulate = Tabulator(_MOST_VALUES)
        self._variables: dict[str, Expr] = {}
        self._value_literals: dict[Expr, list[int]] = {}
        self._cell_literals: dict[tuple[int, ...], list[int]] = {}
        self._literals: dict[Expr, int] = {}
        self._numbers: dict[Expr, Linear] = {}
        self._singles: dict[Expr, Linear] = {}
        self._ceilings = ceilings(conditions, _WORTH_BOUNDING)
        for condition in conditions:
            self._require(condition, [])

    def in_order(self, names: Sequence[str]) -> list[Linear]:
        """Decisions that try each variable's values in turn."""
        decisions = []
        for var in (self._variables[name] for name in names):
            if var in self._value_literals:
                decisions += [truth(~literal) for literal in self._value_literals[var][:-1]]
            else:
                decisions.append(self._numbers[var])
        return decisions

    def has(self, name: str) -> bool:
        return name in self._variables

    def values(self, solution: Sequence[int]) -> dict[str, Scalar]:
        values: dict[str, Scalar] = {}
        for name, var in self._variables.items():
            if var in self._value_literals:
                chosen = [
                    solution[lit] if lit >= 0 else 1 - solution[~lit] for lit in self._value_literals[var]
                ]
                values[name] = var.domain[chosen.index(1)]
            else:
                ((index, step),) = self._numbers[var].terms.items()
                values[name] = solution[index] * step
        return values

    def _table(self, node: Expr) -> Table | None:
        table = self._tabulate(node)
        return None if table and len(table.keys) > 1 and table.cells.size > _MOST_JOINT_CELLS else table

    def _declare(self, var: Expr) -> None:
        if self._variables.setdefault(var.name, var) is not var:
            raise SolverError(f"two different variables are both named {var.name}")

    def _one_of(self, count: int) -> list[int]:
        if count == 2:
            literal = self.program.boolean()
            return [literal, ~literal]
        literals = [self.program.boolean() for _ in range(count)]
        self.program.exactly_one(literals)
        return literals

    def choices(self, var: Expr) -> list[int]:
        if var not in self._value_literals:
            self._declare(var)
            self._value_literals[var] = self._one_of(len(var.domain))
        return self._value_literals[var]

    def _cells(self, keys: tuple[int, ...]) -> list[int]:
        """One literal for each cell of a table over `keys`."""
        axes = [self.choices(self._tabulate.variables[key]) for key in keys]
        if len(keys) == 1:
            return axes[0]
        if keys not in self._cell_literals:
            shape = [len(axis) for axis in axes]
            cells = np.array(self._one_of(int(np.prod(shape)))).reshape(shape)
            for position, axis in enumerate(axes):
                for index, literal in enumerate(axis):
                    self.program.exactly_one([~literal, *cells.take(index, position).ravel().tolist()])
            self._cell_literals[keys] = cells.ravel().tolist()
        return self._cell_literals[keys]

    def _either(self, literals: list[int]) -> int:
        """A literal for the disjunction of literals that exclude each other."""
        if len(literals) <= 1:
            return literals[0] if literals else ~self.program.true
        either = self.program.boolean()
        self.program.exactly_one([~either, *literals])
        return either

    def _require(self, node: Expr, when: list[int]) -> None:
        """`node` holds wherever all of `when` do."""
        if node in self._literals or node.op in ("const", "not"):
            self.program.all_of([self._literal(node)], when)
        elif (table := self._table(node)) is not None:
            self._require_table(table, when)
        elif node.op == "and":
            for arg in node.args:
                self._require(arg, when)
        elif node.op == "or":
            self._require(node.args[-1], [*when, *(~self._literal(arg) for arg in node.args[:-1])])
        else:
            self.program.compare(
                self._number(node.args[0]).plus(self._number(node.args[1]), -1), node.op, when
            )

    def _require_table(self, table: Table, when: list[int]) -> None:
        """One clause for each row along the longest axis."""
        axes = [self.choices(self._tabulate.variables[key]) for key in table.keys]
        longest = max(range(len(axes)), key=lambda position: len(axes[position]))
        last = axes.pop(longest)
        prefixes = [[~literal for literal in when]]
        for axis in axes:
            prefixes = [[*prefix, ~literal] for prefix in prefixes for literal in axis]
        rows = np.moveaxis(table.cells, longest, -1).reshape(-1, len(last)).tolist()
        for prefix, row in zip(prefixes, rows, strict=True):
            if not all(row):
                self.program.any_of(prefix + [lit for lit, holds in zip(last, row, strict=True) if holds])

    def _literal(self, node: Expr) -> int:
        if node not in self._literals:
            self._literals[node] = self._reify(node)
        return self._literals[node]

    def _reify(self, node: Expr) -> int:
        program = self.program
        if node.op == "not":
            return ~self._literal(node.args[0])
        table = self._table(node)
        if table is not None:
            holding = int(np.count_nonzero(table.cells))
            if holding in (0, np.size(table.cells)):
                return program.true if holding else ~program.true
            if len(table.keys) == 1:
                flip = 2 * holding > table.cells.size
                pairs = zip(self._cells(table.keys), table.cells.tolist(), strict=True)
                either = self._either([literal for literal, holds in pairs if holds != flip])
                return ~either if flip else either
        literal = program.boolean()
        if node.op in ("and", "or"):
            parts = [self._literal(arg) if node.op == "and" else ~self._literal(arg) for arg in node.args]
            program.all_of(parts, [literal])
            program.any_of([literal, *(~part for part in parts)])
            return literal if node.op == "and" else ~literal
        self._require(node, [literal])
        if table is not None:
            self._require_table(Table(table.keys, ~table.cells), [~literal])
        else:
            self._require(~node, [~literal])
        return literal

    def integer(self, node: Expr) -> Linear:
        """A number as a multiple of at most one variable, plus a constant."""
        linear = self._number(node)
        if len(linear.terms) <= 1:
            return linear
        if node not in self._singles:
            single = self._singles[node] = self._fresh(node, *self.program.bounds(linear))
            self.program.compare(linear.plus(single, -1), "eq")
        return self._singles[node]

    def _fresh(self, node: Expr, lo: int, hi: int) -> Linear:
        if node.sort == "name":
            return Linear({self.program.variable(lo, hi): 1})
        lo, hi = max(lo, node.lo), min(hi, node.hi)
        if lo > hi:
            raise SolverError(f"the bounds of {str(node)[:200]} are empty")
        hi = max(min(hi, self._ceilings.get(node, hi)), lo)
        return Linear({self.program.variable(lo, hi): 1})

    def _number(self, node: Expr) -> Linear:
        if node not in self._numbers:
            self._numbers[node] = self._encode(node)
        return self._singles.get(node) or self._numbers[node]

    def _look_up(self, literals: Sequence[int], results: Sequence[int]) -> Linear:
        by_result = defaultdict(list)
        for literal, result in zip(literals, results, strict=True):
            by_result[result].append(literal)
        if len(by_result) == 1:
            return Linear({}, results[0])
        if len(by_result) == 2:
            first, second = sorted(by_result, key=lambda result: len(by_result[result]))
            return Linear({}, second).plus(truth(self._either(by_result[first])), first - second)
        index = self.program.variable_over(by_result)
        for result, cells in by_result.items():
            self.program.equal_where(index, result, self._either(cells))
        return Linear({index: 1})

    def _encode(self, node: Expr) -> Linear:
        op, args, program = node.op, node.args, self.program
        if op == "const":
            return Linear({}, self._tabulate.code(node.payload))
        if op == "mul" and args[1].is_const:
            return ZERO.plus(self._number(args[0]), args[1].lo)
        if op in ("add", "sub") and args[1].is_const:
            return self._number(args[0]).plus(self._number(args[1]), 1 if op == "add" else -1)
        if (table := self._table(node)) is not None:
            return self._look_up(self._cells(table.keys), table.cells.ravel().tolist())
        if op == "var":
            if not isinstance(node.domain, range):
                return self._look_up(self.choices(node), [self._tabulate.code(v) for v in node.domain])
            self._declare(node)
            step = node.domain.step
            return Linear({program.variable(node.lo // step, node.hi // step): step})
        if op == "table":
            return self._wide_table(node)
        if op in ("add", "sub"):
            if (simpler := cancelled(node)) is not node:
                return self._number(simpler)
            return self._number(args[0]).plus(self._number(args[1]), 1 if op == "add" else -1)
        if op == "select":
            return self._select(node)
        if op == "xor":
            return self._xor(*args)
        if op == "div" and (simpler := monotone(node)) is not node:
            return self._number(simpler)
        if op == "div" and args[0].hi > _LARGE and args[0].op == "mul" and args[1].is_const:
            # Scaling by a fraction, with no intermediate larger than the result.
            (value, times), divisor = args[0].args, args[1]
            if times.is_const and value.lo >= 0 and value.hi > divisor.lo:
                return self._number(value // divisor * times + value % divisor * times // divisor)
        return self._arithmetic(node)

    def _wide_table(self, node: Expr) -> Linear:
        key, results = node.args[0], [self._tabulate.code(result) for _, result in node.payload]
        unlinked = key not in self._value_literals and isinstance(key.domain, range)
        if unlinked and self._table(key) is None:
            number = self._number(key)
            for value, literal in zip(key.domain, self.choices(key), strict=True):
                self.program.compare(number.plus(Linear({}, value), -1), "eq", [literal])
        return self._look_up(self.choices(key), results)

    def _select(self, node: Expr) -> Linear:
        test, a, b = self._literal(node.args[0]), self._number(node.args[1]), self._number(node.args[2])
        if test in (self.program.true, ~self.program.true):
            return a if test == self.program.true else b
        ends = (*self.program.bounds(a), *self.program.bounds(b))
        result = self._fresh(node, min(ends), max(ends))
        self.program.compare(result.plus(a, -1), "eq", [test])
        self.program.compare(result.plus(b, -1), "eq", [~test])
        return result

    def _xor(self, a: Expr, b: Expr) -> Linear:
        width = max(a.hi, b.hi).bit_length()
        left, right, result = ([self.program.boolean() for _ in range(width)] for _ in range(3))
        for x, y, z in zip(left, right, result, strict=True):
            for clause in ([~x, ~y, ~z], [x, y, ~z], [x, ~y, z], [~x, y, z]):
                self.program.any_of(clause)
        sums = [Linear({bit: 1 << place for place, bit in enumerate(bits)}) for bits in (left, right, result)]
        self.program.compare(sums[0].plus(self._number(a), -1), "eq")
        self.program.compare(sums[1].plus(self._number(b), -1), "eq")
        return sums[2]

    def _bounded(self, node: Expr) -> tuple[Linear, int, int]:
        """Like `integer`, with bounds that CP-SAT can see and that are as tight as the expression's own."""
        linear = self.integer(node)
        lo, hi = self.program.bounds(linear)
        if lo < node.lo or hi > node.hi:
            single = self._singles[node] = self._fresh(node, lo, hi)
            self.program.compare(linear.plus(single, -1), "eq")
            return single, *self.program.bounds(single)
        return linear, lo, hi

    def _arithmetic(self, node: Expr) -> Linear:
        program, op = self.program, node.op
        (a, a_lo, a_hi), (b, b_lo, b_hi) = map(self._bounded, node.args)
        if op == "max":
            result = self._fresh(node, max(a_lo, b_lo), max(a_hi, b_hi))
            program.define("lin_max", result, a, b)
        elif op == "min":
            result = self._fresh(node, min(a_lo, b_lo), min(a_hi, b_hi))
            program.define("lin_max", *(ZERO.plus(linear, -1) for linear in (result, a, b)))
        elif op == "mul":
            corners = (a_lo * b_lo, a_lo * b_hi, a_hi * b_lo, a_hi * b_hi)
            result = self._fresh(node, min(corners), max(corners))
            program.define("int_prod", result, a, b)
        elif op == "div":
            result = self._fresh(node, a_lo // b_hi, a_hi // b_lo)
            program.define("int_div", result, a, b)
        else:
            result = self._fresh(node, 0, min(a_hi, b_hi - 1))
            program.define("int_mod", result, a, b)
        return result
