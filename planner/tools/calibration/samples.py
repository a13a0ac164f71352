"""Measurements for fitting and judging the cost model: varied schedules, timed on this GPU."""

import math
import multiprocessing
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

from tileproof.constraints import engine
from tileproof.constraints.expr import Scalar, total
from tileproof.planner.backends import get_model, lower
from tileproof.planner.backends.cuda.kernel import CudaKernel
from tileproof.planner.operations import Attention, Compute, Matmul, Operation, ScaledMatmul
from tileproof.planner.runtime.timing import time_runners
from tileproof.planner.search.plans.plan import Plan, make_plan
from tileproof.planner.search.solve import plan
from tileproof.planner.search.solve.branching import branching
from tileproof.targets import instructions
from tileproof.targets.target import Target

_SLOWEST_KEPT = 3  # times the first choice's predicted time; beyond that a schedule teaches little
_BLOCK_SCALED = "out[m,n] = sum(a[m,k] * s[m,k//128] * b[n,k] * t[n//128,k//128])"


@dataclass(frozen=True)
class Sample:
    plan: Plan
    measured_us: float


def random_shapes(count: int, seed: int, most_multiply_adds: int = 2**38) -> list[Matmul]:
    """bf16 products from a few microseconds up: a quarter of them skinny, and a tenth unaligned."""
    rng = random.Random(seed)

    def size(least: int, most: int) -> int:
        drawn = math.exp(rng.uniform(math.log(least), math.log(most)))
        unit = min(rng.choice((8, 32, 64, 128, 128, 128, 256, 256, 512)), 1 << int(math.log2(drawn)))
        return round(drawn / unit) * unit

    shapes: list[Matmul] = []
    while len(shapes) < count:
        if len(shapes) % 4 == 3:
            m, n, k = size(1, 192), size(1024, 32000), size(1024, 16000)
        else:
            m, n, k = size(192, 12000), size(256, 24000), size(96, 24000)
        if len(shapes) % 10 == 6:
            n, k = n + rng.choice((0, 1, 2, 4)), k + rng.choice((1, 2, 4))
        if m * n * k <= most_multiply_adds and max(m * n, n * k, m * k) <= 2**27:
            shapes.append(Matmul(m=m, n=n, k=k, dtype="bf16", b_layout=rng.choice(("kn", "nk"))))
    return shapes


def random_problems(count: int, seed: int, target: Target) -> list[Operation]:
    """Three fifths are `random_shapes`. The rest reach the other constants: attention, f32, FP8 and scales."""
    rng, found = random.Random(seed), list[Operation]()
    for number, op in enumerate(random_shapes(count, seed)):
        m, n, k = (min(int(op.size(name)), 4096) for name in "mnk")
        kind, k = number % 10, -(-k // 128) * 128
        if number % 20 == 15:
            sizes = {
                "batch": rng.choice((2, 3, 10, 24)),
                "seq_q": 1,
                "seq_kv": rng.choice((1500, 6000, 12000)),
            }
            found.append(Attention(**sizes, heads=32, kv_heads=8, head_dim=128, page_size=16, dtype="bf16"))
        elif kind in (1, 5):
            heads, seq = rng.choice((8, 12, 20, 24)), rng.choice((512, 768, 1280, 1536, 2304, 3072, 5000))
            sizes = {"batch": max(rng.choice((4, 8, 16)) * 1024 // seq, 1), "seq_q": seq, "seq_kv": seq}
            dim, causal = rng.choice((64, 64, 96, 128, 128, 192, 256)), rng.random() < 0.5
            found.append(Attention(**sizes, heads=heads, head_dim=dim, causal=causal, dtype="bf16"))
        elif number % 20 == 2:
            found.append(ScaledMatmul(m=m, n=n, k=k, dtype=rng.choice(("mxfp4", "mxfp8"))))
        elif number % 20 == 18:
            found.append(
                Compute(_BLOCK_SCALED, {"m": m, "n": n, "k": k}, "e4m3", dtypes={"s": "f32", "t": "f32"})
            )
        elif kind in (2, 8):
            dtype = "e4m3" if kind == 8 and instructions(target, "e4m3") else "f32"
            found.append(Matmul(m=m, n=n, k=k, dtype=dtype, b_layout="nk"))
        else:
            found.append(op)
    return found


def varied_plans(op: Operation, target: Target, count: int, seed: int = 0) -> list[Plan]:
    """The first choice, then its strongest rivals: each is the best with a few fields fixed at random."""
    rng = random.Random(f"{seed} {op!r}")
    model = get_model(op, target, "cuda")
    rules, pruning = ([rule.holds for rule in each] for each in (model.rules, model.pruning))
    varied = [
        name
        for name, item in model.fields.items()
        if len(item.search) > 1 and (item.shapes_kernel or name == "store")
    ]
    time = total(model.cost.terms.values())
    first = plan(op, target)
    plans = {first.schedule: first}
    for attempt in range(count * 30):
        if len(plans) == count:
            break
        domains: dict[str, Sequence[Scalar]] = {name: item.search for name, item in model.fields.items()}
        for name in rng.sample(varied, rng.randint(1, 4)):
            domains[name] = (rng.choice(domains[name]),)
        case = model.cases[0] if attempt % 4 else rng.choice(model.cases)
        # Some rivals break a pruning rule, so that the model is also true where `plan` looks last.
        conditions = [*rules, *(pruning if attempt % 4 else rng.sample(pruning, len(pruning) // 2))]
        near = time <= round(first.predicted_us * 1000 * _SLOWEST_KEPT)
        outcome = engine.solve(
            [*conditions, case, near],
            domains=domains,
            minimize=[time],
            ordered=True,
            branching=branching(domains),
        )
        if outcome.found:
            rival = make_plan(op, (target,), "cuda", outcome.values, "feasible")
            plans.setdefault(rival.schedule, rival)
    return list(plans.values())


def _compiled_plans(target: Target, count: int, op: Operation) -> list[Plan]:
    plans = varied_plans(op, target, count)
    for item in plans:
        lower(item).compile()  # into the cache on disk
    return plans


def time_plans(plans: Sequence[Plan], rounds: int = 3, round_ms: float = 1) -> list[Sample]:
    """Times plans of one operation in turn, on the same random inputs."""
    kernels = [lower(item) for item in plans]
    runners = {str(i): kernel.runner for i, kernel in enumerate(kernels) if isinstance(kernel, CudaKernel)}
    timings = time_runners(runners, plans[0].op.random_inputs(), rounds=rounds, round_ms=round_ms)
    return [Sample(plans[int(i)], timing.us) for i, timing in timings.items()]


def measure(shapes: Sequence[Operation], target: Target, schedules: int) -> Iterator[list[Sample]]:
    """For each shape, the times of its `varied_plans`. Planning and compiling use every core."""
    # A forked child would inherit the CUDA context.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for plans in pool.map(partial(_compiled_plans, target, schedules), shapes):
            yield time_plans(plans)
