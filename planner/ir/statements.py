"""What a kernel's threads do. Every thread runs the same body.

There is no mutable integer: each index is an expression of thread, block, sizes, loop variables, ring
slots and values that `Index` has bound. A variable is in scope from where it is bound to the end of the enclosing body.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from tileproof.constraints.errors import Undecided
from tileproof.constraints.expr import Expr, lift
from tileproof.planner.ir.effects import (
    WARP,
    WARPGROUP,
    Collective,
    Effects,
    Limit,
    MemoryUse,
    RegisterUse,
    Sync,
)
from tileproof.planner.ir.memory import (
    MBARRIER_COUNTS,
    Address,
    Fragment,
    MatrixDescriptor,
    MBarriers,
    Registers,
    Ring,
    TensorMap,
)
from tileproof.planner.ir.values import INTEGERS, NUMBERS, Element, Value
from tileproof.targets.dtypes import bits
from tileproof.targets.instruction import Instruction


class Statement:
    """A new kind declares its `effects` and joins `AnyStatement`; mypy then names each place that must take it."""

    @property
    @abstractmethod
    def effects(self) -> Effects:
        raise Undecided(f"{type(self).__name__} does not declare its effects")


@dataclass(frozen=True, eq=False)
class Comment(Statement):
    text: str

    effects = Effects()


@dataclass(frozen=True, eq=False)
class Let(Statement):
    var: Expr
    value: Expr

    @cached_property
    def effects(self) -> Effects:
        return Effects(binds=self.var)


@dataclass(frozen=True, eq=False)
class Index(Statement):
    """Binds `var` to an i32 or u32, or to a condition as 0 or 1."""

    var: Expr
    value: Value

    @cached_property
    def effects(self) -> Effects:
        return replace(self.value.effects, binds=self.var)


@dataclass(frozen=True, eq=False)
class Declare(Statement):
    registers: Registers

    @cached_property
    def effects(self) -> Effects:
        return Effects(binds=self.registers)


@dataclass(frozen=True, eq=False)
class For(Statement):
    """`for var in range(start, stop, step)`, with a positive step. Unrolling needs constant bounds."""

    var: Expr
    start: Expr
    stop: Expr
    step: Expr
    unroll: bool
    body: tuple[AnyStatement, ...]

    @cached_property
    def effects(self) -> Effects:
        return Effects(body=self.body, binds=self.var)


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Expr
    body: tuple[AnyStatement, ...]

    @cached_property
    def effects(self) -> Effects:
        return Effects(body=self.body)


@dataclass(frozen=True, eq=False)
class Role(Statement):
    """The part that `warps` whole warps play. Adjacent roles are the branches of one if/else.

    `registers`, if set, is the budget that they move to with setmaxnreg.
    """

    name: str
    first_warp: int
    warps: int
    registers: int | None
    body: tuple[AnyStatement, ...]

    @cached_property
    def effects(self) -> Effects:
        if self.registers is None:
            return Effects(body=self.body)
        trade, together = Sync("trade", count=self.registers), Collective("setmaxnreg", WARPGROUP)
        return Effects(syncs=(trade,), body=self.body, collectives=(together,), feature="setmaxnreg")


@dataclass(frozen=True, eq=False)
class Assign(Statement):
    target: Element
    value: Value

    @cached_property
    def effects(self) -> Effects:
        computed = self.value.effects
        return replace(computed, registers=(*computed.registers, self.target.use(writes=True)))


@dataclass(frozen=True, eq=False)
class Load(Statement):
    """One aligned access of 1, 2, 4, 8 or 16 bytes. Where `guard` fails it reads nothing and gives zeros."""

    target: Fragment
    source: Address
    guard: Expr

    @cached_property
    def effects(self) -> Effects:
        read = MemoryUse(self.source, "plain", False, self.target.nbytes, self.guard)
        return Effects((read,), (RegisterUse.of(self.target, True),))


@dataclass(frozen=True, eq=False)
class Store(Statement):
    """One aligned access of 1, 2, 4, 8 or 16 bytes, made where `guard` holds."""

    target: Address
    source: Fragment
    guard: Expr

    @cached_property
    def effects(self) -> Effects:
        write = MemoryUse(self.target, "plain", True, self.source.nbytes, self.guard)
        return Effects((write,), (RegisterUse.of(self.source, False, self.guard),))


@dataclass(frozen=True, eq=False)
class Send(Statement):
    """st.async of 4, 8 or 16 aligned bytes to `target` in block `rank` of the cluster.

    They are counted off that block's `signal[signal_index]`. It orders no other access of the thread.
    """

    target: Address
    source: Fragment
    rank: Expr
    signal: MBarriers
    signal_index: Expr

    @cached_property
    def effects(self) -> Effects:
        return Effects(
            (MemoryUse(self.target, "send", True, self.source.nbytes, space="shared"),),
            (RegisterUse.of(self.source, False),),
            syncs=(Sync("send", (self.signal_index, self.rank), self.signal),),
            limits=(_index_into(self.signal, self.signal_index), Limit("a cluster rank", self.rank, "ranks")),
            feature="cluster",
        )


ATOMICS = {
    "add": (*NUMBERS, "f16", "bf16"),
    "exchange": NUMBERS,
    **dict.fromkeys(("min", "max", "and", "or", "xor", "compare_swap"), INTEGERS),
}


@dataclass(frozen=True, eq=False)
class Atomic(Statement):
    """Updates one element with the operands in `data`, whose first element then takes the old value.

    It orders nothing. The operands of compare_swap are the value expected and the one to put in its place.
    """

    operation: str
    target: Address
    data: Registers

    @cached_property
    def effects(self) -> Effects:
        read, old = (Fragment(self.data, lift(0), count) for count in (self.data.count, 1))
        update = MemoryUse(self.target, "atomic", True, old.nbytes)
        uses = RegisterUse.of(read, False), RegisterUse.of(old, True)
        return Effects((update,), uses, since=90 if self.data.dtype == "bf16" else 0)


@dataclass(frozen=True, eq=False)
class AsyncCopy(Statement):
    """cp.async of 4, 8 or 16 bytes. It reads the first `valid_bytes` (0 to `nbytes`) and zeroes the rest."""

    target: Address
    source: Address
    nbytes: int
    valid_bytes: Expr

    @cached_property
    def effects(self) -> Effects:
        valid = self.valid_bytes
        read = MemoryUse(self.source, "copy", False, self.nbytes, valid > 0, valid, "global")
        write = MemoryUse(self.target, "copy", True, self.nbytes, space="shared")
        return Effects((read, write), feature="cp_async")


@dataclass(frozen=True, eq=False)
class AsyncCommit(Statement):
    effects = Effects(syncs=(Sync("commit", on="copy"),), feature="cp_async")


@dataclass(frozen=True, eq=False)
class AsyncWait(Statement):
    """Waits until at most `pending` of this thread's committed cp.async groups are in flight."""

    pending: int

    @cached_property
    def effects(self) -> Effects:
        return Effects(syncs=(Sync("wait_group", on="copy", count=self.pending),), feature="cp_async")


