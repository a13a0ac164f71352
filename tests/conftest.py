import gc
import os
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
from remembered_solves import remembering

from tileproof.constraints import engine
from tileproof.planner.runtime import driver
from tileproof.planner.runtime.compiler import has_compiler

# Tests that replace a solver, or ask whether answers repeat. The others remember what was solved.
SOLVED_AFRESH = (
    "constraints",
    "planner/search/solve",
    "planner/search/prove/test_prove.py",
    "planner/tools/batch/test_plan_many.py",
)
REMEMBERED_SOLVE = remembering(engine.solve)


def pytest_configure():
    """Many tests start a Python of their own, and without bytecode each would compile the package again."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


def pytest_collection_finish():
    """By now PyTorch and transformers hold a million objects, which each full collection would go through."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # or IREE's bindings list their objects as leaks


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="also run the cases that `sample` leaves out")


def left_out(items):
    """`sample` keeps a test's first `count` cases, those whose ids have a word of `ids`, or all `but` some."""
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("sample"):
            seen[item.function] += 1
            is_named = any(word in item.callspec.id for words in mark.kwargs.values() for word in words)
            if is_named if "but" in mark.kwargs else not is_named and seen[item.function] > sum(mark.args):
                yield item


def pytest_collection_modifyitems(config, items):
    if not config.getoption("every_case"):
        dropped = dict.fromkeys(left_out(items))
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing and driver.gpu_count() == 0:
        for item in needing:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, and this machine has none"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if any(item.path.is_relative_to(Path(__file__).parent / place) for place in SOLVED_AFRESH):
        return (yield)
    with patch.object(engine, "solve", REMEMBERED_SOLVE):
        return (yield)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEPROOF_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def fake_library(tmp_path_factory):
    from fake_gpu import build_library

    return build_library(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def fake_gpu(fake_library):
    """Puts a stand-in in place of the NVIDIA driver."""
    from fake_gpu import FakeGpu, forget_driver

    if not has_compiler():
        pytest.skip("needs NVRTC")
    forget_driver()
    gpu = FakeGpu(fake_library)
    yield gpu
    gpu["present"] = 0
    forget_driver()
    if gpu.error is not None:
        raise gpu.error
    assert gpu["allocations"] == 0


@pytest.fixture
def no_gpu(monkeypatch):
    def absent():
        raise driver.NoGpu("no NVIDIA driver was found")

    monkeypatch.setattr(driver, "cuda", absent)


@pytest.fixture
def nvrtc():
    if not has_compiler():
        pytest.skip("needs NVRTC")
