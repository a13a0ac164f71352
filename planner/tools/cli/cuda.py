"""`verify-cuda`: proves a kernel from its CUDA source or PTX."""

import ast
from pathlib import Path
from typing import Annotated, Any

import typer

from tileproof.constraints.errors import InputError
from tileproof.planner.tools.cli.options import Json, PageOutput, ProofBudget
from tileproof.planner.tools.cli.output import check_output, conclude

_ARGS = (
    "In order: numbers, formulas, tensors such as f32[h, w] or i32[n](values=(0, h - 1), distinct=True), "
    "and structs in parentheses."
)


def verify_cuda(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="CUDA source or PTX.")],
    kernel: Annotated[str, typer.Argument(metavar="KERNEL", help="Its name, with any template arguments.")],
    grid: Annotated[str, typer.Option(metavar="X,Y,Z", help="Numbers, or formulas over the sizes.")],
    block: Annotated[str, typer.Option(metavar="X,Y,Z", help="Numbers, or formulas over the sizes.")],
    args: Annotated[str, typer.Option("--args", metavar="ARGS", help=_ARGS)] = "",
    sizes: Annotated[
        str | None, typer.Option("--sizes", metavar="SIZES", help="Such as w=1..4096,h=128..4096/128,d=64.")
    ] = None,
    shared_bytes: Annotated[str, typer.Option(metavar="N", help="Bytes of dynamic shared memory.")] = "0",
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="FLAG", help="For the compiler: --option=-DN=4. May be repeated."),
    ] = None,
    optimised: Annotated[bool, typer.Option("--optimised", help="Prove the optimised code instead.")] = False,
    budget: ProofBudget = None,
    output: PageOutput = None,
    as_json: Json = False,
) -> None:
    """Prove a launch of your own CUDA kernel free of bad addresses, races and divergent barriers.

    Needs no GPU. Exits 1 with the line and the threads of a fault, and 3 for what it cannot decide.
    """
    from tileproof.planner.operations.arguments import read_argument
    from tileproof.planner.readers import ptx
    from tileproof.planner.tools.cli.problems import read_fields

    check_output(output, [file])
    given = read_fields("sizes", sizes, []) if sizes else {}
    report = ptx.verify_cuda(
        file,
        kernel,
        _listed("grid", grid),
        _listed("block", block),
        _listed("args", args),
        {name: read_argument(f"the size {name}", size) for name, size in given.items()},
        shared_bytes,
        options=option or (),
        optimised=optimised,
        budget=budget,
    )
    conclude(report, output, as_json)


def _listed(option: str, text: str) -> tuple[Any, ...]:
    try:
        values: tuple[Any, ...] = _value(ast.parse(f"[{text}]", mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise InputError(f"--{option} takes a list with commas, and {text[:100]!r} is not one") from None
    return values[0] if option != "args" and len(values) == 1 and isinstance(values[0], tuple) else values


def _value(node: ast.expr) -> Any:
    from tileproof.planner.readers.arguments import Tensor

    match node:
        case ast.Tuple(parts) | ast.List(parts):
            return tuple(map(_value, parts))
        case ast.Subscript(ast.Name(dtype), shape):
            return Tensor(dtype, _value(shape))
        case ast.Call(ast.Subscript(ast.Name(dtype), shape), [], keywords):
            declared = {str(keyword.arg): _value(keyword.value) for keyword in keywords}
            if declared.keys() - {"strides", "values", "distinct"}:
                raise InputError(
                    f"a tensor takes strides, values and distinct, not {ast.unparse(node)[:100]}"
                )
            return Tensor(dtype, _value(shape), **declared)
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant(int() | float())):
            return ast.literal_eval(node)
    return ast.unparse(node)
