"""Evaluation over NumPy arrays: one call gives an expression's value under many assignments."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from tileproof.constraints.errors import Undecided
from tileproof.constraints.expr import Expr, ExprLike, lift, walk

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "//", "mod": "%", "xor": "^",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "and": "&", "or": "|",
}  # fmt: skip


def _min(a: Any, b: Any) -> Any:
    return np.minimum(a, b) if np.ndarray in (type(a), type(b)) else min(a, b)


def _max(a: Any, b: Any) -> Any:
    return np.maximum(a, b) if np.ndarray in (type(a), type(b)) else max(a, b)


def _select(test: Any, a: Any, b: Any) -> Any:
    return np.where(test, a, b) if isinstance(test, np.ndarray) else a if test else b


def _table(key: Any, results: Mapping[Any, Any]) -> Any:
    if not isinstance(key, np.ndarray):
        return results[key]
    keys = sorted(results)
    return np.array([results[each] for each in keys]).take(np.searchsorted(keys, key), mode="clip")


def _unbounded(value: Any) -> Any:
    return value.astype(object) if isinstance(value, np.ndarray) else value


def _select_unbounded(test: Any, a: Any, b: Any) -> Any:
    if not isinstance(test, np.ndarray):
        return a if test else b
    return np.where(test, np.asarray(a, object), np.asarray(b, object))


def _narrowed(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        with suppress(OverflowError):
            return value.astype(np.int64)
    return value


def _fits(node: Expr) -> bool:
    return node.lo >= -(2**63) and node.hi < 2**63


def _source(node: Expr, args: list[str]) -> str:
    if node.op == "var":
        return f"values[{node.name!r}]"
    if node.op == "lookup":
        raise Undecided("it depends on data that is loaded from memory")
    if node.op == "not":
        return f"{args[0]} ^ True"
    if node.op == "table":
        return f"table({args[0]}, {dict(node.payload)!r})"
    if node.op in ("div", "mod") and node.args[1].is_const and node.args[1].lo.bit_count() == 1:
        divisor = node.args[1].lo  # NumPy shifts and masks several times faster than it divides
        return (
            f"{args[0]} >> {divisor.bit_length() - 1}" if node.op == "div" else f"{args[0]} & {divisor - 1}"
        )
    if node.op in _INFIX:
        return f" {_INFIX[node.op]} ".join(args)
    return f"{node.op}({', '.join(args)})"


@lru_cache(maxsize=512)
def vectorize(*exprs: Expr) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    """A function from variables' values to those of `exprs`, which computes common parts once.

    Values are Python scalars or arrays (int64 for numbers) that broadcast together. Scalars give scalars.
    Where the bounds pass 64 bits it computes in Python's integers, so nothing wraps.
    """
    nodes = list(walk(*exprs))
    wide = not all(map(_fits, nodes))
    names: dict[Expr, str] = {}
    lines = ["def evaluate(values):"]
    for node in nodes:
        if node.is_const:
            names[node] = f"({node.payload!r})"
            continue
        text = _source(node, [names[arg] for arg in node.args])
        names[node] = f"t{len(lines)}"
        lines.append(f" {names[node]} = " + (f"unbounded({text})" if wide and node.sort == "int" else text))
    results = [f"narrowed({names[expr]})" if wide and expr.sort == "int" else names[expr] for expr in exprs]
    lines.append(f" return ({''.join(result + ',' for result in results)})")
    scope: dict[str, Any] = {"min": _min, "max": _max, "table": _table, "unbounded": _unbounded}
    scope |= {"narrowed": _narrowed, "select": _select_unbounded if wide else _select}
    exec("\n".join(lines), scope)  # names and constants enter the text only through repr
    function: Callable[[Mapping[str, Any]], tuple[Any, ...]] = scope["evaluate"]
    return function


def evaluate_arrays(expr: ExprLike, values: Mapping[str, Any]) -> Any:
    """`expr` at every point of the broadcast `values`."""

    def widened(value: Any) -> Any:
        array = np.asarray(value)
        if not array.ndim:
            return array.item()
        return array.astype(np.int64, copy=False) if array.dtype.kind in "iu" else array

    return vectorize(lift(expr))({name: widened(value) for name, value in values.items()})[0]
