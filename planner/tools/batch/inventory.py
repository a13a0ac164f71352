"""Has transformers build a model with no weights, and lists its modules.

It runs as a script of its own, from a config on stdin to JSON on stdout, so that the caller never imports torch.
"""

import json
import re
import sys
from typing import Any

_ATTRIBUTES = (
    "head_dim", "head_size", "attention_head_size", "qk_head_dim", "v_head_dim", "num_heads", "n_heads",
    "num_key_value_groups", "kv_lora_rank", "qk_rope_head_dim", "is_causal", "top_k", "sliding_window",
)  # fmt: skip


def has_logits(architectures: object, is_decoder: bool) -> bool:
    """By the head in a class's name. "LM" alone is no sign, as in XLMRobertaModel or Olmo2ForSequenceClassification."""
    heads = r"(?i)(Causal|Masked)LM|LMHead|Generation|ChatGLMModel"
    return bool(re.search(heads, str(architectures))) if architectures else is_decoder


def inventory(document: dict[str, Any]) -> dict[str, Any]:
    """The language model's settings, and each module's class, own weights and sizes."""
    import torch
    import transformers

    if document["model_type"] not in transformers.CONFIG_MAPPING:
        raise SystemExit(f"version {transformers.__version__} does not have this model type")
    # Transformers saves an infinity as {"__float__": "Infinity"}.
    decoded = json.loads(json.dumps(document), object_hook=_float_or_dict)
    config = transformers.CONFIG_MAPPING[document["model_type"]].from_dict(decoded).get_text_config()
    is_decoder = type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    predicts = has_logits(document.get("architectures"), is_decoder)
    has_head = predicts and is_decoder and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"):
        maker = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
        model = maker.from_config(config, trust_remote_code=False)
        if predicts and not has_head:  # it belongs to the wrapper of the language model
            model.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size)
    modules = [
        {
            "path": path,
            "class": type(module).__name__,
            "is_table": isinstance(module, torch.nn.Embedding),
            "is_linear": isinstance(module, torch.nn.Linear),
            "weights": {
                name: list(item.shape)
                for name, item in module.named_parameters(recurse=False)
                if item.ndim > 1
            },
            "sizes": {
                name: value for name in _ATTRIBUTES if isinstance(value := getattr(module, name, None), int)
            },
        }
        for path, module in model.named_modules()
        if not re.search(r"pooler|vision|visual|image|audio", path)
    ]
    names = ("hidden_size", "num_attention_heads", "num_hidden_layers")
    settings = {name: value for name in names if isinstance(value := _setting(config, name), int)}
    if kinds := _setting(config, "layer_types"):
        settings["windowed_layers"] = list(kinds).count("sliding_attention")
    return {
        "version": transformers.__version__,
        "settings": {**settings, "is_decoder": is_decoder},
        "modules": modules,
    }


def _float_or_dict(found: dict[str, Any]) -> Any:
    return float(found["__float__"]) if found.keys() == {"__float__"} else found


def _setting(config: Any, name: str) -> Any:
    try:
        return getattr(config, name, None)
    except Exception:  # raised where it differs between layers
        return None


if __name__ == "__main__":
    answer, sys.stdout = sys.stdout, sys.stderr
    json.dump(inventory(json.load(sys.stdin)), answer)
