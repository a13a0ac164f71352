"""Sets `tp.verify` against exhaustive simulation on random kernels.

python benchmarks/fuzz_verify.py [--count 20000] [--seed 0] [--workers 16] [--show]

It prints the seed of each kernel on which the two disagree or either crashes, and exits 1 if there is one, or
if under 90% are decided. `--show` also prints the source of those kernels, and the undecided ones' reports.
Ctrl-C ends it early with the counts so far, and the seed from which to go on.
"""

import argparse
import gc
import signal
import sys
import time
import traceback
from collections import Counter, defaultdict
from contextlib import suppress
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from fuzzing import Trial, random_kernel, trial

COLUMNS = ("proved", "refuted", "unknown", "proved, but faults", "refuted, but clean", "crashed")


def start_worker():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    gc.set_threshold(50_000)


def timed(seed):
    start = time.process_time()
    try:
        result = trial(seed)
    except Exception:
        result = Trial(seed, ("?",), "crashed", None, traceback.format_exc(limit=-4))
    return result, time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="the first kernel's; the others follow it")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--show", action="store_true")
    arguments = parser.parse_args()
    rows, seconds, failed, slowest = defaultdict(Counter), Counter(), [], (0, 0)
    with Pool(arguments.workers, start_worker) as pool, suppress(KeyboardInterrupt):
        seeds = range(arguments.seed, arguments.seed + arguments.count)
        for result, taken in pool.imap(timed, seeds, chunksize=8):
            outcome = result.status
            if result.disagrees:
                outcome += ", but faults" if result.fault else ", but clean"
            for row in (result.idioms[0], "all"):
                rows[row][outcome] += 1
                seconds[row] += taken
            slowest = max(slowest, (taken, result.seed))
            failed += [result.seed] * (outcome in COLUMNS[3:])
            if outcome in COLUMNS[3:] or (arguments.show and outcome == "unknown"):
                print(
                    f"seed {result.seed} {result.idioms}: {outcome}\n{result.fault}\n{result.report}\n",
                    flush=True,
                )
            if rows["all"].total() % 500 == 0:
                print(f"up to seed {result.seed}: {dict(rows['all'])}", flush=True)
            if arguments.show and result.disagrees:
                print(random_kernel(result.seed).k.kernel().source)
    print(f"| Leading idiom | {' | '.join(COLUMNS)} | CPU s each |\n|{'---|' * (len(COLUMNS) + 2)}")
    for row in sorted(rows, key=lambda row: (row == "all", row)):
        counts = " | ".join(f"{rows[row][column]:,}" for column in COLUMNS)
        print(f"| {row} | {counts} | {seconds[row] / rows[row].total():.2f} |")
    done = rows["all"].total()
    decided = 1 - rows["all"]["unknown"] / max(done, 1)
    print(f"\n{decided:.1%} decided; seed {slowest[1]} took longest, {slowest[0]:.1f} s")
    print(
        f"{done:,} kernels; the next seed is {arguments.seed + done}; seeds that failed: {sorted(failed) or 'none'}"
    )
    return int(bool(failed) or decided < 0.9)


if __name__ == "__main__":
    sys.exit(main())
