"""Errors that every layer raises."""

import difflib
from collections.abc import Iterable

_LONGEST_MESSAGE = 2000


class InputError(ValueError):
    """The input is malformed or past a stated limit. The message names the cause."""

    def __str__(self) -> str:
        """A message that quotes a huge value loses its middle."""
        text, half = super().__str__(), _LONGEST_MESSAGE // 2
        return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"


class CompileError(RuntimeError):
    """The compiler is missing, or it rejected the source. The message has its words."""


class Undecided(RuntimeError):
    """The solver spent its budget before it found an answer."""


_LISTED_NAMES = 40


def misspelt(given: object, known: Iterable[str]) -> str | None:
    """The name that `given` is likely a slip for. A different word that shares a few letters is none."""
    text = str(given).strip().lower()[:100]
    for name in difflib.get_close_matches(text, sorted(set(known)), n=10):
        is_close = difflib.SequenceMatcher(None, text, name).ratio() >= 0.7 and text[0] == name[0]
        if is_close or set(text) == set(name):
            return name
    return None


def unknown_name(what: str, given: object, known: Iterable[str]) -> InputError:
    """An error for a name that does not exist, with the one that was likely meant or else the choices."""
    names = sorted(set(known))
    more = f" and {len(names) - _LISTED_NAMES:,} more" if len(names) > _LISTED_NAMES else ""
    meant = misspelt(given, names)
    hint = f"did you mean {meant!r}?" if meant else f"choose from {', '.join(names[:_LISTED_NAMES])}{more}"
    return InputError(f"unknown {what} {repr(given)[:100]}; {hint}")
