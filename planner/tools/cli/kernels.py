"""`emit`, `verify` and `validate`: the commands that lower a plan."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from tileproof.constraints.errors import InputError
from tileproof.planner.tools.cli.options import Flags, Json, takes_problem
from tileproof.planner.tools.cli.output import check_output, finish, save, show, show_json

_On = Annotated[
    str | None,
    typer.Option(
        "--on",
        metavar="GPU",
        help="One of several targets. By default the first; for verify, all.",
    ),
]


@takes_problem()
def emit(
    flags: Flags,
    on: _On = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The source. By default it is printed."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Add a C++ launcher of this name.")
    ] = None,
    header: Annotated[
        Path | None, typer.Option("--header", metavar="FILE", help="Write the launcher's declarations.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the kernel of a problem, a saved plan or a table as self-contained source: CUDA, Triton or MLIR.

    With --name or --header, and for a table, CUDA comes with a launcher that needs no Python. By default it is
    named after the output file.
    """
    from tileproof.planner.backends import lower
    from tileproof.planner.search.plans.plan import Plan
    from tileproof.planner.tools import emit as launchers
    from tileproof.planner.tools.cli.problems import Problem, plan_of, read_problem, saved_table

    problem = saved_table(flags) or read_problem(flags)
    inputs = problem.inputs if isinstance(problem, Problem) else [Path(flags["source"])]
    for path in (output, header):
        check_output(path, inputs)
    if output and header and output.resolve() == header.resolve():
        raise InputError("--output and --header name the same file")
    plan = plan_of(problem) if isinstance(problem, Problem) else problem
    if name is None and not header and isinstance(plan, Plan):
        source = lower(plan, on).source
    else:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", output.stem if output else plan.op.kind)
        emitted = launchers.emit(plan, stem if name is None else name, on)
        source = emitted.source
        if header:
            save(header, emitted.header)
    if output:
        save(output, source)
    if as_json:
        status, kind = (plan.status, "plan") if isinstance(plan, Plan) else (plan.proof.status, "table")
        show_json({"status": status, "source": source, kind: json.loads(plan.to_json())})
    elif not output:
        show(source.removesuffix("\n"))


@takes_problem()
def verify(flags: Flags, on: _On = None, as_json: Json = False) -> None:
    """Prove the kernel of a problem, a saved plan or a table free of races, bad addresses and deadlocks.

    Needs no GPU. Exits 1 with a witness for a fault, and 3 where another compiler writes the kernel.
    """
    from tileproof.planner.backends import lower
    from tileproof.planner.tools import verification
    from tileproof.planner.tools.cli.problems import Problem, plan_of, read_problem, saved_table

    problem = saved_table(flags) or read_problem(flags)
    plan = plan_of(problem) if isinstance(problem, Problem) else problem
    budget = problem.budget if isinstance(problem, Problem) else flags.get("budget")
    kernel = lower(plan, on)
    if not as_json:
        show(f"{plan}\n")
    report = verification.verify(plan if on is None else kernel, budget=budget)
    if as_json:
        show_json({**report.to_dict(), "plan": json.loads(plan.to_json())})
    else:
        show(report)
    finish(report.status)


@takes_problem()
def validate(
    flags: Flags,
    on: _On = None,
    device: Annotated[
        str, typer.Option(metavar="WHERE", help="gpu, simulator, or auto: the GPU if there is one that fits.")
    ] = "auto",
    seed: Annotated[int, typer.Option(metavar="N", help="Of the random inputs.")] = 0,
    sizes: Annotated[
        str | None, typer.Option(metavar="SIZES", help="For ranges, the sizes to run: m=100,k=64.")
    ] = None,
    prove: Annotated[bool, typer.Option("--verify/--no-verify", help="Prove the kernel first.")] = True,
    as_json: Json = False,
) -> None:
    """Prove, compile and run the kernel of a problem or a saved plan, and compare with a float64 reference.

    Prints the plan, then each check, and whether the kernel ran on a GPU or in the simulator.
    """
    from tileproof.constraints.errors import unknown_name
    from tileproof.planner.backends import lower
    from tileproof.planner.tools import validation
    from tileproof.planner.tools.cli.problems import plan_of, read_fields, read_problem
    from tileproof.planner.tools.validation.steps import DEVICES

    settings: dict[str, Any] = {
        "device": device.lower(),
        "sizes": read_fields("sizes", sizes, []) if sizes else None,
    }
    if settings["device"] not in DEVICES:
        raise unknown_name("device", device, DEVICES)
    plan = plan_of(read_problem(flags))
    kernel = lower(plan, on)
    if not as_json:
        show(f"{plan}\n")
    result = validation.validate(kernel, seed=seed, verify=prove, **settings)
    status = "ok" if result.ok else "FAILED" if result.failures else "unknown"
    if as_json:
        show_json({"status": status.lower(), **result.to_dict(), "plan": json.loads(plan.to_json())})
    else:
        show(result)
    finish(status)
