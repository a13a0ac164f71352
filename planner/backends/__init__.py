"""Lowerings: each gives the model of what its code generator can do, and the kernel for a plan."""

from __future__ import annotations

import importlib
import re
from functools import lru_cache

from tileproof.constraints.errors import InputError, unknown_name
from tileproof.constraints.formulation import Formulation
from tileproof.planner.backends.base import Kernel, Lowering
from tileproof.planner.backends.planned import Planned, Table
from tileproof.planner.operations import Operation
from tileproof.targets import get_target
from tileproof.targets.target import Target

# Each name's module has LOWERINGS, a dict with that name. Modules load on first use.
_MODULES = {
    "cuda": "cuda",
    "hardware": "hardware",
    "iree": "iree",
    "iree-3.14": "iree",
    "iree-3.7": "iree",
    "model": "declared",
    "triton": "triton",
}


def get_lowering(name: str | None, target: Target, op: Operation | None = None) -> Lowering:
    """The named lowering, or the default of the target's vendor, unless the operation has its own."""
    if op is not None and op.own_lowering:
        if name not in (None, "hardware", op.own_lowering):
            raise InputError(f"{op} states its own rules, so it takes no lowering={name!r}")
        name = op.own_lowering
    if name is None:
        name = "cuda" if target.vendor == "nvidia" else "iree"
    key = "-".join(str(name).lower().split()).removesuffix(".0")
    if re.fullmatch(r"triton([-_=\d].*)?", key):  # which depends on what is installed, and on its settings
        found: Lowering = importlib.import_module(f"{__name__}.triton").find(str(name))
        return found
    if key not in _MODULES:
        raise unknown_name("lowering", name, _MODULES)
    lowering: Lowering = importlib.import_module(f"{__name__}.{_MODULES[key]}").LOWERINGS[key]
    return lowering


def get_model(op: Operation, target: Target, lowering: str | None = None) -> Formulation:
    return _model(op, target, get_lowering(lowering, target, op))


@lru_cache(maxsize=16)
def _model(op: Operation, target: Target, lowering: Lowering) -> Formulation:
    return lowering.model(op, target)


def lower(plan: Planned | Table[Planned], target: Target | str | None = None) -> Kernel:
    """The kernel for a plan or a table. `target` picks one of several targets; the default is the first."""
    if isinstance(plan, Table):
        from tileproof.planner.backends.table import TableKernel

        plan.require_legal()
        return TableKernel(plan, target)
    chosen = plan.target
    if target is not None:
        name = get_target(target).name
        by_name = {item.name: item for item in plan.targets}
        if name not in by_name:
            raise unknown_name("target of this plan", name, by_name)
        chosen = by_name[name]
    fields = get_model(plan.op, chosen, plan.lowering).fields
    if missing := [name for name in fields if name not in plan.schedule]:
        raise InputError(f"the plan's schedule has no {', '.join(missing)}")
    return get_lowering(plan.lowering, chosen).lower(plan, chosen)
