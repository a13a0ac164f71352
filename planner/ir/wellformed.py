"""What the printer, the simulator and the verifier all take for granted: that a module means something."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import combinations, groupby
from numbers import Integral
from typing import get_args

from tileproof.constraints.errors import InputError, Undecided
from tileproof.constraints.expr import Expr, variables, walk
from tileproof.planner.ir import statements as s
from tileproof.planner.ir import values as v
from tileproof.planner.ir.effects import WARP, MemoryUse
from tileproof.planner.ir.memory import (
    MBARRIER_BYTES,
    MBARRIER_COUNTS,
    Buffer,
    Fragment,
    MBarriers,
    Registers,
    Ring,
    SharedBuffer,
    Tensor,
    TensorMap,
    integer_range,
)
from tileproof.planner.ir.program import BLOCK_AXES, THREAD_AXES, Module, Program
from tileproof.planner.ir.traversal import operands
from tileproof.targets.dtypes import bits

_STATEMENTS, _VALUES = frozenset(get_args(s.AnyStatement)), frozenset(get_args(v.AnyValue))
_SHARED_ADDRESSES = 1 << 24
_LOCAL_BYTES = 512 * 1024
_RESERVED_MARKS = re.compile(r"[.#'\[\]]")  # for the variables that the printer and the proofs make
_SWIZZLES = (0, 32, 64, 128)
_WIDTHS = {"plain": (1, 2, 4, 8, 16), **dict.fromkeys(("copy", "send", "matrix"), (4, 8, 16))}


class Malformed(InputError):
    """`obligation` is the one that this refutes, where it is a fault of the kernel and not of its description."""

    def __init__(self, message: str, obligation: str | None = None) -> None:
        super().__init__(message)
        self.obligation, self.program = obligation, ""


class Unmodelled(Malformed):
    """A statement or value of a kind that is not the IR's own."""


def _need(condition: object, message: str, obligation: str | None = None) -> None:
    if not condition:
        raise Malformed(message, obligation)


def _within(what: str, number: object, allowed: range, obligation: str | None = None) -> None:
    if isinstance(number, bool) or not (isinstance(number, Integral) and int(number) in allowed):
        steps = f" in steps of {allowed.step}" if allowed.step > 1 else ""
        span = f"from {allowed.start:,} to {allowed[-1]:,}{steps}"
        raise Malformed(f"{what} must be {span}, and cannot be {number}", obligation)


def check_shape(grid: Sequence[Expr], block: Sequence[int], cluster: int) -> None:
    for what, axes in (("grid", grid), ("block", block)):
        _need(1 <= len(axes) <= 3, f"a {what} has one to three axes, not {len(axes)}")
    for extent in grid:
        _need(extent.sort == "int" and extent.hi >= 1, f"a grid cannot have {extent} blocks along an axis")
    for threads in block:
        _within("the threads along an axis of a block", threads, range(1, 1 << 16))
    _within("the blocks in a cluster", cluster, range(1, 17))


def check_module(module: Module) -> None:
    """Raises `Malformed` for the first fault."""
    for program in module.programs:
        try:
            _check_declarations(program, module)
            names = (*THREAD_AXES, *BLOCK_AXES, *(size.name for size in program.sizes))
            _Checker(program, module).body(program.body, dict.fromkeys(names), ())
        except Malformed as error:
            error.program = program.name
            raise
        except Undecided as error:
            raise Unmodelled(str(error)) from None


