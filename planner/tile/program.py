"""A tile program: a kernel put together from parts, each of which gives its rules, its cost and its IR.

A program is written once and run twice. Over the fields' variables it gives the model. Over a schedule's
values the same expressions fold to constants, and it gives the kernel.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tileproof.constraints.expr import FALSE, TRUE, Expr, Scalar, any_of, lift, maximum, select, total
from tileproof.constraints.families import binding, resources
from tileproof.constraints.formulation import Cost, Formulation
from tileproof.constraints.rule import Part, Rule
from tileproof.planner.ir.builder import Builder, tensor
from tileproof.planner.ir.memory import Tensor
from tileproof.planner.ir.program import WARP, Module, Program
from tileproof.planner.operations import Operation
from tileproof.planner.operations.base import last_offset
from tileproof.planner.tile.cost import Work, predict
from tileproof.planner.tile.fields import Fields, known, needs_feature
from tileproof.planner.tile.roles import Roles
from tileproof.targets.dtypes import itemsize
from tileproof.targets.target import Feature, Target

_FEATURES: dict[Feature, str] = {"tma": "TMA", "cp_async": "cp.async"}


@dataclass(eq=False)
class TilePart:
    """Creating a part adds it to the program `t`."""

    t: TileProgram

    def __post_init__(self) -> None:
        self.t.parts.append(self)

    @property
    def k(self) -> Builder:
        return self.t.k

    def rules(self) -> Iterable[Rule]:
        return ()

    @property
    def instruction_registers(self) -> Expr:
        """What must be in registers while one of its instructions runs."""
        return lift(1)

    def uses(self, feature: Feature) -> Expr:
        return FALSE

    def work(self) -> Work:
        """What it adds to the cost model's input."""
        return Work()


