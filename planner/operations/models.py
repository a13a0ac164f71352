"""A user's own code generator, as a declaration: its sizes, fields, buffers, launch, rules and cost."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np

from tileproof.constraints.errors import InputError, unknown_name
from tileproof.constraints.expr import Scalar
from tileproof.constraints.formula import Formula
from tileproof.planner.operations.base import Operation, Tiled
from tileproof.planner.operations.float64 import Array, Float64, Piece
from tileproof.planner.operations.values import Range, Record, read_ends, read_size

Term: TypeAlias = int | str | Formula
"""A number, or an expression in the syntax of `where=`."""
Terms: TypeAlias = Term | Sequence[Term]

MAX_ENTRIES = 256
MAX_VALUES, MAX_LISTED = 2**16, 1024
_WORDS = ("and", "or", "not", "in", "if", "else", "true", "false")

# A saved plan can only name its model's functions. Opening one imports nothing: it finds them here, if this
# program has made the same model.
_FUNCTIONS: dict[str, tuple[Any, Any]] = {}


def _term(what: str, value: Any) -> int | str:
    if isinstance(value, str | Formula):
        return " ".join(str(value).split())
    if isinstance(value, bool) or not hasattr(value, "__index__") or abs(value) > 2**62:
        raise InputError(f"{what} takes a whole number or an expression as text, not {repr(value)[:100]}")
    return operator.index(value)


def _terms(what: str, value: Any, most: int) -> tuple[int | str, ...]:
    items = value if isinstance(value, list | tuple) else () if value is None else (value,)
    if len(items) > most:
        raise InputError(f"{what} has at most {most} axes, not {len(items)}")
    return tuple(_term(what, item) for item in items)


def _table(what: str, given: Any, read: Callable[[str, Any], Any], *, named: bool = True) -> dict[str, Any]:
    """With `named`, each key must be a word that an expression can use."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or len(given) > MAX_ENTRIES:
        raise InputError(
            f"{what} takes a dict of at most {MAX_ENTRIES} entries by name, not {repr(given)[:100]}"
        )
    pattern = r"[A-Za-z_]\w{0,99}" if named else r"[^\x00-\x1f\x7f]{1,1000}"
    for key in given:
        if not isinstance(key, str) or not re.fullmatch(pattern, key, re.ASCII) or key.lower() in _WORDS:
            raise InputError(
                f"{repr(key)[:100]} cannot be a name in {what}; use letters, digits and underscores"
            )
    return {key: read(key, value) for key, value in given.items()}


def _conditions(what: str, given: Any) -> dict[str, int | str]:
    """By name, or as a list in which each is its own name."""
    if isinstance(given, str | Formula | list | tuple):
        given = {str(text): text for text in _terms(what, given, MAX_ENTRIES)}
    return _table(what, given, lambda name, text: _term(f"the rule {name}", text), named=False)


