"""Trusted families against the modules that transformers builds, and other families through those modules."""

import json
import os
from collections import Counter

import pytest

import tileproof as tp
from tileproof.planner.tools.batch import modules
from tileproof.planner.tools.batch.families import TRUSTED
from tileproof.planner.tools.batch.inventory import inventory

os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# What the class's own defaults leave unusable.
COMPLETED = {"glm4_moe": {"head_dim": 128}, "deepseek_v2": {"num_experts_per_tok": 6}}


def saved(family, **changes):
    """A config.json of four layers."""
    options = {"num_hidden_layers": 4, **COMPLETED.get(family, {}), **changes}
    return json.loads(transformers.CONFIG_MAPPING[family](**options).to_json_string(use_diff=False))


def weights_by_input(rows):
    """Summed, since transformers fuses some projections and not others. A gate of one output is no matmul."""
    found = Counter()
    for k, n, times in rows:
        found[k] += n * times * (n > 1)
    return +found


def built(config):
    return modules.read_modules(inventory(config), 1, 1)


@pytest.mark.parametrize("family", TRUSTED)
def test_a_trusted_family_has_the_shapes_of_its_modules(family, monkeypatch):
    monkeypatch.setattr(modules, "has_transformers", lambda: False)
    config = saved(family)
    attention, *rows = workload = tp.read_model(config)
    assert not any("guessed" in note for note in workload.notes)
    theirs = built(config)
    ours = weights_by_input((row.op.k, row.op.n, row.count * (row.op.batch or 1)) for row in rows)
    assert ours == weights_by_input(
        (item.k, item.n, item.times * (item.experts or 1)) for item in theirs.weights
    )
    op = attention.op
    assert {heads[:5] for heads in theirs.attention} == {
        (op.heads, op.kv_heads, op.head_dim, op.head_dim_v, op.causal)
    }
    assert attention.count == sum(heads.times for heads in theirs.attention)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gpt_oss"])
@pytest.mark.parametrize("left_out", [(), ("layer_types", "sliding_window")])
def test_the_layers_with_a_window_are_those_of_transformers(family, left_out):
    config = saved(family, num_hidden_layers=13)
    windows = Counter(
        config["sliding_window"] * (kind == "sliding_attention") for kind in config["layer_types"]
    )
    rows = tp.read_model({key: config[key] for key in config if key not in left_out}, serving=True)
    assert {row.op.window or 0: row.count for row in rows if row.name == "attention"} == windows


@pytest.mark.parametrize("family", ["qwen3_next", "ernie4_5_moe", "apertus", "mpt", "deepseek_v32"])
def test_no_large_weight_of_another_family_is_lost(family):
    import torch

    config = saved(family)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.CONFIG_MAPPING[family].from_dict(config)
        )
    tables = model.get_input_embeddings().weight.numel()
    parameters = sum(item.numel() for _, item in model.named_parameters(remove_duplicate=False)) - tables
    planned = sum(item.n * item.k * item.times * (item.experts or 1) for item in built(config).weights)
    assert planned == pytest.approx(parameters, rel=1e-3)


def test_a_window_that_a_module_states_counts_only_where_it_is_used():
    windows = {
        family: {heads.window for heads in built(saved(family)).attention}
        for family in ("cohere2", "exaone4")
    }
    assert windows["cohere2"] == {0, 4096} and 0 in windows["exaone4"]


def test_an_infinity_is_read_as_transformers_saves_it():
    config = saved("mamba2")
    assert "__float__" in json.dumps(config) and built(config).weights


def test_a_hybrid_model_is_split_and_its_other_layers_are_named():
    workload = tp.read_model(saved("qwen3_next"), tokens=8, tensor_parallel=4)
    rows = {row.name: row for row in workload}
    assert (rows["attention"].count, rows["attention"].op.heads, rows["attention"].op.kv_heads) == (1, 4, 1)
    # Each query head comes with a gate as wide as itself.
    assert (rows["qkv_proj"].op.n, rows["o_proj"].op.k) == ((2 * 4 + 1 + 1) * 256, 4 * 256)
    assert (rows["linear_attn.out_proj"].count, rows["experts.down_proj"].op.batch) == (3, 80)
    assert "only the projections of these layers are planned: Qwen3NextGatedDeltaNet" in workload.notes
