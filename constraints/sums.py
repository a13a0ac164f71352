"""Cancels what a sum both adds and takes away, and passes a bound on a sum down to its terms.

In `x + max(y - x, 0) < c`, a bound on either term tightens the other's by `y - c + 1`. A solver that passes
bounds around can then take millions of steps, and remember each, to see what `max(x, y) < c` shows in one.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from tileproof.constraints.expr import Expr, lift, maximum, minimum, select, total

_ONE = lift(1)
_CHOICES = ("min", "max", "select")


@lru_cache(maxsize=256)
def cancelled(node: Expr) -> Expr:
    """The same number, with the terms that cancel inside one of its `min`, `max` or `select` moved into it."""
    terms = _terms(node)
    opposed = {choice: _opposed(choice, terms) for choice in terms if choice.op in _CHOICES}
    choice = max(opposed, key=lambda each: len(opposed[each]), default=None)
    if choice is None or not opposed[choice]:
        return node
    moved, times = _sum(opposed[choice]), terms[choice]
    a, b = (_sum(_terms(moved + branch * times)) for branch in choice.args[-2:])
    if choice.op == "select":
        merged = select(choice.args[0], a, b)
    else:
        merged = maximum(a, b) if (choice.op == "max") == (times > 0) else minimum(a, b)
    return merged + _sum(_terms(node - moved - choice * times))


def monotone(quotient: Expr) -> Expr:
    """The same number. If it is a `ceil_div`, it now names its divisor once, so that its bounds are exact."""
    dividend, divisor = quotient.args
    if dividend.op != "add" or divisor.is_const:
        return quotient
    first, second = dividend.args
    if first is divisor and second.is_const:
        return second // divisor + 1
    if second is divisor - 1 and first.lo >= 0:
        return maximum(first - 1, 0) // divisor + minimum(first, 1)
    return quotient


def collected(node: Expr) -> Expr:
    """The same number, with each of its terms once."""
    return _sum(_terms(node))


def ceilings(conditions: Iterable[Expr], above: int) -> dict[Expr, int]:
    """The most that parts of `conditions` can be where all of those hold, for parts whose bounds pass `above`."""
    found: dict[Expr, int] = {}
    due = [
        (c.args[0], c.args[1].hi)
        for c in conditions
        if c.op in ("eq", "le", "lt") and c.args[0].sort == "int"
    ]
    while due:
        node, most = due.pop()
        if node.hi <= above or most >= found.get(node, node.hi):
            continue
        found[node] = most
        if node not in (terms := _terms(node)):
            slack = most - sum(min(term.lo * times, term.hi * times) for term, times in terms.items())
            due += [(term, term.lo + slack // times) for term, times in terms.items() if times > 0]
        elif node.op == "max":
            due += [(arg, most) for arg in node.args]
        elif node.op == "div":
            due.append((node.args[0], (max(most, 0) + 1) * node.args[1].hi - 1))
        elif node.op == "mul" and most >= 0:
            due += [(a, most // b.lo) for a, b in (node.args, node.args[::-1]) if b.lo > 0]
    return found


def _opposed(choice: Expr, terms: Mapping[Expr, int]) -> dict[Expr, int]:
    """As much of each of `terms` as a branch of `choice` takes away."""
    return {
        term: min(terms[term], -times * terms[choice], key=abs)
        for branch in choice.args[-2:]
        for term, times in _terms(branch).items()
        if term is not _ONE and terms.get(term, 0) * times * terms[choice] < 0
    }


@lru_cache(maxsize=512)
def _terms(node: Expr) -> Mapping[Expr, int]:
    """A number as multiples of terms that are no sums themselves."""
    if node.is_const:
        return {_ONE: node.lo}
    if node.op == "mul" and node.args[1].is_const:
        return {term: times * node.args[1].lo for term, times in _terms(node.args[0]).items()}
    if node.op not in ("add", "sub"):
        return {node: 1}
    terms = dict(_terms(node.args[0]))
    for term, times in _terms(node.args[1]).items():
        terms[term] = terms.get(term, 0) + (times if node.op == "add" else -times)
    return {term: times for term, times in terms.items() if times}


def _sum(terms: Mapping[Expr, int]) -> Expr:
    return total(term * times for term, times in terms.items())
