"""Any contraction that can be written in index notation. See docs/formulas.md."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from tileproof.constraints.errors import InputError, unknown_name
from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import Expr, lift, variables
from tileproof.constraints.parse import parse
from tileproof.planner.operations.formulas.arrays import NamedArray, declare, implied_shape
from tileproof.planner.operations.formulas.contraction import FP8, Contraction, contract, fractional
from tileproof.planner.operations.formulas.notation import (
    MAX_AXES,
    Argument,
    Assignment,
    Read,
    axes_of,
    parse_formula,
    parts,
    reads,
)
from tileproof.planner.operations.formulas.operation import FormulaOperation
from tileproof.planner.operations.values import (
    MAX_ELEMENTS,
    MAX_SIZE,
    Range,
    read_ends,
    read_size,
    read_whole_number,
)
from tileproof.targets.dtypes import canonical_dtype

INPUT_TYPES = ("f32", "tf32", "f16", "bf16", *FP8, "e2m1", "e8m0", "i32", "i8", "u8", "i4", "u4")
OUTPUT_TYPES = ("f32", "f16", "bf16", *FP8, "i32")
_ARGUMENTS = ("formula", "sizes", "dtype", "out_dtype", "dtypes", "shapes", "strides", "fast_accumulation")
_MAX_ENTRIES = 64


class Compute(FormulaOperation):
    """`out[m,n] = relu(sum(a[m,k] * b[n,k]) + bias[n])`: `sum` runs over the axes that the output lacks.

    A size is a number, a `Range`, or a formula of the sizes before it. So is an entry of `shapes` or `strides`.
    """

    kind: Literal["compute"] = "compute"
    formula: str
    own_sizes: dict[str, Any]
    dtype: str
    out_dtype: str
    dtypes: dict[str, str]
    shapes: dict[str, Any]
    strides: dict[str, Any]
    fast_accumulation: bool

    def __init__(
        self,
        formula: str = "",
        sizes: Mapping[str, int | Range | str] | None = None,
        dtype: object = None,
        out_dtype: object = None,
        dtypes: Mapping[str, object] | None = None,
        shapes: Mapping[str, Sequence[int | Range | str]] | None = None,
        strides: Mapping[str, Sequence[int | str]] | None = None,
        fast_accumulation: bool = False,
        **others: Any,
    ) -> None:
        for key in others.keys() - {"kind"}:
            if isinstance(formula, str) and re.search(rf"\b{re.escape(key)}\b", formula):
                raise InputError(f'give {key} among the sizes: sizes={{"{key}": ...}}')
            raise unknown_name("Compute argument", key, _ARGUMENTS)
        parsed = parse_formula(formula)
        names = [parsed.out.tensor, *dict.fromkeys(read.tensor for read in reads(parsed.value))]
        typed = _table("dtypes", dtypes, lambda name, given: _type(f"the type of {name}", given), names)
        out_dtype = typed.pop(names[0], None) if out_dtype is None else out_dtype
        if names[0] in typed:
            raise InputError(f"the type of {names[0]} is given twice, in dtypes and as out_dtype")
        if len(names) == 1:
            raise parsed.error(parsed.value, "this reads no tensor")
        if dtype is None and (untyped := [name for name in names[1:] if name not in typed]):
            raise InputError(f'Compute needs dtype, such as "bf16", for {", ".join(untyped)}')
        own, shaped = _table("sizes", sizes, _size), _table("shapes", shapes, _listed, names)
        strided = _table("strides", strides, _listed, names)
        _complete_sizes(parsed, own, shaped, strided)
        super().__init__(  # type: ignore[call-arg]
            formula=parsed.text,
            own_sizes=own,
            dtype=typed[names[1]] if dtype is None else _type("dtype", dtype),
            out_dtype="" if out_dtype is None else _type("out_dtype", out_dtype, (*OUTPUT_TYPES, "tf32")),
            dtypes=typed,
            shapes=shaped,
            strides=strided,
            fast_accumulation=fast_accumulation,
        )
        object.__setattr__(self, "out_dtype", self._contract().out.dtype)
        self._check_sizes()

    def _contract(self) -> Contraction:
        formula, named, ranging = parse_formula(self.formula), self.sizes, set(self.ranges)
        _check_names(formula, self.own_sizes)
        for name, size in self.own_sizes.items():
            if isinstance(size, str):
                named[name] = _term(f"the size {name}", size, named)
                ranging |= {name} if ranging & set(re.findall(r"\w+", size)) else set()
                if not 1 <= named[name].lo <= named[name].hi <= MAX_SIZE:
                    raise InputError(
                        f"{name} = {size} must be from 1 to {MAX_SIZE:,}, but reaches {named[name].lo:,}"
                    )
        extents = {axis: named[axis] for axis in axes_of(formula.out, formula.value)}
        uses: dict[str, list[Read]] = {}
        for read in (*reads(formula.value), formula.out):
            uses.setdefault(read.tensor, []).append(read)
        dtype = {"tf32": "f32", "": self.dtype if self.dtype in ("f16", "f32") else "bf16"}
        types = dict.fromkeys(uses, self.dtype) | self.dtypes
        out_dtype = self.out_dtype or ("tf32" if self.dtype == "tf32" else "")
        types[formula.out.tensor] = dtype.get(out_dtype, out_dtype)
        arrays = {name: self._array(formula, uses[name], types[name], named) for name in uses}
        _check_readable(self.sizes, [array for name, array in arrays.items() if name != formula.out.tensor])
        found = contract(formula, extents, arrays, self.fast_accumulation, ranging=ranging)
        if not self.out_dtype and not fractional(found):
            return replace(found, arrays=arrays | {found.out.name: replace(found.out, dtype="i32")})
        return found

    def _array(
        self, formula: Assignment, uses: list[Read], dtype: str, named: Mapping[str, Expr]
    ) -> NamedArray:
        name, rank = uses[0].tensor, len(self.shapes.get(uses[0].tensor, uses[0].subscripts))
        for read in uses:
            if len(read.subscripts) != rank:
                raise formula.error(
                    read, f"{name} has {rank} axes, and here {len(read.subscripts)} subscripts"
                )

        def terms(what: str, given: Mapping[str, Any]) -> list[Expr] | None:
            return (
                [_term(f"the {what} of {name}", each, named) for each in given[name]]
                if name in given
                else None
            )

        shape = terms("shape", self.shapes) or implied_shape(formula, uses, named)
        if uses[0] is formula.out and any(
            a is not named[b] for a, b in zip(shape, axes_of(uses[0]), strict=True)
        ):
            raise InputError(f"the shape of {name} is that of its axes; give other sizes, or strides")
        return declare(name, dtype, shape, terms("strides", self.strides))

    @property
    def arguments(self) -> dict[str, Any]:
        return {key: getattr(self, "own_sizes" if key == "sizes" else key) for key in _ARGUMENTS}

    def to_dict(self) -> dict[str, Any]:
        sizes = {
            name: dict(size) if isinstance(size, Range) else size for name, size in self.own_sizes.items()
        }
        lists = {
            key: {name: list(each) for name, each in getattr(self, key).items()}
            for key in ("shapes", "strides")
        }
        return {"kind": self.kind, **self.arguments, "sizes": sizes, **lists}

    def at(self, sizes: Mapping[str, int | Range]) -> Self:
        return self.replace(sizes={**self.own_sizes, **sizes})

    @property
    def given_sizes(self) -> Mapping[str, int | Range]:
        return {name: size for name, size in self.own_sizes.items() if not isinstance(size, str)}

    @property
    def own_names(self) -> tuple[str, ...]:
        return (*self.given_sizes, *(f"box.{axis}" for axis in self.contraction.extents))

    @property
    def parameters(self) -> tuple[str, ...]:
        found = parts(self.contraction.formula.value)
        return tuple(
            dict.fromkeys(
                p.tensor if isinstance(p, Read) else p.name for p in found if isinstance(p, Read | Argument)
            )
        )

    def __hash__(self) -> int:
        return hash((self.formula, self.dtype, frozenset(self.own_sizes.items())))

    def __repr__(self) -> str:
        given = (f"{key}={value!r}" for key, value in self.arguments.items() if value and key != "formula")
        return f"Compute({', '.join((repr(self.formula), *given))})"

    def __str__(self) -> str:
        return f"{self.formula} ({', '.join(f'{name}={size}' for name, size in self.given_sizes.items())}) {self.dtype}"


def einsum(
    subscripts: str, sizes: Mapping[str, int | Range] | None = None, dtype: object = None, **options: Any
) -> Compute:
    """`einsum("bhqd,bhkd->bhqk", ...)` is a `Compute` of tensors `a` and `b`, and takes its arguments."""
    found = re.fullmatch(r"([A-Za-z]+),([A-Za-z]+)(?:->([A-Za-z]+))?", "".join(str(subscripts).split()))
    if not isinstance(subscripts, str) or found is None:
        raise InputError(
            f'einsum takes two operands with a letter for each axis, as in "mk,kn->mn"; not {subscripts!r:.60}'
        )
    a, b, out = found.groups()
    out = out or "".join(sorted(letter for letter in a + b if (a + b).count(letter) == 1))
    if not out or set(out) - set(a + b):
        raise InputError(f"the result of {subscripts!r:.60} needs axes, and only those of its operands")
    return Compute(
        f"out[{','.join(out)}] = sum(a[{','.join(a)}] * b[{','.join(b)}])", sizes, dtype, **options
    )


def _table(
    what: str, given: Any, read: Callable[[str, Any], Any], names: Sequence[str] = ()
) -> dict[str, Any]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or len(given) > _MAX_ENTRIES:
        raise InputError(f"{what} takes a dict of at most {_MAX_ENTRIES} names, not {given!r:.60}")
    for name in given:
        if names and name not in names:
            raise unknown_name(f"tensor in {what}", name, names)
        if (
            not isinstance(name, str)
            or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)
            or keyword.iskeyword(name)
        ):
            raise InputError(f"{name!r:.60} cannot be a name in {what}")
    return {name: read(name, value) for name, value in given.items()}


def _type(what: str, given: object, allowed: Sequence[str] = INPUT_TYPES) -> str:
    if (dtype := canonical_dtype(given)) not in allowed:
        hint = "; write an MX format's elements and its e8m0 scales as two tensors" * dtype.startswith("mx")
        raise InputError(f"{what} must be one of {', '.join(allowed)}, not {dtype}{hint}")
    return dtype


def _size(name: str, given: Any) -> int | Range | str:
    if not isinstance(given, str):
        return read_size(name, given)
    if ends := read_ends(given):
        return Range(*ends)
    return read_size(name, int(given)) if re.fullmatch(r"\s*\d{1,20}\s*", given) else given.strip()


def _listed(name: str, given: Any) -> tuple[int | Range | str, ...]:
    if not isinstance(given, list | tuple) or not 1 <= len(given) <= MAX_AXES:
        raise InputError(
            f"the shape or strides of {name} are a tuple of up to {MAX_AXES} sizes, not {given!r:.60}"
        )
    what = f"an extent or a stride of {name}"
    return tuple(
        _size(what, each)
        if isinstance(each, str | Range | dict)
        else read_whole_number(what, each, MAX_ELEMENTS)
        for each in given
    )


def _term(what: str, given: int | Range | str, named: Mapping[str, Expr]) -> Expr:
    try:
        if isinstance(given, Range):
            raise InputError("name the range among the sizes, and give that name here")
        return parse(given, named, "int").expr if isinstance(given, str) else lift(given)
    except InputError as error:
        raise InputError(f"{what}: {error}") from None


def _complete_sizes(
    formula: Assignment, sizes: dict[str, Any], shapes: dict[str, Any], strides: Mapping[str, Any]
) -> None:
    """A shape tells the size of an axis that is a whole subscript. A range in a shape becomes a named size."""
    every, given = reads(formula.out, formula.value), set(sizes)
    for read in (read for read in every if len(shapes.get(read.tensor, ())) == len(read.subscripts)):
        shape = list(shapes[read.tensor])
        for number, at in enumerate(read.subscripts):
            if at.axis and sizes.setdefault(at.axis, shape[number]) == shape[number]:
                shape[number] = at.axis if isinstance(shape[number], Range) else shape[number]
            elif at.axis and at.axis not in given and at.axis != shape[number]:
                both = f"{sizes[at.axis]} and {shape[number]}"
                raise formula.error(read, f"the shapes give {at.axis} two sizes, {both}; choose one in sizes")
        shapes[read.tensor] = tuple(shape)
    for read in every:
        for axis in axes_of(read):
            if axis not in sizes:
                raise formula.error(read, f'the axis {axis} has no size; add it to sizes={{"{axis}": ...}}')
    texts = [each for each in sizes.values() if isinstance(each, str)]
    texts += [
        each for listed in (*shapes.values(), *strides.values()) for each in listed if isinstance(each, str)
    ]
    used = {*axes_of(*every), *re.findall(r"\w+", " ".join(texts))}
    for name in sizes.keys() - used:
        raise InputError(
            f"sizes has {name}, which is not an axis of the formula; its axes are {', '.join(axes_of(*every))}"
        )


def _check_names(formula: Assignment, sizes: Mapping[str, Any]) -> None:
    tensors = {read.tensor for read in reads(formula.out, formula.value)}
    for part in parts(formula.value):
        if isinstance(part, Read) and part.tensor == formula.out.tensor:
            raise formula.error(part, "a kernel does not work in place; give the result another name")
        if isinstance(part, Argument) and (part.name in tensors or part.name in sizes):
            what = (
                "a tensor, so it needs subscripts"
                if part.name in tensors
                else "an axis, and cannot be a value"
            )
            raise formula.error(part, f"{part.name} is {what}")
        name = part.tensor if isinstance(part, Read) else part.name if isinstance(part, Argument) else ""
        if name in ("out", "stream", "sample", "detect_races", "self"):
            raise formula.error(part, f"a call of a kernel has {name}= for something else; use another name")


def _check_readable(sizes: Mapping[str, Expr], inputs: Sequence[NamedArray]) -> None:
    """A call reads each size that ranges from an extent that grows with it."""
    known: dict[str, int] = {}
    for extent in [extent for array in inputs for extent in array.shape] * len(sizes):
        if len(unknown := [size for size in variables(extent).values() if size.name not in known]) == 1:
            name, first = unknown[0].name, unknown[0].domain[:257]
            lengths = [evaluate(extent, {**known, name: value}) for value in first]
            known |= {name: first[0]} if lengths == sorted(set(lengths)) else {}
    for name in (name for name, size in sizes.items() if not size.is_const and name not in known):
        raise InputError(
            f"no input's shape tells {name}, so a call could not know it; "
            f'name it in a shape, as in shapes={{"x": ("{name} + 2", 64)}}'
        )