@dataclass(eq=False)
class GlobalTensor(TilePart):
    """Packed, unless `steps` gives its strides. A workspace is there only `when`."""

    name: str
    dtype: str
    shape: tuple[Expr, ...]
    role: Literal["input", "output", "workspace"] = "input"
    steps: tuple[Expr, ...] | None = None
    align: Expr | int = 16
    when: Expr = TRUE
    partial: bool = False
    arbitrary: bool = False
    values: tuple[Expr, Expr] | None = None
    view_of: tuple[tuple[Expr, ...], tuple[Expr, ...]] | None = None
    """The shape and strides of the caller's array, where they are others."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.size = itemsize(self.dtype)
        self.t.tensors.append(self)

    @property
    def nbytes(self) -> Expr:
        return select(self.when, math.prod(self.shape, start=lift(self.size)), 0)

    @property
    def strides(self) -> tuple[Expr, ...]:
        shape = self.shape
        return self.steps or tuple(math.prod(shape[at + 1 :], start=lift(1)) for at in range(len(shape)))

    @property
    def last_offset(self) -> Expr:
        last = last_offset(self.shape, self.steps) if self.steps else math.prod(self.shape, start=lift(1)) - 1
        return select(self.when, last, 0)

    def work(self) -> Work:
        return Work() if self.role == "workspace" else Work(dram_bytes=self.nbytes)

    @cached_property
    def ir(self) -> Tensor:
        options: dict[str, Any] = {"align": int(self.align), "index_bits": int(self.t.index_bits)}
        options |= {"view_of": self.view_of, "partial": self.partial, "arbitrary": self.arbitrary}
        return tensor(self.name, self.dtype, self.shape, self.strides, self.role, self.values, **options)


class TileProgram(ABC):
    """A subclass declares its fields and creates its parts in `__init__`, and writes its body in `emit`."""

    name: str
    roles: Roles
    index_bits: Expr
    grid: tuple[Expr, ...]
    """The scheduler sets it."""
    cluster = lift(1)
    """The blocks of a cluster that share their loads."""
    cluster_k = lift(1)
    """How many such sets a cluster has, which add their sums together."""

    def __init__(self, op: Operation, target: Target, schedule: Mapping[str, Scalar] | None) -> None:
        self.sizes, self.target, self.scalars, self.parameters = op.sizes, target, op.scalars, op.parameters
        self._taken = {*op.tensors, *op.scalars, *op.sizes}
        self.fields = Fields(schedule)
        self.parts: list[TilePart] = []
        self.tensors: list[GlobalTensor] = []
        self.shared = resources.SharedMap()
        self.implied: dict[str, tuple[str, ...]] = {}
        """Rules of the parts that cannot be broken here without breaking the rules named."""

    # What a kernel adds to its parts.

    @abstractmethod
    def emit(self) -> None:
        """Writes the main launch's body through `self.k`."""

    @abstractmethod
    def describe(self) -> str:
        """For the top of the source."""

    @abstractmethod
    def live_registers(self) -> tuple[Part, ...]:
        """What a consumer thread holds at once."""

    def rules(self) -> Iterable[Rule]:
        """Those that no single part knows."""
        return ()

    def pruning(self) -> Iterable[Rule]:
        return ()

    def derived(self) -> Mapping[str, Expr]:
        return {}

    def cases(self) -> Iterable[Expr]:
        return ()

    def launches(self, main: Program) -> Iterable[Program]:
        return (main,)

    @property
    def block(self) -> tuple[Expr, ...]:
        return (self.roles.warps * WARP,)

    def unique(self, name: str) -> str:
        """A name for a buffer that none of the user's has."""
        return self.unique(f"{name}_") if name in self._taken else name

    # The model.

    @property
    def threads(self) -> Expr:
        return math.prod(self.block, start=lift(1))

    @property
    def blocks_per_sm(self) -> Expr:
        roles = self.roles
        return resources.occupancy(self.target.limits, WARP, roles.warps, roles.registers, self.shared.end)

    def work(self) -> Work:
        spilled = maximum(
            total(part.amount for part in self.live_registers()) - self.roles.consumer_budget, 0
        )
        own = Work(
            warps=self.roles.tile_warps, hides_epilogue=self.roles.own_tiles, spilled_registers=spilled
        )
        return sum((part.work() for part in self.parts), own)

    def all_rules(self) -> tuple[Rule, ...]:
        """A rule that two parts give alike stands once."""
        found: dict[tuple[str, Expr], Rule] = {}
        for rule in self._each_rule():
            by = self.implied.get(rule.id)
            found.setdefault((rule.id, rule.holds), rule.implied(*by) if by else rule)
        return tuple(found.values())

    def _each_rule(self) -> Iterator[Rule]:
        yield self.shared.rule(self.target.limits)
        yield from self.roles.rules(
            self.target, maximum(*(part.instruction_registers for part in self.parts))
        )
        yield from self.rules()
        for part in self.parts:
            yield from part.rules()
        for feature, words in _FEATURES.items():
            yield needs_feature(self.target, feature, words, any_of(*(p.uses(feature) for p in self.parts)))
        yield binding.index_width(self.index_bits, maximum(*(item.last_offset for item in self.tensors)))
        live = self.live_registers()
        yield resources.no_spills(total(part.amount for part in live), self.roles.consumer_budget, live)

    def model(self) -> Formulation:
        return Formulation(
            sizes=self.sizes,
            fields=self.fields.all,
            resources={
                "shared_bytes": self.shared.end,
                "registers": self.roles.registers,
                "threads": self.threads,
                **dict(zip(("grid_x", "grid_y", "grid_z"), (*self.grid, lift(1), lift(1)), strict=False)),
                "blocks_per_sm": self.blocks_per_sm,
                "workspace_bytes": total(item.nbytes for item in self.tensors if item.role == "workspace"),
            },
            rules=self.all_rules(),
            build_cost=lambda: Cost(predict(self.work(), self.target)),
            regions=self.shared.regions,
            derived=self.derived(),
            cases=tuple(case for case in self.cases() if case is not FALSE),
            pruning=tuple(self.pruning()),
        )

    # The kernel.

    @cached_property
    def k(self) -> Builder:
        """The main launch."""
        k = Builder(
            self.name,
            self.grid,
            [int(extent) for extent in self.block],
            cluster=int(self.cluster * self.cluster_k),
            registers=int(self.roles.registers),
            dependent_launch=self.target.has("dependent_launch"),
        )
        return self._with_arguments(k)

    def helper(self, name: str, grid: Expr, threads: int) -> Builder:
        """A launch before or after the main one."""
        return self._with_arguments(
            Builder(name, grid, threads, dependent_launch=self.target.has("dependent_launch"))
        )

    def _with_arguments(self, k: Builder) -> Builder:
        """Every tensor, since those tell a launch the sizes that range."""
        for item in self._present():
            k.use(item)
        for name in self.scalars:
            k.scalar(name)
        return k

    def module(self) -> Module:
        self.emit()
        programs, order = tuple(self.launches(self.k.program())), self.parameters if self.scalars else ()
        return Module(programs, self._present(), self.target.arch, self.describe(), order)

    def _present(self) -> tuple[Tensor, ...]:
        order = ("input", "output", "workspace")
        present = (item.ir for item in self.tensors if known(item.when))
        return tuple(sorted(present, key=lambda item: order.index(item.role)))
