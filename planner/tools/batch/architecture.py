"""A transformer's sizes, from the many ways that a Hugging Face config.json spells them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tileproof.constraints.errors import InputError
from tileproof.planner.operations import MAX_SIZE
from tileproof.planner.operations.arguments import read_argument, snake_case
from tileproof.planner.tools.batch.families import TRUSTED
from tileproof.planner.tools.batch.inventory import has_logits
from tileproof.planner.tools.batch.layers import Heads, Layers, Weight, listed, split, split_kv_heads

_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
_HIDDEN = ("hidden_size", "n_embd", "d_model", "dim", "n_embed")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_KV_HEADS = (
    "num_key_value_heads",
    "kv_n_heads",
    "num_kv_heads",
    "n_kv_heads",
    "n_head_kv",
    "multi_query_group_num",
)
_INNER = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "moe_top_k",
    "moe_topk",
    "moe_k",
    "top_k_experts",
)
_ACTIVATION = ("hidden_act", "hidden_activation", "activation_function", "activation")
_GATES = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
}
_ENCODERS = r"bert|electra|mpnet|vit|dinov2"
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_OTHER_WINDOWS = {"local_attention", "window_size", "attention_window", "interleaved_sliding_window"}
_OF_EVERY_FAMILY = {*_HIDDEN, *_HEADS, *_LAYERS, *_CHOSEN, "vocab_size", "sliding_window_pattern"}
_SWITCHES = ("add_cross_attention", "use_bidirectional_attention", "multi_query")
"""They change the layers of a trusted family."""
_HARMLESS = re.compile(
    r"token_(id|index|s)|drop|eps|rope_(theta|scaling|param|inter)|rotary|position|initializer|bias$|window|softcap"
    r"|^(output|return|vision|audio|image|video|summary|router|topk|norm_topk)_|_(loss_coef|scaling_factor|version)$"
    r"|^(use_cache|tie_word_embeddings|_?name_or_path|auto_map|id2label|label2id|problem_type|layer_types|dtype"
    r"|torch_dtype|quantization_config|pretraining_tp|chunk_size_feed_forward|scoring_func|n_group|ep_size|seq_aux"
    r"|aux_loss_alpha|moe_layer_freq|num_nextn_predict_layers)$"
)
"""Keys that change no shape."""

# Transformers may save a nested config with only the keys that differ from its class's defaults. These are
# the defaults, by model_type, from its configuration_llama.py, _mistral.py and _gemma3.py.
_DEFAULT_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")
_DEFAULTS: Mapping[str, tuple[tuple[int, ...], Mapping[str, Any]]] = {
    "llama": ((4096, 32, 32, 11008, 32000), {"hidden_act": "silu"}),
    "mistral": ((4096, 32, 32, 14336, 32000), {"hidden_act": "silu", "num_key_value_heads": 8}),
    "gemma3_text": (
        (2304, 26, 8, 9216, 262208),
        {"hidden_activation": "gelu_pytorch_tanh", "num_key_value_heads": 4, "head_dim": 256},
    ),
}


class _Experts(NamedTuple):
    layers: int
    total: int
    inner: int
    shared_inner: int


class Config:
    """The language model's settings. It remembers the keys that were asked for, and those that gave a size."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self.asked: set[str] = set()
        self.followed: set[str] = set()
        self.stated: set[str] = set()
        self.values: dict[str, Any] = {}
        level: Any = document
        while isinstance(level, Mapping):  # the language model's own keys win over its wrapper's
            self.values |= {snake_case(str(key)): value for key, value in level.items() if value is not None}
            self.stated |= {snake_case(str(key)) for key in level}
            level = next((self.values.pop(key) for key in _NESTED if key in self.values), None)
        if any(document.get(key) for key in _NESTED) and self.text("model_type") in _DEFAULTS:
            sizes, others = _DEFAULTS[self.text("model_type")]
            self.values = {**dict(zip(_DEFAULT_KEYS, sizes, strict=True)), **others, **self.values}
        for part in ("attn_config", "ffn_config"):
            if isinstance(self.values.get(part), Mapping):
                inner = self.values.pop(part).items()
                self.values |= {
                    key: value for key, value in inner if key != "model_type" and value is not None
                }

    @property
    def family(self) -> str:
        return self.text("model_type")

    @property
    def most_layers(self) -> int:
        return max((value for key in _LAYERS if type(value := self.values.get(key)) is int), default=0)

    @property
    def quantisation(self) -> Mapping[str, Any]:
        settings = self.values.get("quantization_config")
        return settings if isinstance(settings, Mapping) else {}

    @property
    def activation(self) -> str | None:
        """Under the name that formulas have for it."""
        return _GATES.get(self.text(*_ACTIVATION))

    @property
    def window(self) -> int:
        """Of the layers that have a sliding one."""
        window = self.values.get("sliding_window")
        if "sliding_window" not in self.stated and self.family in TRUSTED:
            window = TRUSTED[self.family].window
        return (
            window if type(window) is int and window > 0 and self.text("use_sliding_window") != "false" else 0
        )

    def windowed_layers(self, layers: int) -> int:
        """How many have that window. Zero where the config does not tell which."""
        kinds, family = self.values.get("layer_types"), TRUSTED.get(self.family)
        period = family.full_every if family else None
        if not self.window:
            return 0
        if isinstance(kinds, list):
            return kinds[:layers].count("sliding_attention")
        if period == 0:
            return layers
        return layers - layers // self.number("sliding_window_pattern", default=period) if period else 0

    def chosen_experts(self, default: int | None = None) -> int:
        return self.number(*_CHOSEN, default=default)

    def doubts(self) -> list[str]:
        """Why the shapes that were read from the keys may be wrong. Empty for a trusted family."""
        family = TRUSTED.get(self.family)
        kinds = self.values.get("layer_types")
        odd_layers = sorted({*map(str, kinds)} - _PLAIN_LAYERS) if isinstance(kinds, list) else []
        unread = [key for key in self.values if key not in self.asked and not _HARMLESS.search(key)]
        if family and "auto_map" not in self.values:  # then transformers reads no other keys either
            unread = [key for key in _SWITCHES if self.values.get(key)]
        if family:
            unread += sorted(self.followed - family.keys - _OF_EVERY_FAMILY)
        if self.values.get("moe_layer_freq", 1) != 1:
            unread.append("moe_layer_freq")
        present = self.stated | self.values.keys()
        omitted = [key for key in (family.needs if family else ()) if not present & {*key.split("|")}]
        remarks = {
            "these keys were not understood": unread,
            "these layers were counted as plain attention": odd_layers,
            "these keys are left to defaults that were guessed": [key.partition("|")[0] for key in omitted],
        }
        found = [f"{remark}: {listed(names, 40)}" for remark, names in remarks.items() if names]
        if found or (self.family and not family):
            found.insert(
                0,
                f"the shapes of this {self.family[:60] or 'unnamed'} model are guessed from its keys, and may be wrong",
            )
        return found

    def remarks(self, layers: Layers) -> list[str]:
        slides = self.window or self.values.keys() & _OTHER_WINDOWS
        slides = slides or isinstance(self.values.get("sliding_window"), list)
        has_windows = any(heads.window for heads in layers.attention)
        remarks = {
            "sliding windows are planned as full attention": slides and not has_windows,
            "chunked attention is planned as full attention": "attention_chunk_size" in self.values,
            "sparse attention is planned as full attention": "index_topk" in self.values,
            "only the language model is planned": self.values.keys() & {"vision_config", "audio_config"},
        }
        return [remark for remark, applies in remarks.items() if applies]

    def number(self, *spellings: str, default: int | None = None) -> int:
        self.asked.update(spellings)
        for key in spellings:
            if (value := self.values.get(key)) is not None:
                number = read_argument(key, value)
                if type(number) is not int or not 0 <= number <= MAX_SIZE:
                    raise InputError(f"{key} must be one whole number, not {repr(value)[:60]}")
                if number:
                    self.followed.add(key)
                    return number
        if default is None:
            raise InputError(
                f"the config gives no {spellings[0]}; if the model relies on a default, write that in"
            )
        return default

    def text(self, *spellings: str) -> str:
        self.asked.update(spellings)
        return next((str(self.values[key]).strip().lower() for key in spellings if key in self.values), "")

    def flag(self, key: str) -> bool:
        return self.text(key) in ("true", "1")


