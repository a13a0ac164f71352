"""Charges a proof's own work to its budget, beside the solver's.

The code that can run long calls `spend` with an estimate, before the work where that is one large step.
Estimates are counted and not timed, so a busy machine gives the same answer as an idle one.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from tileproof.constraints.outcome import Budget

_LEAST_CHARGE = 500  # microseconds; the budget reads the clocks, which takes longer than the smallest steps


@dataclass(slots=True)
class _Meter:
    budget: Budget
    owed: float = _LEAST_CHARGE  # so that the first step finds a budget that is already spent


_meter: ContextVar[_Meter | None] = ContextVar("meter", default=None)


class Spent(Exception):
    """The whole budget is gone. Unlike `Undecided`, which gives up one question, it ends the proof."""


@contextmanager
def metered(budget: Budget) -> Iterator[None]:
    token = _meter.set(_Meter(budget))
    try:
        yield
    finally:
        _meter.reset(token)


def spend(microseconds: float) -> None:
    if (meter := _meter.get()) is not None:
        meter.owed += microseconds
        if meter.owed >= _LEAST_CHARGE:
            meter.budget.spend(meter.owed * 1e-6)
            if meter.budget.exhausted:
                meter.owed = _LEAST_CHARGE
                raise Spent
            meter.owed = 0
