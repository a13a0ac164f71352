"""Times tileproof's first choices beside cuBLAS, Triton, cuBLASLt, cuDNN and FlashAttention-2.

    python benchmarks/compare.py --output results.json          needs a GPU, torch and Triton
    python benchmarks/tables.py results.json                    writes the table and the plot in docs/

Every result is checked before it is timed. Candidates take turns in one process, as CUDA graphs, over
random inputs that together exceed L2. tileproof's time includes its repacking and reduction launches.
"""

import argparse
import csv
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import tileproof as tp
from tileproof.planner.runtime.timing import input_sets, time_torch

HERE = Path(__file__).parent
GROUPS = ("aligned", "unaligned", "gelu", "fp8", "fp8_fast", "mma", "f32", "attention")
TOLERANCE = 1e-2
OURS = "tileproof"


def problems():
    """(group, operation, requirements)."""
    with open(HERE / "matmul-shapes.csv", newline="") as file:
        for row in csv.DictReader(file):
            for layout in ("nk", "kn"):
                yield (
                    row["group"],
                    tp.Matmul(**{x: int(row[x]) for x in "mnk"}, dtype="bf16", b_layout=layout),
                    {},
                )
    for m, n, k in (
        (4096, 4096, 4096),
        (8192, 3072, 768),
        (2048, 8192, 2048),
        (512, 4096, 1024),
        (16, 14336, 4096),
    ):
        yield "gelu", tp.Matmul(m=m, n=n, k=k, dtype="bf16", b_layout="nk", bias=True, activation="gelu"), {}
    for size in (4096, 8192):
        op = tp.Matmul(m=size, n=size, k=size, dtype="e4m3", b_layout="nk")
        yield "fp8", op, {}
        yield "fp8_fast", op.replace(fast_accumulation=True), {}
    cube = tp.Matmul(m=4096, n=4096, k=4096, dtype="bf16", b_layout="nk")
    yield "mma", cube, {"family": "mma"}
    yield "mma", cube, {"family": "mma", "load_a": "async"}
    for layout in ("nk", "kn"):
        yield "f32", tp.Matmul(m=4096, n=4096, k=4096, dtype="f32", b_layout=layout), {}


def prepare(target, problem):
    _, op, where = problem
    plan = tp.plan(op, target, where=where)
    tp.lower(plan).compile()
    return plan


def operands(op, device="cuda"):
    import torch

    types = {"e4m3": torch.float8_e4m3fn, "bf16": torch.bfloat16, "f32": torch.float32}
    dtype = types[op.dtype]
    scale = 1 if op.activation is None else op.k**-0.5  # so that the activation sees values near its bend
    a = (torch.randn(op.m, op.k, device=device) * scale).to(dtype)
    b = torch.randn((op.k, op.n) if op.b_layout == "kn" else (op.n, op.k), device=device).to(dtype)
    return (
        a,
        b if op.b_layout == "kn" else b.T,
        torch.empty(op.m, op.n, device=device, dtype=types[op.out_dtype]),
    )


def compile_triton(op):
    import triton_matmul

    arrays = operands(op)
    for config in triton_matmul.CONFIGS:
        triton_matmul.launch(config, *arrays, compile_only=True)


def tuned_triton(sets):
    """The fastest of the configurations, timed as the comparison itself is."""
    import triton_matmul

    calls = {
        str(number): lambda i, config=config: triton_matmul.launch(config, *sets[i])
        for number, config in enumerate(triton_matmul.CONFIGS)
    }
    times = time_torch(calls, min(len(sets), 16), rounds=1, round_ms=1)
    return calls[min(times, key=lambda name: times[name].us)]


