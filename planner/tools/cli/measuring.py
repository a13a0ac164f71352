"""`tune` and `calibrate`: the commands that need a GPU."""

from pathlib import Path
from typing import Annotated

import typer

from tileproof.constraints.errors import InputError
from tileproof.planner.tools.cli.options import Flags, Json, PlanOutput, takes_problem
from tileproof.planner.tools.cli.output import check_output, save, show, show_json


@takes_problem(without=("lowering", "minimize", "budget"))
def tune(
    flags: Flags,
    top: Annotated[int, typer.Option(metavar="N", help="How many schedules to time.")] = 8,
    sizes: Annotated[
        str | None, typer.Option(metavar="SIZES", help="For ranges, the sizes to time: m=100,k=64.")
    ] = None,
    remeasure: Annotated[bool, typer.Option("--remeasure", help="Ignore the remembered winner.")] = False,
    output: PlanOutput = None,
    as_json: Json = False,
) -> None:
    """Time the best few schedules on this machine's NVIDIA GPU, and print the fastest.

    Each result is checked first, and the winner is remembered. Exits 3 if there is no GPU.
    """
    from tileproof.planner.tools import tuning
    from tileproof.planner.tools.cli.problems import read_fields, read_problem

    problem = read_problem(flags)
    if problem.lowering not in (None, "cuda"):
        raise InputError(f"tune times kernels of the cuda lowering, not of {problem.lowering}")
    check_output(output, problem.inputs)
    fixed = read_fields("sizes", sizes, []) if sizes else None
    where = problem.requirements
    plan = tuning.tune(problem.op, problem.targets, top, where=where, sizes=fixed, remeasure=remeasure)
    if output:
        save(output, plan.to_json() + "\n")
    show(plan.to_json() if as_json else plan)


def calibrate(
    target: Annotated[
        str,
        typer.Option("--target", "-t", metavar="GPU", help="The name or TOML file of this machine's GPU."),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The new target, as TOML.")],
    shapes: Annotated[int, typer.Option(metavar="N", help="Random problems to time.")] = 60,
    schedules: Annotated[int, typer.Option(metavar="N", help="Schedules to time for each.")] = 20,
    as_json: Json = False,
) -> None:
    """Fit the cost model's constants to times measured on this machine's NVIDIA GPU.

    Pass the file that it writes as --target from then on. Exits 3 if there is no GPU.
    """
    from tileproof.planner.tools.calibration import fit as calibration
    from tileproof.planner.tools.cli.problems import target_files
    from tileproof.planner.tools.progress import progress_bar
    from tileproof.targets import to_toml

    check_output(output, target_files([target]))
    with progress_bar("timing", shapes) as advance:
        result = calibration.calibrate(
            target, shapes=shapes, schedules=schedules, progress=lambda *_: advance()
        )
    save(output, to_toml(result.target))
    if as_json:
        fitted = result.target.model_dump(mode="json")
        show_json(
            {"status": "ok", "output": str(output), "median_error": result.median_error, "target": fitted}
        )
    else:
        show(result)
