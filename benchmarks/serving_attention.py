"""Times attention as servers run it, in bf16: decoding, pages, uneven batches, windows and latent attention.

    python benchmarks/serving_attention.py --out serving.json
    python benchmarks/serving_attention.py --groups decode --variants 12 --out variants.json

The peers are cuDNN and FlashAttention-2 through torch, and compiled flex attention for windows. Every result
is compared with float64 before it is timed. `--variants` adds other schedules of each shape.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from pathlib import Path

from attention import drop_wrong

import tileproof as tp
from tileproof.planner.runtime import driver, timing

FIRST, FLEX = "first choice", "flex"
PEERS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}


@dataclass(frozen=True)
class Case:
    group: str
    op: tp.Attention
    lengths: tuple = ()
    """Of the keys, and with `varlen` of the queries too. By default all are the longest."""
    label: str = ""

    @property
    def keys(self):
        return self.lengths or (self.op.seq_kv,) * self.op.batch

    def __str__(self):
        return f"{self.op}, {self.op.kv_heads} KV heads{', ' * bool(self.label)}{self.label}"


def decode(batch, keys, heads=32, kv_heads=8, head_dim=128, **options):
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    return tp.Attention(**sizes, seq_q=1, seq_kv=keys, dtype="bf16", **options)


def prefill(batch, seq, heads, kv_heads, head_dim, **options):
    return decode(batch, seq, heads, kv_heads, head_dim, **options).replace(seq_q=seq)


def uneven(batch, mean):
    """Batches of the same total: lengths spread evenly, with a long tail, and one with half of all the keys."""
    rng = random.Random(batch)
    drawn = {
        "uniform": [rng.random() for _ in range(batch)],
        "long tail": [rng.lognormvariate(0, 1) for _ in range(batch)],
        "one long": [1] * (batch // 2) + [batch - 1] + [1] * (batch - batch // 2 - 1),
    }
    for label, weights in drawn.items():
        ends = [round(end * batch * mean / sum(weights)) for end in accumulate(weights, initial=0)]
        yield label, tuple(end - start for start, end in pairwise(ends))


def cases():
    for batch, keys in product((1, 4, 16, 48, 128), (1000, 4096, 16384, 65536)):
        yield Case("decode", decode(batch, keys))
    others = [
        (2, 8192, 28, 4),
        (8, 2048, 32, 32),
        (20, 3000),
        (64, 2048, 64),
        (32, 8192, 64, 8, 64),
        (8, 32768, 16, 1),
        (16, 2048),
        (8, 4096),
    ]
    yield from (Case("decode", decode(*sizes)) for sizes in others)
    paged = [*product((1, 4, 8, 16, 48), (4096,)), (1, 65536), (16, 1000), (16, 2048), (128, 1000)]
    for batch, keys in paged:
        yield Case("paged", decode(batch, keys, page_size=16))
    for batch, mean in ((16, 4096), (48, 4096), (128, 1000)):
        for label, lengths in uneven(batch, mean):
            yield Case("ragged", decode(batch, max(lengths), page_size=16), lengths, label)
    for options in ({}, {"page_size": 16}, {"varlen": True}, {"softcap": 50.0}):
        yield Case("prefill", prefill(4, 4096, 32, 8, 128, causal=True, **options))
    lengths = next(uneven(16, 2048))[1]
    yield Case("prefill", prefill(16, max(lengths), 32, 8, 128, causal=True, varlen=True), lengths, "uniform")
    for sizes in (
        (4, 4096, 16, 16, 72),
        (16, 1024, 16, 16, 72),
        (32, 256, 16, 16, 72),
        (4, 4096, 16, 16, 96),
        (4, 4096, 16, 16, 80),
    ):
        yield Case("head_dim", prefill(*sizes))
    for *sizes, window in (
        (1, 16384, 32, 8, 128, 4096),
        (2, 8192, 32, 8, 128, 1024),
        (2, 8192, 64, 8, 64, 128),
    ):
        yield Case("window", prefill(*sizes, causal=True, window=window))
    for heads in (16, 128):
        yield Case("latent", decode(32, 4096, heads, 1, 576, head_dim_v=512, page_size=64))


def variants(case):
    op = case.op
    if op.seq_q > 1:
        tiles = [(128, 128), (128, 64), (192, 128), (192, 96), (192, 64), (128, 96)]
        choices = {
            "dim_unit": (16, 32, 64) if op.head_dim % 64 else (16,),
            "tile_heads": sorted({1, op.heads // op.kv_heads}),
            "grid_order": ("flat", "persistent") if op.ragged or op.window else ("persistent",),
        }
        return [
            {
                "family": "wgmma",
                "tile_q": tile[0],
                "tile_kv": tile[1],
                **dict(zip(choices, rest, strict=True)),
            }
            for tile, *rest in product(tiles[: 4 if op.head_dim < 128 else 2], *choices.values())
        ]
    wide = op.head_dim > 256
    kernels = [("wgmma", 128, 3, 255), ("wgmma", 128, 2, 255), ("wgmma", 64, 3, 128), ("wgmma", 64, 2, 128)]
    kernels += [("mma", 64, 2, 255)]
    kernels = [("wgmma", 64, 1, 255), ("wgmma", 32, 2, 255), ("wgmma", 48, 2, 255)] if wide else kernels
    fills = (0.5, 1, 2, 4, 8)
    slices = {min(max(int(132 * fill / (op.batch * op.kv_heads)), 1), op.seq_kv // 64, 128) for fill in fills}
    slices |= {2, 3} if op.batch * op.kv_heads > 132 else set()
    found = []
    for kernel, split, order, table in product(kernels, sorted(slices), ("flat", "persistent"), (0, 1)):
        if order == "persistent" and (kernel[0] == "mma" or split * op.batch * op.kv_heads <= 132):
            continue
        if not table or (op.ragged and split > 1 and op.batch > 1):
            pins = dict(zip(("family", "tile_kv", "stages", "registers"), kernel, strict=True))
            found.append(pins | {"split_kv": split, "grid_order": order, "work_table": table})
    return found


def make_inputs(torch, case):
    op, keys = case.op, case.keys

    def random_array(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    def integers(values):
        return torch.tensor(list(values), device="cuda", dtype=torch.int32)

    found, queries, cache = {}, (op.batch, op.heads, op.seq_q), (op.batch, op.kv_heads, op.seq_kv)
    if op.varlen:
        found["q_starts"] = found["kv_starts"] = integers(accumulate(keys, initial=0))
        queries, cache = (sum(keys), op.heads), (sum(keys), op.kv_heads)
    if op.page_size:
        counts = integers(-(-length // op.page_size) for length in keys)
        used = torch.arange(-(-op.seq_kv // op.page_size), device="cuda") < counts[:, None]
        table, pages = torch.full(used.shape, -1, device="cuda", dtype=torch.int32), int(counts.sum())
        table[used] = torch.randperm(pages, device="cuda", dtype=torch.int32)
        found, cache = {"page_table": table, "kv_lengths": integers(keys)}, (pages, op.page_size, op.kv_heads)
    k = random_array(*cache, op.head_dim)
    v = k[..., : op.head_dim_v] if op.head_dim_v < op.head_dim else random_array(*cache, op.head_dim_v)
    return {"q": random_array(*queries, op.head_dim), "k": k, "v": v, **found}


def checker(torch, case, inputs):
    """The relative error of a result on some rows of a few heads. An unwritten element anywhere gives NaN."""
    op, keys, starts = case.op, case.keys, list(accumulate(case.keys, initial=0))
    picked = [(0, 0), (keys.index(max(keys)), op.heads // 2), (op.batch - 1, op.heads - 1)]

    def rows_of(array, batch, head):
        return array[starts[batch] : starts[batch + 1], head] if op.varlen else array[batch, head]

    def cache_of(array, batch, head):
        if not op.page_size:
            return rows_of(array, batch, head).double()
        pages = inputs["page_table"][batch, : -(-keys[batch] // op.page_size)].long()
        return array[pages, :, head].flatten(0, 1)[: keys[batch]].double()

    expected = []
    for batch, head in picked:
        k, v = (cache_of(inputs[name], batch, head // (op.heads // op.kv_heads)) for name in "kv")
        q = rows_of(inputs["q"], batch, head)
        scores = q[::37].double() @ k.T * op.scale
        scores = op.softcap * (scores / op.softcap).tanh() if op.softcap else scores
        behind = torch.arange(len(q), device="cuda")[::37, None] + len(k) - len(q)
        behind = behind - torch.arange(len(k), device="cuda")
        hidden = ((behind < 0) & op.causal) | (behind >= (op.window or math.inf))
        expected.append(scores.masked_fill(hidden, -math.inf).softmax(-1) @ v)
    reference = torch.cat(expected)

    def error(out):
        got = torch.cat([rows_of(out, batch, head)[::37] for batch, head in picked]).double()
        return float((got - reference).norm() / reference.norm()) if out.isfinite().all() else math.nan

    return error


def peers(torch, op):
    """Functions of q, k and v."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def through(backend):
        def call(q, k, v):
            with sdpa_kernel(getattr(SDPBackend, backend)):
                attend = torch.nn.functional.scaled_dot_product_attention
                return attend(q, k, v, is_causal=op.causal, enable_gqa=op.kv_heads != op.heads)

        return call

    if not op.window:
        return {} if op.options else {name: through(backend) for name, backend in PEERS.items()}
    window, flex = op.window, torch.compile(flex_attention, dynamic=False)
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < window), None, None, op.seq_q, op.seq_kv)
    return {FLEX: lambda q, k, v: flex(q, k, v, block_mask=mask, enable_gqa=True)}


