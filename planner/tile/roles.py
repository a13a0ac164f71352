"""A block's producers and consumers: their warps, their registers, and the rules over both."""

from collections.abc import Iterable
from dataclasses import dataclass

from tileproof.constraints.expr import (
    FALSE,
    Expr,
    ExprLike,
    lift,
    maximum,
    minimum,
    select,
)
from tileproof.constraints.families import resources
from tileproof.constraints.families.tiling import divides
from tileproof.constraints.rule import Rule, limit
from tileproof.planner.ir.program import WARP, WARPGROUP
from tileproof.planner.tile.fields import Fields, needs_feature
from tileproof.targets.target import Target

CONSUMER_BARRIER = 1  # a block takes all named barriers up to its highest, and an SM has only 64
STAGING_BARRIER = CONSUMER_BARRIER + 1  # and on, one for each consumer warpgroup
# ptxas refuses a kernel whose register limit is below one instruction's accumulator plus this many.
_COMPILER_RESERVE = 26
_FEWEST_REGISTERS = 24  # ptxas raises a lower limit to this
_WARP_TILE_RULES = ("warp_tiles_cover", "warp_tile_m_divides", "warp_tile_n_divides")


@dataclass(frozen=True, eq=False)
class Roles:
    """A block's warps: consumers first, then producers. Budgets of zero mean no setmaxnreg."""

    warps: Expr
    producer_warps: Expr
    registers: Expr
    producer_registers: Expr
    consumer_registers: Expr
    own_tiles: Expr = FALSE
    """Each consumer warpgroup has work tiles of its own."""

    @property
    def trades_registers(self) -> Expr:
        return (self.consumer_registers > 0) | (self.producer_registers > 0)

    @property
    def consumer_warps(self) -> Expr:
        return maximum(self.warps - self.producer_warps, 0)

    @property
    def tile_warps(self) -> Expr:
        """The consumers that share a work tile."""
        return select(self.own_tiles, minimum(self.consumer_warps, WARPGROUP // WARP), self.consumer_warps)

    @property
    def consumer_budget(self) -> Expr:
        return select(self.consumer_registers > 0, self.consumer_registers, self.registers)

    def whole_warpgroups(self, is_wgmma: Expr) -> Rule:
        sentence = "wgmma is issued by whole warpgroups of four warps."
        return divides("whole_warpgroups", "hardware", sentence, 4, self.consumer_warps).when(is_wgmma)

    def rules(self, target: Target, accumulator_words: ExprLike) -> tuple[Rule, ...]:
        """Threads and registers. `accumulator_words` is what the largest single instruction holds."""
        roles = (
            ("producers", minimum(self.producer_warps, self.warps), self.producer_registers),
            ("consumers", self.consumer_warps, self.consumer_registers),
        )
        traded = resources.role_register_rules(target.limits, WARP, self.registers, roles)
        words = lift(accumulator_words)
        return (
            resources.block_threads(target.limits, self.warps * WARP),
            Rule(
                "has_consumers",
                "hardware",
                "Some of a block's warps compute.",
                self.warps > self.producer_warps,
            ).implied(*_WARP_TILE_RULES),
            *resources.register_rules(target.limits, WARP, self.warps, self.registers),
            needs_feature(target, "setmaxnreg", "setmaxnreg", self.trades_registers),
            *(rule.when(self.trades_registers) for rule in traded),
            Rule(
                "role_register_traders",
                "lowering",
                "setmaxnreg moves registers from producers to consumers, so it needs producer warps.",
                self.producer_warps > 0,
                definition=True,
            ).when(self.trades_registers),
            limit(
                "instruction_registers",
                "hardware",
                "One instruction's fragments fit in a thread's registers, before and after setmaxnreg.",
                select(words > 1, words + _COMPILER_RESERVE, _FEWEST_REGISTERS),
                minimum(self.registers, self.consumer_budget),
                "registers",
            ),
        )


def role_fields(
    fields: Fields,
    warps: Iterable[int],
    producer_warps: Iterable[int],
    registers: Iterable[int],
    producer_registers: Iterable[int],
    consumer_registers: Iterable[int],
) -> Roles:
    """The arguments are the values to search."""
    return Roles(
        fields.number("warps", 1, 1024, warps, "Warps in a block, producers included."),
        fields.one_of("producer_warps", (0, 1, 2, 3, 4, 8), "Warps that only load.", producer_warps, False),
        fields.number("registers", 1, 1024, registers, "Registers per thread at launch, at most.", False),
        fields.number(
            "producer_registers",
            0,
            512,
            producer_registers,
            "Registers per producer thread after setmaxnreg; 0 for no setmaxnreg.",
            False,
        ),
        fields.number(
            "consumer_registers",
            0,
            512,
            consumer_registers,
            "Registers per consumer thread after setmaxnreg; 0 for no setmaxnreg.",
            False,
        ),
    )
