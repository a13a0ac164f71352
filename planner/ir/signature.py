"""What a module asks of its arguments, and the checks that come before any launch."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tileproof.constraints.errors import InputError, unknown_name
from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import Expr, variables
from tileproof.planner.ir.memory import Tensor
from tileproof.planner.ir.program import Module
from tileproof.planner.operations.base import TensorSpec, last_offset, size_behind, sizes_behind
from tileproof.targets.dtypes import canonical_dtype, itemsize, numpy_dtype

# Types that hold the same bytes as the one that a kernel names.
_SAME_BYTES = {"tf32": ("f32",), "e8m0": ("u8",), "u8": ("e4m3", "e8m0", "float4_e2m1fn_x2")}


@dataclass(frozen=True, eq=False)
class Placement:
    """A tensor at known sizes. Axes are in the caller's order, and strides count elements."""

    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    written: bool

    @cached_property
    def nbytes(self) -> int:
        """From the first element to the last: no padding is needed after the last row."""
        return (last_offset(self.shape, self.strides) + 1) * itemsize(self.tensor.dtype)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * itemsize(self.tensor.dtype) for stride in self.strides)

    def view(self, raw: NDArray[np.uint8]) -> NDArray[Any]:
        """The tensor as it lies in these bytes."""
        return np.ndarray(self.shape, numpy_dtype(self.tensor.dtype), raw, 0, self.byte_strides)

    def lay_out(self, array: NDArray[Any], padding: int = 0) -> NDArray[np.uint8]:
        """The bytes of `array` with this tensor's strides, and the byte `padding` between its rows."""
        raw = np.full(self.nbytes, padding, np.uint8)
        unsigned = f"u{array.itemsize}"
        self.view(raw).view(unsigned)[...] = array.view(unsigned)
        return raw

    def has_strides(self, strides: Sequence[int]) -> bool:
        """Axes of extent 1 may have any stride, or be left out at the front."""
        axes = zip(self.shape[::-1], self.strides[::-1], strides[::-1], strict=False)
        return all(extent == 1 or wanted == given for extent, wanted, given in axes)

    def check_strides(self, strides: Sequence[int]) -> None:
        if self.has_strides(strides):
            return
        given, wanted = tuple(strides), self.strides[-len(strides) :]
        if given[-1] != 1 and wanted[-1] == 1:
            hint = "make its last axis contiguous, or plan for the other layout"
        elif free := [step for step in self.tensor.given[1] if step.op == "var" and step.lo == 0]:
            allowed = ", ".join(f"{step.name} in {describe_range(step)}" for step in free)
            raise InputError(
                f"{self.tensor.name} has strides {given}, but the kernel takes {allowed} (in elements)"
            )
        elif wanted[-2:-1] == (1,) and given[-2] != 1:
            hint = "pass the transpose of a row-major array (w.T), or plan for the other layout"
        else:
            hint = "copy it to that layout, or plan with its leading dimension"
        name = self.tensor.name
        raise InputError(
            f"{name} has strides {given}, but the kernel was planned for {wanted} (in elements); {hint}"
        )


def dtype_name(dtype: object) -> str:
    try:
        return canonical_dtype(dtype)
    except InputError:
        return str(dtype).rpartition(".")[2]


def check_dtype(tensor: Tensor | TensorSpec, dtype: object) -> None:
    given = dtype_name(dtype)
    if given != tensor.dtype and given not in _SAME_BYTES.get(tensor.dtype, ()):
        raise InputError(f"{tensor.name} has type {given}, but the kernel takes {tensor.dtype}")


def describe_range(size: Expr) -> str:
    return f"{size.lo}..{size.hi}" + (f" in steps of {size.factor}" if size.factor > 1 else "")


def takes_stride(step: Expr, stride: int, extent: int, sizes: Mapping[str, int]) -> bool:
    known = variables(step).keys() <= sizes.keys()
    return extent == 1 or (
        stride == evaluate(step, sizes) if known else step.op == "var" and stride in step.domain
    )