@dataclass(frozen=True, eq=False)
class LoadMatrix(Statement):
    """ldmatrix of one 8 x 16-byte matrix for each word of `target` (1, 2 or 4).

    Lane 8i + r gives the address of row r of matrix i. The other lanes' addresses are not used.
    """

    target: Fragment
    source: Address
    transpose: bool

    @cached_property
    def effects(self) -> Effects:
        return _matrices("ldmatrix", self.source, self.target, False)


@dataclass(frozen=True, eq=False)
class StoreMatrix(Statement):
    """stmatrix, the inverse of LoadMatrix."""

    target: Address
    source: Fragment
    transpose: bool

    @cached_property
    def effects(self) -> Effects:
        return replace(_matrices("stmatrix", self.target, self.source, True), feature="stmatrix")


@dataclass(frozen=True, eq=False)
class Mma(Statement):
    """mma.sync: d += a * b. A tf32 instruction ignores the low 13 bits of its operands."""

    instruction: Instruction
    d: Fragment
    a: Fragment
    b: Fragment

    @cached_property
    def effects(self) -> Effects:
        reads = (RegisterUse.of(part, False) for part in (self.a, self.b, self.d))
        uses = (*reads, RegisterUse.of(self.d, True))
        return Effects(registers=uses, collectives=(Collective("mma", WARP),), product="mma")


