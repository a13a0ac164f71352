"""The matmuls and the attention of one forward pass of a transformer, on one GPU."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tileproof.constraints.errors import InputError
from tileproof.planner.files import PathLike, parse_json, read_text
from tileproof.planner.operations import MAX_SIZE
from tileproof.planner.operations.arguments import read_argument
from tileproof.planner.operations.formulas.contraction import FP8
from tileproof.planner.tools.batch import modules
from tileproof.planner.tools.batch.architecture import Config, read_keys
from tileproof.planner.tools.batch.forward import HALVES, SCALE_BLOCK, ForwardPass
from tileproof.planner.tools.batch.layers import Layers, listed
from tileproof.planner.tools.batch.rows import DEFAULT_DTYPE, Workload
from tileproof.targets.dtypes import canonical_dtype

MAX_BYTES = 32 * 2**20
MAX_TOKEN_COUNTS = 1000
DEFAULT_TOKENS = 4096

_NEVER_FP8 = re.compile(r"lm_head|embed|norm|router|\.gate$|bias|visual|vision")
_BUILT_LAYERS = 1000


def read_model(
    config: PathLike | Mapping[str, Any],
    *,
    tokens: int | Iterable[int] = DEFAULT_TOKENS,
    tensor_parallel: int = 1,
    batch: int = 1,
    seq_kv: int | None = None,
    dtype: str | None = None,
    serving: bool = False,
) -> Workload:
    """A model's projections and attention, from its config.json, the folder that holds it, or a dict.

    Each of `batch` sequences has `tokens` new tokens, which attend to `seq_kv` keys (by default, to
    themselves). Weights are split over `tensor_parallel` GPUs as Megatron does, with q, k and v fused, and
    gate and up fused. Tokens are taken to spread evenly over experts.

    The rows are plain matmuls and attention, which every lowering plans. With `serving` they are what a
    server runs, which takes the cuda lowering: grouped experts, gates with their activation, FP8 with its
    scales, sliding windows, a paged cache, and logits for a prompt's last token only.
    """
    counts = list(tokens) if isinstance(tokens, Iterable) and not isinstance(tokens, str) else [tokens]
    if not 1 <= len(counts) <= MAX_TOKEN_COUNTS:
        raise InputError(f"give from 1 to {MAX_TOKEN_COUNTS:,} token counts, not {len(counts):,}")
    lengths = dict.fromkeys(_positive("tokens", count) for count in counts)
    ways, batch = _positive("tensor_parallel", tensor_parallel), _positive("batch", batch)
    keys = None if seq_kv is None else _positive("seq_kv", seq_kv)
    document = _document(config)
    settings = Config(document)
    layers = _layers(document, settings, ways)
    own = {"float16": "f16", "bfloat16": "bf16"}.get(
        settings.text("dtype", "torch_dtype").removeprefix("torch.")
    )
    notes = [*layers.notes, *settings.remarks(layers)]
    is_fp8 = dtype is None and settings.quantisation.get("quant_method") == "fp8"
    chosen = canonical_dtype(dtype) if dtype is not None else "e4m3" if is_fp8 else own or DEFAULT_DTYPE
    half = chosen if chosen in HALVES else own or DEFAULT_DTYPE
    if dtype is None and own is None:
        notes.append(f"the config gives no 16-bit type, so it is {DEFAULT_DTYPE}")
    if is_fp8 and (unfollowed := _unfollowed_by_fp8(settings)):
        notes.append(f"all projections but the router and lm_head are FP8 here, despite {listed(unfollowed)}")
    elif dtype is None and settings.quantisation and not is_fp8:
        notes.append("quantization_config is not followed; give dtype to plan 8- or 4-bit projections")
    if half != chosen:
        notes.append(f"attention stays in {half}")
    block = settings.quantisation.get("weight_block_size")
    if serving and chosen in FP8 and block and block != [SCALE_BLOCK] * 2:
        notes.append(f"scale blocks of {block!s:.40} are planned as {SCALE_BLOCK}x{SCALE_BLOCK}")
    wide, scales = ("router", "lm_head") if is_fp8 else (), "block" if block else "row"
    forward = ForwardPass(layers, batch, keys, serving, chosen, half, wide, scales, settings.activation)
    rows = tuple(row for length in lengths for row in forward.rows(length))
    return Workload(rows, tuple(dict.fromkeys(notes + forward.notes)))


def _unfollowed_by_fp8(settings: Config) -> list[str]:
    """The keys that give some projections of an FP8 checkpoint another type."""
    found = ["expert_dtype"] * (settings.text("expert_dtype") not in ("", "fp8"))
    for key in ("modules_to_not_convert", "ignored_layers"):
        names = settings.quantisation.get(key) or []
        if not isinstance(names, list) or not all(_NEVER_FP8.search(str(name)) for name in names):
            found.append(key)
    return found


def _layers(document: Mapping[str, Any], settings: Config, ways: int) -> Layers:
    """From the keys for a trusted family, else from transformers' modules, else from the keys with a note."""
    if settings.flag("is_encoder_decoder"):
        raise InputError("the config is of an encoder-decoder model; list its shapes in a CSV file instead")
    try:
        layers: Layers | InputError = read_keys(settings, ways)
    except InputError as error:
        layers = error
    notes = settings.doubts()
    if notes and settings.family:
        if not modules.has_transformers():
            notes.append(
                "with the transformers extra installed, the shapes come from the model's own modules"
            )
        elif settings.most_layers <= _BUILT_LAYERS:
            try:
                built = modules.build(json.dumps(document, default=str))
            except InputError as error:
                notes.append(f"transformers did not build the model: {error}")
            else:
                found = modules.read_modules(built, ways, settings.chosen_experts(default=0))
                own_code = ["the model's own code, in auto_map, was not run"] * (
                    "auto_map" in settings.values
                )
                return replace(found, notes=(*found.notes, *own_code))
    if isinstance(layers, InputError):
        raise InputError("; ".join([str(layers), *(note for note in notes if "transformers" in note)]))
    return replace(layers, notes=(*notes, *layers.notes))


def _positive(name: str, value: Any) -> int:
    number = read_argument(name, value)
    if isinstance(number, bool) or not hasattr(number, "__index__") or not 1 <= number <= MAX_SIZE:
        raise InputError(f"{name} must be a whole number from 1 to {MAX_SIZE:,}, not {repr(value)[:60]}")
    return int(number)


def _document(config: PathLike | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, str | os.PathLike):
        raise InputError(f"a model's config is a path or a dict, not {type(config).__name__}")
    path = Path(config, "config.json") if os.path.isdir(config) else Path(config)
    return parse_config(read_text(path, MAX_BYTES), str(path))


def parse_config(text: str, origin: str) -> dict[str, Any]:
    try:
        document = parse_json(text)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{origin} must hold one JSON object, as a model's config.json does")
    return document
