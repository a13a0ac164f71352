"""Times attention's first choice beside cuDNN and FlashAttention-2, through torch, on the GPU at hand.

    python benchmarks/attention.py --out attention.json
    python benchmarks/attention.py --variants 30 --out variants.json

Every result is compared with float64 before it is timed. `--variants` adds other schedules of each
shape, to see whether the first choice is the fastest.
"""

import argparse
import csv
import json
import math
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tileproof as tp
from tileproof.planner.runtime import timing

TOLERANCE = 5e-3  # bf16 probabilities and a bf16 result each round by up to 2^-8
CHECKED_ROWS = 192
FIRST = "first choice"
PEERS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}


def read_shapes(path):
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            sizes = {name: int(row[name]) for name in ("batch", "heads", "kv_heads", "head_dim")}
            seq = int(row["seq"])
            yield tp.Attention(**sizes, seq_q=seq, seq_kv=seq, causal=row["causal"] == "true", dtype="bf16")


def variants(op):
    """Pins that each change the tile, the loop, or one other thing."""
    if op.head_dim <= 64:
        tiles = [(192, 128), (192, 192), (128, 128), (128, 192), (192, 96), (128, 256)]
    elif op.head_dim <= 128:
        tiles = [(128, 128), (128, 176), (192, 128), (128, 160), (192, 96), (128, 64)]
    else:
        tiles = [(128, 80), (128, 64), (128, 96), (128, 112)]

    def pins(tile, overlap=1, ping_pong=1):
        return {
            "family": "wgmma",
            "tile_q": tile[0],
            "tile_kv": tile[1],
            "overlap": overlap,
            "ping_pong": ping_pong,
        }

    found = [pins(tile, overlap, turns) for tile in tiles for overlap in (1, 0) for turns in (1, 0)]
    changes = [{"q_operand": "shared"}, {"stages": 3}, {"stages": 1}, {"p_operand": "shared"}]
    changes += [{"store": "direct"}, {"store": "staged"}, {"grid_order": "flat", "pair_tiles": 0}]
    changes += [{"pair_tiles": 0}] * op.causal
    found += [pins(tiles[0]) | change for change in changes]
    found += [pins(tiles[1]) | {"p_operand": "shared"}, pins((64, tiles[0][1]), ping_pong=0)]
    found += [{"family": "mma"}, {"family": "mma", "warp_tile_q": 32}, {"family": "mma", "tile_q": 64}]
    return found


def prepare(op, target, pins):
    """Plans and compiles, which fills the cache. Gives no plan for pins that do not fit or that spill."""
    try:
        plan = tp.plan(op, target, where=pins)
    except (tp.Infeasible, tp.Undecided):
        return None
    if pins and any("no_spills" in warning for warning in plan.warnings):
        return None
    compiled = tp.lower(plan).compile()
    return plan.to_json(), {"spill_bytes": compiled.spill_bytes, "warnings": list(compiled.warnings)}


def drop_wrong(calls, results, error_of, out):
    """Notes each call's error in `results`, and keeps only the calls that are right."""
    for name, call in list(calls.items()):
        result = results.setdefault(name, {})
        try:
            out.fill_(math.nan)
            result["error"] = error_of(call(0))
        except Exception as error:  # a peer may lack a shape; the rest are still worth timing
            result["failure"] = str(error)[:300]
        if not result.get("error", math.nan) < TOLERANCE:
            del calls[name]


