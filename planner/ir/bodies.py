"""The bodies that a builder has open, their names, and the capture of each value where it was written.

A value is a formula over registers. It is printed where it is used if that gives the same result, and is
otherwise saved in a register of its own at the place where it was written.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import Expr, integer, lift
from tileproof.planner.ir.memory import Registers
from tileproof.planner.ir.statements import AnyStatement, Assign, Declare
from tileproof.planner.ir.traversal import map_operands
from tileproof.planner.ir.values import Apply, Element, Shuffle, Value, all_parts, now

_LONGEST_FORMULA = 100  # in operations, counting a shared part at each use


def identifier(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(f"{name!r} cannot be a name in CUDA source; use letters, digits and underscores")
    return name


def _unused(name: str, taken: Container[str]) -> str:
    candidate, number = identifier(name), 1
    while candidate in taken:
        number += 1
        candidate = f"{name}{number}"
    return candidate


@dataclass
class _Body:
    names: set[str]
    repeats: bool = False
    opened: int = field(default_factory=now)
    entries: list[tuple[int, AnyStatement]] = field(default_factory=list)
    """Each with the time at which it was complete."""
    closed: list[range] = field(default_factory=list)
    """The times during which a body inside this one was open."""
    conditions: dict[Value, Expr] = field(default_factory=dict)


class Bodies:
    def __init__(self, names: Iterable[str], reuses_names: bool) -> None:
        self._reuses_names = reuses_names
        self._open = [_Body(set(names))]
        self.kernel_names = self._open[0].names
        self._ever_named: set[str] = set()
        self._meanings: dict[Expr, object] = {}
        self._written: dict[Registers, int] = {}
        self._saved: dict[Value, Value] = {}
        self.constant: set[Registers] = set()
        """Registers that nothing can write again."""

    @property
    def statements(self) -> tuple[AnyStatement, ...]:
        if len(self._open) > 1:
            raise InputError("the kernel is not finished: this is still inside one of its with blocks")
        return tuple(statement for _, statement in self._open[0].entries)

    def __contains__(self, name: object) -> bool:
        return any(name in body.names for body in self._open)

    def fresh(self, name: str) -> str:
        self._ever_named.add(found := _unused(name, self))
        return found

    def new(self, name: str) -> str:
        """A name that no closed body has had either."""
        return _unused(name, self._ever_named | self.kernel_names)

    def variable(self, name: str, meaning: object, lo: int, hi: int, factor: int = 1) -> Expr:
        """Variables of one name and range are the same, so one that left its block must not pass for this one."""
        var = integer(self.fresh(name), lo, hi, factor)
        if not self._reuses_names and self._meanings.setdefault(var, meaning) is not meaning:
            return self.variable(self.new(name), meaning, lo, hi, factor)
        return var

    def bind(self, name: str) -> str:
        self._open[-1].names.add(found := self.fresh(name))
        return found

    def add(self, statement: AnyStatement) -> None:
        self._open[-1].entries.append((time := now(), statement))
        effects = statement.effects
        for registers in (*effects.pins, *(use.registers for use in effects.registers if use.writes)):
            self._written[registers] = time

    @contextmanager
    def nested(
        self,
        wrap: Callable[[tuple[AnyStatement, ...]], AnyStatement | None],
        *bound: Expr,
        repeats: bool = False,
    ) -> Iterator[None]:
        self._open.append(body := _Body({var.name for var in bound}, repeats))
        try:
            yield
        finally:
            self._open.pop()
            self._open[-1].closed.append(range(body.opened, now()))
        if (statement := wrap(tuple(statement for _, statement in body.entries))) is not None:
            self.add(statement)

    def condition(self, test: Value, bind: Callable[[Value], Expr]) -> Expr:
        """A comparison is made once, so that it and its opposite are the two arms of one branch."""
        if isinstance(test, Apply) and test.function == "not":
            return ~self.condition(test.args[0], bind)
        for body in self._open:
            if test in body.conditions:
                return body.conditions[test]
        return self._open[-1].conditions.setdefault(test, bind(test))

    def captured(self, value: Value) -> Value:
        """A value that gives here what `value` gave where it was written."""
        done: dict[Value, Value] = {}
        lengths: dict[Value, int] = {}
        for part in all_parts(value):
            same = part
            if any(done[inner] is not inner for inner in part.parts):
                others = {id(inner): done[inner] for inner in part.parts}
                same = map_operands(part, lambda item, others=others: others.get(id(item)))  # type: ignore[misc]
            length = 1 + sum(lengths[inner] for inner in part.parts)
            too_long = length > _LONGEST_FORMULA and self._home(part) is not None
            if part in self._saved or too_long or not self._can_wait(part):
                same, length = self._saved[part] if part in self._saved else self._save(part, same), 1
            done[part], lengths[part] = same, length
        return done[value]

    def _home(self, value: Value) -> _Body | None:
        """The body in which it was written, if that is still open."""
        body = next((body for body in self._open[::-1] if body.opened < value.born), self._open[0])
        at = bisect.bisect(body.closed, value.born, key=lambda times: times.stop)
        return None if at < len(body.closed) and value.born in body.closed[at] else body

    def _can_wait(self, value: Value) -> bool:
        if isinstance(value, Shuffle):  # other lanes may not come here
            return self._home(value) is self._open[-1]
        if not isinstance(value, Element) or value.registers in self.constant:
            return True
        looped = any(body.repeats and body.opened > value.born for body in self._open)
        placed = value.index.is_const or self._home(value) is not None
        return placed and not looped and self._written.get(value.registers, -1) < value.born

    def _save(self, value: Value, formula: Value) -> Value:
        stem = value.registers.name if isinstance(value, Element) else "value"
        if (home := self._home(value)) is None:
            what = f"an element of {stem}" if isinstance(value, Element) else "a shuffle"
            raise InputError(f"{what} is used outside the with block that reads it; keep it in k.registers()")
        formula = formula.to("i32") if value.dtype == "bool" else formula
        registers = Registers(self.new(f"saved_{stem}"), formula.dtype, 1)
        for names in (self._ever_named, home.names):
            names.add(registers.name)
        saved = Element(formula.dtype, registers, lift(0))
        self.constant.add(registers)
        at = bisect.bisect(home.entries, value.born, key=lambda entry: entry[0])
        home.entries[at:at] = (value.born, Declare(registers)), (value.born, Assign(saved, formula))
        self._saved[value] = saved != 0 if value.dtype == "bool" else saved
        return self._saved[value]
