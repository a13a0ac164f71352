"""The user's side of a problem: requirements, and the given values of a schedule, as rules of a model."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any, TypeAlias

from tileproof.constraints.errors import InputError, unknown_name
from tileproof.constraints.expr import FALSE, TRUE, Expr, Scalar, Sort, lift, possible_names
from tileproof.constraints.families.binding import UNBOUND
from tileproof.constraints.formula import Formula
from tileproof.constraints.formulation import Formulation
from tileproof.constraints.parse import MAX_BITS, Comparison, Parsed, parse
from tileproof.constraints.rule import Rule
from tileproof.constraints.text import to_text
from tileproof.targets.instruction import with_own_names

MAX_REQUIREMENTS = 256
MAX_CHARACTERS = 100_000  # in all, since a budget cannot interrupt reading or encoding them

# What a lowering without the field does, so that `split_k == 1` means the same under all of them.
_UNUSED = {"split_k": 1, "cluster_m": 1, "cluster_n": 1, "cluster_k": 1, "producer_warps": 0}


@dataclass(frozen=True)
class Named:
    """What `require` returns."""

    text: str
    name: str | None = None
    hard: bool = False


Condition: TypeAlias = str | Formula | Named | Expr
Where: TypeAlias = Condition | Iterable[Condition | Rule | Mapping[str, Any]] | Mapping[str, Any] | None


@dataclass(frozen=True, eq=False)
class Requirement(Rule):
    """A rule of the user's. Its id is its name, or else its text."""

    mentions: tuple[str, ...] = ()
    pin: tuple[str, Scalar] | None = None
    """The name and the value, where the rule only sets one to the other."""
    strays: tuple[tuple[str, str], ...] = ()
    """Each name that it compares with a word that the name never takes, and the word."""
    sides: Comparison | None = None
    """Where the rule is one comparison. A repair keeps the two sides as close as it can."""
    hard: bool = False
    """No repair relaxes it."""


def field(name: str) -> Formula:
    """A size, schedule field or resource, for requirements built in Python: `field("stages") >= 3`."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w.]*(\[\d\])?", name):
        raise InputError(f"field() takes a name such as 'tile_m', not {repr(name)[:100]}")
    return Formula(name)


def require(condition: Condition, name: str | None = None) -> Named:
    """A rule of your own, which no repair relaxes. Explanations call it by `name`."""
    if name is not None and (not isinstance(name, str) or not name.strip()):
        raise InputError(f"a requirement's name must be some text, not {repr(name)[:100]}")
    inner = condition.name if isinstance(condition, Named) else None
    return Named(_text(condition), name or inner, hard=True)


def vocabulary(model: Formulation) -> Mapping[str, Expr]:
    """Everything that the user may name. A preference's id is the condition that it is kept."""
    names = {name: lift(value) for name, value in _UNUSED.items()}
    for rule in model.rules:
        if rule.kind == "preference":
            names[rule.id] = names.get(rule.id, TRUE) & rule.holds
    return {**names, **model.names}


def is_plain_value(text: str) -> bool:
    """Whether text such as "tma" or "m,n,batch" can only be a value, and not an expression."""
    return re.fullmatch(r"[\w.-]+(\s*,\s*[\w.-]+)*", text.strip()) is not None


def read_expression(source: Condition | int, model: Formulation, sort: Sort | None = None) -> Expr:
    """An objective, a claim or a heuristic, over the model's variables."""
    text = str(source) if isinstance(source, int) else _text(source)
    return _parse(text, vocabulary(model), sort).expr