@dataclass(frozen=True, eq=False)
class Wgmma(Statement):
    """d = a * b + (d if accumulate else 0). Its operands and `d` are in use until a WgmmaWait covers it."""

    instruction: Instruction
    d: Fragment
    a: MatrixDescriptor | Fragment
    b: MatrixDescriptor
    accumulate: Expr

    @cached_property
    def effects(self) -> Effects:
        shape, memory, held = self.instruction, [], []
        for operand, rows in ((self.a, shape.m), (self.b, shape.n)):
            if isinstance(operand, Fragment):
                held.append(RegisterUse.of(operand, False))
                continue
            nbytes, lines = rows * shape.k * bits(shape.dtype) // 8, rows if operand.k_major else shape.k
            memory.append(
                MemoryUse(
                    operand.start, "wgmma", False, nbytes, space="shared", descriptor=operand, lines=lines
                )
            )
        uses = (*held, RegisterUse.of(self.d, False, self.accumulate), RegisterUse.of(self.d, True))
        together = Collective(
            "wgmma", WARPGROUP, same=(self.accumulate, *(use.address.offset for use in memory))
        )
        return Effects(
            tuple(memory), uses, collectives=(together,), product="wgmma", shape=(shape.n, shape.k)
        )


@dataclass(frozen=True, eq=False)
class WgmmaFence(Statement):
    """Orders ordinary accesses to registers before the wgmmas that follow.

    `registers` only stops the compiler from moving accesses to those arrays across it.
    """

    registers: tuple[Registers, ...]

    @cached_property
    def effects(self) -> Effects:
        together = Collective("a wgmma fence", WARPGROUP)
        return Effects(syncs=(Sync("wgmma_fence"),), collectives=(together,), pins=self.registers)


@dataclass(frozen=True, eq=False)
class WgmmaCommit(Statement):
    effects = Effects(
        syncs=(Sync("commit", on="wgmma"),), collectives=(Collective("a wgmma commit", WARPGROUP),)
    )


@dataclass(frozen=True, eq=False)
class WgmmaWait(Statement):
    """Waits until at most `pending` of this warp's groups are in flight. `registers` is as in WgmmaFence."""

    pending: int
    registers: tuple[Registers, ...]

    @cached_property
    def effects(self) -> Effects:
        wait, together = (
            Sync("wait_group", on="wgmma", count=self.pending),
            Collective("a wgmma wait", WARPGROUP),
        )
        return Effects(syncs=(wait,), collectives=(together,), pins=self.registers)


@dataclass(frozen=True, eq=False)
class TmaLoad(Statement):
    """Copies the box at `coords`, with zeros outside the tensor, and counts its bytes off a barrier.

    That is the full barrier of the enclosing Produce, or `signal[signal_index]`. With a `multicast` mask
    of cluster ranks, the data and the signal go to the same place in each of those blocks.
    """

    target: Address
    source: TensorMap
    coords: tuple[Expr, ...]
    signal: Ring | MBarriers
    signal_index: Expr
    multicast: Expr | None

    @cached_property
    def effects(self) -> Effects:
        masks = () if self.multicast is None else (self.multicast,)
        limits = [Limit("a multicast mask", mask, "masks") for mask in masks]
        if isinstance(self.signal, MBarriers):
            limits.append(_index_into(self.signal, self.signal_index))
        return Effects(
            _box(self.source, self.coords, self.target, loads=True),
            syncs=(Sync("signal", (self.signal_index, *masks), self.signal),),
            limits=tuple(limits),
            feature="multicast" if masks else "tma",
        )