def checker(torch, op, q, k, v):
    """The relative error of a result on some rows of a few heads. An unwritten element anywhere gives NaN."""
    rows = torch.linspace(0, op.seq_q - 1, CHECKED_ROWS, device=q.device).long()
    heads = [(0, 0), (op.batch // 2, op.heads // 2), (op.batch - 1, op.heads - 1)]
    hidden = torch.arange(op.seq_kv, device=q.device) > rows[:, None]
    expected = []
    for batch, head in heads:
        shared = head // (op.heads // op.kv_heads)
        scores = q[batch, head, rows].double() @ k[batch, shared].double().T * op.scale
        scores = scores.masked_fill(hidden, -math.inf) if op.causal else scores
        expected.append(scores.softmax(-1) @ v[batch, shared].double())
    reference = torch.stack(expected)

    def error(out):
        got = torch.stack([out[batch, head, rows] for batch, head in heads]).double()
        return float((got - reference).norm() / reference.norm()) if out.isfinite().all() else math.nan

    return error


def measure(torch, op, prepared, rounds, round_ms):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    shapes = [(op.batch, heads, op.seq_q, op.head_dim) for heads in (op.heads, op.kv_heads, op.kv_heads)]
    sets = timing.input_sets(2 * sum(map(math.prod, [*shapes, shapes[0]])))
    inputs = [
        [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes] for _ in range(sets)
    ]
    outs = [torch.empty_like(q) for q, _, _ in inputs]

    def peer(backend):
        def call(index):
            with sdpa_kernel(getattr(SDPBackend, backend)):
                return torch.nn.functional.scaled_dot_product_attention(
                    *inputs[index], is_causal=op.causal, enable_gqa=op.kv_heads != op.heads
                )

        return call

    def ours(kernel):
        return lambda index: kernel(*inputs[index], out=outs[index])

    calls, results, seen = {name: peer(backend) for name, backend in PEERS.items()}, {}, set()
    for name, (text, compiled) in prepared.items():
        plan = tp.Plan.from_json(text)
        if plan.schedule not in seen:
            seen.add(plan.schedule)
            calls[name] = ours(tp.lower(plan))
            results[name] = {"schedule": dict(plan.schedule), "predicted_us": plan.predicted_us, **compiled}
    drop_wrong(calls, results, checker(torch, op, *inputs[0]), outs[0])
    flops = 4 * op.batch * op.heads * op.seq_q * op.seq_kv * op.head_dim / (2 if op.causal else 1)
    for name, timed in timing.time_torch(calls, sets, rounds=rounds, round_ms=round_ms).items():
        results[name] |= {"us": timed.us, "spread": timed.spread, "tflops": flops / timed.us / 1e6}
    return results


def summarise(rows):
    print(f"{'TFLOP/s':<44}{FIRST:>14}{'best variant':>14}" + "".join(f"{name:>18}" for name in PEERS))
    ratios = {name: [] for name in PEERS}
    for row in rows:
        speed = {name: result.get("tflops", math.nan) for name, result in row["results"].items()}
        best = max((value for name, value in speed.items() if name not in PEERS and value > 0), default=0)
        peers = "".join(f"{speed[name]:>18.0f}" for name in PEERS)
        print(f"{row['name']:<44}{speed[FIRST]:>14.0f}{best:>14.0f}{peers}")
        for name in PEERS:
            ratios[name] += [speed[FIRST] / speed[name]] if speed[name] > 0 else []
    for name, values in ratios.items():
        if values:
            mean = math.exp(statistics.fmean(map(math.log, values)))
            print(f"against {name}: geometric mean {mean:.3f}x, least {min(values):.3f}x, {len(values)} rows")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", type=Path, default=Path(__file__).with_name("attention-shapes.csv"))
    parser.add_argument("--target", default="h100")
    parser.add_argument("--variants", type=int, default=0, help="at most this many more schedules a shape")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no shape after this long")
    parser.add_argument("--out", type=Path, help="a JSON file, rewritten after every shape")
    args = parser.parse_args()
    start, rows, failed = time.monotonic(), [], False
    workers = max(len(os.sched_getaffinity(0)) - 1, 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = {}
        for number, op in enumerate(read_shapes(args.shapes)):
            offered = variants(op)
            chosen = random.Random(number).sample(offered, min(args.variants, len(offered)))
            named = {FIRST: {}} | {json.dumps(pins): pins for pins in chosen}
            jobs[op] = {name: pool.submit(prepare, op, args.target, pins) for name, pins in named.items()}
        import torch

        for op, futures in jobs.items():
            if time.monotonic() - start > args.seconds:
                break
            prepared = {}
            for name, future in futures.items():
                if future.exception():
                    print(f"{op}, {name}: {future.exception()!r}")
                elif future.result():
                    prepared[name] = future.result()
            results = measure(torch, op, prepared, *((3, 4) if args.variants else (7, 20)))
            for name, result in results.items():
                if "us" not in result:
                    failed |= name not in PEERS
                    print(f"{op}, {name}: {result.get('failure') or result['error']}")
            rows.append({"name": str(op), "op": op.model_dump(), "results": results})
            if args.out:
                args.out.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "rows": rows}))
        pool.shutdown(cancel_futures=True)
    summarise(rows)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
