"""A launch, and the sequence of launches that makes a kernel."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import Expr
from tileproof.planner.ir.effects import WARP as WARP
from tileproof.planner.ir.effects import WARPGROUP as WARPGROUP
from tileproof.planner.ir.memory import MBARRIER_BYTES, MBarriers, Ring, SharedBuffer, Tensor, TensorMap
from tileproof.planner.ir.statements import AnyStatement

_REGISTER_FILE = 65536

# The variables that the hardware binds. An axis of extent 1 is the constant 0 and has no variable.
THREAD_AXES = ("thread_x", "thread_y", "thread_z")
BLOCK_AXES = ("block_x", "block_y", "block_z")


@dataclass(frozen=True, eq=False)
class Program:
    """One `__global__` function and how to launch it.

    Before `body`, rings and mbarriers are initialised and made visible to the whole cluster.
    """

    name: str
    grid: tuple[Expr, Expr, Expr]
    block: tuple[int, int, int]
    tensors: tuple[Tensor, ...]
    """Every tensor that the body reaches, by address or through a tensor map."""
    sizes: tuple[Expr, ...]
    """Variables that are given at launch."""
    tensor_maps: tuple[TensorMap, ...]
    shared: tuple[SharedBuffer, ...]
    rings: tuple[Ring, ...]
    mbarriers: tuple[MBarriers, ...]
    body: tuple[AnyStatement, ...]
    cluster: int = 1
    """Blocks per cluster, along x. A block's rank is `block_x % cluster`."""
    registers: int | None = None
    """The most registers per thread that the compiler may use at entry."""
    dependent_launch: bool = False
    """The launch may overlap the stream's previous kernel; the body waits for that, after its `head_start`."""
    scalars: tuple[str, ...] = ()
    """The numbers that a call gives: an integer where one of `sizes` has the name, and else an f32."""

    @property
    def floats(self) -> tuple[str, ...]:
        return tuple(name for name in self.scalars if name not in {size.name for size in self.sizes})

    @cached_property
    def written(self) -> tuple[str, ...]:
        """The tensors that it writes."""
        uses = (use for statement in all_statements(self.body) for use in statement.effects.memory)
        buffers = (use.address.buffer for use in uses if use.writes)
        return tuple(dict.fromkeys(buffer.name for buffer in buffers if isinstance(buffer, Tensor)))

    @cached_property
    def pointers(self) -> tuple[Tensor, ...]:
        """The tensors that it reaches by address, and not only through tensor maps."""
        uses = (use for statement in all_statements(self.body) for use in statement.effects.memory)
        addressed = {use.address.buffer.name for use in uses if not use.tensor_map}
        return tuple(tensor for tensor in self.tensors if tensor.name in addressed)

    @property
    def head_start(self) -> int:
        """How many statements need not wait for the previous kernel: the first, if all that it does is prefetch."""
        effects = [statement.effects for statement in all_statements(self.body[:1])]
        acts = any(each.memory or each.syncs or each.closing for each in effects)
        return int(not acts and any(each.prefetches for each in effects))

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def entry_registers(self) -> int:
        """The registers a thread starts with under setmaxnreg: the stated cap, or its share of the file."""
        allotted = -(-self.threads // WARPGROUP) * WARPGROUP  # warps are dealt to four partitions
        return self.registers or min(_REGISTER_FILE // allotted, 255) // 8 * 8

    @property
    def all_mbarriers(self) -> Iterator[MBarriers]:
        """Each ring's full and empty ones, then the free-form ones."""
        for ring in self.rings:
            yield MBarriers(f"{ring.name} full", ring.offset, ring.stages, ring.full_arrivals)
            yield MBarriers(
                f"{ring.name} empty", ring.offset + ring.nbytes // 2, ring.stages, ring.empty_arrivals
            )
        yield from self.mbarriers

    @property
    def shared_bytes(self) -> int:
        ends = [buffer.offset + int(buffer.nbytes) for buffer in self.shared]
        ends += [barriers.offset + barriers.count * MBARRIER_BYTES for barriers in self.all_mbarriers]
        return max(ends, default=0)


@dataclass(frozen=True, eq=False)
class Module:
    """Programs that run in order on one stream. Tensors with the same name are the same memory."""

    programs: tuple[Program, ...]
    tensors: tuple[Tensor, ...]
    """The inputs in the order that a call takes them, then the outputs and the workspace."""
    arch: str = "sm_90"
    description: str = ""
    """Lines for the top of the source."""
    order: tuple[str, ...] = ()
    """The inputs and scalars in the order that a call takes them, where that is not inputs first."""

    @property
    def sm(self) -> int:
        """The architecture's number, such as 90."""
        if (match := re.fullmatch(r"sm_?(\d+)[af]?", self.arch)) is None:
            raise InputError(f"CUDA source is for an architecture such as sm_90, not {self.arch!r}")
        return int(match[1])

    @property
    def sizes(self) -> tuple[Expr, ...]:
        """A call reads each from the extent of some input's axis, unless it is one of the `scalars`."""
        return tuple(dict.fromkeys(size for program in self.programs for size in program.sizes))

    @property
    def scalars(self) -> tuple[str, ...]:
        """In the order that a call takes them, after the inputs."""
        return tuple(dict.fromkeys(name for program in self.programs for name in program.scalars))


def all_statements(body: Sequence[AnyStatement]) -> Iterator[AnyStatement]:
    for statement in body:
        yield statement
        yield from all_statements(statement.effects.body or ())
