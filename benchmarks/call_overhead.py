"""The host time of an eager call, beside torch.mm's. Needs a GPU and torch."""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

import tileproof as tp
from tileproof.planner.runtime.driver import get_device

CALLS, ROUNDS = 200, 15


def host_us(call):
    """Few enough calls that the launch queue never fills, so none waits for the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="also write the figures here, as JSON")
    arguments = parser.parse_args()
    device = get_device()
    op = tp.Matmul(m=256, n=256, k=256, dtype="bf16")
    kernel, split = (
        tp.lower(tp.plan(op, f"sm_{device.sm}", where={"split_k": parts, "cluster_k": 1})) for parts in (1, 2)
    )
    a, b, out = (torch.randn(256, 256, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    table = tp.lower(tp.dispatch(op.at({"m": tp.Range(1, 512)}), f"sm_{device.sm}", solves=4))
    region = table.kernel_for(m=256)
    calls = {
        "torch.mm(a, b)": lambda: torch.mm(a, b),
        "kernel(a, b)": lambda: kernel(a, b),
        "torch.mm(a, b, out=c)": lambda: torch.mm(a, b, out=out),
        "kernel(a, b, out=c)": lambda: kernel(a, b, out=out),
        "kernel(a, b), split-K": lambda: split(a, b),
        "table(a, b)": lambda: table(a, b),
        "its region's kernel": lambda: region(a, b),
        "F.linear(a, b)": lambda: torch.nn.functional.linear(a, b),
        "tileproof.torch.linear": lambda: tp.torch.linear(a, b),
    }
    rounds = [{name: host_us(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in calls}
    print(device.name)
    for name, us in medians.items():
        print(f"{name:<24}{us:6.1f} us")
    if arguments.output:
        arguments.output.write_text(json.dumps({"device": device.name, "host_us": medians}, indent=2))


if __name__ == "__main__":
    main()
