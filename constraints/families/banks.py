"""Bank conflicts in shared memory, from the layout of a tile and that of the lanes which access it."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tileproof.constraints.evaluate import Evaluator
from tileproof.constraints.expr import Expr, lift, select
from tileproof.constraints.layout import Digit, Layout
from tileproof.constraints.rule import Rule

BANK_BYTES = 4
_WIDE = 1024  # the side of a tile that is larger than any one access


def busiest_bank(addresses: ArrayLike, nbytes: int, banks: int) -> tuple[int, NDArray[np.intp]]:
    """The most turns that an access takes, and the lanes that meet in the bank which takes them.

    Each lane moves `nbytes` from its byte address, unless that is negative. As many lanes are served at once
    as fill the banks, and those that ask for the same word share a turn.
    """
    together, given = max(banks * BANK_BYTES // max(nbytes, BANK_BYTES), 1), np.asarray(addresses, np.int64)
    words = np.append(given // BANK_BYTES, np.full(-len(given) % together, -1)).reshape(-1, together)
    ordered = np.sort(words, axis=1)
    distinct = (ordered >= 0) & (np.diff(ordered, axis=1, prepend=-1) != 0)
    turns = np.bincount(np.nonzero(distinct)[0] * banks + ordered[distinct] % banks, minlength=1)
    group, bank = divmod(int(turns.argmax()), banks)
    meeting = np.flatnonzero((words[group] >= 0) & (words[group] % banks == bank))
    return int(turns.max()), group * together + meeting


@lru_cache(maxsize=4096)
def conflict_ways(tile: Layout, pitch: int, bits: int, lanes: Layout, nbytes: int, banks: int) -> int:
    """How many turns one access takes, in which each of `lanes` moves `nbytes` from its first element.

    The rows of `tile`'s panels are `pitch` bytes apart.
    """
    places = (tile.locate(*lanes(lane, 0)) for lane in range(lanes.lanes))
    return busiest_bank([row * pitch + position * bits // 8 for row, position in places], nbytes, banks)[0]


@lru_cache(maxsize=256)
def ways_by_pitch(pitch: Expr, bits: int, lanes: Layout, nbytes: int, banks: int) -> Expr:
    """The same for plain rows, whose pitch the solver chooses. Accesses narrow to stay aligned."""
    line, plain = banks * BANK_BYTES, Layout((Digit(_WIDE, row=1),), (Digit(_WIDE, col=1),))
    rests: dict[int, list[int]] = {}
    for rest in range(0, line, BANK_BYTES):
        ways = conflict_ways(plain, _WIDE * line + rest, bits, lanes, math.gcd(nbytes, rest), banks)
        rests.setdefault(ways, []).append(rest)
    usual, *others = sorted(rests, key=lambda ways: -len(rests[ways]))
    return by_case([((pitch % line).is_in(rests[ways]), ways) for ways in others], usual)


def by_case(cases: Sequence[tuple[Expr, Expr | int]], otherwise: Expr | int) -> Expr:
    found = lift(otherwise)
    for condition, value in reversed(cases):
        found = select(condition, value, found)
    return found


def no_bank_conflicts(
    name: str, label: str, ways: Expr, cause: Callable[[Evaluator], str], most: Expr | int = 1
) -> Rule:
    return Rule(
        f"no_bank_conflicts_{name}",
        "preference",
        f"The shared tile of {label} is swizzled or padded so that its accesses avoid bank conflicts.",
        ways <= most,
        detail=lambda value: f"{value(ways)}-way bank conflict: {cause(value)}",
    )
