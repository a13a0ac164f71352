"""The values that an operation's arguments take, checked as they are given."""

from __future__ import annotations

import operator
import re
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo

from tileproof.constraints.errors import InputError, unknown_name
from tileproof.targets.dtypes import canonical_dtype

MAX_SIZE = 2**31 - 1
MAX_ELEMENTS = 2**40
MAX_MULTIPLY_ADDS = 2**52
_RANGE = r"\s*(-?\d{1,18})\s*\.\.\s*(\d{1,18})\s*(?:/\s*(\d{1,18})\s*)?"


class Record(BaseModel):
    """A frozen record whose every complaint is an `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, *in_order: Any, **given: Any) -> None:
        kind = type(self)
        names = [name for name in kind.model_fields if name != "kind"]
        if len(in_order) > len(names) or given.keys() & names[: len(in_order)]:
            raise InputError(f"{kind.__name__} takes {', '.join(names)}, each once")
        given |= zip(names, in_order, strict=False)
        for name in given.keys() - kind.model_fields.keys():
            raise unknown_name(f"{kind.__name__} argument", name, kind.model_fields)
        try:
            super().__init__(**given)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first.get("ctx", {}).get("error")
            if isinstance(cause, InputError):
                raise cause from None
            name = str(first["loc"][0])
            if first["type"] == "missing":
                raise InputError(f"{kind.__name__} needs {name}") from None
            raise InputError(f"{name}={first['input']!r}: {first['msg']}") from None


def read_whole_number(name: str | None, value: Any, most: int = MAX_SIZE, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if not least <= number <= most:
        shown = f"{number:,}" if number.bit_length() < 128 else "a number this large"
        raise InputError(f"{name} must be from {least} to {most:,}, not {shown}")
    return number


Whole: TypeAlias = Annotated[
    int, BeforeValidator(lambda value, info: read_whole_number(info.field_name, value))
]


class Range(Record):
    """Every size from `lo` to `hi`, both included, that is a multiple of `multiple_of`."""

    lo: Whole
    hi: Whole
    multiple_of: Whole = 1

    def __init__(self, lo: int, hi: int, multiple_of: int = 1) -> None:
        super().__init__(lo=lo, hi=hi, multiple_of=multiple_of)
        if self.hi // self.multiple_of * self.multiple_of < self.lo:
            raise InputError(f"the range {self} is empty")

    def __str__(self) -> str:
        return f"{self.lo}..{self.hi}" + (f"/{self.multiple_of}" if self.multiple_of > 1 else "")


def read_ends(text: object) -> tuple[int, int, int] | None:
    """The ends and the step of a range that is written as "128..4096" or "128..4096/128"."""
    if not isinstance(text, str) or not (found := re.fullmatch(_RANGE, text)):
        return None
    lo, hi, step = map(int, found.groups("1"))
    return lo, hi, read_whole_number("multiple_of", step)


def read_size(name: str | None, value: Any) -> int | Range:
    if isinstance(value, dict):
        if not {"lo", "hi"} <= value.keys() <= Range.model_fields.keys():
            raise InputError(f"the range of {name} takes lo, hi and optionally multiple_of")
        return Range(**value)
    return value if isinstance(value, Range) else read_whole_number(name, value)


def one_of(*allowed: str, spelling: Any = lambda value: str(value).strip().lower()) -> BeforeValidator:
    def read(value: Any, info: ValidationInfo) -> str:
        name = str(spelling(value))
        if name not in allowed:
            raise InputError(f"{info.field_name} must be one of {', '.join(allowed)}, not {value!r}")
        return name

    return BeforeValidator(read)


def types(*allowed: str) -> BeforeValidator:
    return one_of(*allowed, spelling=canonical_dtype)


Size: TypeAlias = Annotated[
    int | Range, BeforeValidator(lambda value, info: read_size(info.field_name, value))
]