def _check_declarations(program: Program, module: Module) -> None:
    check_shape(program.grid, program.block, program.cluster)
    if program.registers is not None:
        _within("the registers of a thread", program.registers, range(1, 256), "bounds")
    sizes = {size.name: size for size in module.sizes}
    extents = list(program.grid)
    for buffer in (*program.tensors, *program.shared):
        _check_buffer(buffer)
        extents += [*buffer.shape, *buffer.strides]
    for tensor in program.tensors:
        _need(tensor.name in (each.name for each in module.tensors), f"{tensor.name} is not the module's")
        extents += tensor.values or ()
    for name, size in ((node.name, node) for node in walk(*extents, *program.sizes) if node.op == "var"):
        _check_width(size)
        _need(name in (each.name for each in program.sizes), f"{name} is not a size of {program.name}")
        _need(name not in (*THREAD_AXES, *BLOCK_AXES), f"a shape or a grid cannot depend on {name}")
        _need(not _RESERVED_MARKS.search(name), f"the size {name!r} needs a name without any of . # ' [ ]")
        _need(size is sizes[name], f"there are two sizes called {name}, with different ranges")
    for box in program.tensor_maps:
        name, axes = box.tensor.name, len(box.tensor.shape)
        _need(box.tensor in program.tensors, f"{name} belongs to another kernel")
        _need(len(box.box) == axes <= 5, f"TMA needs a box side for each axis of {name}, at most 5", "bounds")
        _check_swizzle(name, box.swizzle)
        _need(
            len(box.each_step) == axes and box.each_step[-1] == 1,
            f"TMA needs a step for each axis of {name}, the last being 1",
        )
        for step in box.steps:
            _within(f"a step of the box of {name}", step, range(1, 9), "alignment")
        _need(
            box.reach == box.box or name not in program.written,
            f"a box of {name} skips elements, so the launch cannot write {name}",
        )
        for side in box.box:
            _within(f"a side of the box of {name}", side, range(1, 1 << 16), "alignment")
        _within(f"the bytes in the box of {name}", box.nbytes, range(_SHARED_ADDRESSES), "bounds")
    _check_mbarriers(program)
    _within("the bytes of shared memory", program.shared_bytes, range(_SHARED_ADDRESSES), "bounds")


def _check_mbarriers(program: Program) -> None:
    for ring in program.rings:
        for buffer in ring.buffers:
            _need(buffer in program.shared, f"{buffer.name} belongs to another kernel")
        for phase in (ring.producer_phase, ring.consumer_phase):
            _within(f"a phase of {ring.name}", phase, range(2), "barriers")
    spans = []
    for each in program.all_mbarriers:
        name, offset = each.name, each.offset
        _within(f"the number of mbarriers in {name}", each.count, range(1, _SHARED_ADDRESSES), "barriers")
        _within(f"the arrivals that {name} expects", each.arrivals, range(1, MBARRIER_COUNTS), "barriers")
        _within(f"the offset of {name}", offset, range(_SHARED_ADDRESSES), "bounds")
        _within(f"the offset of {name}", offset, range(0, _SHARED_ADDRESSES, MBARRIER_BYTES), "alignment")
        spans.append((offset, offset + each.count * MBARRIER_BYTES, name, True))
    # Buffers may share bytes with each other, which the race proof follows, but never with an mbarrier.
    spans += [(each.offset, each.offset + int(each.nbytes), each.name, False) for each in program.shared]
    furthest = dict.fromkeys((True, False), (0, ""))
    for start, end, name, is_mbarrier in sorted(spans):
        reached, earlier = max(furthest.values()) if is_mbarrier else furthest[True]
        barriers, other = (name, earlier) if is_mbarrier else (earlier, name)
        overlap = f"the mbarriers of {barriers} overlap {other} at shared byte {start:,}"
        _need(reached <= start or start == end, overlap, "bounds")
        furthest[is_mbarrier] = max(furthest[is_mbarrier], (end, name))


