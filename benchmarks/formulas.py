"""Times first choices for declared operations beside PyTorch's own kernels.

    python benchmarks/formulas.py --output formulas.json          needs a GPU and torch
    python benchmarks/formulas.py --variants ...                  also times other schedules

Each result is compared with the peer's before it is timed. Candidates take turns as CUDA graphs, over random inputs
that together exceed L2.
"""

import argparse
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import tileproof as tp
from tileproof.planner.runtime.timing import input_sets, time_torch

TOLERANCE = 1e-2
_FP8 = ((4096, 4096, 4096), (4096, 7168, 16384), (64, 7168, 16384), (2048, 5120, 3072), (512, 12288, 4096))
_FP8 += ((8192, 4096, 7168), (1024, 18432, 7168))
_TILES = [
    {"tile_m": m, "tile_n": n}
    for m, n in ((128, 256), (128, 128), (256, 128), (64, 128), (128, 64), (256, 64))
]
VARIANTS = {
    "4-bit": [
        {"tile_n": n, "warp_tile_n": each, "split_k": split, "tile_k": k, "cluster_n": 1}
        for n, each in ((64, 16), (128, 16), (128, 32), (256, 32), (256, 64))
        for split, k in ((1, 256), (2, 256), (4, 256), (4, 128))
    ],
    "mx": [{"repack_a": 0, "repack_b": 0}],
    "": [*_TILES, {"cluster_m": 2}, {"cluster_n": 2}, {"cluster_m": 1, "cluster_n": 1}],
}


def operations():
    """(group, operation)."""
    for m, n, k in _FP8:
        given = {"sizes": {"m": m, "n": n, "k": k}, "dtype": "e4m3", "dtypes": {"sa": "f32", "sb": "f32"}}
        yield "row scales", tp.Compute("out[m,n] = sum(a[m,k] * b[n,k]) * sa[m] * sb[n]", **given)
        formula = "out[m,n] = sum(a[m,k] * sa[m,k//128] * b[n,k] * sb[n//128,k//128])"
        yield "block scales", tp.Compute(formula, strides={"sa": (1, m)}, **given)  # as the peer needs them
    for shape in (
        (8, 8192, 28672, 4096), (128, 32768, 1536, 2048), (128, 512, 1536, 2048), (32, 16384, 4096, 7168),
        (64, 12288, 2816, 2048), (16, 1024, 5120, 8192), (64, 24576, 2048, 3584), (256, 2048, 4096, 1024),
    ):  # fmt: skip
        yield "grouped", tp.GroupedMatmul(*shape, "bf16")
    for m, n, k in (
        (4096, 14336, 4096),
        (16, 14336, 4096),
        (512, 11008, 4096),
        (2048, 8960, 1536),
        (128, 28672, 8192),
        (1024, 18944, 3584),
        (32, 13824, 5120),
    ):
        formula = "out[m,n] = silu(sum(x[m,k] * gate[n,k])) * sum(x[m,k] * up[n,k])"
        yield "swiglu", tp.Compute(formula, {"m": m, "n": n, "k": k}, "bf16")
    for batch, side, channels, filters, stride in (
        (64, 56, 64, 64, 1), (64, 14, 256, 256, 1), (64, 56, 128, 128, 2), (2, 128, 320, 320, 1),
        (2, 32, 1280, 1280, 1),
        (32, 28, 128, 128, 1), (8, 64, 512, 512, 1), (128, 7, 512, 512, 1),
        (16, 40, 192, 384, 1), (4, 96, 256, 256, 2),
    ):  # fmt: skip
        yield "convolution", tp.Conv2d(batch, side, side, channels, filters, 3, stride, 1, dtype="bf16")
    for m, n, k in (
        (1, 14336, 4096),
        (16, 14336, 4096),
        (8, 8192, 28672),
        (4, 28672, 8192),
        (16, 18944, 3584),
        (2, 27648, 5120),
    ):
        formula = "out[m,n] = sum(x[m,k] * (w[n,k] - 8) * s[n,k//128])"
        yield "4-bit", tp.Compute(formula, {"m": m, "n": n, "k": k}, "bf16", dtypes={"w": "u4"})
    for dtype in ("mxfp4", "mxfp8"):
        yield "mx", tp.ScaledMatmul(m=4096, n=4096, k=4096, dtype=dtype)