def read_requirements(where: Where, model: Formulation) -> tuple[Requirement, ...]:
    """`where` is a condition, a list of them, or a dict of name to condition or of field to value."""
    if where is None:
        return ()
    single = isinstance(where, str | bytes | Mapping) or not isinstance(where, Iterable)
    items: Any = [where] if single else where
    names = vocabulary(model)
    found: dict[str, Requirement] = {}
    characters = 0
    for count, rule in enumerate(rule for item in items for rule in _read_item(item, model, names)):
        if count >= MAX_REQUIREMENTS:
            raise InputError(f"there are too many requirements; the limit is {MAX_REQUIREMENTS}")
        if (characters := characters + len(rule.sentence)) > MAX_CHARACTERS:
            raise InputError(
                f"the requirements are too long; the limit is {MAX_CHARACTERS:,} characters in all"
            )
        if found.setdefault(rule.id, rule).holds is not rule.holds:
            raise InputError(f"two different requirements are both named {rule.id!r}")
        if rule.hard:
            found[rule.id] = rule
    return tuple(found.values())


def flatten(schedule: Mapping[str, Any], prefix: str = "", known: Collection[str] = ()) -> dict[str, Any]:
    """One entry per field: nested dicts get dotted names, and a value of None leaves its field open.

    Names are put in lower case, unless they are spelt otherwise among `known`.
    """
    spelt = {name.lower(): name for name in known} | {name: name for name in known}
    if prefix.count(".") > 4:
        raise InputError(f"the schedule is nested too deeply at {prefix[:100]}")
    flat: dict[str, Any] = {}
    for key, value in schedule.items():
        if not isinstance(key, str):
            raise InputError(f"a field's name must be text, not {repr(key)[:100]}")
        name = prefix + (spelt.get(key.strip()) or spelt.get(key.strip().lower(), key.strip().lower()))
        listed = isinstance(value, list | tuple)
        if isinstance(value, Mapping) and name not in ("grid", "grid_order"):
            flat.update(flatten(value, f"{name}."))
        elif name in ("grid", "grid_order") and (listed or isinstance(value, Mapping)):
            axes = dict(zip("xyz", value, strict=False)) if listed else value
            if len(value) > 3 or not set(axes) <= set("xyz"):
                raise InputError(f"{name} has one entry for each of the axes x, y and z")
            if name == "grid":
                flat.update({f"grid_{axis}": extent for axis, extent in axes.items()})
            else:
                flat[name] = ",".join(str(axes[axis]) for axis in sorted(axes))
        else:
            # Among a stage's bindings, None says that the axis takes no loop, which must not pass as open.
            flat[name] = UNBOUND if value is None and prefix.startswith("bindings.") else value
    return flat if prefix else {name: value for name, value in flat.items() if value is not None}


def read_value(name: str, value: Any, subject: Expr | None = None) -> Scalar:
    """A field's value in its usual spelling. `subject` is the field, where the model has it."""
    sort = None if subject is None else subject.sort
    if isinstance(value, str) and sort != "int":
        known = possible_names(subject) if subject is not None and sort == "name" else ()
        if value in known:
            return value
        if len(value) <= 100:
            text = with_own_names("".join(value.lower().split()))
            longer = [name for name in known if name.startswith(f"{text},")]
            return longer[0] if len(longer) == 1 else text  # the order "m,n" can only end in "batch"
    elif isinstance(value, bool) and sort == "int" and subject is not None and subject.hi > 1:
        pass  # only a switch is True or False
    elif sort != "name" and hasattr(value, "__index__"):
        number = int(operator.index(value))
        if abs(number) > 2**MAX_BITS:
            raise InputError(f"{name} passes the limit of 2^{MAX_BITS}")
        return number
    wanted = "a whole number"
    if subject is not None and sort == "name":
        wanted = f"a name such as {possible_names(subject)[0]!r}"
    raise InputError(f"{name} must be {wanted}, not {repr(value)[:100]}")


def pin(name: str, value: Any, subject: Expr | None) -> Requirement:
    """The requirement `name == value`. It cannot hold where the model has no such `subject`."""
    value = read_value(name, value, subject)
    text = f"{name} == {value!r}"
    if subject is None:
        return Requirement(text, "requirement", text, FALSE, mentions=(name,), pin=(name, value))
    sides = Comparison(subject, "==", lift(bool(value) if subject.sort == "bool" else value))
    holds = sides.left == sides.right
    strays = ((name, value),) if isinstance(value, str) and value not in possible_names(subject) else ()
    return Requirement(
        text, "requirement", text, holds, mentions=(name,), pin=(name, value), strays=strays, sides=sides
    )


