"""Thread binding: which loop each axis of the grid and of the block takes."""

from collections.abc import Mapping, Sequence

from tileproof.constraints.expr import Expr, ExprLike, all_of, implies
from tileproof.constraints.families.tiling import divides
from tileproof.constraints.rule import Rule, limit

GUARD = "guard"
UNBOUND = "unbound"


def grid_rules(limits: Sequence[int], grid: Sequence[ExprLike]) -> tuple[Rule, ...]:
    return tuple(
        limit(
            f"grid_{axis}", "hardware", f"The grid's {axis} axis is within its limit.", extent, most, "blocks"
        )
        for axis, extent, most in zip("xyz", grid, limits, strict=False)
    )


def cluster_size(most: int, blocks: ExprLike) -> Rule:
    sentence = "A cluster has no more blocks than the GPU schedules together."
    return limit("cluster_size", "hardware", sentence, blocks, most, "blocks")


def block_pairs(cluster_along_m: Expr, sharing_blocks: Expr) -> Rule:
    sentence = "Two blocks that share an instruction are neighbours along m in one cluster."
    return divides("block_pairs", "hardware", sentence, sharing_blocks, cluster_along_m)


def stage_binding(stage: str, axes: Mapping[str, tuple[Expr, Expr]]) -> Rule:
    """`axes` maps each thread axis to its (extent, binding): a loop's name, GUARD or UNBOUND."""
    return Rule(
        f"{stage}_binding",
        "hardware",
        f"In the {stage} phase, each thread axis indexes the writes or is guarded, so that none race.",
        all_of(*(implies(extent > 1, binding != UNBOUND) for extent, binding in axes.values())),
        detail=lambda value: "; ".join(
            f"{value(extent)} threads that differ only in {axis} write each element"
            for axis, (extent, binding) in axes.items()
            if value(extent) > 1 and value(binding) == UNBOUND
        ),
    )


def index_width(index_bits: Expr, largest_offset: ExprLike) -> Rule:
    sentence = "With 32-bit offsets, no element lies 2^31 or more from its tensor's base."
    return limit("index_width", "hardware", sentence, largest_offset, 2**31 - 1, "elements").when(
        index_bits < 64
    )
