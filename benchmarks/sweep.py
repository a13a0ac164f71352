"""Plans, compiles and validates seeded matmuls, or formulas, that reach every family and option.

python benchmarks/sweep.py --count 360                 on the GPU, or else in the simulator
python benchmarks/sweep.py --formulas --verify         formulas from the grammar, convolutions and grouped products
python benchmarks/sweep.py --sanitize                  a sample of every family under compute-sanitizer
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import tileproof as tp
from tileproof.constraints.families.resources import occupancy
from tileproof.planner.ir.printer import print_module
from tileproof.planner.runtime import driver
from tileproof.planner.runtime.launch import compile_for

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from matmul_cases import KINDS, random_plan
from random_formulas import any_ends, formula_plan

COUNTED_FIELDS = ("load_a", "load_b", "store", "swizzle", "padding", "repack_a", "repack_b", "reuse_shared")
COUNTED_FIELDS += ("index_bits", "grid_order", "split_k", "stages", "cluster_m", "cluster_n", "vector_a")
COUNTED_FIELDS += ("ping_pong", "defer_store", "cluster_k")
COUNTED_ARGUMENTS = ("dtype", "out_dtype", "acc_dtype", "a_layout", "b_layout", "bias", "activation", "batch")


def occupancy_faults(plan, kernel):
    """Our occupancy, from this GPU's limits and the compiled register count, against the driver's."""
    gpu = tp.get_target(driver.get_device().name)
    used = compile_for(print_module(kernel.ir), driver.get_device()).usage
    used = next(used[f"{each.name}_kernel"] for each in kernel.ir.programs if each.registers)
    ours = int(occupancy(gpu.limits, 32, plan.schedule.warps, used.registers, plan.resources.shared_bytes))
    theirs = kernel.occupancy()
    return [] if ours == theirs else [f"occupancy {ours}, but the driver says {theirs}"]


def run(arguments, seed):
    try:
        plan = formula_plan(seed, 300) if arguments.formulas else random_plan(seed, large=True)
        kernel = tp.lower(plan)
        report = tp.validate(kernel, arguments.device, seed=seed, verify=arguments.verify, timed=False)
        faults = [f"{check.name}: {check.detail}" for check in report.failures]
        faults += [
            check.detail for check in report.checks if check.name == "proof" and check.outcome == "skipped"
        ]
        if report.ran_on != "simulator":
            faults += occupancy_faults(plan, kernel)
    except Exception as error:
        return seed, None, [repr(error)], []
    reached = [("family", plan.schedule.instruction.partition("_")[0]), ("target", plan.target.arch)]
    reached += [(name, plan.schedule[name]) for name in COUNTED_FIELDS]
    reached += [
        (name, getattr(plan.op, name)) for name in (("kind",) if arguments.formulas else COUNTED_ARGUMENTS)
    ]
    reached += [("ran on", report.ran_on), ("spills", bool(report.compiled and report.compiled.spill_bytes))]
    return seed, plan, faults, reached


def sweep(arguments, pool):
    reached, failed = Counter(), 0
    for seed, plan, faults, options in pool.map(partial(run, arguments), arguments.seeds):
        reached.update(options)
        failed += bool(faults)
        if faults:
            print(
                f"seed {seed}: {plan and plan.op!r} {plan and dict(plan.schedule)}",
                *faults,
                sep="\n  ",
                flush=True,
            )
    for name in dict.fromkeys(name for name, _ in reached):
        print(
            f"{name:>12}:", ", ".join(f"{value} x{n}" for (key, value), n in reached.items() if key == name)
        )
    print(f"{len(arguments.seeds) - failed} passed, {failed} failed")
    return failed


def save_compiled(folder, formulas, seed):
    plan = formula_plan(seed, 100) if formulas else random_plan(seed)
    compile_for(print_module(tp.lower(plan).ir), driver.get_device())
    plan.save(Path(folder) / f"{seed}.json")


def launch_saved(folder):
    for path in sorted(Path(folder).glob("*.json")):
        plan = tp.Plan.load(path)
        op, kernel = (
            plan.op.at({name: size.hi for name, size in plan.op.sizes.items() if name in plan.op.ranges}),
            tp.lower(plan),
        )
        try:
            kernel(**(inputs := op.random_inputs()))
            if "ends" in inputs:
                kernel(**inputs | {"ends": any_ends(op, int(path.stem))})
        except driver.CudaError as error:
            sys.exit(f"seed {path.stem}: {error}")


def sanitize(arguments, pool):
    with tempfile.TemporaryDirectory() as folder:
        list(pool.map(partial(save_compiled, folder, arguments.formulas), arguments.seeds))
        command = [
            "--error-exitcode=1",
            "--print-limit=5",
            "--show-backtrace=no",
            sys.executable,
            __file__,
            "--launch",
            folder,
        ]
        runs = {
            tool: subprocess.Popen(
                ["compute-sanitizer", f"--tool={tool}", *command], stdout=subprocess.PIPE, text=True
            )
            for tool in ("memcheck", "racecheck", "synccheck")
        }
        for tool, process in runs.items():
            print(f"{tool}, {len(arguments.seeds)} plans:", process.communicate()[0], flush=True)
    return sum(process.returncode != 0 for process in runs.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, help="plans (default: 360, or 36 with --sanitize)")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--device", choices=("auto", "gpu", "simulator"), default="auto")
    parser.add_argument("--verify", action="store_true", help="also prove each kernel")
    parser.add_argument("--formulas", action="store_true")
    parser.add_argument("--sanitize", action="store_true")
    parser.add_argument("--launch", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.launch:
        return launch_saved(arguments.launch)
    count = arguments.count or len(KINDS) * (4 if arguments.sanitize else 40)
    arguments.seeds = range(arguments.first, arguments.first + count)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        return 1 if (sanitize if arguments.sanitize else sweep)(arguments, pool) else 0


if __name__ == "__main__":
    sys.exit(main())
