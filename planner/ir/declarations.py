"""The half of the builder that declares a launch, its arguments and its shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, overload

from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import (
    Expr,
    integer,
    lift,
    variables,
    walk,
)
from tileproof.planner.ir.bodies import Bodies, identifier
from tileproof.planner.ir.memory import (
    MBARRIER_BYTES,
    MBarriers,
    Registers,
    Ring,
    SharedBuffer,
    Tensor,
    TensorMap,
)
from tileproof.planner.ir.program import BLOCK_AXES, THREAD_AXES, WARP, Program
from tileproof.planner.ir.values import Scalar, Value
from tileproof.planner.ir.wellformed import check_shape
from tileproof.targets.dtypes import bits, canonical_dtype

Shape: TypeAlias = "Expr | int | Sequence[Expr | int]"


def _axes(shape: Shape) -> tuple[Expr, ...]:
    return tuple(map(lift, shape)) if isinstance(shape, Sequence) else (lift(shape),)


def _strides(name: str, shape: tuple[Expr, ...], given: Shape | None) -> tuple[Expr, ...]:
    if not shape:
        raise InputError(f"{name} needs at least one axis")
    if given is None:
        return tuple(math.prod(shape[axis + 1 :], start=lift(1)) for axis in range(len(shape)))
    strides = _axes(given)
    if len(strides) != len(shape) or strides[-1] is not lift(1):
        raise InputError(f"{name} needs one stride for each of its {len(shape)} axes, the last being 1")
    return strides


def tensor(
    name: str,
    dtype: str,
    shape: Shape,
    strides: Shape | None = None,
    role: Literal["input", "output", "workspace"] = "input",
    values: Sequence[Expr | int] | None = None,
    **options: Any,
) -> Tensor:
    """A global tensor, packed unless `strides` says otherwise. `options` are `Tensor`'s other fields."""
    axes = _axes(shape)
    if values is not None:
        if len(ends := _axes(values)) != 2:
            raise InputError(f"the values of {name} are a pair, the least and the greatest")
        options["values"] = ends
    return Tensor(
        identifier(name), canonical_dtype(dtype), axes, _strides(name, axes, strides), role, **options
    )