@dataclass(frozen=True, eq=False)
class TmaStore(Statement):
    """Copies a box to `coords`, leaving out what falls outside the tensor."""

    target: TensorMap
    coords: tuple[Expr, ...]
    source: Address

    @cached_property
    def effects(self) -> Effects:
        return Effects(_box(self.target, self.coords, self.source, loads=False), feature="tma")


@dataclass(frozen=True, eq=False)
class TmaPrefetch(Statement):
    """Starts to bring a box into L2, leaving out what falls outside the tensor. No value depends on it."""

    source: TensorMap
    coords: tuple[Expr, ...]

    effects = Effects(prefetches=True, feature="tma")


@dataclass(frozen=True, eq=False)
class TmaStoreCommit(Statement):
    effects = Effects(syncs=(Sync("commit", on="tma"),), feature="tma")


@dataclass(frozen=True, eq=False)
class TmaStoreWait(Statement):
    """Waits until at most `pending` of this thread's store groups are still reading shared memory."""

    pending: int

    @cached_property
    def effects(self) -> Effects:
        return Effects(syncs=(Sync("wait_group", on="tma", count=self.pending),), feature="tma")


@dataclass(frozen=True, eq=False)
class ProxyFence(Statement):
    """Orders this thread's ordinary shared accesses before later ones by TMA and wgmma.

    Writes need it to be seen, and reads need it before TMA overwrites what they read.
    """

    effects = Effects(syncs=(Sync("proxy_fence"),), since=90)


@dataclass(frozen=True, eq=False)
class Barrier(Statement):
    """Named barrier `id` (0 to 15) of `threads` threads, or of the block. Without `wait` it only arrives."""

    id: Expr
    threads: int | None
    wait: bool

    @cached_property
    def effects(self) -> Effects:
        return Effects(
            syncs=(Sync("barrier" if self.wait else "barrier_arrive", (self.id,), count=self.threads),),
            collectives=(Collective("a barrier", WARP, False, (self.id,)),),
            limits=(Limit("the id of a barrier", self.id, range(16)),),
        )


@dataclass(frozen=True, eq=False)
class WarpBarrier(Statement):
    effects = Effects(syncs=(Sync("warp_barrier"),), collectives=(Collective("a warp barrier", WARP, False),))


@dataclass(frozen=True, eq=False)
class ClusterBarrier(Statement):
    effects = Effects(
        syncs=(Sync("cluster_barrier"),),
        collectives=(Collective("a cluster barrier", WARP, False),),
        feature="cluster",
    )


@dataclass(frozen=True, eq=False)
class MBarrierArrive(Statement):
    """One arrival from each thread that runs it, on this block's barrier or on that of cluster `rank`."""

    barriers: MBarriers
    index: Expr
    expect_bytes: Expr
    rank: Expr | None

    @cached_property
    def effects(self) -> Effects:
        ranks = () if self.rank is None else (self.rank,)
        limits = (Limit("a cluster rank", rank, "ranks") for rank in ranks)
        return Effects(
            syncs=(Sync("arrive", (self.index, self.expect_bytes, *ranks), self.barriers),),
            limits=(_index_into(self.barriers, self.index), _announced(self.expect_bytes), *limits),
            feature="cluster" if ranks else "tma" if self.expect_bytes.hi else None,
        )


@dataclass(frozen=True, eq=False)
class MBarrierWait(Statement):
    """Waits until the phase of this parity is over, that is while the current phase has it."""

    barriers: MBarriers
    index: Expr
    parity: Expr

    @cached_property
    def effects(self) -> Effects:
        return Effects(
            syncs=(Sync("wait", (self.index, self.parity), self.barriers),),
            limits=(_index_into(self.barriers, self.index), Limit("a parity", self.parity, range(2))),
        )