def draw(group, op):
    """Our arguments, and a call of the peer on the same values."""
    import torch

    types = {"bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "f32": torch.float32}
    linear, x = torch.nn.functional.linear, {}
    for name, spec in op.tensors.items():
        shape = spec.shape_at({})
        if spec.dtype in types:
            values = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
            x[name] = torch.empty_strided(
                shape, [int(step) for step in spec.strides], dtype=types[spec.dtype], device="cuda"
            )
            x[name].copy_(values)
        else:
            x[name] = torch.randint(256, shape, device="cuda", dtype=torch.uint8)
    if group == "row scales":
        return x, partial(
            torch._scaled_mm, x["a"], x["b"].T, x["sa"][:, None], x["sb"][None], out_dtype=torch.bfloat16
        )
    if group == "block scales":
        return x, partial(torch._scaled_mm, x["a"], x["b"].T, x["sa"], x["sb"].T, out_dtype=torch.bfloat16)
    if group == "grouped":
        shares = 0.25 + torch.rand(op.groups, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        x["ends"] = (shares.cumsum(0) / shares.sum() * op.m).round().int().cuda()
        return x, partial(torch._grouped_mm, x["a"], x["b"].mT, x["ends"])
    if group == "swiglu":
        x["x"] /= x["x"].shape[1] ** 0.5
        return x, lambda: torch.nn.functional.silu(linear(x["x"], x["gate"])) * linear(x["x"], x["up"])
    if group == "convolution":
        image, weights = x["x"].permute(0, 3, 1, 2), x["w"].permute(0, 3, 1, 2)
        return x, lambda: torch.nn.functional.conv2d(image, weights, None, op.stride, op.padding).permute(
            0, 2, 3, 1
        )

    def nibbles(packed):
        return torch.stack((packed & 15, packed >> 4), -1).flatten(1)

    if group == "4-bit":
        return x, partial(linear, x["x"], (nibbles(x["w"]).bfloat16() - 8) * x["s"].repeat_interleave(128, 1))
    e2m1, wide = (
        torch.tensor([sign * v for sign in (1, -1) for v in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], device="cuda"),
        [],
    )
    for name in "ab":
        scales = x[f"{name}_scales"] = x[f"{name}_scales"] % 4 + 124
        if op.dtype == "mxfp8":
            x[name] = torch.randn(x[name].shape, device="cuda").to(torch.float8_e4m3fn)
        elements = x[name].float() if op.dtype == "mxfp8" else e2m1[nibbles(x[name]).int()]
        wide.append((elements * torch.exp2(scales.float() - 127).repeat_interleave(32, 1)).bfloat16())
    return x, partial(linear, *wide)


def prepare(target, op, where):
    try:
        plan = tp.plan(op, target, where=where)
    except tp.Infeasible:
        return None
    tp.lower(plan).compile()
    return plan.to_json()


def measure(group, op, plans, rounds):
    sets = [draw(group, op)]
    count = input_sets(sum(array.nbytes for array in sets[0][0].values()))
    sets += [draw(group, op) for _ in range(count - 1)]
    calls, expected = {"peer": lambda i: sets[i][1]()}, sets[0][1]().float()
    for number, kernel in enumerate(map(tp.lower, plans)):
        calls[str(number)] = lambda i, kernel=kernel: kernel(**sets[i][0])
        sets[0][0]["out"].fill_(float("nan"))
        if (
            not (error := float((calls[str(number)](0).float() - expected).norm() / expected.norm()))
            < TOLERANCE
        ):
            raise RuntimeError(f"{op} differs from its peer by {error} under {dict(kernel.plan.schedule)}")
    peer, *ours = (timing.us for timing in time_torch(calls, count, rounds=rounds, round_ms=3).values())
    timed = [
        {"us": us, "predicted_us": p.predicted_us, "schedule": dict(p.schedule)}
        for p, us in zip(plans, ours, strict=True)
    ]
    return {
        "group": group,
        "name": str(op),
        "op": op.to_dict(),
        "flops": int(op.flops),
        "peer_us": peer,
        "ours": timed,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="h100")
    parser.add_argument("--groups", nargs="+")
    parser.add_argument("--variants", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    chosen, rows = [case for case in operations() if case[0] in (arguments.groups or case[:1])], []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        pins = [[{}, *VARIANTS.get(group, VARIANTS[""]) * arguments.variants] for group, _ in chosen]
        jobs = [
            [pool.submit(prepare, arguments.target, op, each) for each in its]
            for (_, op), its in zip(chosen, pins, strict=True)
        ]
        import torch

        torch.backends.cudnn.benchmark = True
        texts = [dict.fromkeys(filter(None, (job.result() for job in its))) for its in jobs]
    for (group, op), its in zip(chosen, texts, strict=True):
        try:
            rows.append(
                row := measure(group, op, [tp.Plan.from_json(text) for text in its], arguments.rounds)
            )
        except RuntimeError as error:
            print("FAILED", op, error, flush=True)
            continue
        first, best = row["ours"][0], min(each["us"] for each in row["ours"])
        print(
            f"{group:<13}{'x'.join(map(str, op.given_sizes.values())):<22}{first['us']:8.1f} us "
            f"(predicted {first['predicted_us']:.1f}, best {best:.1f}), "
            f"peer {row['peer_us']:.1f}: {row['peer_us'] / first['us']:.2f}x",
            flush=True,
        )
        arguments.output.write_text(json.dumps({"device": torch.cuda.get_device_name(), "rows": rows}))
    for group in dict.fromkeys(row["group"] for row in rows):
        ratios = [row["peer_us"] / row["ours"][0]["us"] for row in rows if row["group"] == group]
        print(f"{group}: {statistics.geometric_mean(ratios):.3f}x, least {min(ratios):.3f}x")
    return len(rows) < len(chosen)


if __name__ == "__main__":
    raise SystemExit(main())
