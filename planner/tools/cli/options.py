"""The options that state a problem, declared once for all the commands that take one."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

Json: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON, for errors too.")]
ProofBudget: TypeAlias = Annotated[
    float | None, typer.Option(metavar="UNITS", help="Work, in about seconds. By default 60.")
]
PageOutput: TypeAlias = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the report as an HTML page.")
]
PlanOutput: TypeAlias = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the plan as JSON.")
]

# name: (what its value is, help). With no value, it is a switch.
OPERATION_OPTIONS: dict[str, dict[str, tuple[str, str]]] = {
    "Any operation (a SIZE is 4096, or a range: 1..8192, or 128..4096/128 for the multiples of 128)": {
        "dtype": ("TYPE", "f32, tf32, f16, bf16, e4m3, e5m2, i8; for scaled_matmul, mxfp4 or mxfp8."),
        "out_dtype": ("TYPE", "By default dtype; bf16 for 8- and 4-bit floats; i32 for i8."),
        "batch": ("SIZE", "A leading axis. Attention and conv2d need it; scaled_matmul has none."),
        "sizes": ("NAME=SIZE", "Any size by its name, such as a formula's axis. May be repeated."),
    },
    "A formula (--m, --n and --k give the sizes of axes of those names)": {
        "formula": ("TEXT", "The formula, if the problem file or the table has none."),
        "dtypes": ("NAME=TYPE", "A tensor's type, if it is not --dtype: w=u4. May be repeated."),
        "shapes": (
            "NAME=N,N",
            "A tensor's shape, if the subscripts do not give it. Reads outside it are zero.",
        ),
        "strides": ("NAME=N,N", "A tensor's strides in elements, if it is not dense and row-major."),
    },
    "matmul, scaled_matmul and grouped_matmul": {
        "m": ("SIZE", "Rows of the output."),
        "n": ("SIZE", "Columns of the output."),
        "k": ("SIZE", "The summed axis."),
        "acc_dtype": ("TYPE", "f32 (the default), f16 or i32."),
        "a_layout": ("mk|km", "The last letter is contiguous. By default mk."),
        "b_layout": ("kn|nk", "By default kn. A PyTorch weight is nk."),
        "lda": ("N", "Elements from one row of A to the next."),
        "ldb": ("N", "The same for B."),
        "bias": ("", "Add a bias of length n."),
        "activation": ("NAME", "relu, gelu or silu."),
        "fast_accumulation": ("", "For FP8: keep whole sums in the tensor cores. Faster, and less exact."),
        "scale_block": ("N", "For scaled_matmul: elements of k per scale. By default 32."),
        "groups": ("SIZE", "For grouped_matmul: the number of groups, such as experts."),
        "scales": ("row|block", "For grouped_matmul in FP8: take f32 scales."),
    },
    "conv2d (it also takes --bias and --activation; a PAIR is 3, or 3x1 for height and width)": {
        "height": ("SIZE", "Of the input."),
        "width": ("SIZE", "Of the input."),
        "in_channels": ("SIZE", "The input's last axis."),
        "out_channels": ("SIZE", "The output's last axis."),
        "kernel_size": ("PAIR", "The filter's height and width."),
        "stride": ("PAIR", "By default 1."),
        "padding": ("PAIR", "Zeros on each side of the input. By default 0."),
        "dilation": ("PAIR", "By default 1."),
    },
    "attention": {
        "heads": ("N", "Query heads."),
        "kv_heads": ("N", "Key and value heads. By default the same."),
        "seq": ("SIZE", "Sets both --seq-q and --seq-kv."),
        "seq_q": ("SIZE", "Queries."),
        "seq_kv": ("SIZE", "Keys."),
        "head_dim": ("N", "Of queries and keys."),
        "head_dim_v": ("N", "Of values. By default the same."),
        "causal": ("", "Mask the future, aligned to the last key."),
        "scale": ("X", "By default 1/sqrt(head_dim)."),
        "window": ("N", "With --causal: a sliding window of the last N keys."),
        "softcap": ("X", "A score becomes X * tanh(score / X)."),
        "sinks": ("", "Take an attention sink: one extra softmax logit for each head."),
        "lse": ("", "Also return each row's log-sum-exp."),
        "varlen": ("", "Sequences are concatenated. --seq-q and --seq-kv are then the longest lengths."),
        "page_size": ("N", "Use a paged KV cache, with N tokens in a page."),
    },
}


def _option(kind: Any, metavar: str | None, help: str, *flags: str, section: str | None = None) -> Any:
    return Annotated[kind, typer.Option(*flags, metavar=metavar, help=help, rich_help_panel=section)]


_SOURCE = (
    "A formula; matmul, scaled_matmul, grouped_matmul, conv2d or attention; a TOML, JSON or .mlir file; "
    "a saved plan; or FILE.py:MODEL."
)
_REPEATED = {
    "sizes": ("--size",),
    "dtypes": ("--dtypes",),
    "shapes": ("--shapes", "--shape"),
    "strides": ("--strides",),
}
_SETTINGS = {
    "target": _option(
        list[str] | None, "GPU",
        "A name such as h100, an architecture or a TOML file. Repeat it for one schedule that fits them all.",
        "--target", "-t",
    ),
    "lowering": _option(
        str | None, "NAME", "cuda (the default on NVIDIA), iree (on AMD), triton or hardware.", "--lowering"
    ),
    "where": _option(
        list[str] | None, "CONDITION", "A requirement such as 'stages >= 3'. May be repeated.", "--where", "-w"
    ),
    "schedule": _option(
        list[str] | None, "FIELDS",
        "Fix some fields: tile_m=128,stages=4, JSON, or a file. 'tileproof rules' lists the fields.",
        "--schedule", "-s",
    ),
    "minimize": _option(str | None, "WHAT", "time (the default), shared_bytes or an expression.", "--minimize"),
    "budget": _option(float | None, "UNITS", "Solver work, in about seconds. By default 30.", "--budget"),
}  # fmt: skip


def takes_problem(
    *, without: tuple[str, ...] = (), source: str = _SOURCE, metavar: str = "PROBLEM", required: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replaces a command's first parameter with the shared options, and passes their values as one dict."""
    argument: Any = Annotated[str | None, typer.Argument(metavar=metavar, help=source)]
    shared = {name: kind for name, kind in _SETTINGS.items() if name not in without}
    for section, options in OPERATION_OPTIONS.items():
        for name, (value, help) in options.items():
            flag = f"--{name.replace('_', '-')}"
            spelt = [flag if value else f"{flag}/--no-{flag[2:]}", *([f"-{name}"] if len(name) == 1 else [])]
            kind = list[str] | None if name in _REPEATED else str | None if value else bool | None
            shared[name] = _option(kind, value or None, help, *_REPEATED.get(name, spelt), section=section)

    def parameter(name: str, kind: Any, default: Any = None) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def wrapper(**values: Any) -> None:
            flags = {"source": values.pop("source")} | {name: values.pop(f"given_{name}") for name in shared}
            command({name: value for name, value in flags.items() if value not in (None, [])}, **values)

        own = list(inspect.signature(command).parameters.values())[1:]
        parameters = [
            parameter("source", argument, inspect.Parameter.empty if required else None),
            *(parameter(f"given_{name}", kind) for name, kind in shared.items()),
            *(item.replace(kind=item.KEYWORD_ONLY) for item in own),
        ]
        functools.update_wrapper(wrapper, command)
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {item.name: item.annotation for item in parameters}
        return wrapper

    return decorate


Flags: TypeAlias = dict[str, Any]
"""The shared options that were given, by name. The positional argument is "source"."""
