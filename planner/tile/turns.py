"""Consumer warpgroups that take turns on the tensor cores."""

from dataclasses import dataclass

from tileproof.constraints.expr import Expr
from tileproof.planner.ir.builder import Builder
from tileproof.planner.ir.program import WARPGROUP


@dataclass(frozen=True, eq=False)
class Turns:
    """Each of `count` warpgroups waits at a named barrier of its own, where the one before it arrives."""

    k: Builder
    count: int
    first_barrier: int

    @property
    def mine(self) -> Expr:
        return self.k.thread // WARPGROUP % self.count

    def wait(self, when: Expr) -> None:
        with self.k.when(when):
            self.k.barrier(self.mine + self.first_barrier, 2 * WARPGROUP)

    def pass_on(self, when: Expr) -> None:
        with self.k.when(when):
            self.k.barrier((self.mine + 1) % self.count + self.first_barrier, 2 * WARPGROUP, wait=False)
