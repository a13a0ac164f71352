"""A seeded share of what benchmarks/fuzz_verify.py runs."""

import inspect
from collections import Counter
from typing import get_args
from unittest.mock import patch

import pytest
from fuzzing import trial
from fuzzing.kernels import IDIOMS, random_kernel

from tileproof.planner.ir.builder import Builder
from tileproof.planner.ir.program import all_statements
from tileproof.planner.ir.statements import AnyStatement

KERNELS, SHARE = 200, 50


@pytest.mark.parametrize("first", range(0, KERNELS, SHARE))
def test_verify_agrees_with_exhaustive_simulation(first):
    trials = [trial(seed) for seed in range(first, first + SHARE)]
    assert not [each for each in trials if each.disagrees]
    statuses = Counter(each.status for each in trials)
    assert min(statuses["proved"], statuses["refuted"]) >= 0.25 * SHARE
    assert statuses["unknown"] <= 0.1 * SHARE


def test_a_swizzle_that_moves_nothing_out_of_an_unaligned_tile_is_not_refuted():
    found = trial(102197)
    assert (found.status, found.fault) == ("unknown", None)
    assert "inside a span of its swizzle" in found.report


def test_these_kernels_use_every_idiom_builder_call_and_statement():
    unused = {name for name, _ in inspect.getmembers(Builder, inspect.isfunction) if name[0] != "_"}

    def noting(builder, name):
        unused.discard(name)
        return object.__getattribute__(builder, name)

    with patch.object(Builder, "__getattribute__", noting):
        drafts = [random_kernel(seed) for seed in range(KERNELS)]
        bodies = [draft.k.module().programs[-1].body for draft in drafts]
    assert not unused
    assert {name for draft in drafts for name in draft.idioms} == {idiom.__name__ for idiom in IDIOMS}
    assert {type(each) for body in bodies for each in all_statements(body)} == set(get_args(AnyStatement))