def prepare(case, target, count):
    """The first choice and some variants, planned and compiled. Pins that do not fit are left out."""
    offered, kernels, results = variants(case), {}, {}
    chosen = random.Random(str(case)).sample(offered, min(count, len(offered)))
    for name, pins in ({FIRST: {}} | {json.dumps(pins): pins for pins in chosen}).items():
        try:
            plan = tp.plan(case.op, target, where=pins)
        except (tp.Infeasible, tp.Undecided):
            continue
        if all(plan.schedule != kernel.plan.schedule for kernel in kernels.values()):
            compiled = kernels.setdefault(name, tp.lower(plan)).compile()
            results[name] = {"schedule": dict(plan.schedule), "predicted_us": plan.predicted_us}
            results[name] |= {"registers": compiled.registers, "spill_bytes": compiled.spill_bytes}
    return kernels, results


def measure(case, target, count, lock):
    """Workers compile side by side, and take turns on the GPU."""
    import torch

    op, (kernels, results) = case.op, prepare(case, target, count)
    calls = peers(torch, op)
    if op.window:
        calls[FLEX](**make_inputs(torch, case))  # compiles
    for kernel in kernels.values():
        kernel.runner.load(driver.get_device())
    held = op.head_dim + (op.head_dim_v if op.head_dim_v == op.head_dim else 0)
    cache_bytes = 2 * sum(case.keys) * op.kv_heads * held
    with lock:
        inputs = [make_inputs(torch, case) for _ in range(timing.input_sets(cache_bytes))]
        outs = [each["q"].new_empty(*each["q"].shape[:-1], op.head_dim_v) for each in inputs]
        timed = {name: lambda at, call=call: call(**inputs[at]) for name, call in calls.items()}
        timed |= {name: lambda at, run=run: run(**inputs[at], out=outs[at]) for name, run in kernels.items()}
        drop_wrong(timed, results, checker(torch, case, inputs[0]), outs[0])
        rounds = {"rounds": 3, "round_ms": 2} if count else {"rounds": 7, "round_ms": 8}
        for name, item in timing.time_torch(timed, len(inputs), **rounds).items():
            results[name] |= {"us": item.us, "spread": item.spread}
        inputs.clear(), outs.clear(), torch.cuda.empty_cache()
    row = {"group": case.group, "name": str(case), "op": op.model_dump(), "lengths": case.lengths}
    return row | {"cache_bytes": cache_bytes, "results": results, "gpu": torch.cuda.get_device_name()}


