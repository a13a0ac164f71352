"""Checks the `triton` lowering's verdicts against the installed Triton's compiler, on random configs. Needs no GPU.

Each config is compiled in every style of kernel that the bounds cover, as far as Triton's allocator. Exits 1 if
a verdict is wrong or a figure lies outside its bounds.
"""

import argparse
import random
import sys
import time
from pathlib import Path

import tileproof as tp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from triton_cases import KINDS
from triton_oracle import ATTENTION_STYLES, MATMUL_STYLES

COLUMNS = (
    "Kernel", "Configs", "Over the limit", "Compilations", "Wrong verdicts", "Outside bounds", "Unknown", "Exact",
    "Figure is right",
)  # fmt: skip
STYLES = {"matmul": MATMUL_STYLES, "attention": ATTENTION_STYLES}


def draw(kind, count, targets, generator, one_style):
    for number in range(count):
        styles = [[generator.choice(STYLES[kind])]] if one_style and kind in STYLES else []
        yield KINDS[kind](generator, targets[number % len(targets)], *styles)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="configs of each kind")
    parser.add_argument("--seed", type=int, default=2028)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--targets", nargs="+", default=["sm_80", "sm_89", "sm_90", "gfx942", "gfx950"])
    parser.add_argument("--one-style", action="store_true", help="compile each config in one random style")
    args = parser.parse_args()
    targets = [tp.get_target(name) for name in args.targets]
    faults = []
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for kind in args.kinds:
        cases = list(draw(kind, args.count, targets, random.Random(f"{args.seed} {kind}"), args.one_style))
        faults += [case for case in cases if case.wrong_verdict or case.outside_bounds]
        counts = (
            len(cases),
            sum(case.first > case.limit for case in cases),
            sum(len(case.compiled) for case in cases),
            sum(case.wrong_verdict for case in cases),
            sum(case.outside_bounds for case in cases),
        )
        shares = (
            sum(case.status == "unknown" for case in cases),
            sum(case.least == case.most for case in cases),
            sum(case.most == case.first for case in cases),
        )
        cells = [kind, *map(str, counts), *(f"{share / len(cases):.1%}" for share in shares)]
        print(f"| {' | '.join(cells)} |", flush=True)
    for case in faults:
        print("FAULT", case)
    print(f"{time.process_time():.0f} s of CPU")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