class Signature:
    def __init__(self, module: Module) -> None:
        self.tensors = module.tensors
        self.sizes = {size.name: size for size in module.sizes}
        self.scalars = module.scalars
        self._written = {name for program in module.programs for name in program.written}
        self._written.update(tensor.name for tensor in module.tensors if tensor.role != "input")
        self.inputs = tuple(tensor for tensor in module.tensors if tensor.role == "input")
        self.parameters = module.order or (*(tensor.name for tensor in self.inputs), *self.scalars)
        self.outputs = tuple(tensor for tensor in module.tensors if tensor.role == "output")
        self.workspace = tuple(tensor for tensor in module.tensors if tensor.role == "workspace")
        told = {*variables(*(extent for item in module.tensors for extent in item.given[0])), *self.scalars}
        self.strides = {
            step.name: (tensor, axis)
            for tensor in self.inputs
            for axis, step in enumerate(tensor.given[1])
            if step.op == "var" and step.name not in told
        }
        """The sizes that are an input's stride and nothing else, each with its axis. A call's arrays give them."""

    def bind(self, inputs: Sequence[Any], out: Any, named: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by name: every input and scalar, then the outputs that were given."""
        names = list(self.parameters)
        takes = f"the kernel takes {len(names)} inputs ({', '.join(names)})"
        if len(inputs) > len(names):
            raise InputError(f"{takes}, but was given {len(inputs)}; pass an output as out=")
        given = dict(zip(names, inputs, strict=False))
        outputs = [tensor.name for tensor in self.outputs]
        several = () if out is None else out if isinstance(out, tuple | list) else (out,)
        if out is not None and len(several) != len(outputs):
            raise InputError(f"out= takes {len(outputs)} arrays ({', '.join(outputs)}), not {len(several)}")
        given.update(zip(outputs, several, strict=False))
        for name, array in named.items():
            if array is None:
                continue
            if name not in names + outputs:
                raise unknown_name("kernel argument", name, [*names, *outputs, "out", "stream"])
            if given.setdefault(name, array) is not array:
                raise InputError(f"{name} was given twice")
        if missing := [name for name in names if given.get(name) is None]:
            raise InputError(f"{takes}, and {' and '.join(missing)} was not given")
        return {name: given[name] for name in names + outputs if given.get(name) is not None}

    def place(self, sizes: Mapping[str, int]) -> dict[str, Placement]:
        known = self._read_strides(sizes, {}) | dict(sizes)

        def at_sizes(axes: Sequence[Expr]) -> tuple[int, ...]:
            return tuple(evaluate(axis, known) for axis in axes)

        placed = {}
        for item in self.tensors:
            shape, strides = map(at_sizes, item.given)
            seen = map(at_sizes, (item.shape, item.strides))
            if item.view_of and last_offset(*seen) > last_offset(shape, strides):
                raise InputError(f"the kernel's view of {item.name} passes the end of the array")
            placed[item.name] = Placement(item, shape, strides, item.name in self._written)
        return placed

    def read_sizes(
        self,
        shapes: Mapping[str, Sequence[int]],
        arguments: Mapping[str, Any] | None = None,
        strides: Mapping[str, Sequence[int]] | None = None,
    ) -> dict[str, int]:
        """The sizes that these shapes imply, once every shape is found to agree with them.

        With them come the scalars among the `arguments`, an f32 as its bits, and the `strides` that are sizes.
        """
        sizes = {name: self._read_scalar(name, (arguments or {}).get(name)) for name in self.scalars}
        passed = [tensor for tensor in self.tensors if tensor.name in shapes]
        if self.sizes:
            ends = (zip(item.given[0][::-1], shapes[item.name][::-1], strict=False) for item in passed)
            sizes = sizes_behind(pair for pairs in ends for pair in list(pairs)[::-1]) | sizes
        for tensor in passed:
            given, axes = tuple(shapes[tensor.name]), tensor.given[0]
            extra = len(axes) - len(given)
            if extra >= 0 and given and all(axis.hi == 1 for axis in axes[:extra]):
                axes = axes[extra:]
                for axis, extent in zip(axes, given, strict=True):
                    self._read_size(tensor.name, axis, extent, sizes)
            wanted = [
                evaluate(axis, sizes) if variables(axis).keys() <= sizes.keys() else axis for axis in axes
            ]
            if list(map(str, wanted)) != list(map(str, given)):
                shown = ", ".join(map(str, wanted))
                raise InputError(f"{tensor.name} has shape {given}, but the kernel takes ({shown})")
        if missing := self.sizes.keys() - sizes.keys() - self.strides.keys():
            raise InputError(f"no argument's shape tells the size {', '.join(sorted(missing))}; pass out=")
        return sizes | self._read_strides(sizes, strides or {})

    def _read_strides(self, sizes: Mapping[str, int], strides: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """An array's own, if the kernel takes them all, and else packed ones."""
        found: dict[str, int] = {}
        for tensor in dict.fromkeys(tensor for tensor, _ in self.strides.values()):
            shape, steps = [evaluate(extent, sizes) for extent in tensor.given[0]], tensor.given[1]
            packed = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            given = [*packed, *strides.get(tensor.name, ())][-len(shape) :]
            given = [
                own if extent > 1 else usual for own, usual, extent in zip(given, packed, shape, strict=True)
            ]
            if not all(takes_stride(*axis, sizes) for axis in zip(steps, given, shape, strict=True)):
                given = packed
            for step, stride in zip(steps, given, strict=True):
                if step.op == "var" and step.name in self.strides:
                    at = bisect.bisect_left(step.domain, stride)
                    found[step.name] = step.domain[min(at, len(step.domain) - 1)]
        return found

    def _read_scalar(self, name: str, number: Any) -> int:
        size = self.sizes.get(name)
        if not isinstance(number, Real if size is None else Integral):
            wanted = "a number" if size is None else "an integer"
            raise InputError(f"{name} must be {wanted}, not {type(number).__name__}")
        if size is None:
            with np.errstate(over="ignore"):
                return int(np.float32(float(number)).view(np.uint32))
        if (whole := int(cast(Integral, number))) not in size.domain:
            raise InputError(
                f"{name} is {whole:,}, outside the range that was declared: {describe_range(size)}"
            )
        return whole

    @staticmethod
    def _read_size(name: str, axis: Expr, extent: int, sizes: dict[str, int]) -> None:
        unknown = [size for size in variables(axis).values() if size.name not in sizes]
        sizes.update(found := size_behind(axis, extent, sizes))
        if len(unknown) == 1 and not found:
            planned = f"{unknown[0].name} in {describe_range(unknown[0])}"
            raise InputError(f"{name} has {axis} = {extent}, outside the range that was planned: {planned}")


def check_pointers(placements: Sequence[Placement], pointers: Sequence[int]) -> None:
    """Checks alignment and overlap. Only tensors that are never written may overlap each other."""
    for item, pointer in zip(placements, pointers, strict=True):
        if pointer % item.tensor.align:
            raise InputError(
                f"{item.tensor.name} starts at {pointer:#x}, which is not aligned to {item.tensor.align} bytes; "
                "a slice can cause that, and a copy cures it"
            )
    for (other, pointer), (item, start) in combinations(zip(placements, pointers, strict=True), 2):
        if (item.written or other.written) and start - other.nbytes < pointer < start + item.nbytes:
            raise InputError(
                f"{item.tensor.name} overlaps {other.tensor.name}; the kernel cannot work in place"
            )
