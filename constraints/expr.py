"""The expression language that rules, costs and kernel addresses are written in.

    tile = integer("tile", 1, 256)
    fits = ceil_div(1000, tile) * tile <= 1024

Expressions are interned, so `a is b` tests structural equality and `a == b` builds a comparison.
Every integer expression carries bounds and a known divisor. They fold what is already decided, and
they keep negative numbers out of `//` and `%`, where C, CP-SAT and Z3 would disagree.
"""

from __future__ import annotations

import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from tileproof.constraints.errors import InputError

Sort: TypeAlias = Literal["int", "bool", "name"]
Scalar: TypeAlias = int | str
ExprLike: TypeAlias = "Expr | int | str"

# `and` and `or` take any number of arguments; `>` and `>=` are stored as `lt` and `le`.
Op: TypeAlias = Literal[
    "const", "var", "table", "select", "lookup",
    "add", "sub", "mul", "div", "mod", "min", "max", "xor",
    "eq", "ne", "lt", "le", "and", "or", "not",
]  # fmt: skip

BINARY: Mapping[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "xor": operator.xor,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
}


class Expr:
    """An integer, a truth value or one of a set of names.

    `payload` is a constant's value, a variable's (name, domain), or a table's (key, result) pairs.
    `factor` divides every value that the expression can take.
    """

    __slots__ = ("__weakref__", "args", "factor", "hi", "is_const", "lo", "op", "payload", "sort")
    op: Op
    args: tuple[Expr, ...]
    payload: Any
    sort: Sort
    lo: int
    hi: int
    factor: int
    is_const: bool

    @property
    def name(self) -> str:
        """A variable's name."""
        return str(self.payload[0])

    @property
    def domain(self) -> Sequence[Any]:
        """A variable's values: a `range` or a tuple."""
        values: Sequence[Any] = self.payload[1]
        return values

    def __int__(self) -> int:
        if not self.is_const:
            raise TypeError(f"{self} is not a constant")
        return int(self.payload)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value in Python; combine with &, | and ~")

    def __repr__(self) -> str:
        from tileproof.constraints.text import to_text

        return to_text(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _node, (self.op, self.args, self.payload, self.sort, self.lo, self.hi, self.factor)

    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that a NumPy integer on the left defers to the reflected operator

    def __add__(self, other: ExprLike) -> Expr:
        return _add(_int(self), _int(other))

    def __radd__(self, other: int) -> Expr:
        return _add(_int(other), _int(self))

    def __sub__(self, other: ExprLike) -> Expr:
        return _sub(_int(self), _int(other))

    def __rsub__(self, other: int) -> Expr:
        return _sub(_int(other), _int(self))

    def __neg__(self) -> Expr:
        return 0 - self

    def __mul__(self, other: ExprLike) -> Expr:
        return _mul(_int(self), _int(other))

    def __rmul__(self, other: int) -> Expr:
        return _mul(_int(other), _int(self))

    def __floordiv__(self, other: ExprLike) -> Expr:
        return _div(_int(self), _int(other))

    def __rfloordiv__(self, other: int) -> Expr:
        return _div(_int(other), _int(self))

    def __mod__(self, other: ExprLike) -> Expr:
        return _mod(_int(self), _int(other))

    def __rmod__(self, other: int) -> Expr:
        return _mod(_int(other), _int(self))

    def __xor__(self, other: ExprLike) -> Expr:
        return _xor(_int(self), _int(other))

    def __rxor__(self, other: int) -> Expr:
        return _xor(_int(other), _int(self))

    def __lshift__(self, other: ExprLike) -> Expr:
        return self * _power_of_two(_int(other))

    def __rlshift__(self, other: int) -> Expr:
        return other * _power_of_two(_int(self))

    def __rshift__(self, other: ExprLike) -> Expr:
        return self // _power_of_two(_int(other))

    def __rrshift__(self, other: int) -> Expr:
        return other // _power_of_two(_int(self))

    def __eq__(self, other: ExprLike) -> Expr:  # type: ignore[override]
        return _equal(self, lift(other))

    def __ne__(self, other: ExprLike) -> Expr:  # type: ignore[override]
        return ~_equal(self, lift(other))

    def __lt__(self, other: ExprLike) -> Expr:
        return _order("lt", _int(self), _int(other))

    def __le__(self, other: ExprLike) -> Expr:
        return _order("le", _int(self), _int(other))

    def __gt__(self, other: ExprLike) -> Expr:
        return _order("lt", _int(other), _int(self))

    def __ge__(self, other: ExprLike) -> Expr:
        return _order("le", _int(other), _int(self))

    def __and__(self, other: ExprLike) -> Expr:
        return all_of(self, other)

    def __rand__(self, other: bool) -> Expr:
        return all_of(other, self)

    def __or__(self, other: ExprLike) -> Expr:
        return any_of(self, other)

    def __ror__(self, other: bool) -> Expr:
        return any_of(other, self)

    def __invert__(self) -> Expr:
        return _not(_bool(self))

    def is_in(self, values: Iterable[ExprLike]) -> Expr:
        return any_of(*(self == value for value in values))


class _Interned(dict[tuple[Any, ...], "weakref.ref[Expr]"]):
    """Dead entries go in batches. A WeakValueDictionary's callback would swallow a Ctrl-C that fell within it."""

    _lock = threading.Lock()
    _limit = _FEWEST_TO_SWEEP = 1 << 14

    def first(self, key: tuple[Any, ...], node: Expr) -> Expr:
        """`node`, unless another thread has just built its like."""
        with self._lock:
            if (known := self.get(key)) and (earlier := known()) is not None:
                return earlier
            self[key] = weakref.ref(node)
            if len(self) > self._limit:
                for dead in [each for each, entry in self.items() if entry() is None]:
                    del self[dead]
                self._limit = 2 * len(self) + self._FEWEST_TO_SWEEP
        return node


_interned = _Interned()


def _node(
    op: Op, args: tuple[Expr, ...], payload: Any, sort: Sort, lo: int = 0, hi: int = 1, factor: int = 1
) -> Expr:
    if lo == hi and op not in ("const", "var"):
        return lift(lo)
    key = (op, sort, payload, *map(id, args))
    known = _interned.get(key)
    node = None if known is None else known()
    if node is None:
        node = Expr()
        node.op, node.args, node.payload, node.sort = op, args, payload, sort
        node.lo, node.hi, node.factor, node.is_const = lo, hi, factor, op == "const"
        node = _interned.first(key, node)
    return node


def lift(value: ExprLike) -> Expr:
    """`value` as an expression."""
    if type(value) is int:
        return _number(value)
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool):
        return _node("const", (), value, "bool", int(value), int(value))
    if isinstance(value, str):
        return _node("const", (), value, "name")
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"expressions hold whole numbers, truth values and names, not {value!r}") from None
    return _number(number)