def _check_buffer(buffer: Buffer) -> None:
    name = buffer.name
    _need(len(buffer.shape) == len(buffer.strides) > 0, f"{name} needs axes, and a stride for each")
    _need(bits(buffer.dtype) >= 8, f"{name} has elements smaller than a byte; declare it as u8")
    for extent, stride in zip(buffer.shape, buffer.strides, strict=True):
        _need(
            extent.sort == "int" and extent.lo >= 0 < extent.hi, f"{name} cannot have an extent of {extent}"
        )
        _need(
            stride.sort == "int" and stride.lo >= 0,
            f"{name} has a stride of {stride}, which may be negative",
            "bounds",
        )
    if isinstance(buffer, SharedBuffer):
        _need(not variables(*buffer.shape, *buffer.strides), f"the shape of {name} must be constant")
        _within(f"the offset of {name}", buffer.offset, range(_SHARED_ADDRESSES), "bounds")
        for axis, step in enumerate(map(int, buffer.strides[:-1])):
            inner = int(buffer.shape[axis + 1] * buffer.strides[axis + 1])
            overlap = f"axis {axis} of {name} has stride {step:,}, but each entry spans {inner:,}"
            _need(step >= inner, overlap, "bounds")
    if isinstance(buffer, Tensor):
        _need(buffer.role in ("input", "output", "workspace"), f"{name} cannot have the role {buffer.role!r}")
        _within(f"the index_bits of {name}", buffer.index_bits, range(32, 65, 32))
        _need(buffer.align in [1 << n for n in range(31)], f"the alignment of {name} must be a power of two")
        _need(len(buffer.shape) > 1 or not buffer.transposed, f"{name} needs two axes to be transposed")
        _need(buffer.role == "output" or not buffer.partial, f"only an output can be partial, unlike {name}")
        _need(
            buffer.role == "workspace" or not buffer.arbitrary,
            f"only a workspace can be arbitrary, unlike {name}",
        )
        if buffer.values is not None:
            (lo, hi), held = buffer.values, integer_range(buffer.dtype)
            _need(
                held and buffer.role == "input",
                f"only an input of integers declares its values, unlike {name}",
            )
            _need(
                held and lo.lo in held and hi.hi in held and lo.lo <= hi.hi,
                f"{name} cannot hold values from {lo} to {hi}",
            )


def _check_swizzle(name: str, swizzle: int) -> None:
    _need(
        swizzle in _SWIZZLES,
        f"the swizzle of {name} is {swizzle} bytes, and not one of {_SWIZZLES}",
        "alignment",
    )


def _check_width(index: Expr) -> None:
    if (largest := max(-index.lo, index.hi)) >= 2**63:
        raise Malformed(f"an index may pass 2^{largest.bit_length() - 1}, and C has only 64 bits", "overflow")


