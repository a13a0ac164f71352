from collections import Counter

import numpy as np
import pytest

import tileproof as tp
from tileproof.planner.tools.batch import modules, read_model


def decoder(hidden, layers, heads, kv_heads, inner, vocabulary, **more):
    return {
        "hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "intermediate_size": inner, "vocab_size": vocabulary,
        "hidden_act": "silu", **more,
    }  # fmt: skip


LLAMA = decoder(4096, 32, 32, 8, 14336, 128256, torch_dtype="float16")
MIXTRAL = decoder(4096, 32, 32, 8, 14336, 32000, num_local_experts=8, num_experts_per_tok=2)
QWEN_MOE = decoder(
    2048, 24, 16, 16, 5632, 151936,
    num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408, shared_expert_intermediate_size=5632,
)  # fmt: skip
QWEN_VL = decoder(
    4096, 94, 64, 4, 12288, 151936, head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1536
)  # fmt: skip
DEEPSEEK = decoder(
    7168, 61, 128, 128, 18432, 129280,
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048,
    first_k_dense_replace=3,
)  # fmt: skip
GPT2 = {
    "model_type": "gpt2",
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 12,
    "n_inner": None,
    "vocab_size": 50257,
}
BERT = decoder(768, 12, 12, None, 3072, 30522, model_type="bert", hidden_act="gelu")
# Nested configs that leave out what equals their class's default.
LLAVA = {"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}}
GEMMA = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": {
        "model_type": "gemma3_text", "hidden_size": 3840, "intermediate_size": 15360,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_hidden_layers": 48,
    },
}  # fmt: skip


def weights(config, **options):
    matmuls = [row for row in read_model(config, **options) if row.name != "attention"]
    return sum(row.count * row.op.n * row.op.k * (row.op.batch or 1) for row in matmuls)


@pytest.mark.parametrize(
    ("config", "embedding_rows", "published"),
    [
        (LLAMA, 128256, 8.03e9),  # Llama 3 8B
        (MIXTRAL, 32000, 46.7e9),  # Mixtral 8x7B
        (QWEN_MOE, 151936, 14.316e9),  # Qwen1.5-MoE-A2.7B
        ({"text_config": QWEN_VL, "vision_config": {"hidden_size": 1152}}, 151936, 235e9),
        (DEEPSEEK, 129280, 671e9),  # DeepSeek-V3
        (LLAVA, 32064, 6.74e9),  # the Llama 2 7B inside LLaVA 1.5
        (GEMMA, 0, 11.77e9),  # the language model of Gemma 3 12B, whose head is its embedding
        (GPT2, 1024, 124.4e6),  # the head is the token embedding, which leaves the positions
        (BERT, 30522 + 512 + 768, 109.5e6),  # tokens, positions and the pooler
    ],
)
def test_the_projections_add_up_to_the_models_size(config, embedding_rows, published):
    hidden = next(row.op.n for row in read_model(config) if row.name == "o_proj")
    assert weights(config) + embedding_rows * hidden == pytest.approx(published, rel=0.002)


def test_tensor_parallelism_splits_columns_and_then_rows():
    rows = {row.name: row.op for row in read_model(LLAMA, tokens=1, batch=8, seq_kv=900, tensor_parallel=4)}
    attention = rows.pop("attention")
    assert attention == tp.Attention(
        batch=8, heads=8, kv_heads=2, seq_q=1, seq_kv=900, head_dim=128, dtype="f16", causal=True
    )
    assert {name: (op.m, op.n, op.k) for name, op in rows.items()} == {
        "qkv_proj": (8, 1536, 4096),
        "o_proj": (8, 4096, 1024),
        "gate_up_proj": (8, 7168, 4096),
        "down_proj": (8, 4096, 3584),
        "lm_head": (8, 32064, 4096),
    }
    assert read_model(LLAMA, tensor_parallel=16).rows[0].op.kv_heads == 1


def test_a_head_that_is_left_out_is_noted():
    assert "lm_head is left out" in read_model({**LLAMA, "vocab_size": None}).notes[0]
    assert not read_model(LLAMA).notes