@lru_cache(maxsize=4096)  # most are used once and dropped, and would be made anew each time
def _number(number: int) -> Expr:
    return _node("const", (), number, "int", number, number, abs(number))


TRUE = lift(True)
FALSE = lift(False)


def integer(name: str, lo: int, hi: int, multiple_of: int = 1) -> Expr:
    """A variable over the multiples of `multiple_of` from `lo` to `hi`, both included."""
    if multiple_of < 1:
        raise InputError(f"{name}: multiple_of must be 1 or more, not {multiple_of}")
    domain = range(-(-lo // multiple_of) * multiple_of, hi + 1, multiple_of)
    if not domain:
        raise InputError(f"{name} has no multiple of {multiple_of} from {lo} to {hi}")
    return _node("var", (), (name, domain), "int", domain[0], domain[-1], multiple_of)


def choice(name: str, values: Iterable[Scalar]) -> Expr:
    """A variable over the listed integers, or the listed names."""
    domain: tuple[Any, ...] = tuple(dict.fromkeys(values))
    if not domain:
        raise InputError(f"{name} has no values")
    if isinstance(domain[0], str):
        return _node("var", (), (name, domain), "name")
    return _node("var", (), (name, domain), "int", min(domain), max(domain), math.gcd(*domain))


def table(key: Expr, results: Mapping[Any, Scalar]) -> Expr:
    """`results[key]`, for a variable or table `key` whose every value has an entry."""
    if key.op == "const":
        return lift(results[key.payload])
    if key.op == "table":
        return table(key.args[0], {inner: results[middle] for inner, middle in key.payload})
    if key.op != "var":
        raise TypeError(f"a table's key must be a variable, not {key}")
    found: list[Any] = [results[value] for value in key.domain]
    pairs, distinct = tuple(zip(key.domain, found, strict=True)), set(found)
    if isinstance(pairs[0][1], bool):
        return key.is_in(value for value, result in pairs if result) if len(distinct) > 1 else lift(*distinct)
    if len(distinct) == 1:
        return lift(*distinct)
    if isinstance(pairs[0][1], str):
        return _node("table", (key,), pairs, "name")
    return _node("table", (key,), pairs, "int", min(distinct), max(distinct), math.gcd(*distinct))


CONTENTS = integer("contents#", 0, 1)
"""The first argument of every lookup, so that none passes for a constant."""


def lookup(name: str, lo: int, hi: int, *indices: Expr) -> Expr:
    """An element of an array whose contents are unknown. Only the verifier's prover solves for these.

    The payload ends with the value that `evaluate` takes where it is given none under `element_name`.
    """
    return _node("lookup", (CONTENTS, *indices), (name, lo, hi, min(max(lo, 0), hi)), "int", lo, hi)


def element_name(name: str, indices: Iterable[object]) -> str:
    return f"{name}[{', '.join(map(str, indices))}]"


@lru_cache(maxsize=1024)
def possible_names(expr: Expr) -> tuple[str, ...]:
    """Every name that a name-valued expression can take."""
    if expr.op == "const":
        return (expr.payload,)
    if expr.op == "var":
        return tuple(expr.domain)
    if expr.op == "table":
        return tuple(dict.fromkeys(result for _, result in expr.payload))
    return tuple(dict.fromkeys(possible_names(expr.args[1]) + possible_names(expr.args[2])))


_SORT_WORDS = {"int": "a number", "bool": "a condition", "name": "a name"}


def _of_sort(value: ExprLike, sort: Sort) -> Expr:
    expr = lift(value)
    if expr.sort != sort:
        raise InputError(f"{expr} is {_SORT_WORDS[expr.sort]}, but {_SORT_WORDS[sort]} is needed here")
    return expr


def _int(value: ExprLike) -> Expr:
    if type(value) is int:
        return _number(value)
    return value if isinstance(value, Expr) and value.sort == "int" else _of_sort(value, "int")


def _bool(value: ExprLike) -> Expr:
    return value if isinstance(value, Expr) and value.sort == "bool" else _of_sort(value, "bool")


def _add(a: Expr, b: Expr) -> Expr:
    if a.is_const:
        a, b = b, a
    if b.is_const:
        if b.lo == 0:
            return a
        if a.op == "add" and a.args[1].is_const:
            return a.args[0] + (a.args[1].lo + b.lo)
        if a.op == "sub" and a.args[1].is_const:
            return a.args[0] + (b.lo - a.args[1].lo)
        if b.lo < 0:
            return _node("sub", (a, lift(-b.lo)), None, "int", a.lo + b.lo, a.hi + b.hi, _common(a, b))
    return _node("add", (a, b), None, "int", a.lo + b.lo, a.hi + b.hi, _common(a, b))


def _common(a: Expr, b: Expr) -> int:
    return math.gcd(a.factor, b.factor)


def _sub(a: Expr, b: Expr) -> Expr:
    if b.is_const:
        return _add(a, lift(-b.lo))
    if a is b:
        return lift(0)
    return _node("sub", (a, b), None, "int", a.lo - b.hi, a.hi - b.lo, _common(a, b))


def _mul(a: Expr, b: Expr) -> Expr:
    if a.is_const:
        a, b = b, a
    if b.is_const:
        if b.lo == 1:
            return a
        if a.op == "mul" and a.args[1].is_const:
            return a.args[0] * (a.args[1].lo * b.lo)
    if a.op == b.op == "select" and a.args[0] is b.args[0]:  # or both could seem small at once
        return select(a.args[0], a.args[1] * b.args[1], a.args[2] * b.args[2])
    corners = (a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi)
    hi = max(corners)
    if a.op == "div" and a.args[1] is b:  # or each rounding to a unit that varies would multiply the bound
        hi = min(hi, max(a.args[0].hi, b.hi))
    return _node("mul", (a, b), None, "int", min(corners), hi, a.factor * b.factor)


def _check_division(a: Expr, b: Expr) -> None:
    if a.lo < 0:
        raise InputError(f"the dividend {a} may be negative; clamp it with max(..., 0)")
    if b.lo < 1:
        raise InputError(f"the divisor {b} may be zero or negative; clamp it with max(..., 1)")


def _div(a: Expr, b: Expr) -> Expr:
    _check_division(a, b)
    factor = 1
    if b.is_const:
        if b.lo == 1:
            return a
        if a.op == "mul" and a.args[1].is_const and a.args[1].lo > 0 and a.args[1].lo % b.lo == 0:
            return a.args[0] * (a.args[1].lo // b.lo)
        if a.op == "div" and a.args[1].is_const:
            return a.args[0] // (a.args[1].lo * b.lo)
        if a.factor % b.lo == 0:
            factor = a.factor // b.lo
    return _node("div", (a, b), None, "int", a.lo // b.hi, a.hi // b.lo, factor)


def _mod(a: Expr, b: Expr) -> Expr:
    _check_division(a, b)
    if a.hi < b.lo:
        return a
    if a is b or (b.is_const and a.factor % b.lo == 0):
        return lift(0)
    if a.is_const and b.is_const:
        return lift(a.lo % b.lo)
    factor = _common(a, b)
    return _node("mod", (a, b), None, "int", 0, min(a.hi, b.hi - factor), factor)


def _xor(a: Expr, b: Expr) -> Expr:
    if a.lo < 0 or b.lo < 0:
        raise InputError(f"both sides of {a} ^ {b} must be zero or more")
    if a.is_const and b.is_const:
        return lift(a.lo ^ b.lo)
    if a.hi == 0 or b.hi == 0:
        return b if a.hi == 0 else a
    common = _common(a, b)
    factor = common & -common
    return _node("xor", (a, b), None, "int", 0, (1 << max(a.hi, b.hi).bit_length()) - factor, factor)


def _power_of_two(amount: Expr) -> Expr:
    if amount.lo < 0 or amount.hi > 62:
        raise InputError(f"the shift {amount} may be outside 0 to 62; clamp it with min and max")
    if amount.op in ("const", "var"):
        return table(amount, {n: 1 << n for n in range(amount.lo, amount.hi + 1)})
    power = lift(1 << amount.hi)
    for n in reversed(range(amount.lo, amount.hi)):
        power = select(amount == n, 1 << n, power)
    return power


def _equal(a: Expr, b: Expr) -> Expr:
    if a.sort == "int" and b.sort == "bool" and b.is_const:  # a 0/1 field compared with True or False
        b = lift(b.lo)
    b = _of_sort(b, a.sort)
    if a is b:
        return TRUE
    if a.sort == "bool":
        return (a & b) | (~a & ~b)
    if a.sort == "name":
        if set(possible_names(a)).isdisjoint(possible_names(b)):
            return FALSE
    elif a.hi < b.lo or b.hi < a.lo:
        return FALSE
    return _node("eq", (b, a) if a.is_const else (a, b), None, "bool")


def _order(op: Literal["lt", "le"], a: Expr, b: Expr) -> Expr:
    compare = BINARY[op]
    if compare(a.hi, b.lo):
        return TRUE
    if not compare(a.lo, b.hi):
        return FALSE
    return lift(op == "le") if a is b else _node(op, (a, b), None, "bool")


def _not(a: Expr) -> Expr:
    if a.is_const:
        return lift(not a.payload)
    if a.op == "not":
        return a.args[0]
    if a.op in ("eq", "ne"):
        return _node("ne" if a.op == "eq" else "eq", a.args, None, "bool")
    if a.op in ("lt", "le"):
        return _node("le" if a.op == "lt" else "lt", a.args[::-1], None, "bool")
    return _node("not", (a,), None, "bool")


def _connect(op: Literal["and", "or"], terms: tuple[ExprLike, ...], neutral: Expr) -> Expr:
    kept: dict[Expr, None] = {}
    for term in map(_bool, terms):
        if term.op == op:
            kept.update(dict.fromkeys(term.args))
        elif not term.is_const:
            kept[term] = None
        elif term is not neutral:
            return term
    return _node(op, tuple(kept), None, "bool") if len(kept) > 1 else next(iter(kept), neutral)


def all_of(*terms: ExprLike) -> Expr:
    return _connect("and", terms, TRUE)


def any_of(*terms: ExprLike) -> Expr:
    return _connect("or", terms, FALSE)


def implies(condition: ExprLike, consequence: ExprLike) -> Expr:
    return ~_bool(condition) | consequence


def select(condition: ExprLike, if_true: ExprLike, if_false: ExprLike) -> Expr:
    test, a = _bool(condition), lift(if_true)
    b = _of_sort(if_false, a.sort)
    a = a.args[1] if a.op == "select" and a.args[0] is test else a
    b = b.args[2] if b.op == "select" and b.args[0] is test else b
    if test.is_const or a is b:
        return b if test is FALSE else a
    if a.sort == "bool":
        return (test & a) | (~test & b)
    return _node("select", (test, a, b), None, a.sort, min(a.lo, b.lo), max(a.hi, b.hi), _common(a, b) or 1)


def minimum(first: ExprLike, *rest: ExprLike) -> Expr:
    a = _int(first)
    for b in map(_int, rest):
        if b.hi < a.lo or (b.hi == a.lo and b.lo < a.hi):
            a = b
        elif a.hi > b.lo and a is not b:
            a = _node("min", (a, b), None, "int", min(a.lo, b.lo), min(a.hi, b.hi), _common(a, b))
    return a


def maximum(first: ExprLike, *rest: ExprLike) -> Expr:
    a = _int(first)
    for b in map(_int, rest):
        if b.lo > a.hi or (b.lo == a.hi and b.hi > a.lo):
            a = b
        elif a.lo < b.hi and a is not b:
            a = _node("max", (a, b), None, "int", max(a.lo, b.lo), max(a.hi, b.hi), _common(a, b))
    return a


def ceil_div(dividend: ExprLike, divisor: ExprLike) -> Expr:
    a, b = _int(dividend), _int(divisor)
    _check_division(a, b)
    if a.op == "mul" and not (common := a.args[1]).is_const and a.args[0].lo >= 0:
        if b is common:
            return a.args[0]
        if b.op == "mul" and b.args[0] is common and b.args[1].lo > 0:
            return ceil_div(a.args[0], b.args[1])
    return a // b if b.is_const and a.factor % b.lo == 0 else (a + (b - 1)) // b


def round_up(value: ExprLike, unit: ExprLike) -> Expr:
    a, b = _int(value), _int(unit)
    return a if b.is_const and b.lo > 0 and a.factor % b.lo == 0 else ceil_div(a, b) * b


def total(terms: Iterable[ExprLike]) -> Expr:
    return sum(map(_int, terms), lift(0))


_BUILDERS: Mapping[str, Callable[..., Expr]] = {
    **BINARY,
    "min": minimum,
    "max": maximum,
    "and": all_of,
    "or": any_of,
    "not": _not,
    "select": select,
}


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other arguments, folded again."""
    if expr.op == "table":
        return table(args[0], dict(expr.payload))
    if expr.op == "lookup":
        return lookup(expr.payload[0], expr.lo, expr.hi, *args[1:])
    return _BUILDERS[expr.op](*args) if args else expr


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct subexpression once, arguments first."""
    seen: set[Expr] = set()
    path: list[Expr] = []
    due = [iter(roots)]
    while due:
        for node in due[-1]:
            if node not in seen:
                seen.add(node)
                if node.args:
                    path.append(node)
                    due.append(iter(node.args))
                    break
                yield node
        else:
            due.pop()
            if path:
                yield path.pop()


def variables(*roots: Expr) -> dict[str, Expr]:
    return {node.name: node for node in walk(*roots) if node.op == "var"}
