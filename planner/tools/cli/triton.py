"""`verify-triton`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from tileproof.constraints.errors import InputError
from tileproof.planner.tools.cli.options import Json, PageOutput, ProofBudget
from tileproof.planner.tools.cli.output import check_output, conclude


def verify_triton(
    call: Annotated[
        str,
        typer.Argument(metavar="FILE.py:NAME", help="A function of the sizes that launches your kernels."),
    ],
    sizes: Annotated[
        str | None,
        typer.Option("--sizes", metavar="SIZES", help="Such as r=1..16777216,n=128..4096/128,d=64."),
    ] = None,
    values: Annotated[
        list[str] | None,
        typer.Option(
            "--values", metavar="NAME=LO..HI", help="Bounds an index tensor: ids=0..n-1. May be repeated."
        ),
    ] = None,
    distinct: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An index tensor with no two elements alike.")
    ] = None,
    target: Annotated[
        str,
        typer.Option(
            "--target", "-t", metavar="GPU", help="The GPU that the wrapper's tensors claim to be on."
        ),
    ] = "h100",
    budget: ProofBudget = None,
    output: PageOutput = None,
    as_json: Json = False,
) -> None:
    """Prove your own Triton kernels free of stray accesses, overflows and races, for ranges of sizes.

    Needs no GPU. Exits 1 with the line and the sizes of a fault, and 3 for what it cannot decide.
    """
    from tileproof.planner.operations.arguments import read_argument
    from tileproof.planner.readers import triton
    from tileproof.planner.tools.cli.problems import read_fields
    from tileproof.planner.tools.cli.python_files import python_object

    ranges = {
        k: read_argument(f"the size {k}", v)
        for k, v in (read_fields("sizes", sizes, []) if sizes else {}).items()
    }
    declared = dict(map(_bounds, values or ()))
    with redirect_stdout(sys.stderr):
        found = python_object(call)
        if found is None:
            raise InputError(f"name the function as FILE.py:NAME, not as {call[:100]!r}")
        check_output(output, [found[1]])
        report = triton.verify_triton(
            found[0], ranges, values=declared, distinct=distinct or (), target=target, budget=budget
        )
    conclude(report, output, as_json)


def _bounds(text: str) -> tuple[str, Any]:
    name, _, ends = text.partition("=")
    if ends.count("..") != 1:
        raise InputError(f"--values takes NAME=LO..HI, not {text[:100]!r}")
    return name.strip(), ends.split("..")