class Declarations:
    _reuses_names = True
    """A closed block's names are free again, as in C. That keeps generated source plain, and its proofs small."""

    def __init__(
        self,
        name: str,
        grid: Shape,
        block: int | Sequence[int],
        *,
        cluster: int = 1,
        registers: int | None = None,
        dependent_launch: bool = False,
    ) -> None:
        self._name = identifier(name)
        threads = [int(extent) for extent in _axes(block)]
        check_shape(_axes(grid), threads, cluster)
        grid_x, grid_y, grid_z = (*_axes(grid), lift(1), lift(1))[:3]
        x, y, z = (*threads, 1, 1)[:3]
        self._grid, self._block = (grid_x, grid_y, grid_z), (x, y, z)
        self._cluster, self._registers, self._dependent_launch = cluster, registers, dependent_launch
        self._tensors: list[Tensor] = []
        self._maps: list[TensorMap] = []
        self._shared: list[SharedBuffer] = []
        self._rings: list[Ring] = []
        self._mbarriers: list[MBarriers] = []
        self._shared_end = 0
        self._scalars: list[str] = []
        self._sizes = list(variables(*self._grid).values())
        self._extents: list[Sequence[Expr]] = [self._grid]
        self._zeroed: list[Tensor] = []
        self._ranges: dict[Registers, tuple[int, int]] = {}
        """Of what was read from tensors that declare their values."""
        self._bodies = Bodies((*THREAD_AXES, *BLOCK_AXES, *variables(*self._grid)), self._reuses_names)

        def index(axis: str, extent: int) -> Expr:
            return lift(0) if extent == 1 else integer(axis, 0, extent - 1)

        self.thread_x, self.thread_y, self.thread_z = map(index, THREAD_AXES, self._block)
        self.block_x, self.block_y, self.block_z = map(index, BLOCK_AXES, (axis.hi for axis in self._grid))
        self.thread = self.thread_x + self.thread_y * x + self.thread_z * (x * y)
        self.warp, self.lane = self.thread // WARP, self.thread % WARP
        self.cluster_rank = self.block_x % cluster

    def use(self, declared: Tensor) -> Tensor:
        """Gives this program a tensor that was declared with `tensor`, as several programs may share."""
        if declared not in self._tensors:
            is_size = any(declared.name in variables(*item) for item in self._extents)
            if not is_size or any(item.name == declared.name for item in self._tensors):
                self._claim(declared.name)
            self._extents.append(
                (*declared.shape, *declared.strides, *declared.given[0], *(declared.values or ()))
            )
            self._bodies.kernel_names.update(variables(*self._extents[-1]))
            self._tensors.append(declared)
        return declared

    def input(
        self, name: str, dtype: str, shape: Shape, strides: Shape | None = None, **options: Any
    ) -> Tensor:
        return self.use(tensor(name, dtype, shape, strides, "input", **options))

    def output(
        self,
        name: str,
        dtype: str,
        shape: Shape,
        strides: Shape | None = None,
        *,
        zeroed: bool = False,
        **options: Any,
    ) -> Tensor:
        """If `zeroed`, a launch before this one fills it with zeros, as a sum by atomics needs."""
        declared = self.use(tensor(name, dtype, shape, strides, "output", **options))
        self._zeroed += [declared] * zeroed
        return declared

    @overload
    def scalar(self, name: str) -> Value: ...
    @overload
    def scalar(self, name: Expr) -> Expr: ...
    def scalar(self, name: str | Expr) -> Value | Expr:
        """A number that the call gives: an f32 for a name, and an integer for a `size`."""
        if isinstance(name, str):
            self._scalars.append(self._claim(name))
            return Scalar("f32", name)
        if not isinstance(name, Expr) or name.op != "var":
            raise InputError(f"a scalar is a name or a size(), not {name}")
        self._bodies.kernel_names.add(identifier(name.name))
        self._scalars += [name.name] * (name.name not in self._scalars)
        self._sizes.append(name)
        return name

    def tensor_map(
        self, source: Tensor, box: Sequence[int], swizzle: int = 0, steps: Sequence[int] = ()
    ) -> TensorMap:
        name = self._claim(self._bodies.fresh(f"{self.use(source).name}_map"))
        self._maps.append(TensorMap(name, source, tuple(box), swizzle, tuple(steps)))
        return self._maps[-1]

    def shared(
        self,
        name: str,
        dtype: str,
        shape: Shape,
        strides: Shape | None = None,
        *,
        offset: int | None = None,
        align: int = 16,
    ) -> SharedBuffer:
        """Placed after the last buffer, unless `offset` is given; buffers may be made to overlap."""
        axes = _axes(shape)
        if align < 1 or variables(*axes, *_strides(name, axes, strides)) or bits(canonical_dtype(dtype)) < 8:
            raise InputError(
                f"{name} needs a constant shape, a positive alignment, and elements of whole bytes"
            )
        start = self._place(offset, align)
        buffer = SharedBuffer(
            self._claim(name), canonical_dtype(dtype), axes, _strides(name, axes, strides), start
        )
        self._shared_end = max(self._shared_end, start + int(buffer.nbytes))
        self._shared.append(buffer)
        return buffer

    def ring(
        self,
        name: str,
        buffers: Sequence[SharedBuffer],
        *,
        producer_threads: int = 1,
        consumer_warps: int,
        cluster_wide: bool = False,
        offset: int | None = None,
    ) -> Ring:
        """A ring over `buffers`, whose first axis is the slot. `consumer_warps` counts one block's."""
        if not buffers:
            raise InputError(f"the ring {name} needs a buffer, whose first axis is the slot")
        releases = consumer_warps * (self._cluster if cluster_wide else 1)
        start, stages = self._place(offset, MBARRIER_BYTES), int(buffers[0].shape[0])
        ring = Ring(
            self._claim(name), stages, tuple(buffers), start, producer_threads, releases, cluster_wide
        )
        self._shared_end = max(self._shared_end, start + ring.nbytes)
        self._rings.append(ring)
        return ring

    def mbarriers(self, name: str, count: int, arrivals: int, offset: int | None = None) -> MBarriers:
        start = self._place(offset, MBARRIER_BYTES)
        self._shared_end = max(self._shared_end, start + count * MBARRIER_BYTES)
        self._mbarriers.append(MBarriers(self._claim(name), start, count, arrivals))
        return self._mbarriers[-1]

    def program(self) -> Program:
        extents = [extent for item in self._extents[1:] for extent in item]
        return Program(
            self._name,
            self._grid,
            self._block,
            tuple(self._tensors),
            tuple(node for node in walk(*extents, *self._sizes) if node.op == "var"),
            tuple(self._maps),
            tuple(self._shared),
            tuple(self._rings),
            tuple(self._mbarriers),
            self._bodies.statements,
            self._cluster,
            self._registers,
            self._dependent_launch,
            tuple(self._scalars),
        )

    def _place(self, offset: int | None, align: int) -> int:
        return -(-self._shared_end // align) * align if offset is None else offset

    def _claim(self, name: str) -> str:
        if identifier(name) in self._bodies:
            raise InputError(f"the name {name!r} is already taken in kernel {self._name}")
        self._bodies.kernel_names.add(name)
        return name
