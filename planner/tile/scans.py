"""Scans and searches over the lanes of a warp."""

from tileproof.constraints.expr import Expr, lift, select
from tileproof.planner.ir.builder import Builder
from tileproof.planner.ir.values import Function, Value, apply, choose, shuffle_idx, shuffle_up

_DISTANCES = (1, 2, 4, 8, 16)


def running(k: Builder, function: Function, value: Value) -> Value:
    """The sum, or the like, of `value` over this lane and those before it."""
    held = k.registers("running", value.dtype, 2)
    held[0] = value
    for distance in _DISTANCES:
        held[1] = shuffle_up(held[0], distance)
        held[0] = choose(k.lane >= distance, apply(function, held[0], held[1]), held[0])
    return held[0]


def last_lane_within(k: Builder, rising: Value, bound: Expr) -> Expr:
    """By bisection, the last lane whose `rising` is at most this lane's `bound`; or lane 0."""
    lane = lift(0)
    for distance in _DISTANCES[::-1]:
        further = k.index(shuffle_idx(rising, lane + distance), "further") <= bound
        lane = k.let("lane", lane + select(further, distance, 0))
    return lane