@dataclass(frozen=True, eq=False)
class Produce(Statement):
    """Waits until the next slot is empty, binds `slot`, runs `body`, then arrives on the slot's full barrier.

    Each thread's arrival also announces its `expect_bytes` of TMA traffic into this block.
    """

    ring: Ring
    slot: Expr
    expect_bytes: Expr
    body: tuple[AnyStatement, ...]

    @cached_property
    def effects(self) -> Effects:
        return Effects(
            syncs=(Sync("take_empty", on=self.ring),),
            body=self.body,
            closing=(Sync("fill", (self.expect_bytes,), self.ring),),
            binds=self.slot,
            limits=(_announced(self.expect_bytes),),
            feature="tma" if self.expect_bytes.hi else None,
        )


@dataclass(frozen=True, eq=False)
class Acquire(Statement):
    """Waits until the next slot is full, and binds `slot`."""

    ring: Ring
    slot: Expr

    @cached_property
    def effects(self) -> Effects:
        return Effects(syncs=(Sync("take_full", on=self.ring),), binds=self.slot)


@dataclass(frozen=True, eq=False)
class Release(Statement):
    """Gives back the oldest slot still held: the warp syncs, then arrives once on its empty barrier."""

    ring: Ring

    @cached_property
    def effects(self) -> Effects:
        together = Collective("the release of a slot", WARP, False)
        return Effects(syncs=(Sync("warp_barrier"), Sync("release", on=self.ring)), collectives=(together,))


@dataclass(frozen=True, eq=False)
class Skip(Statement):
    """Moves the cursors of Acquire and Release past `count` slots that other threads take. It waits for nothing."""

    ring: Ring
    count: Expr

    @cached_property
    def effects(self) -> Effects:
        within = Limit("the slots that are skipped", self.count, range(2**31 - self.ring.stages))
        return Effects(syncs=(Sync("skip", (self.count,), self.ring),), limits=(within,))


Structure: TypeAlias = Comment | Let | Index | For | If | Role | Produce | Acquire
"""The statements that name integers or nest others."""
Computation: TypeAlias = (
    Declare | Assign | Load | Store | Send | Atomic | AsyncCopy | LoadMatrix | StoreMatrix | Mma | Wgmma
    | TmaLoad | TmaStore | TmaPrefetch
)  # fmt: skip
Synchronisation: TypeAlias = (
    AsyncCommit | AsyncWait | WgmmaFence | WgmmaCommit | WgmmaWait | TmaStoreCommit | TmaStoreWait | ProxyFence
    | Barrier | WarpBarrier | ClusterBarrier | MBarrierArrive | MBarrierWait | Release | Skip
)  # fmt: skip
AnyStatement: TypeAlias = Structure | Computation | Synchronisation


def _matrices(what: str, rows: Address, held: Fragment, stores: bool) -> Effects:
    use = MemoryUse(rows, "matrix", stores, held.nbytes, space="shared")
    together = Collective(what, WARP)
    return Effects((use,), (RegisterUse.of(held, not stores),), collectives=(together,), since=75)


def _box(box: TensorMap, coords: tuple[Expr, ...], shared: Address, loads: bool) -> tuple[MemoryUse, ...]:
    return (
        MemoryUse(Address(box.tensor, coords), "tma", not loads, box.nbytes, space="global", tensor_map=box),
        MemoryUse(shared, "tma", loads, box.nbytes, space="shared", tensor_map=box),
    )


def _index_into(barriers: MBarriers, index: Expr) -> Limit:
    return Limit(f"the index into {barriers.name}", index, range(barriers.count))


def _announced(nbytes: Expr) -> Limit:
    return Limit("the bytes announced to an mbarrier", nbytes, range(MBARRIER_COUNTS))
