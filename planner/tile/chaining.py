"""A product whose left operand is the result of another, passed on in registers or through shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tileproof.constraints.expr import Expr, implies, lift, select
from tileproof.constraints.families import chaining
from tileproof.constraints.families.tiling import divides
from tileproof.constraints.layout_algebra import source_register
from tileproof.constraints.rule import Rule, limit
from tileproof.planner.ir.program import WARPGROUP
from tileproof.planner.ir.values import pack
from tileproof.planner.tile.cost import Work
from tileproof.planner.tile.fields import known
from tileproof.planner.tile.fragments import Accumulator, store_fragments
from tileproof.planner.tile.products import TensorCoreProduct

_HAND_OVER_BARRIER = 8  # one for each of at most seven warpgroups


@dataclass(eq=False)
class ChainedProduct(TensorCoreProduct):
    """Each issuer keeps the rows that it had in the `first` product, and takes all the columns of B."""

    first: TensorCoreProduct

    def rules(self) -> Iterator[Rule]:
        first, second = self.first.instruction, self.instruction
        _, width, depth = second.shape
        sentence = "The output's columns hold a whole number of the second product's instructions."
        yield divides("pv_n_divides", "hardware", sentence, width, self.b.extent)
        sentence = "A tile of keys holds a whole number of the second product's instructions."
        yield divides("pv_k_divides", "hardware", sentence, depth, self.b.depth)
        panel = self.b.span // self.b.size
        yield Rule(
            "pv_panels",
            "lowering",
            "If several wgmmas span the V tile, each reads whole panels or stays inside one panel.",
            implies(
                self.first.is_wgmma, (width % panel == 0) | (panel % width == 0) | (width == self.b.extent)
            ),
            detail=lambda value: f"it is {value(width)} columns wide and a panel is {value(panel)}",
        )
        results = {name: item.d for name, item in first.offered.items()}
        operands = {name: item.a for name, item in second.offered.items()}
        yield chaining.same_rows(first.var, results, second.var, results, "lowering")
        feeds = chaining.feeds_operand(first.var, results, second.var, operands, "hardware")
        yield feeds.when(self.a_in_registers)
        whole_rows = limit(
            "scores_in_registers",
            "lowering",
            "Scores stay in registers only if each issuing warp or warpgroup has whole rows of them to itself.",
            self.first.issuers,
            self.a.extent // first.shape[0],
            "issuers along the rows",
        )
        yield replace(whole_rows, holds=whole_rows.holds & (self.first.warp_tile[1] == self.a.depth))

    def work(self) -> Work:
        stored = select(self.a_in_registers, 0, self.a.nbytes)
        # Like the statistics, the two barriers around the hand-over cost by the row.
        rows = select(self.a_in_registers, 0, self.a.extent // 2)
        return super().work() + Work(shared_bytes=stored, statistics=rows)

    def accumulator(self, name: str) -> Accumulator:
        acc = super().accumulator(name)
        if known(self.is_wgmma):
            acc.array.fill(0)
        if known(self.a_in_registers):
            self._operand = self.hold_a("probabilities")
        return acc

    def take(self, result: Accumulator) -> None:
        """Rounds the first product's result into this one's left operand."""
        k, per_word = self.k, 4 // self.a.size
        if self.held:
            with k.unrolled("word", self.held.registers.words) as word:
                wanted = (
                    source_register(result.layout, self._operand, word * per_word + e)
                    for e in range(per_word)
                )
                self.held.view("u32")[word] = pack(self.a.dtype, *(result.array[index] for index in wanted))
            return
        self._sync_issuer()
        count, top = result.layout.registers, result.warp_corner[0]
        store_fragments(result, result.array.__getitem__, lift(0), count, self.a, lift(0), top)
        if known(self.is_wgmma):
            k.proxy_fence()
        self._sync_issuer()

    def _sync_issuer(self) -> None:
        if known(self.is_wgmma):
            self.k.barrier(self.issuer + _HAND_OVER_BARRIER, WARPGROUP)
        else:
            self.k.warp_barrier()

    @property
    def issuer(self) -> Expr:
        return self.k.thread // self.instruction.chosen.lanes % int(self.issuers)
