"""What a statement or a value does, in the few terms that the proofs know."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from tileproof.constraints.expr import TRUE, Expr
from tileproof.planner.ir.memory import (
    Address,
    Fragment,
    MatrixDescriptor,
    MBarriers,
    Registers,
    Ring,
    TensorMap,
)
from tileproof.targets.dtypes import bits
from tileproof.targets.target import Feature

if TYPE_CHECKING:
    from tileproof.planner.ir.statements import AnyStatement

WARP = 32
WARPGROUP = 128

Kind: TypeAlias = Literal["plain", "atomic", "matrix", "copy", "send", "tma", "wgmma"]
"""How memory is reached: by a load or store, an atomic, ldmatrix or stmatrix, cp.async, st.async, TMA or wgmma."""


@dataclass(frozen=True, eq=False)
class MemoryUse:
    """A read or a write, made where `guard` holds. An atomic writes, and reads too."""

    address: Address
    kind: Kind
    writes: bool
    nbytes: int
    """What a thread moves. For TMA that is the box, and for wgmma the whole operand."""
    guard: Expr = TRUE
    length: Expr | None = None
    """The bytes that are really touched, where they vary."""
    space: Literal["shared", "global"] | None = None
    """Where the address must be, if the instruction takes only one."""
    tensor_map: TensorMap | None = None
    descriptor: MatrixDescriptor | None = None
    lines: int = 1
    """A wgmma operand's contiguous runs: its rows if it is K-major, and else its depth."""


@dataclass(frozen=True, eq=False)
class RegisterUse:
    """A read or write of `count` elements of `width` bits, from element `start` on, where `condition` holds."""

    registers: Registers
    start: Expr
    width: int
    count: int
    writes: bool
    condition: Expr = TRUE

    @classmethod
    def of(cls, fragment: Fragment, writes: bool, condition: Expr = TRUE) -> RegisterUse:
        array = fragment.registers
        return cls(array, fragment.start, bits(array.dtype), fragment.count, writes, condition)

    def mask(self, start: int) -> int:
        """One bit for each bit of the array."""
        return ((1 << self.width * self.count) - 1) << start * self.width


@dataclass(frozen=True, eq=False)
class Collective:
    """The `threads` of a warp or warpgroup must run it together, and agree on each of `same`."""

    what: str
    threads: int
    whole: bool = True
    """A block that ends inside the warp cannot run it."""
    same: tuple[Expr, ...] = ()


SyncKind: TypeAlias = Literal[
    "commit",  # closes a group of the asynchronous accesses of kind `on`
    "wait_group",  # waits until at most `count` of those groups are in flight
    "wgmma_fence",
    "proxy_fence",
    "warp_barrier",
    "barrier",  # (id,), of `count` threads or of the block
    "barrier_arrive",  # the same, without waiting
    "cluster_barrier",
    "arrive",  # (index, bytes announced), and a rank if the mbarrier is another block's
    "wait",  # (index, parity)
    "signal",  # (index,), and a mask of ranks under multicast: the statement's write is counted off there
    "send",  # (index, rank): the statement's write goes to that block, and is counted off there
    "take_empty",  # waits for the ring's next empty slot, which the statement binds
    "fill",  # (bytes announced,)
    "take_full",  # waits for the ring's next full slot, which the statement binds
    "release",
    "skip",  # (count,): passes so many of the ring's full slots
    "trade",  # moves to `count` registers a thread, and waits until the block has them to give
]


@dataclass(frozen=True, eq=False)
class Sync:
    """One step that waits for something, or orders accesses."""

    kind: SyncKind
    operands: tuple[Expr, ...] = ()
    on: Kind | Ring | MBarriers | None = None
    count: int | None = None

    @property
    def awaits_others(self) -> bool:
        """Whether another thread's accesses can be ordered before what follows it."""
        return self.kind in ("warp_barrier", "barrier", "cluster_barrier", "wait", "take_empty", "take_full")


@dataclass(frozen=True, eq=False)
class Limit:
    """An operand, and the values that its instruction takes: these, or the cluster's ranks, or sets of them."""

    what: str
    value: Expr
    values: range | Literal["ranks", "masks"]

    def allowed(self, cluster: int) -> range:
        if isinstance(self.values, range):
            return self.values
        return range(cluster) if self.values == "ranks" else range(1, 1 << cluster)


@dataclass(frozen=True, eq=False)
class Effects:
    memory: tuple[MemoryUse, ...] = ()
    registers: tuple[RegisterUse, ...] = ()
    """In the order in which they take effect."""
    syncs: tuple[Sync, ...] = ()
    """In order, after the accesses and before the body."""
    body: tuple[AnyStatement, ...] | None = None
    closing: tuple[Sync, ...] = ()
    """After the body."""
    binds: Expr | Registers | None = None
    """In scope in the body if there is one, and else to the end of the enclosing body."""
    collectives: tuple[Collective, ...] = ()
    limits: tuple[Limit, ...] = ()
    pins: tuple[Registers, ...] = ()
    """Arrays whose accesses the compiler may not move across it."""
    product: Literal["mma", "wgmma"] | None = None
    """It adds a product to the registers that it writes. A wgmma's stay in use until it is waited for."""
    shape: tuple[int, ...] = ()
    """A wgmma's. Only those of one shape may share an accumulator with no fence between them."""
    prefetches: bool = False
    """It brings global memory into L2, where every write also goes. So no value depends on when it runs."""
    feature: Feature | None = None
    """What the GPU must have."""
    since: int = 0
    """The first architecture, such as 89, that has its instruction for its types."""
