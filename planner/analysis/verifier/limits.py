"""Whether the GPU that a kernel names can start it."""

from __future__ import annotations

from tileproof.constraints.ctext import is_wide
from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import maximum, round_up
from tileproof.planner.analysis.verifier.context import Context
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.effects import Effects
from tileproof.planner.ir.program import WARP, Module, Program, all_statements
from tileproof.targets import get_target
from tileproof.targets.catalog import instructions
from tileproof.targets.target import Feature, Target

_MOST_THREADS_ALONG_Z = 64
_MOST_PARAMETER_BYTES = 32764
_FIRST_WITH_MBARRIERS = 80
_SHARED_ON_EVERY_GPU = 48 * 1024


def check_limits(context: Context, module: Module, target: Target | None) -> None:
    program, arch = context.launch.program, module.arch
    effects = [item.effects for item in all_statements(program.body)]
    if (since := max((each.since for each in effects), default=0)) > module.sm:
        context.refute("bounds", f"it uses an instruction or a type of sm_{since}, which {arch} lacks")
    if any(program.all_mbarriers) and module.sm < _FIRST_WITH_MBARRIERS:
        context.refute("bounds", f"it uses mbarriers, which {arch} lacks")
    try:
        target = target or get_target(arch)
    except InputError:
        # CUDA GPUs all have the same limits on blocks, grids and registers.
        target = get_target("sm_90")
        special = _features(program) or any(each.product or _orders_wgmma(each) for each in effects)
        if program.shared_bytes > _SHARED_ON_EVERY_GPU or program.cluster > 1 or special:
            context.ledger.leave_open(f"the shared memory and the features of {arch} are not known", "bounds")
    else:
        _check_model(context, target)
    limits = target.limits
    warps = int(round_up(-(-program.threads // WARP), limits.register_partitions))
    registers = program.registers or 0
    for count, what, limit in (
        (program.threads, "threads", limits.threads_per_block),
        (program.block[2], "threads along z", _MOST_THREADS_ALONG_Z),
        (_parameter_bytes(program), "bytes of parameters", _MOST_PARAMETER_BYTES),
        (registers, "registers a thread", limits.registers_per_thread),
        (warps * int(round_up(registers * WARP, limits.register_unit)), "registers", limits.registers_per_sm),
    ):
        if count > limit:
            context.refute("bounds", f"a block has {count:,} {what}, and {arch} allows {limit:,}")
    with context.ledger.attempt("the grid", "bounds", "convergence"):
        _check_grid(context, arch, limits.grid)


def _parameter_bytes(program: Program) -> int:
    """Each is aligned to its own size."""
    end = 128 * len(program.tensor_maps) + 8 * len(program.pointers)
    for size in program.sizes:
        end = int(round_up(end, 8)) + 8 if is_wide(size.lo, size.hi) else end + 4
    return end + 4 * len(program.floats)


def _check_grid(context: Context, arch: str, limits: tuple[int, int, int]) -> None:
    program, prover = context.launch.program, context.prover
    for axis, extent, limit in zip("xyz", program.grid, limits, strict=True):
        if (values := prover.counterexample((), extent <= limit, program.sizes)) is not None:
            message = f"the grid has over {limit:,} blocks along {axis}, the most that {arch} allows"
            repair = "loop over the work in each block" if axis == "x" else "bind that loop to x"
            context.refute("bounds", message, values, repair=repair)
        if (values := prover.counterexample((), extent >= 0, program.sizes)) is not None:
            context.refute("bounds", f"the grid has a negative extent along {axis}", values)
    whole = maximum(program.grid[0], 0) % program.cluster == 0
    if (values := prover.counterexample((), whole, program.sizes)) is not None:
        context.refute("convergence", f"the grid is not whole clusters of {program.cluster}", values)


def _check_model(context: Context, target: Target) -> None:
    """What differs from one GPU to the next."""
    program, limits = context.launch.program, target.limits
    for count, what, limit in (
        (program.shared_bytes, "bytes of shared memory", limits.shared_per_block),
        (program.cluster, "blocks in a cluster", limits.cluster_size),
    ):
        if count > limit:
            context.refute("bounds", f"it takes {count:,} {what}, and {target.arch} allows {limit:,}")
    lacking: list[str] = [feature for feature in _features(program) if not target.has(feature)]
    used = (item.instruction for item in all_statements(program.body) if isinstance(item, s.Mma | s.Wgmma))
    lacking += (
        f"{item.name} for {item.dtype}"
        for item in used
        if item.name not in instructions(target, item.dtype, item.acc_dtype)
    )
    if any(_orders_wgmma(item.effects) for item in all_statements(program.body)) and not any(
        name.startswith("wgmma") for name in instructions(target, "f16", "f32")
    ):
        lacking.append("wgmma")
    for name in lacking:
        context.refute("bounds", f"it uses {name}, which {target.arch} lacks")


def _features(program: Program) -> list[Feature]:
    used = [feature for item in all_statements(program.body) if (feature := item.effects.feature)]
    return [*used, "tma"] if program.tensor_maps else used


def _orders_wgmma(effects: Effects) -> bool:
    return any(sync.kind == "wgmma_fence" or sync.on == "wgmma" for sync in effects.syncs)
