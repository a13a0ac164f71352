"""Describe a kernel in Python, statement by statement.

k = KernelBuilder("copy", grid=4, block=128)
source, out = k.input("source", "f32", 500), k.output("out", "f32", 500)
i = k.let("i", k.block_x * 128 + k.thread_x)
with k.when(i < 500):
    k.write(out[i], k.read(source[i]))
kernel = k.kernel()
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import TypeAlias

from tileproof.constraints.errors import InputError, unknown_name
from tileproof.constraints.expr import (
    FALSE,
    TRUE,
    Expr,
    ExprLike,
    ceil_div,
    integer,
    lift,
    maximum,
)
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.declarations import Declarations
from tileproof.planner.ir.declarations import tensor as tensor
from tileproof.planner.ir.memory import (
    Address,
    Fragment,
    MatrixDescriptor,
    MBarriers,
    Registers,
    Ring,
    Tensor,
    TensorMap,
    integer_range,
)
from tileproof.planner.ir.program import Module, Program
from tileproof.planner.ir.values import NUMBERS, Element, Value, ValueLike, as_value, check_condition
from tileproof.targets.dtypes import bits, canonical_dtype
from tileproof.targets.instruction import Instruction

Condition: TypeAlias = "Expr | Value | bool"


def _converted(value: ValueLike, dtype: str) -> Value:
    return as_value(value, dtype if dtype in NUMBERS else "i32" if integer_range(dtype) else "f32").to(dtype)


@dataclass(frozen=True, eq=False)
class RegisterArray:
    """A register array as the builder hands it out: `acc[i] = acc[i] + x` adds a statement."""

    builder: Builder
    registers: Registers
    dtype: str

    def __getitem__(self, index: ExprLike) -> Value:
        return Element(self.dtype, self.registers, lift(index))

    def __len__(self) -> int:
        return self.registers.count * bits(self.registers.dtype) // bits(self.dtype)

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self)))

    def __setitem__(self, index: ExprLike, value: ValueLike) -> None:
        given = as_value(value, self.dtype)
        if given.dtype != self.dtype:
            raise InputError(
                f"{self.registers.name} holds {self.dtype}, not {given.dtype}; convert with .to()"
            )
        self.builder.add(s.Assign(Element(self.dtype, self.registers, lift(index)), given))

    def view(self, dtype: str) -> RegisterArray:
        """The same bits, indexed as another type."""
        return RegisterArray(self.builder, self.registers, canonical_dtype(dtype))

    def part(self, start: ExprLike = 0, count: int | None = None) -> Fragment:
        """Consecutive elements of the declared type; by default all of them."""
        return Fragment(self.registers, lift(start), self.registers.count if count is None else count)

    def fill(self, value: ValueLike) -> None:
        """Sets every element. Packed types can only be zeroed."""
        zero = not isinstance(value, Value | Expr) and value == 0
        array = self.view("u32") if zero and self.dtype not in ("f32", "i32") else self
        with self.builder.unrolled("i", self.registers.words) as i:
            array[i] = value


class Builder(Declarations):
    """Builds one `Program`. Each method adds the statement of the same name."""

    def registers(self, name: str, dtype: str, count: int = 1) -> RegisterArray:
        registers = Registers(self._bodies.bind(name), canonical_dtype(dtype), count)
        self.add(s.Declare(registers))
        return RegisterArray(self, registers, registers.dtype)

    def let(self, name: str, value: ExprLike) -> Expr:
        """Names an integer, for the reader of the source and of a witness."""
        expr = lift(value)
        if not expr.args or expr.sort != "int":
            return expr
        var = self._bodies.variable(name, expr, expr.lo, expr.hi, expr.factor)
        self._bodies.bind(var.name)
        self.add(s.Let(var, expr))
        return var

    def index(self, value: Value, name: str = "index", within: tuple[int, int] | None = None) -> Expr:
        """An integer value as an index, or a comparison as a condition. `verify` proves the range `within`."""
        if not isinstance(value, Value) or (held := integer_range(value.dtype)) is None:
            raise InputError(
                "k.index takes an integer value or a comparison; convert a float with .to('i32')"
            )
        declared = self._ranges.get(value.registers) if isinstance(value, Element) else None
        lo, hi = within or declared or (held[0], held[-1])
        var = integer(self._bodies.bind(self._bodies.new(name)), lo, hi)
        self.add(s.Index(var, value if value.dtype in ("u32", "bool") else value.to("i32")))
        return var != 0 if value.dtype == "bool" else var

    # Control

    @contextmanager
    def loop(
        self, name: str, stop: ExprLike, *, start: ExprLike = 0, step: ExprLike = 1, unroll: bool = False
    ) -> Iterator[Expr]:
        first, last, stride = lift(start), lift(stop), lift(step)
        if stride.lo < 1:
            raise InputError(f"the step of loop {name} must be positive")
        if first.hi < last.lo and first.lo + stride.lo >= last.hi:  # exactly one trip
            yield self.let(name, first)
            return
        factor = math.gcd(first.factor, stride.factor)
        var = integer(self._bodies.fresh(name), first.lo, max(first.hi, last.hi - 1), factor)
        never = first.lo >= last.hi
        with self._bodies.nested(
            lambda body: None if never else s.For(var, first, last, stride, unroll, body), var, repeats=True
        ):
            yield var

    def unrolled(
        self, name: str, stop: ExprLike, *, start: ExprLike = 0, step: ExprLike = 1
    ) -> AbstractContextManager[Expr]:
        return self.loop(name, stop, start=start, step=step, unroll=True)

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        test = self._condition(condition)
        if test is TRUE:
            yield
            return
        with self._bodies.nested(lambda body: None if test is FALSE else s.If(test, body)):
            yield

    @contextmanager
    def role(self, name: str, first_warp: int, warps: int, registers: int | None = None) -> Iterator[None]:
        with self._bodies.nested(lambda body: s.Role(name, first_warp, warps, registers, body)):
            yield

    def comment(self, text: str) -> None:
        self.add(s.Comment(str(text)))

    # Data movement

    def load(self, target: Fragment, source: Address, guard: Condition = True) -> None:
        self.add(s.Load(target, source, self._condition(guard)))

    def store(self, target: Address, source: Fragment, guard: Condition = True) -> None:
        self.add(s.Store(target, source, self._condition(guard)))

    def send(
        self, target: Address, source: Fragment, rank: ExprLike, signal: MBarriers, signal_index: ExprLike = 0
    ) -> None:
        self.add(s.Send(target, source, lift(rank), signal, lift(signal_index)))

    def read(self, source: Address, guard: Condition = True) -> Value:
        """Loads one element into a fresh register, and gives its value."""
        held = self.registers(f"{source.buffer.name}_value", source.buffer.dtype)
        self.load(held.part(), source, guard)
        if isinstance(source.buffer, Tensor) and source.buffer.values:
            ends = (source.buffer.values[0].lo, source.buffer.values[1].hi, *(() if guard is True else (0,)))
            self._ranges[held.registers] = min(ends), max(ends)
        return self._result(held)

    def write(self, target: Address, value: ValueLike, guard: Condition = True) -> None:
        """Stores one value, converted to the buffer's type."""
        held = self.registers(f"{target.buffer.name}_value", target.buffer.dtype)
        held[0] = _converted(value, held.dtype)
        self.store(target, held.part(), guard)

    def atomic(
        self,
        operation: str,
        target: Address,
        value: ValueLike,
        guard: Condition = True,
        expected: ValueLike | None = None,
    ) -> Value:
        """Updates one element and gives its old value, or zero where `guard` fails."""
        dtype = target.buffer.dtype
        if operation not in s.ATOMICS:
            raise unknown_name("atomic", operation, s.ATOMICS)
        if (expected is None) == (operation == "compare_swap"):
            raise InputError("expected= goes with compare_swap, and with no other atomic")
        given, test = (value,) if expected is None else (expected, value), self._condition(guard)
        held = self.registers(f"{target.buffer.name}_value", dtype, len(given))
        if test is not TRUE:
            held.fill(0)
        with self.when(test):
            for at, operand in enumerate(given):
                held[at] = _converted(operand, dtype)
            self.add(s.Atomic(operation, target, held.registers))
        return self._result(held)

    def copy(self, target: Address, source: Address, count: int = 1, guard: Condition = True) -> None:
        """Moves `count` elements as one vector through registers. Where `guard` fails it stores zeros."""
        held = self.registers(f"{source.buffer.name}_value", source.buffer.dtype, count)
        self.load(held.part(), source, guard)
        self.store(target, held.part())

    def async_copy(
        self, target: Address, source: Address, nbytes: int, valid_bytes: ExprLike | None = None
    ) -> None:
        self.add(s.AsyncCopy(target, source, nbytes, lift(nbytes if valid_bytes is None else valid_bytes)))

    def load_matrix(self, target: Fragment, source: Address, transpose: bool = False) -> None:
        self.add(s.LoadMatrix(target, source, transpose))

    def store_matrix(self, target: Address, source: Fragment, transpose: bool = False) -> None:
        self.add(s.StoreMatrix(target, source, transpose))

    def tma_load(
        self,
        target: Address,
        source: TensorMap,
        coords: Sequence[ExprLike],
        signal: Ring | MBarriers,
        signal_index: ExprLike = 0,
        multicast: ExprLike | None = None,
    ) -> None:
        mask = None if multicast is None else lift(multicast)
        self.add(s.TmaLoad(target, source, tuple(map(lift, coords)), signal, lift(signal_index), mask))

    def tma_store(self, target: TensorMap, coords: Sequence[ExprLike], source: Address) -> None:
        self.add(s.TmaStore(target, tuple(map(lift, coords)), source))

    def tma_prefetch(self, source: TensorMap, coords: Sequence[ExprLike]) -> None:
        self.add(s.TmaPrefetch(source, tuple(map(lift, coords))))

    # Matrix instructions

    def mma(self, instruction: Instruction, d: Fragment, a: Fragment, b: Fragment) -> None:
        self.add(s.Mma(instruction, d, a, b))

    def wgmma(
        self,
        instruction: Instruction,
        d: Fragment,
        a: MatrixDescriptor | Fragment,
        b: MatrixDescriptor,
        accumulate: Condition = True,
    ) -> None:
        self.add(s.Wgmma(instruction, d, a, b, self._condition(accumulate)))

    # Synchronisation

    def async_commit(self) -> None:
        self.add(s.AsyncCommit())

    def async_wait(self, pending: int = 0) -> None:
        self.add(s.AsyncWait(pending))

    def wgmma_fence(self, *arrays: RegisterArray) -> None:
        self.add(s.WgmmaFence(tuple(array.registers for array in arrays)))

    def wgmma_commit(self) -> None:
        self.add(s.WgmmaCommit())

    def wgmma_wait(self, pending: int, *arrays: RegisterArray) -> None:
        self.add(s.WgmmaWait(pending, tuple(array.registers for array in arrays)))

    def tma_store_commit(self) -> None:
        self.add(s.TmaStoreCommit())

    def tma_store_wait(self, pending: int = 0) -> None:
        self.add(s.TmaStoreWait(pending))

    def proxy_fence(self) -> None:
        self.add(s.ProxyFence())

    def barrier(self, id: ExprLike = 0, threads: int | None = None, wait: bool = True) -> None:
        self.add(s.Barrier(lift(id), threads, wait))

    def warp_barrier(self) -> None:
        self.add(s.WarpBarrier())

    def cluster_barrier(self) -> None:
        self.add(s.ClusterBarrier())

    def arrive(
        self,
        barriers: MBarriers,
        index: ExprLike = 0,
        expect_bytes: ExprLike = 0,
        rank: ExprLike | None = None,
    ) -> None:
        self.add(
            s.MBarrierArrive(barriers, lift(index), lift(expect_bytes), None if rank is None else lift(rank))
        )

    def wait(self, barriers: MBarriers, index: ExprLike, parity: ExprLike) -> None:
        self.add(s.MBarrierWait(barriers, lift(index), lift(parity)))

    @contextmanager
    def produce(self, ring: Ring, expect_bytes: ExprLike = 0) -> Iterator[Expr]:
        slot = self._bodies.variable("slot", ring, 0, ring.stages - 1)
        with self._bodies.nested(lambda body: s.Produce(ring, slot, lift(expect_bytes), body), slot):
            yield slot

    def acquire(self, ring: Ring, name: str = "slot") -> Expr:
        slot = self._bodies.variable(name, object(), 0, ring.stages - 1)
        self._bodies.bind(slot.name)
        self.add(s.Acquire(ring, slot))
        return slot

    def release(self, ring: Ring) -> None:
        self.add(s.Release(ring))

    def skip(self, ring: Ring, count: ExprLike) -> None:
        self.add(s.Skip(ring, lift(count)))

    # Results

    def add(self, statement: s.AnyStatement) -> None:
        if isinstance(statement, s.Assign | s.Index):
            statement = replace(statement, value=self._bodies.captured(statement.value))
        self._bodies.add(statement)

    def module(self, arch: str = "sm_90") -> Module:
        inputs_first = sorted(self._tensors, key=lambda item: item.role != "input")
        return Module((*map(_zeroing, self._zeroed), self.program()), tuple(inputs_first), arch)

    def _condition(self, condition: Condition) -> Expr:
        check_condition(condition)
        if isinstance(condition, Value):
            return self._bodies.condition(condition, lambda test: self.index(test, "condition"))
        return lift(condition)

    def _result(self, held: RegisterArray) -> Value:
        self._bodies.constant.add(held.registers)
        return held[0]


def _zeroing(target: Tensor) -> Program:
    count = math.prod(target.shape, start=lift(1))
    k = Builder(f"zero_{target.name}", ceil_div(count, 256), 256)
    k.use(target)
    rest, coords = k.let("element", k.block_x * 256 + k.thread_x), []
    inside = rest < count
    for extent in target.shape[:0:-1]:
        coords.append(rest % maximum(extent, 1))
        rest //= maximum(extent, 1)
    zero = k.registers("zero", target.dtype)
    zero.fill(0)
    k.store(target[(rest, *coords[::-1])], zero.part(), inside)
    return k.program()
