"""Times that compare fairly while the clock changes."""

import random
import statistics

import pytest

from tileproof.planner.runtime.timing import compared

TRUE_US = {"a": 10.0, "b": 10.2, "c": 10.5, "d": 20.0}


@pytest.mark.parametrize("rounds", [3, 4, 9])
def test_a_drop_of_the_clock_at_any_moment_changes_no_ratio(rounds):
    rng, misled = random.Random(0), 0
    for drop in range(rounds * len(TRUE_US)):
        samples = {name: [] for name in TRUE_US}
        turns = [name for _ in range(rounds) for name in rng.sample(list(TRUE_US), len(TRUE_US))]
        for turn, name in enumerate(turns):
            samples[name].append(TRUE_US[name] * (1.15 if turn >= drop else 1))
        slowdowns = [timing.us / TRUE_US[name] for name, timing in compared(samples).items()]
        assert slowdowns == pytest.approx([slowdowns[0]] * len(TRUE_US))
        assert 0.999 < slowdowns[0] < 1.151
        misled += min(samples, key=lambda name: statistics.median(samples[name])) != "a"
    assert misled


def test_a_lone_candidate_has_its_median_and_its_spread():
    timing = compared({"only": [8.0, 12.0, 10.0]})["only"]
    assert (timing.us, timing.spread) == pytest.approx((10, 0.4))
