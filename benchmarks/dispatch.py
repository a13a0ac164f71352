"""Tables for m in 1..8192 on Llama 3 8B's four weight shapes, against torch.mm over m. Needs a GPU and torch.

The sizes are the powers of two, and one drawn at random between each two of them.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import tileproof as tp

WEIGHTS = {"qkv": (6144, 4096), "o": (4096, 4096), "gate and up": (28672, 4096), "down": (4096, 14336)}


def make_table(target, within, shape):
    op = tp.Matmul(m=tp.Range(1, 8192), n=shape[0], k=shape[1], dtype="bf16", b_layout="nk")
    start = time.perf_counter()
    return tp.dispatch(op, target, within), time.perf_counter() - start


def compile_plan(plan):
    tp.lower(plan).compile()


def measure(kernel, m, n, k):
    from products import Product

    product = Product(m, n, k)
    return product.time({"table": product.planned(kernel.kernel_for(m=m)), "torch.mm": product.torch_mm})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="h100")
    parser.add_argument("--within", type=float, default=0.04)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    rng, found = random.Random(arguments.seed), {}
    sizes = sorted(
        {*(2**bit for bit in range(14)), *(rng.randrange(2**bit + 1, 2 ** (bit + 1)) for bit in range(1, 13))}
    )
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        making = pool.map(partial(make_table, arguments.target, arguments.within), WEIGHTS.values())
        import torch

        made = list(making)
        list(pool.map(compile_plan, {table.plan_for(m=m) for table, _ in made for m in sizes}))
    print(torch.cuda.get_device_name())
    for (name, shape), (table, seconds) in zip(WEIGHTS.items(), made, strict=True):
        kernel = tp.lower(table)
        us = {m: measure(kernel, m, *shape) for m in sizes}
        ratios = {m: times["torch.mm"] / times["table"] for m, times in us.items()}
        print(f"{name} {shape}: {len(table.plans)} regions in {seconds:.1f} s;", end=" ")
        print(
            f"{statistics.geometric_mean(ratios.values()):.3f}x torch.mm, least {min(ratios.values()):.3f}x"
        )
        print(" ", *(f"{m}: {ratio:.2f}" for m, ratio in ratios.items()), sep="  ", flush=True)
        found[name] = {"seconds": seconds, "us": us, "table": str(table)}
        arguments.output.write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
