"""For `triton.autotune`: configs out of a shortlist, and a pruner for a grid of one's own."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tileproof.constraints.errors import CompileError, InputError, unknown_name
from tileproof.constraints.formulation import Formulation
from tileproof.planner.backends import get_model
from tileproof.planner.backends.triton import generator
from tileproof.planner.backends.triton.compiler import import_triton
from tileproof.planner.backends.triton.dialect import ATTENTION_KEYS, MATMUL_KEYS, backend
from tileproof.planner.backends.triton.kernel import TritonKernel, as_written
from tileproof.planner.backends.triton.releases import NEWEST, RELEASES, installed_version
from tileproof.planner.operations import Operation
from tileproof.planner.search.plans.plan import Plan
from tileproof.planner.tools.triton import recognise
from tileproof.planner.tools.triton.jitted import KernelVerdict, check_triton_kernel
from tileproof.planner.tools.triton.judge import evaluator, report
from tileproof.targets import get_target
from tileproof.targets.target import Target

# The limits whose breach Triton's autotuner finds only after it has compiled the config.
_PRUNING_RULES = ("shared_memory", "block_threads", "wgmma_registers")


def _checked_names(names: Mapping[str, str] | None, fields: Iterable[str]) -> dict[str, str]:
    if not isinstance(names, Mapping | None) or not all(isinstance(n, str) for n in (names or {}).values()):
        raise InputError("names maps fields to the kernel's parameters, such as {'tile_m': 'BLOCK_SIZE_M'}")
    known = list(fields)
    for field in names or ():
        if field not in known:
            raise unknown_name("schedule field", field, known)
    return dict(names or {})


def triton_configs(plans: Plan | Iterable[Plan], names: Mapping[str, str] | None = None) -> list[Any]:
    """A `triton.Config` for each plan, as from `shortlist(op, target, lowering="triton")`.

    `names` maps the fields that the kernel takes to its parameters. The default is BLOCK_M, BLOCK_N and for
    a matmul BLOCK_K and GROUP_M.
    """
    configs = []
    for plan in plans if isinstance(plans, Iterable) and not isinstance(plans, Plan) else [plans]:
        if not isinstance(plan, Plan) or not plan.lowering.startswith("triton"):
            raise InputError('triton_configs takes plans made with lowering="triton", such as a shortlist')
        usual = MATMUL_KEYS if "tile_k" in plan.schedule else ATTENTION_KEYS
        keywords = {
            name: plan.schedule[field] for field, name in (_checked_names(names, usual) or usual).items()
        }
        configs.append(import_triton().Config(keywords, plan.schedule.warps, plan.schedule.stages))
    return configs


class Pruner(dict[str, Any]):
    """Serves as `prune_configs_by` itself, or as the `early_config_prune` of such a dict."""

    def __init__(self, op: Operation | None, target: Target | None, names: Mapping[str, str]) -> None:
        super().__init__(early_config_prune=self.__call__)
        self._op, self._target, self._names = op, target, names
        self.dropped: list[Any] = []
        """The configs that the latest call left out."""

    def __call__(
        self, configs: Sequence[Any], named_args: Mapping[str, Any] | None = None, **keywords: Any
    ) -> list[Any]:
        arguments = {**(named_args or {}), **keywords}
        unfit = self._unfit(configs, arguments, keywords)
        if all(unfit):  # Triton then says why, which is more use than its error for an empty list
            unfit = [False] * len(unfit)
        self.dropped = [config for config, drop in zip(configs, unfit, strict=True) if drop]
        return [config for config, drop in zip(configs, unfit, strict=True) if not drop]

    def _unfit(
        self, configs: Sequence[Any], arguments: Mapping[str, Any], keywords: Mapping[str, Any]
    ) -> list[bool]:
        has_rules = installed_version() in (None, *RELEASES)
        kernel = _tuned_kernel()
        compiles = kernel is not None and not has_rules
        ops = (self._op,) if self._op else recognise.readings(arguments)
        target = self._usable_target() if ops or compiles else None
        if target is None:
            return [False] * len(configs)
        given = {name: value for name, value in arguments.items() if name not in ("grid", "warmup")}
        if compiles:
            verdicts = (_compiled(kernel, target, given | config.all_kwargs()) for config in configs)
            return [verdict is not None and not verdict for verdict in verdicts]
        lowering = "triton" if has_rules else f"triton-{NEWEST}"
        unfit, oversized = [], []
        for config in configs:
            read = [(op, schedule) for op in ops if (schedule := self._schedule(op, config, keywords))]
            passed = [_passed_limits(get_model(op, target, lowering), schedule) for op, schedule in read]
            # With no kernel at hand, another version's rules count only if its compiler agrees on our own kernel.
            agreed = has_rules or (all(passed) and all(_ours_is_refused(*item, target) for item in read))
            unfit.append(bool(read) and all(passed) and agreed)
            if unfit[-1] and all("shared_memory" in needs for needs in passed):
                oversized.append((min(needs["shared_memory"] for needs in passed), config))
        if kernel is not None and oversized:
            # The arguments do not show what the kernel's body does, so one compilation tests that the bounds cover it.
            # The most stages show best where a loop sets its own, or is not pipelined.
            least, config = min(oversized, key=lambda item: (-(item[1].num_stages or 1), item[0]))
            verdict = _compiled(kernel, target, given | config.all_kwargs())
            if verdict is not None and verdict.shared_bytes < least:
                return [False] * len(configs)
        return unfit

    def _usable_target(self) -> Target | None:
        if self._target is not None:
            return self._target
        try:
            gpu = import_triton().runtime.driver.active.get_current_target()
            target = get_target(f"sm_{gpu.arch}" if gpu.backend == "cuda" else str(gpu.arch))
            backend(target)
        except InputError as error:
            warnings.warn(f"tileproof's pruner keeps every config: {error}", stacklevel=4)
            return None
        except RuntimeError as error:
            raise InputError(f"Triton finds no GPU, so give triton_pruner a target ({error})") from None
        return target

    def _schedule(self, op: Operation, config: Any, keywords: Mapping[str, Any]) -> dict[str, int] | None:
        """None where the rules do not cover the config."""
        # A cluster splits the tile, and a kernel that takes its stages as a parameter may use any number.
        if getattr(config, "num_ctas", 1) not in (1, None) or any(
            "stage" in key.lower() for key in config.kwargs
        ):
            return None
        sizes = recognise.block_sizes(op.kind, {**keywords, **config.kwargs}, self._names)
        return sizes and sizes | {"warps": config.num_warps or 4, "stages": max(config.num_stages or 1, 1)}


def _passed_limits(model: Formulation, schedule: Mapping[str, int]) -> dict[str, int]:
    """The least that the schedule needs of each limit that it surely passes."""
    value = evaluator(model, schedule)
    # AMD's padding depends on `matrix_instr_nonkdim`, so it decides nothing here.
    padding = {
        rule.id: sum(value(part.amount) for part in rule.parts if part.label == "padding")
        for rule in model.rules
        if rule.id in _PRUNING_RULES
    }
    rules = (report(rule, value) for rule in model.rules if rule.id in _PRUNING_RULES)
    needs = ((rule, (rule.needed or 0) - padding[rule.id]) for rule in rules)
    return {rule.id: needed for rule, needed in needs if needed > (rule.available or 0)}


def _tuned_kernel() -> Any:
    """The kernel of the autotuner that is calling, which does not hand it to a pruner."""
    autotuner = import_triton("triton.runtime.autotuner").Autotuner
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((caller.fn for caller in callers if isinstance(caller, autotuner)), None)


def _compiled(kernel: Any, target: Target, arguments: Mapping[str, Any]) -> KernelVerdict | None:
    try:
        return check_triton_kernel(kernel, target, **arguments)
    except (CompileError, InputError):  # the autotuner meets the same error, and reports it or moves on
        return None


def _ours_is_refused(op: Operation, schedule: Mapping[str, int], target: Target) -> bool:
    kernel = TritonKernel(op, target, {"group_m": 8, "index_bits": 32, **schedule})
    try:
        return kernel.compile().shared_bytes > target.limits.shared_per_block
    except (CompileError, InputError):
        return False


def triton_pruner(
    op: Operation | None = None,
    target: str | Target | None = None,
    *,
    names: Mapping[str, str] | None = None,
) -> Pruner:
    """For `triton.autotune(prune_configs_by=...)`: drops the configs that surely cannot fit, but never all.

    By default it reads the operation from the kernel's arguments and takes the current GPU. `names` maps
    tile fields to parameters whose names are unusual, such as {"tile_k": "DEPTH"}.
    """
    if not isinstance(op, Operation | None):
        raise InputError(f"op must be a Matmul or an Attention, not {repr(op)[:100]}; give a GPU as target=")
    if op is not None and op.ranges:
        raise InputError("a pruner takes an operation of fixed sizes, or none to read them from each launch")
    if op is not None:
        generator(op)
        if (restated := as_written(op)).obstacle:
            raise InputError(f"triton has no rules for {op}: {restated.obstacle}")
        op = restated.product
    resolved = None if target is None else get_target(target)
    if resolved is not None:
        backend(resolved)
    return Pruner(op, resolved, _checked_names(names, ("tile_m", "tile_n", "tile_k", *ATTENTION_KEYS)))
