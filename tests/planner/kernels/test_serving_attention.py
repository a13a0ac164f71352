"""Attention with pages, uneven lengths, windows and the like. benchmarks/attention_sweep.py has many more plans."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from attention_cases import bad_tables, first_plan, relative_error, serving_case
from command_line import tileproof
from fake_gpu import OnGpu

import tileproof as tp
from tileproof.planner.analysis.simulator import simulate

TOLERANCE = 6e-4
KERNELS = {
    "wgmma": {"family": "wgmma", "tile_q": 64, "tile_kv": 32},
    "mma": {"family": "mma", "tile_q": 16, "tile_kv": 32},
}


def attention(**changes):
    sizes = {"batch": 3, "heads": 4, "kv_heads": 2, "seq_q": 3, "seq_kv": 70, "head_dim": 32}
    return tp.Attention(**sizes | {"dtype": "f16"} | changes)


@cache
def kernel_of(op, family, **pins):
    return tp.lower(tp.plan(op, "h100", where=KERNELS[family] | pins))


def row_by_row(op, q, k, v, sinks=None, q_starts=None, kv_starts=None, page_table=None, kv_lengths=None):
    """The definition, one query and one key at a time."""
    out, lse = np.zeros((*q.shape[:-1], op.head_dim_v)), np.full(q.shape[:-1], -np.inf)
    for b, h in np.ndindex(op.batch, op.heads):
        g = h * op.kv_heads // op.heads
        rows = (
            [(t, h) for t in range(*q_starts[b : b + 2])]
            if op.varlen
            else [(b, h, i) for i in range(op.seq_q)]
        )
        if op.page_size:
            keys = [(page_table[b, j // op.page_size], j % op.page_size, g) for j in range(kv_lengths[b])]
        elif op.varlen:
            keys = [(t, g) for t in range(*kv_starts[b : b + 2])]
        else:
            keys = [(b, g, j) for j in range(op.seq_kv)]
        for behind, row in enumerate(rows[::-1]):
            seen = keys[: max(len(keys) - behind, 0)][-(op.window or 0) :] if op.causal else keys
            scores = np.array([op.scale * q[row].astype(float) @ k[key].astype(float) for key in seen])
            weights = np.exp(op.softcap * np.tanh(scores / op.softcap) if op.softcap else scores)
            if total := weights.sum() + (np.exp(float(sinks[h])) if op.sinks else 0):
                out[row] = sum(
                    weight * v[key].astype(float) for weight, key in zip(weights, seen, strict=True)
                )
                out[row], lse[row] = out[row] / total, np.log(total)
    return out, lse


@pytest.mark.parametrize(
    "layout", [{}, {"varlen": True}, {"page_size": 5}, {"varlen": True, "page_size": 16}]
)
@pytest.mark.parametrize("options", [{}, {"causal": True, "window": 7, "softcap": 2.0, "sinks": True}])
def test_the_reference_follows_the_definition(layout, options):
    op = attention(batch=6, seq_kv=20, lse=True, **layout, **options)
    inputs = op.random_inputs(1)
    for found, wanted in zip(op.reference(**inputs), row_by_row(op, **inputs), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-12)


@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", [8, 11, 2, 7, 4, 13])
def test_seeded_plans_are_proved_and_match_float64(seed):
    report = tp.validate(first_plan(serving_case, seed), "simulator", distributions=["normal"])
    assert report.ok and (report.checks[0].name, report.checks[0].outcome) == ("proof", "passed"), str(report)


def test_persistent_blocks_are_proved_over_many_tiles_that_may_be_empty():
    op = attention(batch=200, seq_q=1, seq_kv=8192, page_size=16)
    report = tp.verify(kernel_of(op, "wgmma", split_kv=2, work_table=1, grid_order="persistent"))
    assert report.ok, str(report)


def paged_inputs(op, lengths):
    """What no query sees is NaN in the cache, and past a sequence's end wild in the table."""
    rng, size, width = np.random.default_rng(0), op.page_size, -(-op.seq_kv // op.page_size)
    table = rng.permutation(op.batch * width).reshape(op.batch, width).astype(np.int32)
    k, v = np.full((2, table.size, size, op.kv_heads, op.head_dim), np.nan, np.float16)
    for pages, length in zip(table, lengths, strict=True):
        first = max(length - op.seq_q + 1 - op.window, 0) // size * size if op.window else 0
        for j in range(first, length):
            k[pages[j // size], j % size], v[pages[j // size], j % size] = rng.standard_normal(
                (2, *k.shape[2:])
            )
        pages[-(-length // size) :] = 2**31 - 1
    q = rng.standard_normal((op.batch, op.heads, op.seq_q, op.head_dim)).astype(np.float16)
    return {"q": q, "k": k, "v": v, "page_table": table, "kv_lengths": np.array(lengths, np.int32)}


LENGTHS = (0, 1, 2, 15, 16, 17, 31, 33, 47, 64, 65, 70)
PAGED = attention(batch=len(LENGTHS), kv_heads=1, causal=True, window=20, lse=True, page_size=16)


@pytest.mark.parametrize(
    ("family", "size", "pins"),
    [
        ("wgmma", 16, {"split_kv": 1}),
        ("wgmma", 64, {"split_kv": 3, "work_table": 1, "grid_order": "persistent"}),
        ("mma", 16, {"split_kv": 1}),
    ],
)
def test_ragged_last_pages_and_freed_pages_may_hold_nan(family, size, pins):
    op = PAGED.replace(page_size=size)
    inputs = paged_inputs(op, LENGTHS)
    (out, lse), wanted = kernel_of(op, family, **pins).simulate(**inputs), row_by_row(op, **inputs)
    assert relative_error(out, wanted[0]) < TOLERANCE
    np.testing.assert_allclose(lse, wanted[1], atol=1e-5)


@pytest.mark.parametrize("family", KERNELS)
def test_a_page_that_the_cache_lacks_reads_as_zeros(family):
    inputs = paged_inputs(PAGED, LENGTHS)
    lost = inputs["page_table"].copy()
    for (sequence, place), number in {(7, 1): -1, (9, 3): len(inputs["k"]), (11, 4): 2**31 - 1}.items():
        inputs["k"][lost[sequence, place]] = inputs["v"][lost[sequence, place]] = 0
        lost[sequence, place] = number
    wanted, given = row_by_row(PAGED, **inputs)[0], inputs | {"page_table": lost}
    assert relative_error(kernel_of(PAGED, family, split_kv=1).simulate(**given)[0], wanted) < TOLERANCE
    assert relative_error(PAGED.reference(**given)[0], wanted) < 1e-12


def test_a_short_packed_sequence_takes_no_nan_from_the_one_before_it():
    op = attention(batch=6, heads=1, kv_heads=1, varlen=True)
    starts = {"q_starts": range(0, 19, 3), "kv_starts": np.cumsum([0, 40, 1, 33, 31, 9, 32])}
    inputs = {name: np.array(at, np.int32) for name, at in starts.items()}
    for name, tokens in (("q", 18), ("k", 146), ("v", 146)):
        inputs[name] = np.random.default_rng(ord(name)).standard_normal((tokens, 1, 32)).astype(np.float16)
    wanted = row_by_row(op, **inputs)[0].reshape(6, -1)
    for begin, end in inputs["kv_starts"][:6].reshape(3, 2):
        inputs["k"][begin:end] = inputs["v"][begin:end] = np.nan
    kernel = kernel_of(op, "wgmma", tile_q=128, ping_pong=1, split_kv=1)
    out = kernel.simulate(**inputs, detect_races=True).reshape(6, -1)
    assert relative_error(out[1::2], wanted[1::2]) < TOLERANCE


def test_bad_starts_cause_no_fault_and_no_race():
    op = attention(batch=5, seq_q=9, varlen=True, causal=True)
    kernel = kernel_of(op, "mma", split_kv=1)
    for seed in range(3):
        inputs = bad_tables(op.random_inputs(), seed)
        assert simulate(kernel.ir, inputs, sample=False, detect_races=True).blocks_run


def test_the_work_table_gives_slices_by_length():
    op = attention(batch=4, seq_q=1, seq_kv=2048, page_size=16)
    module = kernel_of(op, "mma", split_kv=4, work_table=1).ir
    tensors = tuple(
        replace(item, role="output", arbitrary=False) if item.arbitrary else item for item in module.tensors
    )
    inputs = op.random_inputs() | {"kv_lengths": np.array([32, 2048, 0, 992], np.int32)}
    slots = simulate(replace(module, programs=module.programs[:1], tensors=tensors), inputs).outputs["slots"]
    assert np.bincount(slots[slots[:, 3] > 0, 0]).tolist() == [1, 9, 1, 4]  # one each, and 12 for 96 steps


@pytest.mark.parametrize("family", KERNELS)
def test_slices_of_a_fused_projection_are_used_in_place(fake_gpu, family):
    op = attention(batch=2, seq_q=20, seq_kv=20)
    fused = OnGpu(np.random.default_rng(0).standard_normal((2, 20, 8, 32)).astype(np.float16))
    views = [fused.view(lambda x, at=at: np.split(x, [4, 6], axis=2)[at].swapaxes(1, 2)) for at in range(3)]
    kernel, out = (
        fake_gpu.watch(kernel_of(op, family, split_kv=1)),
        OnGpu(np.zeros((2, 4, 20, 32), np.float16)),
    )
    kernel(*views, out=out)
    assert [fake_gpu.launches[0].sizes[f"k_stride{axis}"] for axis in range(3)] == [20 * 8 * 32, 32, 8 * 32]
    assert relative_error(out.array, row_by_row(op, *(view.array for view in views))[0]) < TOLERANCE
    with pytest.raises(tp.InputError, match=r"q_stride2 in 0\.\.\d+ in steps of 8"):
        kernel(OnGpu(np.zeros((2, 4, 20, 36), np.float16)).view(lambda x: x[..., :32]), *views[1:], out=out)


def test_latent_attention_reads_its_values_from_the_keys():
    op = attention(batch=2, heads=16, kv_heads=1, seq_q=1, head_dim=576, head_dim_v=512, page_size=64)
    inputs, plan = op.random_inputs(), tp.plan(op, "h100")
    inputs["v"] = inputs["k"][..., :512]
    assert not plan.warnings
    assert relative_error(tp.lower(plan).simulate(**inputs), row_by_row(op, **inputs)[0]) < TOLERANCE


def test_blocks_before_the_window_are_never_read():
    op = attention(batch=1, heads=1, kv_heads=1, seq_q=64, seq_kv=200, causal=True, window=40)
    inputs = op.random_inputs()
    inputs["v"][:, :, :96] = np.nan  # masking alone would let this through, as 0 * NaN
    out = kernel_of(op, "wgmma", split_kv=1).simulate(**inputs)
    assert relative_error(out, row_by_row(op, **inputs)[0]) < TOLERANCE


def test_decoding_packs_the_heads_and_fills_the_gpu():
    op = attention(batch=1, heads=32, kv_heads=8, seq_q=1, seq_kv=65536, head_dim=128)
    plan = tp.plan(op, "h100")
    assert plan.schedule.tile_heads == 4 and plan.resources.grid[0] >= 64


def test_other_lowerings_say_what_they_lack():
    op = attention(seq_q=64, seq_kv=64, page_size=16)
    for target, lowering in (("h100", "triton"), ("mi300x", "iree")):
        assert tp.check(op, target, {}, lowering=lowering).explanation.conflict[0].id == "attention_options"
    assert tp.check(op, "h100", {}, lowering="hardware").status == "unknown"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"window": 8}, "causal=True"),
        ({"softcap": 0.0}, "softcap must"),
        ({"page_size": 0}, "page_size must"),
    ],
)
def test_bad_options_are_named(changes, words):
    with pytest.raises(tp.InputError, match=words):
        attention(**changes)


