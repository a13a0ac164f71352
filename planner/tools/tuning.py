"""Picks the fastest of the shortlist by measurement, for users who have the GPU."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tileproof import __version__
from tileproof.constraints.errors import InputError
from tileproof.planner.backends import lower
from tileproof.planner.backends.cuda.kernel import CudaKernel
from tileproof.planner.operations import Operation
from tileproof.planner.runtime import driver
from tileproof.planner.runtime.cache import CacheEntry
from tileproof.planner.runtime.driver import Device
from tileproof.planner.runtime.launch import WrongGpu
from tileproof.planner.runtime.timing import time_runners
from tileproof.planner.search.plans.plan import Plan
from tileproof.planner.search.question import TargetLike, read_targets
from tileproof.planner.search.requirements import Where
from tileproof.planner.search.solve import shortlist
from tileproof.planner.tools.validation.comparison import compare
from tileproof.planner.tools.validation.guarded import run_guarded
from tileproof.planner.tools.validation.sizes import GPU_ELEMENTS, tensors_of, trial_sizes


def tune(
    op: Operation,
    target: TargetLike | Sequence[TargetLike],
    top: int = 8,
    *,
    where: Where = (),
    sizes: Mapping[str, int] | None = None,
    remeasure: bool = False,
    progress: bool = True,
) -> Plan:
    """The fastest on this machine's GPU of `shortlist(op, target, top)`. Each result is checked first.

    A size that ranges is timed at the top of its range, unless `sizes` gives it. The winner is remembered
    on disk for this GPU model and shortlist; `remeasure` times them again.
    """
    for each in read_targets(target):
        if each.vendor != "nvidia":
            raise InputError(f"tune runs kernels, which tileproof does only on NVIDIA GPUs, not {each.name}")
    device = driver.get_device()
    plans = shortlist(op, target, top, where=where)
    trial = trial_sizes(op, op.tensors or tensors_of(op, lower(plans[0])), sizes, 0, GPU_ELEMENTS)[-1]
    schedules = [dict(plan.schedule) for plan in plans]
    entry = CacheEntry("tuned", __version__, device.name, op.to_dict(), trial, schedules)
    if not remeasure and (stored := entry.read()) is not None:
        return plans[int(json.loads(stored)["winner"])]

    console = Console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not (progress and console.is_terminal)
    ) as bar:
        times = _measure(plans, op.at(trial), device, bar)
    winner = min(times, key=times.__getitem__)
    entry.write(json.dumps({"winner": winner, "us": times}).encode())
    return plans[winner]


def _measure(plans: Sequence[Plan], op: Operation, device: Device, bar: Progress) -> dict[int, float]:
    """Microseconds by place in `plans`, for those that run here and give the right result."""
    task = bar.add_task("compiling and checking", total=len(plans) + 1)
    kernels = [kernel for kernel in map(lower, plans) if isinstance(kernel, CudaKernel)]
    tensors = tensors_of(op, kernels[0])
    runners, refusals, inputs = {}, [], op.random_inputs(tensors=tensors)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        loads = [pool.submit(kernel.runner.load, device) for kernel in kernels]
        for place, (kernel, load) in enumerate(zip(kernels, loads, strict=True)):
            try:
                load.result()
            except WrongGpu as error:
                refusals.append(error)
            else:
                outputs, memory = run_guarded(kernel.runner, inputs, device)
                checks = [memory] + [
                    compare(op, inputs, output, None, device.ordinal, tensors[name]).check()
                    for name, output in outputs.items()
                    if op.has_reference
                ]
                if faults := "; ".join(check.detail for check in checks if check.outcome == "failed"):
                    message = f"left out {plans[place].schedule}, which is wrong: {faults}"
                    warnings.warn(message, RuntimeWarning, stacklevel=3)
                else:
                    runners[str(place)] = kernel.runner
            bar.advance(task)
    if len(refusals) == len(plans):
        raise refusals[0]
    if not runners:
        raise RuntimeError(f"no schedule of the shortlist gave the right result on {device.name}")
    bar.update(task, description="timing")
    return {int(place): item.us for place, item in time_runners(runners, inputs, device=device).items()}