def _values(name: str, given: Any) -> Sequence[Scalar]:
    if ends := read_ends(given):
        lo, hi, step = ends
        given = range(-(-lo // step) * step, hi + 1, step)
    elif isinstance(given, Range):
        given = _values(name, str(given))
    elif isinstance(given, set | frozenset):
        given = sorted(given, key=lambda value: (isinstance(value, str), value))
    elif isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        given = [given]
    values = (
        given
        if isinstance(given, range)
        else [value for _, value in zip(range(MAX_VALUES + 1), given, strict=False)]
    )
    if not values or values[MAX_VALUES:]:
        raise InputError(f"the field {name} must have from 1 to {MAX_VALUES:,} values")
    if isinstance(values, range) and values.step > 0 and values.start % values.step == 0:
        return range(values.start, values[-1] + 1, values.step)
    if values[MAX_LISTED:]:
        raise InputError(
            f"the field {name} lists over {MAX_LISTED:,} values; give a rising range of multiples"
        )
    if all(isinstance(value, str) and 0 < len(value) <= 100 for value in values):
        return tuple(dict.fromkeys(values))
    if not all(hasattr(value, "__index__") and abs(value) <= 2**62 for value in values):
        raise InputError(f"the field {name} takes whole numbers or else names, not {repr(given)[:100]}")
    return tuple(dict.fromkeys(map(int, values)))


class Buffer(Record):
    """A buffer in shared memory. It follows those before it, unless `offset` gives its place in bytes.

    `live` is the phase, or the phases, in which it is used; buffers with none in common may share bytes.
    With `tma`, its last two axes are a TMA box, and the others count boxes.
    """

    dtype: str
    shape: tuple[int | str, ...]
    align: int | str | None
    offset: int | str | None
    live: tuple[int | str, ...] | None
    tma: bool

    def __init__(
        self,
        dtype: Any,
        shape: Terms,
        align: Term | None = None,
        offset: Term | None = None,
        live: Scalar | Iterable[Scalar] | None = None,
        tma: bool = False,
    ) -> None:
        if isinstance(live, set | frozenset | range):
            live = sorted(live, key=str) if len(live) <= MAX_ENTRIES else None
        super().__init__(
            dtype=str(getattr(dtype, "__name__", dtype)),
            shape=_terms("a buffer's shape", shape, 8),
            align=None if align is None else _term("align", align),
            offset=None if offset is None else _term("offset", offset),
            live=_terms("live", live, MAX_ENTRIES) or None,
            tma=tma,
        )

    @property
    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None and value is not False}

    def __repr__(self) -> str:
        return f"Buffer({', '.join(f'{name}={value!r}' for name, value in self.arguments.items())})"

    def meets(self, other: Buffer) -> bool:
        """Whether the two are ever in use together."""
        return not (self.live and other.live and set(map(str, self.live)).isdisjoint(map(str, other.live)))


def _buffer(name: str, given: Any) -> Buffer:
    if isinstance(given, Buffer):
        return given
    if not isinstance(given, Mapping):
        raise InputError(f"the buffer {name} must be a tp.Buffer, not {repr(given)[:100]}")
    for key in given.keys() - Buffer.model_fields.keys():
        raise unknown_name(f"key of the buffer {name}", key, Buffer.model_fields)
    if not {"dtype", "shape"} <= given.keys():
        raise InputError(f"the buffer {name} needs dtype and shape")
    return Buffer(**given)


def _size(name: str, given: Any) -> int | Range:
    return Range(*ends) if (ends := read_ends(given)) else read_size(name, given)


def _extended(given: Any) -> Operation | None:
    if isinstance(given, Mapping):
        from tileproof.planner.operations.arguments import make_operation

        arguments = dict(given)
        given = make_operation(arguments.pop("op", None) or arguments.pop("kind", None), arguments)
    if given is not None and (not isinstance(given, Operation) or given.own_lowering or given.tiled is None):
        raise InputError(
            f"extends takes an operation such as a Matmul or an Attention, not {repr(given)[:100]}"
        )
    return given


def _function_name(function: Any) -> str | None:
    if function is None or isinstance(function, str):
        return function
    if not callable(function):
        raise InputError(f"kernel and reference take a function, not {repr(function)[:100]}")
    return str(getattr(function, "__qualname__", type(function).__name__))


class Model(Operation):
    """The rules of your own code generator. The target's limits bind by themselves. See docs/models.md."""

    own_lowering: ClassVar[str] = "model"
    kind: Literal["model"] = "model"
    name: str
    own_sizes: dict[str, Any]
    fields: dict[str, Any]
    shared: dict[str, Any]
    tensor_memory: dict[str, Any]
    threads: tuple[int | str, ...]
    grid: tuple[int | str, ...]
    cluster: tuple[int | str, ...]
    registers: int | str | None
    rules: dict[str, Any]
    prefer: dict[str, Any]
    cost: dict[str, Any]
    extends: Any
    kernel: Any
    own_reference: Any
    tolerance: float

    def __init__(
        self,
        name: str = "model",
        sizes: Mapping[str, int | Range] | None = None,
        fields: Mapping[str, Iterable[Scalar] | Range | Scalar] | None = None,
        shared: Mapping[str, Buffer] | None = None,
        tensor_memory: Mapping[str, Term] | None = None,
        threads: Terms | None = None,
        grid: Terms | None = None,
        cluster: Terms | None = None,
        registers: Term | None = None,
        rules: Mapping[str, Term] | Terms | None = None,
        prefer: Mapping[str, Term] | Terms | None = None,
        cost: Mapping[str, Term] | Term | None = None,
        extends: Operation | None = None,
        kernel: Callable[..., Any] | None = None,
        *,
        reference: Callable[..., Any] | None = None,
        tolerance: float = 1e-5,
        **others: Any,
    ) -> None:
        for key in others.keys() - {"kind"}:
            raise unknown_name("Model argument", key, _ARGUMENTS)
        if not isinstance(name, str) or not re.fullmatch(r"[^\x00-\x1f\x7f]{1,100}", name):
            raise InputError(f"a model's name is one short line of text, not {repr(name)[:100]}")
        if not isinstance(tolerance, int | float) or not 0 < tolerance < 1:
            raise InputError(f"tolerance is a share between 0 and 1, not {repr(tolerance)[:100]}")
        base, own = _extended(extends), _table("sizes", sizes, _size)
        if base is not None:
            base = base.at({key: own.pop(key) for key in base.sizes if key in own})
        terms = cost if cost is None or isinstance(cost, Mapping) else {"cost": cost}
        super().__init__(  # type: ignore[call-arg]
            name=name,
            own_sizes=own,
            fields=_table("fields", fields, _values),
            shared=_table("shared", shared, _buffer, named=False),
            tensor_memory=_table("tensor_memory", tensor_memory, _term, named=False),
            threads=_terms("threads", threads, 3),
            grid=_terms("grid", grid, 3),
            cluster=_terms("cluster", cluster, 3),
            registers=None if registers is None else _term("registers", registers),
            rules=_conditions("rules", rules),
            prefer=_conditions("prefer", prefer),
            cost=_table("cost", terms, _term, named=False),
            extends=base,
            kernel=kernel,
            own_reference=reference,
            tolerance=tolerance,
        )
        lowered = [each.lower() for each in self.own_names]
        if twice := [each for each in self.own_names if lowered.count(each.lower()) > 1]:
            raise InputError(f"{twice[0]} names two of the model's sizes and fields")
        identity = json.dumps({**self.to_dict(), "sizes": None, "extends": None})
        if callable(kernel) or callable(reference):
            _FUNCTIONS[identity] = kernel, reference
        for attribute, function in zip(
            ("kernel", "own_reference"), _FUNCTIONS.get(identity, ()), strict=False
        ):
            object.__setattr__(self, attribute, function)

    @property
    def arguments(self) -> dict[str, Any]:
        renamed = {"sizes": self.own_sizes, "reference": self.own_reference}
        return {key: renamed[key] if key in renamed else getattr(self, key) for key in _ARGUMENTS}

    def to_dict(self) -> dict[str, Any]:
        def values(domain: Sequence[Scalar]) -> Any:
            return f"{domain[0]}..{domain[-1]}/{domain.step}" if isinstance(domain, range) else domain

        plain = {
            "sizes": {
                key: dict(size) if isinstance(size, Range) else size for key, size in self.own_sizes.items()
            },
            "fields": {key: values(domain) for key, domain in self.fields.items()},
            "shared": {key: buffer.arguments for key, buffer in self.shared.items()},
            "extends": self.extends and self.extends.to_dict(),
            "kernel": _function_name(self.kernel),
            "reference": _function_name(self.own_reference),
        }
        document: dict[str, Any] = json.loads(json.dumps({"kind": self.kind, **self.arguments, **plain}))
        return document

    def __eq__(self, other: object) -> bool:
        """The order of entries counts, since it places the buffers."""
        return isinstance(other, Model) and json.dumps(self.to_dict()) == json.dumps(other.to_dict())

    def __hash__(self) -> int:
        return hash((self.name, *self.given_sizes.values()))

    def at(self, sizes: Mapping[str, int | Range]) -> Self:
        return self.replace(sizes={**self.own_sizes, **sizes})

    @property
    def given_sizes(self) -> Mapping[str, int | Range]:
        return {**(self.extends.given_sizes if self.extends else {}), **self.own_sizes}

    @property
    def own_names(self) -> tuple[str, ...]:
        return (*self.given_sizes, *self.fields)

    @property
    def tiled(self) -> Tiled | None:
        return self.extends.tiled if self.extends else None

    @property
    def has_reference(self) -> bool:
        return callable(self.own_reference)

    def reference(self, *inputs: Any, **named: Any) -> Any:
        if not self.has_reference:
            raise InputError(f"{self} has no reference; give it one with reference=")
        widened = {key: np.asarray(array, np.float64) for key, array in named.items()}
        return self.own_reference(*(np.asarray(array, np.float64) for array in inputs), **widened)

    def expected(
        self, f64: Float64, inputs: Mapping[str, Array], output: str, piece: Piece
    ) -> tuple[Any, Any]:
        result = self.reference(*inputs.values())
        whole = np.asarray(result[output] if isinstance(result, Mapping) else result, np.float64)
        return self.expected_from(whole, f64, piece, self.tolerance)

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{key}={size}" for key, size in self.given_sizes.items())])

    def __repr__(self) -> str:
        return f"<Model {self}>"


_ARGUMENTS = (
    "name", "sizes", "fields", "shared", "tensor_memory", "threads", "grid", "cluster", "registers", "rules",
    "prefer", "cost", "extends", "kernel", "reference", "tolerance",
)  # fmt: skip
