"""Plans random problems. None may take over a second or 500 MB, and no pin may beat an optimum.

    python benchmarks/planning_sweep.py [--count 2000] [--seed 0] [--workers 8] [--pins 4]

Times are CPU seconds after import, building the model included. Memory is a worker's peak, imports included.
It reports after every hundred problems, and when Ctrl-C ends it; --seed resumes from there.
"""

import argparse
import resource
import signal
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import chain
from multiprocessing import Pool
from pathlib import Path

import tileproof as tp

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from planning_cases import cheaper_pins, planning_case

MOST_SECONDS, MOST_MEGABYTES = 1.0, 500


def warm_up():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tp.plan(tp.Matmul(m=tp.Range(1, 64), n=64, k=64, dtype="f16"), "a100")


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def measure(seed, pins):
    start, best, before = time.process_time(), None, peak_megabytes()
    case = planning_case(seed)
    try:
        best = tp.plan(**case)
    except (tp.Infeasible, tp.Undecided) as error:
        status = type(error).__name__.lower()
    else:
        status = best.status
    seconds = time.process_time() - start
    faults = {"slow": f"{status} after {seconds:.2f} s"} if seconds > MOST_SECONDS else {}
    megabytes = peak_megabytes()
    if before <= MOST_MEGABYTES < megabytes:
        faults["large"] = f"{megabytes} MB"
    for pin, pinned in cheaper_pins(case, best, pins, seed) if status == "optimal" else ():
        kind = "beaten by a plan with a warning" if pinned.warnings else "beaten"
        faults[kind] = f"{pin} gives {pinned.predicted_us} us, under {best.predicted_us}: {pinned.warnings}"
    for fault in faults.values():
        print(f"seed {seed}, {' '.join(map(str, case.values()))}: {fault}", flush=True)
    return status, seconds, megabytes, list(faults)


def summary(rows):
    statuses, seconds, megabytes, faults = zip(*rows, strict=True)
    counts = ", ".join(f"{count} {status}" for status, count in Counter(statuses).most_common())
    times = f"median {statistics.median(seconds):.3f} s, worst {max(seconds):.2f} s"
    times += f", 99% within {sorted(seconds)[len(seconds) * 99 // 100]:.2f} s"
    return f"{counts}; {times}, peak {max(megabytes)} MB; faults: {dict(Counter(chain(*faults)))}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--pins", type=int, default=4, help="how many to try against each optimum")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    rows = []
    with Pool(arguments.workers, warm_up) as pool, suppress(KeyboardInterrupt):
        for row in pool.imap(partial(measure, pins=arguments.pins), seeds):
            rows.append(row)
            if len(rows) % 100 == 0:
                print(f"to seed {seeds[len(rows) - 1]}: {summary(rows)}", flush=True)
    print(f"{len(rows):,} problems; the next seed is {arguments.seed + len(rows)}; {summary(rows)}")
    sys.exit(any(faults or megabytes > MOST_MEGABYTES for _, _, megabytes, faults in rows))


if __name__ == "__main__":
    main()