def summarise(rows):
    """A paged batch is set against the contiguous one, and an uneven batch against the even, paged one."""
    own = {(row["group"], row["op"]["batch"], row["cache_bytes"]): row["results"] for row in rows}
    ratios = {}
    print(f"{'':<90}{'us':>9}{'best':>9}{'TB/s':>6}{'against':>9}{'ratio':>7}")
    for row in rows:
        times = {name: result.get("us", math.inf) for name, result in row["results"].items()}
        other = min((times.pop(name) for name in (*PEERS, FLEX) if name in times), default=math.nan)
        base = {"paged": "decode", "ragged": "paged"}.get(row["group"])
        other = own.get((base, row["op"]["batch"], row["cache_bytes"]), {}).get(FIRST, {}).get("us", other)
        us = times.get(FIRST, math.inf)
        figures = f"{us:>9.1f}{min(times.values(), default=us):>9.1f}{row['cache_bytes'] / us / 1e6:>6.2f}"
        print(f"{row['group']:<9}{row['name']:<81}{figures}{other:>9.1f}{other / us:>7.2f}")
        if 0 < other / us < math.inf:
            ratios.setdefault(row["group"], []).append(other / us)
    for group, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{group}: geometric mean {mean:.3f}x, least {min(values):.3f}x, {len(values)} rows")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--groups", nargs="*", help=", ".join(dict.fromkeys(case.group for case in cases())))
    parser.add_argument("--target", default="h100")
    parser.add_argument("--variants", type=int, default=0, help="at most this many more schedules a shape")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no shape after this long")
    parser.add_argument("--out", type=Path, help="a JSON file, rewritten after every shape")
    args = parser.parse_args()
    chosen = [case for case in cases() if not args.groups or case.group in args.groups]
    spawn, start, rows = multiprocessing.get_context("spawn"), time.monotonic(), {}
    with spawn.Manager() as manager, ProcessPoolExecutor(len(os.sched_getaffinity(0)) - 1, spawn) as pool:
        given = (args.target, args.variants, manager.Lock())
        slow_first = sorted(chosen, key=lambda case: not case.op.window)
        jobs = {pool.submit(measure, case, *given): case for case in slow_first}
        for job in as_completed(jobs):
            if job.exception():
                print(f"{jobs[job]}: {job.exception()!r}", flush=True)
            else:
                rows[jobs[job]] = job.result()
            if args.out:
                args.out.write_text(json.dumps(list(rows.values())))
            if time.monotonic() - start > args.seconds:
                pool.shutdown(wait=False, cancel_futures=True)
                break
    summarise([rows[case] for case in chosen if case in rows])
    ours = [(row, name) for row in rows.values() for name in row["results"] if name not in (*PEERS, FLEX)]
    wrong = [
        (row["name"], name, row["results"][name]) for row, name in ours if "us" not in row["results"][name]
    ]
    print(*wrong, sep="\n")
    return int(bool(wrong) or len(rows) < len(chosen))


if __name__ == "__main__":
    raise SystemExit(main())