def test_the_command_takes_the_options():
    flags = "--causal --window 9 --softcap 1.5 --sinks --lse --varlen --page-size 16"
    done = tileproof(
        f"plan attention --batch 2 --heads 2 --seq 40 --head-dim 32 --dtype f16 {flags} -t a100 --json"
    )
    op = tp.Plan.from_json(done.out).op
    assert (op.window, op.softcap, op.sinks, op.lse, op.varlen, op.page_size) == (
        9,
        1.5,
        True,
        True,
        True,
        16,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", KERNELS)
def test_views_on_the_gpu(family):
    torch = pytest.importorskip("torch")
    op = attention(batch=2, seq_q=70, causal=True)
    fused = torch.randn(2, 70, 8, 32, device="cuda", dtype=torch.float16)
    q, k, v = (part.transpose(1, 2) for part in fused.split([4, 2, 2], 2))
    for views in ((q, k, v), (q.contiguous(), k[:1].expand_as(k), v[:, :1].expand_as(v))):
        wanted = row_by_row(op, *(view.cpu().numpy() for view in views))[0]
        assert relative_error(kernel_of(op, family)(*views).cpu().numpy(), wanted) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("family", KERNELS)
def test_a_captured_graph_serves_any_batch_and_repeats_exactly(family):
    torch = pytest.importorskip("torch")
    kernel, batches = (
        kernel_of(PAGED, family, split_kv=3, work_table=1),
        (LENGTHS, LENGTHS[::-1], (70,) + (0,) * 11),
    )
    held = {name: torch.from_numpy(array).cuda() for name, array in paged_inputs(PAGED, LENGTHS).items()}
    kernel(**held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = kernel(**held)
    for inputs in (paged_inputs(PAGED, lengths) for lengths in batches):
        for name, array in inputs.items():
            held[name].copy_(torch.from_numpy(array))
        graph.replay()
        assert relative_error(out.cpu().numpy(), row_by_row(PAGED, **inputs)[0]) < TOLERANCE
        assert torch.equal(out, kernel(**held)[0])
