"""Arithmetic that runs one slice of K behind its reads from shared memory.

The last slice of a step is then added after the next step's barrier, while that step's first reads are under
way. Without it, every warp of the block would wait for those at the same time.
"""

from collections.abc import Callable

from tileproof.constraints.expr import ExprLike
from tileproof.planner.ir.builder import Builder, RegisterArray


class Lag:
    """Create it before the steps. It starts with a slice of zeros, which spares the loop a branch."""

    def __init__(
        self,
        k: Builder,
        dtype: str,
        counts: tuple[int, int],
        add: Callable[[RegisterArray, RegisterArray], None],
    ) -> None:
        self.k, self.add = k, add
        self.held = [k.registers(f"{x}_behind", dtype, count) for x, count in zip("ab", counts, strict=True)]
        for array in self.held:
            array.fill(0)

    def push(self, a: RegisterArray, b: RegisterArray, number: ExprLike = 0) -> None:
        """Adds the slice before, and keeps slice `number` of these. The compiler only renames registers for it."""
        self.flush()
        for held, new in zip(self.held, (a, b), strict=True):
            with self.k.unrolled("word", held.registers.words) as word:
                held.view("u32")[word] = new.view("u32")[word + number * held.registers.words]

    def flush(self) -> None:
        self.add(*self.held)
