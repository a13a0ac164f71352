"""Plants faults in every kernel family. The simulator, which shares no code with the verifier, is the judge."""

from functools import cache

import pytest
from mutations import mutants
from verified_families import FAMILIES, family_module, simulated

import tileproof as tp
from tileproof.planner.analysis.simulator import SimulationFault

# family: {mutant: the obligation that it breaks}
FAULTS = {
    "wgmma ring": {
        "drop WgmmaFence 1": "races", "drop WgmmaCommit 1": "races", "loosen WgmmaWait 1": "races",
        "drop Release 1": "deadlock", "drop Release 2": "deadlock", "drop ProxyFence 1": "races",
        "loosen TmaStoreWait 1": "races", "drop TmaStoreWait 2": "races", "drop WarpBarrier 1": "races",
        "underannounce Produce 1": "barriers", "unicast TmaLoad 1": "barriers", "release locally 1": "races",
        "flip producer phase 1": "deadlock", "flip consumer phase 1": "initialisation",
        "halve empty count 1": "barriers", "shift TmaStore 1": "alignment", "shorten step 1": "deadlock",
        "accumulate Wgmma 1": "initialisation", "shorten last 1": "races",
    },
    "mma ring": {
        "drop ProxyFence 1": "races", "one slot LoadMatrix 1": "races", "raise full count 1": "deadlock",
        "overannounce Produce 1": "barriers", "crowd Mma 1": "fragments", "unguard Store 1": "bounds",
        "shrink grid 1": "coverage", "restride buffer 1": "bounds",
    },
    "mma multistage": {
        "drop Barrier 1": "races", "loosen AsyncWait 1": "races", "drop AsyncCommit 2": "races",
        "unguard AsyncCopy 1": "bounds", "shift LoadMatrix 1": "alignment", "drop WarpBarrier 2": "races",
        "unbind block_y 1": "coverage",
    },
    "wgmma multistage": {
        "drop ProxyFence 1": "races", "drop WgmmaWait 1": "races", "move buffer 1": "races",
        "shrink grid 1": "initialisation", "unguard Store 1": "bounds",
    },
    "fma": {
        "drop Barrier 1": "races", "drop Barrier 2": "races", "unbind thread_y 1": "initialisation",
        "unbind thread_y 5": "races", "unguard Load 1": "bounds",
    },
    "wgmma attention": {
        "drop Barrier 1": "deadlock", "miscount Barrier 2": "barriers", "loosen WgmmaWait 2": "races",
        "drop Release 3": "deadlock", "shrink grid 1": "coverage", "accumulate Wgmma 1": "initialisation",
    },
    "mma attention": {"drop Barrier 3": "races", "loosen AsyncWait 3": "races", "one slot AsyncCopy 1": "races"},
    "scaled matmul": {"drop Barrier 2": "races", "unguard Load 1": "bounds", "drop AsyncWait 1": "races"},
}  # fmt: skip

WRONG_VALUES = [
    ("wgmma ring", "unswizzle map 1"),
    ("mma ring", "unswizzle map 2"),
    ("mma multistage", "shorten step 2"),
    ("wgmma attention", "accumulate Wgmma 2"),
]
HARMLESS = [
    ("mma multistage", "always If 2"),  # copies past the last step write zeros, and end before staging starts
    ("wgmma ring", "always If 3"),  # the other lanes have no TMA stores to wait for
    ("mma multistage", "drop Barrier 2"),  # at this depth, the last step's slot is not what staging reuses
    ("wgmma attention", "drop WgmmaFence 3"),  # the fence before the first product covers the second
]

# What the simulator calls a broken obligation. Where it has no name for one, the result is wrong instead.
KINDS = {
    "bounds": {"out_of_bounds"},
    "alignment": {"misaligned"},
    "races": {"race", "missing_fence", "uninitialized"},  # the last where a read overtakes the first write
    "barriers": {"deadlock", "race"},
    "deadlock": {"deadlock"},
}


def mutant(family, name):
    return mutants(family_module(family))[name]()


@cache
def unchanged_run(family):
    return simulated(family_module(family))


def same_result(run, family):
    expected = unchanged_run(family).outputs
    return all(array.tobytes() == expected[name].tobytes() for name, array in run.outputs.items())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample(but=["wgmma attention"])
def test_the_unchanged_kernel_is_proved_and_runs(family):
    report = tp.verify(family_module(family))
    assert report.ok, str(report)
    assert not unchanged_run(family).unwritten


@pytest.mark.parametrize(("family", "name"), [(family, name) for family in FAULTS for name in FAULTS[family]])
@pytest.mark.sample(
    but=["attention-shrink", "attention-accumulate", "attention-drop Release", "multistage-shrink"]
)
def test_a_fault_is_found_and_the_simulator_meets_it(family, name):
    module, obligation = mutant(family, name), FAULTS[family][name]
    report = tp.verify(module)
    findings = [finding for finding in report.findings if finding.obligation == obligation]
    assert findings, str(report)
    assert not report.ok
    if obligation in ("races", "bounds") and findings[0].witness.actors:
        # Running only the witness's blocks must be enough to meet a fault in a buffer that a finding names.
        witness = findings[0].witness
        fault = simulated(module, blocks={witness.program: list({actor.block for actor in witness.actors})})
        assert isinstance(fault, SimulationFault)
        assert fault.kind in KINDS[obligation]
        assert fault.buffer in {None, *(finding.witness.buffer for finding in report.findings)}
        return
    run = simulated(module)
    if obligation in KINDS:
        assert isinstance(run, SimulationFault)
        assert run.kind in KINDS[obligation] or findings[0].message in str(run)  # malformed, for both
    else:
        assert isinstance(run, SimulationFault) or not same_result(run, family)


@pytest.mark.parametrize(("family", "name"), WRONG_VALUES)
@pytest.mark.sample(3)
def test_a_fault_that_only_changes_values_is_left_to_the_simulator(family, name):
    module = mutant(family, name)
    assert tp.verify(module).ok
    assert not same_result(simulated(module), family)


@pytest.mark.parametrize(("family", "name"), HARMLESS)
@pytest.mark.sample(3)
def test_a_survivor_is_harmless(family, name):
    module = mutant(family, name)
    assert tp.verify(module).ok
    assert same_result(simulated(module), family)


def test_at_least_forty_faults_are_planted():
    assert sum(map(len, FAULTS.values())) >= 40
    assert FAULTS.keys() == FAMILIES.keys()