def _parse(text: str, names: Mapping[str, Expr], sort: Sort | None) -> Parsed:
    values = {value for item in names.values() if item.sort == "name" for value in possible_names(item)}
    return parse(with_own_names(text, {*names, *values}), names, sort)


def _text(source: object) -> str:
    if isinstance(source, str):
        return source
    if isinstance(source, Formula | Named):
        return source.text
    if isinstance(source, Expr):
        return to_text(source)
    raise InputError(
        f"expected text such as 'stages >= 3', or an expression of field(...), not {repr(source)[:100]}"
    )


def _read_item(item: Any, model: Formulation, names: Mapping[str, Expr]) -> Iterator[Requirement]:
    if isinstance(item, Mapping):
        for key, value in item.items():
            yield from _read_entry(key, value, model, names)
    elif isinstance(item, Requirement):
        yield item
    else:
        text, name, hard = astuple(item if isinstance(item, Named) else Named(_text(item)))
        rule = _requirement(name, " ".join(text.split()), _parse(text, names, "bool"), model, names)
        yield replace(rule, hard=hard)


def _read_entry(key: str, value: Any, model: Formulation, names: Mapping[str, Expr]) -> Iterator[Requirement]:
    if isinstance(value, str):
        is_flag = value in names and key not in names and names[value].sort != "name" and names[value].hi <= 1
        is_condition = is_flag or not is_plain_value(value)
    else:
        is_condition = isinstance(value, Formula | Named | Expr)
    if is_condition:
        yield from _read_item(replace(require(value, key), hard=getattr(value, "hard", False)), model, names)
        return
    for name, given in flatten({key: value}, known=names).items():
        if name not in names:
            raise unknown_name("field", name, names)
        if isinstance(given, list | tuple | set | frozenset):
            options = [read_value(name, option, names[name]) for option in given]
            yield from _read_item(Formula(name).is_in(sorted(options)), model, names)
        else:
            yield pin(name, given, names[name])


def _requirement(
    name: str | None, text: str, parsed: Parsed, model: Formulation, names: Mapping[str, Expr]
) -> Requirement:
    sides = parsed.comparison
    rule = Requirement(
        name or text,
        "requirement",
        text,
        parsed.expr,
        mentions=parsed.mentions,
        strays=parsed.strays,
        sides=sides,
    )
    for preference in model.rules:
        if preference.id in parsed.mentions and preference.holds is parsed.expr:
            figures = {
                key: getattr(preference, key) for key in ("needed", "available", "unit", "parts", "detail")
            }
            return replace(rule, **figures)
    if sides is None:
        return rule
    subject, bound = (sides.right, sides.left) if sides.left.is_const else (sides.left, sides.right)
    if len(parsed.mentions) == 1 and bound.is_const:
        (mention,) = parsed.mentions
        if sides.symbol == "==" and names[mention] is subject:
            return replace(rule, pin=(mention, bound.payload))
        if mention in model.fields and names[mention] is subject:
            return rule  # a bound on a field is a choice, with no figure to report
    if sides.symbol in ("==", "!="):
        return rule
    low, high = (sides.left, sides.right) if "<" in sides.symbol else (sides.right, sides.left)
    if "=" not in sides.symbol:
        low, high = (low + 1, high) if low.is_const else (low, high - 1)
    # A tighter limit on what a built-in rule counts is broken down in the same way.
    like = next((other for other in model.rules if other.needed is low and not low.is_const), rule)
    rule = replace(rule, needed=low, available=high, unit=like.unit, parts=like.parts)
    return replace(rule, detail=lambda _: "the most that such a schedule has") if low.is_const else rule