def test_few_tokens_reach_few_experts():
    found = [row.op for row in read_model(MIXTRAL, tokens=[1, 100]) if row.name == "experts.down_proj"]
    assert [(op.batch, op.m) for op in found] == [(2, 1), (8, 25)]


def test_an_encoder_is_not_causal_and_narrow_types_leave_attention_alone():
    attention, projection, *_ = read_model(BERT, dtype="fp8")
    assert (attention.op.causal, attention.op.dtype, projection.op.dtype) == (False, "bf16", "e4m3")
    assert isinstance(read_model(LLAMA, dtype="mxfp4").rows[1].op, tp.ScaledMatmul)


def test_decoding_reads_the_latent_cache_and_no_expanded_one():
    rows = {
        row.name: row.op for row in read_model(DEEPSEEK, tokens=1, batch=4, seq_kv=900, tensor_parallel=8)
    }
    attention = rows["attention"]
    assert (attention.heads, attention.kv_heads, attention.head_dim, attention.head_dim_v) == (
        16,
        1,
        576,
        512,
    )
    absorbed = [(op.batch, op.m, op.n, op.k) for op in (rows["q_absorb"], rows["v_absorb"])]
    assert absorbed == [(16, 4, 512, 128), (16, 4, 128, 512)] and "kv_b_proj" not in rows


def test_an_fp8_checkpoint_keeps_its_router_and_head_wide():
    workload = read_model(MIXTRAL | {"quantization_config": {"quant_method": "fp8"}})
    assert [row.name for row in workload if row.op.dtype != "e4m3"] == ["attention", "router", "lm_head"]
    assert any("without its scales" in note for note in workload.notes)


FP8_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.mark.parametrize("config", [LLAMA, QWEN_MOE, DEEPSEEK | FP8_BLOCKS, GEMMA, GPT2])
def test_a_servers_kernels_do_the_work_of_the_plain_ones(config):
    step = {"tokens": 1, "batch": 15, "seq_kv": 900, "tensor_parallel": 2}
    plain, served = Counter(), Counter()
    for flops, serving in ((plain, False), (served, True)):
        for row in read_model(config, **step, serving=serving):
            flops[row.name] += row.count * row.op.flops.lo
    assert served == plain


def test_servers_group_experts_and_page_the_cache():
    rows = read_model(DEEPSEEK | FP8_BLOCKS, tokens=1, batch=4, seq_kv=900, tensor_parallel=8, serving=True)
    ops = {row.name: row.op for row in rows}
    assert ops["experts.down_proj"] == tp.GroupedMatmul(32, 32, 7168, 256, dtype="e4m3", scales="block")
    assert (ops["attention"].page_size, ops["attention"].scale) == (16, 192**-0.5)


@pytest.mark.parametrize("options", [{}, {"dtype": "fp8"}])
def test_a_servers_gate_is_swiglu(options):
    rows = read_model(decoder(64, 1, 4, 4, 32, 100), tokens=3, serving=True, **options)
    op = next(row.op for row in rows if row.name == "gate_up_proj")
    inputs = op.random_inputs()
    wide = {name: array.astype(float) for name, array in inputs.items()}
    x, gate, up = (
        wide[name] * np.reshape(wide.get(f"{name}_scales", 1), (-1, 1)) for name in ("x", "gate", "up")
    )
    assert ("x_scales" in inputs) == bool(options) and gate.shape == (32, 64)
    assert np.allclose(op.reference(**inputs), x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T))