def read_keys(config: Config, ways: int) -> Layers:
    family, classes = config.family, config.text("architectures")
    hidden = config.number(*_HIDDEN)
    attention = _attention(config, hidden, ways)
    layers = attention.times
    activation = config.text(*_ACTIVATION, "ffn_act_fn")
    gated = bool(re.search(r"glu|silu|swish", activation)) or (
        "rms_norm_eps" in config.values and "relu" not in activation
    )
    gated = TRUSTED[family].gated if family in TRUSTED else gated or family.startswith(("chatglm", "gemma"))

    def mlp(prefix: str, inner: int, times: int, experts: int = 0) -> Iterator[Weight]:
        if inner and times:
            share = split(inner, "MLP columns", ways)
            yield Weight(
                f"{prefix}{'gate_up' if gated else 'up'}_proj", share * (1 + gated), hidden, times, experts
            )
            yield Weight(f"{prefix}down_proj", hidden, share, times, experts)

    weights = list(_attention_weights(config, attention, hidden))
    sparse = _experts(config, layers)
    config.asked.update(_INNER)
    if dense_layers := layers - (sparse.layers if sparse else 0):
        inner = config.number("intermediate_size_mlp", default=0)
        inner = inner or config.number(*_INNER, default=None if gated else 4 * hidden)
        weights += mlp("", inner, dense_layers)
    if sparse and sparse.layers:
        weights.append(Weight("router", sparse.total, hidden, sparse.layers))
        weights += mlp("experts.", sparse.inner, sparse.layers, sparse.total)
        weights += mlp("shared_expert.", sparse.shared_inner, sparse.layers)
    if family == "gpt2":  # which stores its weights as (in, out)
        weights = [weight._replace(layout="kn") for weight in weights]
    predicts = has_logits(classes, attention.causal)
    vocabulary = config.number("padded_vocab_size", "vocab_size", default=0)
    if predicts and vocabulary:
        weights.append(Weight("lm_head", -(-vocabulary // ways), hidden, 1))
    notes = ("the config gives no vocab_size, so lm_head is left out",) if predicts and not vocabulary else ()
    windowed = config.windowed_layers(layers)
    kinds = (
        attention._replace(times=layers - windowed),
        attention._replace(times=windowed, window=config.window),
    )
    return Layers(
        tuple(kind for kind in kinds if kind.times),
        tuple(weights),
        config.chosen_experts() if sparse else 0,
        notes,
    )


def _attention(config: Config, hidden: int, ways: int) -> Heads:
    heads, layers = config.number(*_HEADS), config.number(*_LAYERS)
    kv_heads, rope_dim = config.number(*_KV_HEADS, default=heads), 0
    if kv_rank := config.number("kv_lora_rank", default=0):
        kv_heads, rope_dim = heads, config.number("qk_rope_head_dim")
        dim = config.number("qk_nope_head_dim") + rope_dim
    else:
        dim = config.number("head_dim", "kv_channels", default=None if hidden % heads else hidden // heads)
        if config.flag("multi_query") and not config.flag("new_decoder_architecture"):
            kv_heads = 1
    causal = not re.search(_ENCODERS, config.family) or config.flag("is_decoder")
    own = split(heads, "attention heads", ways), split_kv_heads(kv_heads, ways)
    return Heads(*own, dim, config.number("v_head_dim", default=dim), causal, layers, kv_rank, rope_dim)


def _attention_weights(config: Config, own: Heads, hidden: int) -> Iterator[Weight]:
    queries = own.heads * own.dim
    if own.kv_rank:
        if q_rank := config.number("q_lora_rank", default=0):
            yield Weight("q_a_proj", q_rank, hidden, own.times)
        yield Weight("q_b_proj" if q_rank else "q_proj", queries, q_rank or hidden, own.times)
        yield Weight("kv_a_proj", own.kv_rank + own.rope_dim, hidden, own.times)
        yield Weight("kv_b_proj", own.heads * (own.dim - own.rope_dim + own.dim_v), own.kv_rank, own.times)
    else:
        yield Weight("qkv_proj", queries + own.kv_heads * (own.dim + own.dim_v), hidden, own.times)
    yield Weight("o_proj", hidden, own.heads * own.dim_v, own.times)


def _experts(config: Config, layers: int) -> _Experts | None:
    total = config.number(*_EXPERTS, default=0)
    if total <= 1:
        return None
    inner = config.number("moe_intermediate_size", *_INNER)
    always_one = config.text("model_type").startswith("llama4")
    shared = inner * config.number("n_shared_experts", "num_shared_experts", default=int(always_one))
    step = config.number("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    first = config.number("first_k_dense_replace", default=0)
    config.asked |= {"mlp_only_layers", "moe_layers"}
    plain, sparse = config.values.get("mlp_only_layers"), config.values.get("moe_layers")
    config.followed |= {key for key in ("mlp_only_layers", "moe_layers") if config.values.get(key)}
    dense = {i for i in plain if type(i) is int} if isinstance(plain, list) else set()
    every = range(step - 1, layers, step)[first // step :]
    return _Experts(
        len(sparse) if isinstance(sparse, list) else len(every) - sum(index in every for index in dense),
        total,
        inner,
        config.number("shared_expert_intermediate_size", "shared_intermediate_size", default=shared),
    )
