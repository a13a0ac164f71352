"""A planned Triton kernel: its source, its compiled resources, and a checked call on torch tensors."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from tileproof.constraints.errors import InputError
from tileproof.constraints.evaluate import Evaluator
from tileproof.constraints.expr import Scalar, variables
from tileproof.planner.backends.base import Compiled, Kernel
from tileproof.planner.backends.planned import Planned
from tileproof.planner.backends.triton.compiler import Request, StandIn, import_triton, specialise, usage
from tileproof.planner.backends.triton.dialect import type_name
from tileproof.planner.backends.triton.releases import installed_version
from tileproof.planner.backends.triton.source import kernel_source, load_module
from tileproof.planner.operations import Operation, TensorSpec
from tileproof.planner.operations.base import last_offset, size_behind
from tileproof.planner.operations.restated import Restated, restate
from tileproof.targets.target import Target

_TORCH_TYPES = {
    "float8e4nv": "float8_e4m3fn",
    "float8e5": "float8_e5m2",
    "float8e4b8": "float8_e4m3fnuz",
    "float8e5b16": "float8_e5m2fnuz",
}


def as_written(op: Operation) -> Restated:
    return restate(op, scaled=False, accumulates=False)


class TritonKernel(Kernel):
    def __init__(
        self,
        op: Operation,
        target: Target,
        schedule: Mapping[str, Scalar],
        plan: Planned | None = None,
    ) -> None:
        self.op, self.target, self.plan = op, target, plan
        restated = as_written(op)
        self._written, self._names = restated.product, restated.tensors
        self._source = kernel_source(self._written, target, schedule)
        self._tensors = op.tensors

    @property
    def source(self) -> str:
        return self._source

    @cached_property
    def _module(self) -> Any:
        import_triton()
        return load_module(self._source)

    @property
    def jitted(self) -> Any:
        """The `triton.jit` function, to wrap in `triton.autotune` for instance."""
        return getattr(self._module, f"{self._written.kind}_kernel")

    def request(self) -> Request:
        """The compilation for aligned tensors of the operation's largest sizes."""
        value = Evaluator({name: size.hi for name, size in self.op.sizes.items()})
        stand_ins = {
            name: StandIn.of(
                type_name(tensor.dtype, self.target),
                [*map(value, tensor.shape)],
                [*map(value, tensor.strides)],
            )
            for name, tensor in self._written.tensors.items()
        }
        _, args = self._module.arguments(**stand_ins)
        return specialise(self.jitted, self.target, args, self._module.CONFIG)

    def compile(self) -> Compiled:
        compiled, version = usage(self.request().compile(), self.target), installed_version()
        if self.plan is None or self.plan.lowering == f"triton-{version}":
            return compiled
        note = f"compiled by Triton {version}; planned figures are for {self.plan.lowering}"
        return replace(compiled, warnings=(note,))

    def run(self, inputs: tuple[Any, ...], out: Any, named: dict[str, Any]) -> Any:
        *expected, result_name = self._tensors
        given = dict(zip(expected, inputs, strict=False))
        if len(inputs) > len(expected) or sorted([*given, *named]) != sorted(expected):
            raise InputError(f"this kernel takes {', '.join(expected)} and optionally out")
        given |= named if out is None else {**named, result_name: out}
        sizes: dict[str, int] = {}
        for name, tensor in given.items():
            self._check_shape(name, tensor, sizes)
        value = Evaluator(sizes)
        for name, tensor in given.items():
            _check_strides(name, tensor, self._tensors[name], value)
            if out is not None and name != result_name and _overlap(tensor, out):
                raise InputError(f"out overlaps {name}")
        device = given[expected[0]].device
        for name, tensor in given.items():
            if tensor.device != device:
                raise InputError(f"{name} is on {tensor.device}, but {expected[0]} is on {device}")
        interpreted = import_triton().knobs.runtime.interpret
        if device.type != "cuda" and not interpreted:
            raise InputError(f"{expected[0]} is on {device}; a Triton kernel takes tensors on a GPU")
        torch = importlib.import_module("torch")
        if out is None:
            result = self._tensors[result_name]
            dtype = getattr(torch, self._torch_type(result.dtype))
            layout = [*map(value, result.shape)], [*map(value, result.strides)]
            given[result_name] = torch.empty_strided(*layout, dtype=dtype, device=device)
        views = (
            given
            if self._written is self.op
            else {
                name: given[self._names[name]].as_strided([*map(value, x.shape)], [*map(value, x.strides)])
                for name, x in self._written.tensors.items()
            }
        )
        with torch.cuda.device(-1 if interpreted else device):
            getattr(self._module, self._written.kind)(**views)
        return given[result_name]

    def _torch_type(self, dtype: str) -> str:
        name = type_name(dtype, self.target)
        return _TORCH_TYPES.get(name, name)

    def _check_shape(self, name: str, tensor: Any, sizes: dict[str, int]) -> None:
        """Also notes in `sizes` the value that each ranging size takes."""
        if not hasattr(tensor, "data_ptr"):
            raise InputError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
        wanted = self._tensors[name]
        if str(tensor.dtype) != f"torch.{self._torch_type(wanted.dtype)}":
            raise InputError(f"{name} must be torch.{self._torch_type(wanted.dtype)}, not {tensor.dtype}")
        shape = tuple(tensor.shape)
        if len(shape) != len(wanted.shape):
            raise InputError(f"{name} must have {len(wanted.shape)} axes, but its shape is {shape}")
        for extent, size in zip(shape, wanted.shape, strict=True):
            if size.op == "var" and extent not in size.domain:
                raise InputError(f"{name} has {size.name}={extent}, outside {self.op.ranges[size.name]}")
            sizes |= size_behind(size, extent, sizes)
        if variables(*wanted.shape).keys() - sizes.keys():
            raise InputError(f"{name} has shape {shape}, which is outside the ranges that were planned")
        if shape != (planned := wanted.shape_at(sizes)):
            raise InputError(f"{name} must have shape {planned}, not {shape}")


def _check_strides(name: str, tensor: Any, wanted: TensorSpec, value: Evaluator) -> None:
    """Strides and alignment decide Triton's buffers and the width of offsets, so the plan fixes them."""
    planned = tuple(map(value, wanted.strides))
    axes = zip(tensor.shape, tensor.stride(), planned, strict=True)
    if any(extent > 1 and step != planned_step for extent, step, planned_step in axes):
        raise InputError(f"{name} must have strides {planned}, not {tuple(tensor.stride())}")
    if tensor.data_ptr() % 16:
        raise InputError(f"{name} must start on a 16-byte boundary")


def _overlap(first: Any, second: Any) -> bool:
    def end(tensor: Any) -> int:
        last = last_offset(tensor.shape, tensor.stride())
        return int(tensor.data_ptr() + (last + 1) * tensor.element_size())

    return hasattr(second, "data_ptr") and first.data_ptr() < end(second) and second.data_ptr() < end(first)