def test_a_prompt_expands_its_whole_latent_cache_and_has_one_row_of_logits():
    ops = {row.name: row.op for row in read_model(DEEPSEEK, tokens=100, batch=2, seq_kv=900, serving=True)}
    assert (ops["kv_b_proj"].m, ops["o_proj"].m, ops["lm_head"].m) == (1800, 200, 2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"expert_dtype": "fp4"}, "despite expert_dtype"),
        ({"quantization_config": {"quant_method": "fp8", "ignored_layers": ["o_proj"]}}, "ignored_layers"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "[1, 32]"),
        ({"hidden_act": "xielu", "rms_norm_eps": 1e-5}, "activation of the gate"),
        ({"sliding_window": 64}, "sliding windows"),
        ({"sliding_window": [None, 64]}, "sliding windows"),
    ],
)
def test_what_a_server_would_run_otherwise_is_noted(changes, words):
    assert words in "\n".join(read_model(LLAMA | FP8_BLOCKS | changes, serving=True).notes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "apertus"}, "this apertus model are guessed"),
        ({"model_type": "new", "attn_output_gate": True}, "not understood: attn_output_gate"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "plain attention: linear_attention"),
        ({"model_type": "qwen3"}, "guessed: head_dim"),
        (
            {"model_type": "llama", "n_routed_experts": 8, "num_experts_per_tok": 2},
            "understood: n_routed_experts",
        ),
        ({"model_type": "llama", "auto_map": {"AutoModel": "mine.Model"}, "mine": 2}, "not understood: mine"),
    ],
)
def test_without_transformers_what_is_not_trusted_is_noted(monkeypatch, changes, words):
    monkeypatch.setattr(modules, "has_transformers", lambda: False)
    assert words in "\n".join(read_model(LLAMA | changes).notes)
    assert not read_model(LLAMA | {"model_type": "llama"}).notes


@pytest.mark.parametrize(
    ("config", "name", "has_logits"),
    [
        (BERT | {"model_type": "xlm-roberta"}, "XLMRobertaModel", False),
        (BERT | {"model_type": "xlm-roberta"}, "XLMRobertaForMaskedLM", True),
        (LLAMA | {"model_type": "olmo2"}, "Olmo2ForSequenceClassification", False),
        (LLAMA | {"model_type": "olmo2"}, "Olmo2ForCausalLM", True),
        (GPT2, "GPT2LMHeadModel", True),
    ],
)
def test_only_a_class_with_a_language_head_has_logits(config, name, has_logits):
    rows = read_model(config | {"architectures": [name]})
    assert any(row.name == "lm_head" for row in rows) == has_logits


def test_layer_types_say_which_layers_of_a_mistral_have_the_window():
    kinds = ["full_attention", *["sliding_attention"] * 3] * 8
    config = LLAMA | {"model_type": "mistral", "sliding_window": 1024, "layer_types": kinds}
    rows = read_model(config, serving=True)
    assert {row.op.window: row.count for row in rows if row.name == "attention"} == {None: 8, 1024: 24}


def test_key_and_value_heads_that_are_left_to_a_default_are_noted(monkeypatch):
    monkeypatch.setattr(modules, "has_transformers", lambda: False)
    config = {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"}
    assert "guessed: num_key_value_heads" in read_model(config | {"model_type": "mistral"}).notes[1]


def test_each_forward_pass_has_its_own_shares():
    small = decoder(256, 3, 4, 4, 512, 1000)
    results = tp.plan_many(read_model(small, tokens=[1, 64]), "a100", workers=1, progress=False)
    for tokens in (1, 64):
        own = [item for item in results if item.row.tokens == tokens]
        times = [item.plan.predicted_us * item.row.count for item in own]
        assert [item.share for item in own] == pytest.approx([time / sum(times) for time in times])
    assert f"{results[0].share:.1%}" in str(results)


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (LLAMA, {"tensor_parallel": 3}, "32 attention heads do not split"),
        (LLAMA, {"tokens": [0]}, "tokens must be"),
        (LLAMA, {"tokens": []}, "token counts"),
        ({**LLAMA, "intermediate_size": [1, 2]}, {}, "intermediate_size must be one whole number"),
        ({"text_config": {"hidden_size": 8}}, {}, "no num_attention_heads"),
        ({"model_type": "llama"}, {}, "no hidden_size"),
        ({**LLAMA, "is_encoder_decoder": True}, {}, "encoder-decoder"),
    ],
)
def test_what_cannot_be_read_is_refused(config, options, words):
    with pytest.raises(tp.InputError, match=words):
        read_model(config, **options)
