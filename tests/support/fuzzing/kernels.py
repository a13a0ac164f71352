"""Strings idioms together into a kernel, and decides where its author slips."""

import random

from fuzzing import clusters, loaded, pipelines, plain, soups
from fuzzing.draft import Draft

_ANY = (32, 48, 64, 64, 96, 128)
_WHOLE_WARPS = (32, 64, 96)
_SEVERAL_WARPS = (64, 96, 128)

# idiom: (how often it leads a kernel, the block sizes that it takes)
IDIOMS = {
    plain.strided_copy: (2, _ANY),
    plain.two_passes: (1, _ANY),
    plain.transpose: (1, _ANY),
    plain.exchange: (4, _ANY),
    plain.hand_over: (2, _SEVERAL_WARPS),
    plain.reduction: (1, _ANY),
    plain.register_tile: (1, _ANY),
    plain.matrix_product: (1, _WHOLE_WARPS),
    plain.trade_registers: (2, (256,)),
    soups.shared_soup: (5, _ANY),
    soups.index_soup: (2, _ANY),
    soups.value_soup: (2, _ANY),
    soups.global_soup: (2, _ANY),
    soups.register_soup: (2, _ANY),
    soups.cursor_soup: (2, _ANY),
    loaded.gather: (2, _ANY),
    loaded.scatter: (1, _ANY),
    loaded.histogram: (3, _ANY),
    loaded.compaction: (1, _ANY),
    loaded.ragged_rows: (2, _ANY),
    loaded.owned_rows: (2, _ANY),
    loaded.flagged_steps: (2, _ANY),
    loaded.warp_scan: (1, _WHOLE_WARPS),
    pipelines.multistage: (3, _ANY),
    pipelines.tma_by_hand: (3, _ANY),
    pipelines.tma_store: (2, _ANY),
    pipelines.ring: (6, _SEVERAL_WARPS),
    pipelines.ring_in_turns: (2, (96,)),
    pipelines.warpgroup_product: (1, (128,)),
    clusters.remote_arrivals: (1, _ANY),
    clusters.passing: (3, _ANY),
    clusters.divided_sum: (2, _ANY),
}
_IN_PAIRS = (clusters.remote_arrivals, clusters.passing, clusters.divided_sum)
_ONCE = (plain.trade_registers, *_IN_PAIRS)


def _write(seed, slips):
    d = Draft(seed, slips)
    (first,) = d.rng.choices(list(IDIOMS), [weight for weight, _ in IDIOMS.values()])
    threads = d.pick(*IDIOMS[first][1])
    cluster = 2 if first in _IN_PAIRS else d.pick(1, 1, 2 if first is pipelines.ring else 1, 1, 2)
    d.launch(threads, cluster, 128 if first is plain.trade_registers else None)
    fitting = [idiom for idiom, (_, blocks) in IDIOMS.items() if threads in blocks and idiom not in _ONCE]
    for idiom in (first, *d.rng.sample(fitting, min(d.pick(0, 0, 0, 1), len(fitting)))):
        d.idioms.append(idiom.__name__)
        idiom(d)
    d.finish()
    return d


def random_kernel(seed):
    """Two kernels in three have a slip or two, though not every slip is a fault."""
    clean, rng = _write(seed, ()), random.Random(f"slips {seed}")
    slips = min(rng.choice((0, 0, 1, 1, 1, 2)), clean.chances)
    return _write(seed, rng.sample(range(clean.chances), slips)) if slips else clean