def candidates(group, plan, sets, bias, with_triton):
    import torch

    kernel, extra = tp.lower(plan), {"bias": bias} if plan.op.bias else {}
    calls = {OURS: lambda i: kernel(*sets[i][:2], out=sets[i][2], **extra)}
    if group == "gelu":
        calls["linear, then gelu"] = lambda i: torch.nn.functional.gelu(torch.addmm(bias, *sets[i][:2]))
        calls["_addmm_activation"] = lambda i: torch._addmm_activation(bias, *sets[i][:2], use_gelu=True)
    elif plan.op.dtype == "e4m3":
        one = torch.ones((), device="cuda")
        scaled = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=plan.op.fast_accumulation)
        calls["cuBLASLt"] = lambda i: scaled(*sets[i][:2], one, one, out=sets[i][2])
    else:
        calls["cuBLAS"] = lambda i: torch.mm(*sets[i][:2], out=sets[i][2])
    if with_triton and group in ("aligned", "unaligned"):
        calls["Triton"] = tuned_triton(sets)
    return calls


def measure(problem, plan, arguments):
    import torch

    group, op, where = problem
    first = operands(op)
    count = input_sets(sum(array.nbytes for array in first))
    sets = [first, *(operands(op) for _ in range(count - 1))]
    bias = torch.randn(op.n, device="cuda", dtype=torch.bfloat16)
    reference = first[0].double() @ first[1].double()
    reference = torch.nn.functional.gelu(reference + bias.double()) if op.bias else reference
    calls, errors = candidates(group, plan, sets, bias, arguments.triton), {}
    for name, call in calls.items():
        first[2].fill_(float("nan"))
        errors[name] = float((call(0).double() - reference).norm() / reference.norm())
        if not errors[name] < TOLERANCE:
            raise SystemExit(f"{name} is wrong on {op}: relative error {errors[name]}")
    times = time_torch(calls, count, rounds=arguments.rounds, round_ms=arguments.round_ms)
    return {
        "group": group,
        "name": f"{op.m}x{op.n}x{op.k} {op.b_layout}" + (" cp.async" if "load_a" in where else ""),
        "flops": 2 * op.m * op.n * op.k,
        "us": {name: timing.us for name, timing in times.items()},
        "spread": max(timing.spread for timing in times.values()),
        "error": errors[OURS],
        "predicted_us": plan.predicted_us,
        "schedule": dict(plan.schedule),
    }


def attention_rows():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "attention.json"
        subprocess.run([sys.executable, HERE / "attention.py", "--out", path], check=True)
        rows = json.loads(path.read_text())["rows"]
    for row in rows:
        results = {
            OURS if name == "first choice" else name: result for name, result in row["results"].items()
        }
        ours = results[OURS]
        yield {
            "group": "attention",
            "name": row["name"],
            "flops": round(ours["tflops"] * ours["us"] * 1e6),
            "us": {name: result["us"] for name, result in results.items() if "us" in result},
            **{name: ours[name] for name in ("spread", "error", "predicted_us", "schedule")},
        }


def summarise(rows):
    for group in dict.fromkeys(row["group"] for row in rows):
        times = [row["us"] for row in rows if row["group"] == group]
        for peer in [name for name in times[0] if name != OURS]:
            ratios = [us[peer] / us[OURS] for us in times if peer in us]
            print(f"{group}: {statistics.geometric_mean(ratios):.3f}x {peer}, least {min(ratios):.3f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="h100")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--no-triton", dest="triton", action="store_false")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--round-ms", type=float, default=10)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()

    chosen = [problem for problem in problems() if problem[0] in arguments.groups]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        planning = pool.map(partial(prepare, arguments.target), chosen)
        if arguments.triton:
            list(pool.map(compile_triton, [op for group, op, _ in chosen if group.endswith("aligned")]))
        import torch

        plans = list(planning)
    rows = []

    def record(row):
        rows.append(row)
        print(
            f"{row['group']:<10}{row['name']:<28}",
            *(f"{name} {us:.1f}" for name, us in row["us"].items()),
            flush=True,
        )
        found = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": rows}
        arguments.output.write_text(json.dumps(found, indent=1))

    for problem, plan in zip(chosen, plans, strict=True):
        record(measure(problem, plan, arguments))
    if "attention" in arguments.groups:
        for row in attention_rows():
            record(row)
    summarise(rows)


if __name__ == "__main__":
    main()
