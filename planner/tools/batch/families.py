"""The families whose configs are read from their keys alone. The tests compare each with transformers' modules."""

from typing import NamedTuple


class Family(NamedTuple):
    gated: bool
    """Whether its MLP has a gate, which its activation's name does not tell."""
    needs: tuple[str, ...] = ()
    """Keys whose default in transformers is not the one that would be guessed. `a|b` are two spellings."""
    takes: tuple[str, ...] = ("intermediate_size", "num_key_value_heads", "head_dim")
    """The other sizes that it has. One that it lacks is ignored by transformers, so it must not be followed."""
    window: int = 0
    """The default of `sliding_window`."""
    full_every: int | None = None
    """Without `layer_types`, one layer in so many has no window. Zero where all have it."""

    @property
    def keys(self) -> set[str]:
        return {key for spellings in (*self.needs, *self.takes) for key in spellings.split("|")}


_USUAL = Family(True).takes
_INNER = ("intermediate_size",)
_GROUPED = ("num_key_value_heads",)
_SIZED = (*_GROUPED, "head_dim")
_EXPERTS = ("num_local_experts|num_experts",)
_SPARSE = (*_GROUPED, *_EXPERTS, "moe_intermediate_size")
_STEPPED = (*_USUAL, "decoder_sparse_step", "mlp_only_layers")
_SHARED = ("n_routed_experts", "moe_intermediate_size", "n_shared_experts", "first_k_dense_replace")
_LATENT = Family(
    True,
    (*_SHARED, "q_lora_rank", "kv_lora_rank", "v_head_dim"),
    (*_USUAL, "qk_rope_head_dim", "qk_nope_head_dim"),
)

TRUSTED = {
    **dict.fromkeys(("llama", "olmo2", "granite", "cohere"), Family(True)),
    **dict.fromkeys(("qwen2", "smollm3"), Family(True, _GROUPED)),
    **dict.fromkeys(("qwen3", "qwen3_vl_text", "gemma", "glm4"), Family(True, _SIZED)),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe_text"), Family(True, _SPARSE, _STEPPED)),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), _LATENT),
    **dict.fromkeys(("gpt2", "gptj"), Family(False, takes=("n_inner",))),
    **dict.fromkeys(("gpt_neox", "bert", "roberta", "xlm-roberta"), Family(False, _INNER, ())),
    "phi": Family(False, _INNER),
    "phi3": Family(True, full_every=0),
    "mistral": Family(True, _GROUPED, window=4096, full_every=0),
    "gemma2": Family(True, _SIZED, window=4096, full_every=2),
    "gemma3_text": Family(True, _SIZED, window=4096, full_every=6),
    "mixtral": Family(True, (*_GROUPED, *_EXPERTS), full_every=0),
    "olmoe": Family(True, (*_GROUPED, *_EXPERTS)),
    "gpt_oss": Family(True, (*_SIZED, *_EXPERTS), window=128, full_every=2),
    "minimax_m2": Family(True, (*_SIZED, *_EXPERTS)),
    "qwen2_5_vl_text": Family(True, _GROUPED, _INNER),
    "qwen2_moe": Family(True, (*_SPARSE, "shared_expert_intermediate_size"), _STEPPED),
    "glm4_moe": Family(True, (*_GROUPED, *_SHARED)),
    "llama4_text": Family(
        True,
        (*_SIZED, *_EXPERTS, "intermediate_size_mlp"),
        (*_INNER, "interleave_moe_layer_step", "moe_layers"),
    ),
    "starcoder2": Family(False, (*_GROUPED, *_INNER), full_every=0),
    "modernbert": Family(True, takes=_INNER),
}
