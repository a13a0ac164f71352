"""What every operation that is a formula has in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np

from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import Expr
from tileproof.planner.operations.base import Operation, TensorSpec, Tiled
from tileproof.planner.operations.float64 import Array, Float64, Piece
from tileproof.planner.operations.formulas.contraction import FP8, Contraction
from tileproof.planner.operations.formulas.draws import draw
from tileproof.planner.operations.formulas.reference import expected
from tileproof.planner.operations.inputs import Distribution
from tileproof.planner.operations.values import MAX_MULTIPLY_ADDS, MAX_SIZE, Range
from tileproof.targets import instructions
from tileproof.targets.target import Target


class FormulaOperation(Operation):
    """A subclass writes its formula. Its tensors, its reference and its kernel follow from that."""

    names_instruction_type: ClassVar[bool] = False
    """Its type is the instruction's, so a GPU without such an instruction cannot run it."""

    @abstractmethod
    def _contract(self) -> Contraction: ...

    @property
    def contraction(self) -> Contraction:
        return _contraction(self)

    def contraction_on(self, target: Target) -> Contraction:
        """Where the GPU cannot multiply a type, a wider one holds its values exactly."""
        c = self.contraction
        if self.names_instruction_type or c.acc_dtype != "f32" or instructions(target, c.multiplied_dtype):
            return c
        return replace(c, multiplied_dtype="f16" if c.multiplied_dtype in FP8 else "f32")

    def narrowed(self, sizes: Mapping[str, int | Range]) -> Self:
        own, fixed = self.contraction, self.at(sizes)
        boxes = [
            [dim[0] for dims in (c.rows, c.cols) if dims[1:] for dim in dims]
            for c in (own, fixed.contraction)
        ]
        if boxes[0] == boxes[1]:
            return fixed
        return self.at({name: x if isinstance(x, Range) else Range(x, x) for name, x in sizes.items()})

    def _check_sizes(self) -> None:
        c = self.contraction
        for what, dims in (
            ("rows", c.rows),
            ("columns", c.cols),
            ("terms in a sum", c.summed),
            ("products", c.batch),
        ):
            if (count := c.extent(*dims).hi) > MAX_SIZE:
                raise InputError(f"it has {count:,} {what}, past the limit of {MAX_SIZE:,}")
        self._bound(MAX_MULTIPLY_ADDS, "the number of multiply-adds", self.flops // 2)

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        c = self.contraction
        return {name: array.spec(array is c.out) for name, array in c.arrays.items()}

    @property
    def scalars(self) -> tuple[str, ...]:
        return self.contraction.scalars

    @property
    def flops(self) -> Expr:
        c = self.contraction
        return c.extent(*c.batch, *c.rows, *c.cols, *c.summed) * (2 * len(c.products))

    @property
    def tiled(self) -> Tiled:
        c = self.contraction
        extents = c.extent(*c.rows), c.extent(*c.cols)
        return Tiled("Output", ("m", "n"), extents, c.multiplied_dtype, c.acc_dtype, sums=len(c.products))

    @property
    def shortcut(self) -> str:
        c = self.contraction
        if c.multiplied_dtype in FP8 and not c.promotes:
            return "fast_accumulation=True"
        return "acc_dtype=f16" if c.acc_dtype == "f16" else ""

    def draw(
        self, tensor: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator, distribution: Distribution
    ) -> Array:
        if tensor.values is not None:
            return super().draw(tensor, shape, rng, distribution)
        return draw(self.contraction, tensor.name, shape, rng, distribution)

    def expected(
        self, f64: Float64, inputs: Mapping[str, Array], output: str, piece: Piece
    ) -> tuple[Any, Any]:
        c = self.contraction
        for name, array in c.arrays.items():
            if array.as_bytes and inputs[name].itemsize != 1:
                raise InputError(
                    f"{name} holds packed {array.dtype}, so it must be uint8, not {inputs[name].dtype}"
                )
        return expected(c, f64, inputs, piece)


@lru_cache(maxsize=64)
def _contraction(op: FormulaOperation) -> Contraction:
    return op._contract()
