"""Refuses a builder argument of the wrong kind at the call, such as a buffer in place of an address."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import Expr

B = TypeVar("B", bound=type)

_LIFTED = dict.fromkeys(
    ("Condition", "ExprLike", "Shape", "ValueLike"), object
)  # checked where they are lifted
_WORDS = {
    "Address": "an address, such as buffer[i]",
    "Fragment": "a fragment of registers, such as array.part()",
    "Instruction": "an instruction from get_instruction()",
    "RegisterArray": "an array from k.registers()",
    "TensorMap": "a tensor map from k.tensor_map()",
}


def _lacks(given: object, hint: Any) -> str | None:
    """What `given` should have been. Numbers, names and types have many spellings, and their own checks."""
    if get_origin(hint) is Sequence and is_dataclass(item := get_args(hint)[0]):
        fits = isinstance(given, Sequence) and not any(_lacks(each, item) for each in given)
        return None if fits else f"a list of {getattr(item, '__name__', item)}s"
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    if all(map(is_dataclass, kinds)) and not isinstance(given, kinds):
        return " or ".join(_WORDS.get(kind.__name__, kind.__name__) for kind in kinds)
    varies = isinstance(given, Expr) and not given.is_const
    return "a constant" if varies and set(kinds) <= {int, type(None)} else None


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    signature, hints = (
        inspect.signature(method),
        functools.cache(lambda: get_type_hints(method, None, _LIFTED)),
    )

    @functools.wraps(method)
    def call(*args: Any, **named: Any) -> Any:
        for name, given in signature.bind(*args, **named).arguments.items():
            several = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            for each in given if several else (given,):
                if wanted := _lacks(each, hints().get(name)):
                    got = each if isinstance(each, Expr) else type(each).__name__
                    raise InputError(f"{name} of k.{method.__name__} must be {wanted}, not {got}")
        return method(*args, **named)

    return call


def with_checked_arguments(builder: B) -> B:
    """Holds each call to its annotations. `add` takes any statement, and `check_module` judges it."""
    for name, method in inspect.getmembers(builder, inspect.isfunction):
        if not name.startswith("_") and name != "add":
            setattr(builder, name, _checked(method))
    return builder
