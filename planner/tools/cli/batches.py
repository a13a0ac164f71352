"""`batch`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from tileproof.constraints.errors import InputError, unknown_name
from tileproof.planner.tools.cli.options import Flags, Json, takes_problem
from tileproof.planner.tools.cli.output import check_output, complain, finish, save, show, show_json

_FORMATS = ("table", "csv", "json")
_OTHER_FORMATS = ("tsv", "xls", "xlsx", "ods", "parquet", "html", "jsonl", "yaml", "yml")
_FOR_MODELS = ("dtype", "batch", "seq_kv")
_LISTED_FAILURES = 20


@takes_problem(source="A CSV or TSV file of shapes, or a model's config.json or its folder.", metavar="FILE")
def batch(
    flags: Flags,
    tokens: Annotated[
        list[str] | None,
        typer.Option(
            "--tokens", metavar="N,N", help="For a model: new tokens per sequence. By default 4096."
        ),
    ] = None,
    tensor_parallel: Annotated[
        int | None,
        typer.Option("--tensor-parallel", "--tp", metavar="N", help="For a model: GPUs to split it over."),
    ] = None,
    serving: Annotated[
        bool,
        typer.Option(
            "--serving",
            help="For a model: plan what servers run, such as grouped experts, fused gates and scaled FP8.",
        ),
    ] = False,
    workers: Annotated[
        int | None,
        typer.Option("--workers", "-j", metavar="N", help="Processes. By default, one for each core."),
    ] = None,
    form: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="table, csv or json. By default, from the extension of --output.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the results here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Plan every row of a table of shapes, or the projections and attention of a Hugging Face model.

    A table's columns are an operation's arguments, such as m,n,k or batch,heads,seq,head_dim. The options
    of the same names fill in what it lacks; the type is bf16 unless one is given. A model also takes
    --dtype, --batch and --seq-kv. The limits are 100,000 rows and 32 MiB.

    A bad row is reported with its line, and the rest go on. The exit code is that of the worst row.
    """
    from tileproof.planner.tools.batch import plan_many
    from tileproof.planner.tools.cli.problems import read_fields, split_targets, target_files

    source, named = Path(flags.pop("source")), split_targets(flags.pop("target", ()))
    if not named:
        raise InputError("give a GPU, such as --target h100; 'tileproof targets' lists them")
    suffix = output.suffix.lower()[1:] if output else "json" if as_json else ""
    if form is None and suffix in _OTHER_FORMATS:
        raise InputError(f"batch writes no .{suffix} files; end --output in .csv, .json or .txt")
    form = (form or (suffix if suffix in _FORMATS else "json" if as_json else "table")).lower()
    if form not in _FORMATS:
        raise unknown_name("format", form, _FORMATS)
    inputs = [source, source / "config.json", *target_files(named)]
    where = [
        *flags.pop("where", ()),
        *(read_fields("schedule", text, inputs) for text in flags.pop("schedule", ())),
    ]
    settings = {name: flags.pop(name) for name in ("lowering", "minimize", "budget") if name in flags}
    check_output(output, inputs)
    counts = tokens and [count for text in tokens for count in text.split(",")]
    if any(re.match(r"0\d", count) for count in counts or ()):
        raise InputError("commas in --tokens separate the counts, so write 4096 and not 4,096")
    of_model = {"tokens": counts, "tensor_parallel": tensor_parallel, "serving": serving or None}
    workload = _read(source, flags, {name: value for name, value in of_model.items() if value is not None})
    results = plan_many(workload, named, where=where, workers=workers, **settings)

    if output or not as_json:
        text = {"table": results.__str__, "csv": results.to_csv, "json": results.to_json}[form]().rstrip("\n")
        if output:
            save(output, text + "\n")
        else:
            show(text)
    if as_json:
        show_json(results.to_dict())
    elif output or form != "table":
        for result in [result for result in results if result.plan is None][:_LISTED_FAILURES]:
            place = result.row.name if result.row.line is None else f"line {result.row.line}"
            complain(result.status, f"{place}: {result.message}")
        for note in (results.summary, *results.notes):
            complain("note", note)
    finish(results.status)


def _read(source: Path, arguments: Flags, of_model: Flags) -> Any:
    from tileproof.planner.files import read_text
    from tileproof.planner.tools.batch import models, shapes

    path = source / "config.json" if source.is_dir() else source
    text = read_text(path, shapes.MAX_BYTES)
    if path.suffix.lower() != ".json" and not text.lstrip().startswith("{"):
        if of_model:
            raise InputError(
                f"--tokens, --tensor-parallel and --serving are for a model's config.json, not for {path}"
            )
        return shapes.parse_shapes(text, str(path), arguments)
    for name in arguments.keys() - _FOR_MODELS:
        raise InputError(f"--{name.replace('_', '-')} does not apply to a model; its config gives the shapes")
    return models.read_model(models.parse_config(text, str(path)), **arguments, **of_model)