class _Checker:
    def __init__(self, program: Program, module: Module) -> None:
        self.program = program
        self._ranged = {tensor.name for each in module.programs for tensor in each.tensors if tensor.values}
        self._owned = {
            *program.tensors,
            *program.shared,
            *program.tensor_maps,
            *program.rings,
            *program.mbarriers,
        }

    def body(
        self,
        body: Sequence[s.AnyStatement],
        outer: dict[str, Expr | Registers | None],
        producing: tuple[Ring, ...],
    ) -> None:
        scope = dict(outer)
        for statement in body:
            if type(statement) not in _STATEMENTS:
                raise Unmodelled(f"{type(statement).__name__} is not a statement of the kernel IR")
            self._check_scope(statement, scope)
            self._check_effects(statement, producing)
            self._check_form(statement)
            effects, bound = statement.effects, {}
            if (binds := effects.binds) is not None:
                _need(binds.name not in scope, f"{binds.name} is bound twice in kernel {self.program.name}")
                bound[binds.name] = binds
            if effects.body is None:
                scope.update(bound)
            else:
                rings = (sync.on for sync in effects.closing if isinstance(sync.on, Ring))
                self.body(effects.body, scope | bound, (*producing, *rings))
        for _, adjacent in groupby(body, type):
            for a, b in combinations([role for role in adjacent if isinstance(role, s.Role)], 2):
                warp, why = max(a.first_warp, b.first_warp), "adjacent roles are the branches of one if/else"
                shared = f"warp {warp} is in role {b.name} and in role {a.name}; {why}"
                _need(warp >= min(role.first_warp + role.warps for role in (a, b)), shared, "convergence")

    def _check_scope(self, statement: s.AnyStatement, scope: dict[str, Expr | Registers | None]) -> None:
        found, where = operands(statement), f"in kernel {self.program.name}"
        for node in walk(*(item for item in found if isinstance(item, Expr))):
            _check_width(node)
            if node.op == "var":
                bound = node.name in scope and (scope[node.name] is None or scope[node.name] is node)
                _need(bound, f"{node.name} is used outside its scope {where}")
        for item in found:
            if isinstance(item, Registers):
                _need(scope.get(item.name) is item, f"{item.name} is used outside its scope {where}")
            elif isinstance(item, Buffer | TensorMap | Ring | MBarriers):
                _need(item in self._owned, f"{item.name} is used {where}, but belongs to another")
            elif isinstance(item, v.Value) and type(item) not in _VALUES:
                raise Unmodelled(f"{type(item).__name__} is not a value of the kernel IR")
            elif isinstance(item, v.Scalar):
                _need(
                    item.name in self.program.floats, f"{item.name} is used {where}, but belongs to another"
                )

    def _check_effects(self, statement: s.AnyStatement, producing: tuple[Ring, ...]) -> None:
        effects = statement.effects
        numbers = [operand for sync in (*effects.syncs, *effects.closing) for operand in sync.operands]
        conditions = [use.guard for use in effects.memory]
        for held in effects.registers:
            _within(
                f"the elements in a fragment of {held.registers.name}",
                held.count,
                range(1, _LOCAL_BYTES),
                "bounds",
            )
            numbers.append(held.start)
            conditions.append(held.condition)
        for use in effects.memory:
            self._check_access(use)
            numbers += use.address.coords
        for limit in effects.limits:
            numbers.append(limit.value)
            if limit.value.is_const and limit.value.sort == "int":
                _within(limit.what, limit.value.lo, limit.allowed(self.program.cluster), "bounds")
        for sort, word, exprs in (("int", "a number", numbers), ("bool", "a condition", conditions)):
            for expr in exprs:
                if expr.sort != sort:
                    raise Malformed(f"{type(statement).__name__} needs {word} in place of {expr}")
        for at in (use.address for use in effects.memory if not use.tensor_map):
            if isinstance(at.buffer, Tensor) and at.buffer.index_bits == 64:
                for node in walk(at.offset):
                    _check_width(node)
        for sync in effects.syncs:
            if sync.kind == "wait_group":
                _within("the groups that a wait leaves in flight", sync.count, range(1 << 16), "barriers")
            elif sync.kind in ("barrier", "barrier_arrive") and sync.count is not None:
                _within(
                    "the threads of a barrier, which counts whole warps,",
                    sync.count,
                    range(WARP, 1025, WARP),
                    "barriers",
                )
            elif sync.kind == "take_empty" and isinstance(sync.on, Ring):
                _need(
                    sync.on not in producing,
                    f"a produce of {sync.on.name} is inside another of the same ring",
                )
            elif sync.kind == "send":
                _need(self.program.cluster > 1, "a send needs a cluster of several blocks", "bounds")
            elif sync.kind == "signal" and isinstance(sync.on, Ring):
                _need(
                    sync.on in producing,
                    f"a TMA load signals the ring {sync.on.name} outside a produce of it",
                    "barriers",
                )

    def _check_access(self, use: MemoryUse) -> None:
        buffer, name, nbytes = use.address.buffer, use.address.buffer.name, use.nbytes
        space = "shared" if isinstance(buffer, SharedBuffer) else "global"
        _need(
            use.space in (None, space), f"this instruction needs {name} to be in {use.space} memory", "bounds"
        )
        _need(
            len(use.address.coords) == len(buffer.shape),
            f"an access needs a coordinate for each axis of {name}",
            "bounds",
        )
        _need(
            not (use.writes and space == "global" and name in self._ranged),
            f"{name} declares its values, so it cannot be written",
        )
        if use.kind in _WIDTHS:
            _need(
                nbytes in _WIDTHS[use.kind],
                f"this access to {name} moves one of {_WIDTHS[use.kind]} bytes, not {nbytes}",
                "alignment",
            )
            _need(
                nbytes * 8 % bits(buffer.dtype) == 0,
                f"an access of {nbytes} bytes splits an element of {name}, of {buffer.dtype}",
                "alignment",
            )
        if use.descriptor and isinstance(buffer, SharedBuffer):
            _check_swizzle(name, use.descriptor.swizzle)
            _need(
                buffer.offset % 16 == 0,
                f"wgmma reads 16-byte aligned memory, which {name} is not",
                "alignment",
            )
            for step in (use.descriptor.leading_bytes, use.descriptor.stride_bytes):
                _need(
                    step in range(0, 1 << 18, 16),
                    f"a descriptor of {name} steps by {step:,}, not a multiple of 16 from 0 to 2^18",
                    "alignment",
                )

    def _check_form(self, statement: s.AnyStatement) -> None:
        """What its effects do not show."""
        match statement:
            case s.Declare(registers):
                most = _LOCAL_BYTES * 8 // bits(registers.dtype)
                _within(f"the elements of {registers.name}", registers.count, range(1, most + 1))
            case s.For(var, start, stop, step):
                _need(
                    {start.sort, stop.sort, step.sort} == {"int"},
                    f"the bounds of loop {var.name} must be numbers",
                )
                _need(step.lo >= 1, f"the step of loop {var.name} must be positive")
            case s.If(condition):
                _need(condition.sort == "bool", f"If needs a condition in place of {condition}")
            case s.Role(name, first, count, registers):
                warps = -(-self.program.threads // WARP)
                _within(f"the first warp of role {name}", first, range(warps), "convergence")
                _within(f"the warps of role {name}", count, range(1, warps - first + 1), "convergence")
                if registers is not None:
                    _within(f"the registers of role {name}", registers, range(24, 257, 8), "convergence")
            case s.Assign(target, value):
                _need(
                    target.dtype == value.dtype,
                    f"{target.registers.name} holds {target.dtype}, not {value.dtype}",
                )
            case s.Index(var, value):
                _need(
                    value.dtype in (*v.INTEGERS, "bool"),
                    f"{var.name} cannot be an index, being {value.dtype}",
                )
            case s.Load(fragment) | s.Store(_, fragment) | s.Send(_, fragment):
                _need(
                    fragment.count * bits(fragment.registers.dtype) % 8 == 0,
                    "an access moves whole bytes",
                    "alignment",
                )
            case s.Atomic(operation, target, data):
                dtype = target.buffer.dtype
                _need(dtype in s.ATOMICS.get(operation, ()), f"there is no atomic {operation} of {dtype}")
                _need(
                    (data.dtype, data.count) == (dtype, 1 + (operation == "compare_swap")),
                    f"{data.name} is not the operands of this atomic",
                )
            case s.TmaPrefetch(box, coords):
                fits = len(coords) == len(box.box) and all(coord.sort == "int" for coord in coords)
                _need(fits, f"a prefetch needs a number for each axis of {box.tensor.name}")
            case s.Mma() | s.Wgmma():
                _check_product(statement)


def _check_product(statement: s.Mma | s.Wgmma) -> None:
    instruction, family = statement.instruction, statement.effects.product
    _need(
        instruction.family == family,
        f"{instruction.name} is given to {family}, but is not of that family",
        "fragments",
    )
    for name, operand, layout, dtype in (
        ("a", statement.a, instruction.a, instruction.dtype),
        ("b", statement.b, instruction.b, instruction.dtype),
        ("d", statement.d, instruction.d, instruction.acc_dtype),
    ):
        if isinstance(operand, Fragment):
            needed = layout.registers * bits(dtype) // 8 if layout else 0
            given = f"but is given {operand.nbytes} of {operand.registers.name}"
            _need(
                operand.nbytes == needed,
                f"operand {name} of {instruction.name} takes {needed} bytes of registers, {given}",
                "fragments",
            )
        else:
            _need(
                operand.k_major or bits(dtype) == 16,
                f"wgmma reads {dtype} only K-major, which {operand.start.buffer.name} is not",
                "alignment",
            )
