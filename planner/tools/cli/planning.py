"""`plan`, `shortlist`, `dispatch` and `report`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from tileproof.constraints.errors import InputError
from tileproof.planner.tools.cli.options import Flags, Json, PlanOutput, takes_problem
from tileproof.planner.tools.cli.output import check_output, finish, save, show, show_json


@takes_problem()
def plan(
    flags: Flags,
    prove_optimal: Annotated[
        bool, typer.Option("--prove-optimal", help="Have Z3 confirm that nothing searched is cheaper.")
    ] = False,
    output: PlanOutput = None,
    as_json: Json = False,
) -> None:
    """Find the best schedule that obeys every rule and requirement.

    If there is none, it names the rules in conflict and the nearest repairs, and exits 1.
    """
    from tileproof.planner.search import solve
    from tileproof.planner.tools.cli.problems import read_problem

    problem = read_problem(flags)
    check_output(output, problem.inputs)
    best = solve.plan(problem.op, problem.targets, prove_optimal=prove_optimal, **problem.search)
    if output:
        save(output, best.to_json() + "\n")
    show(best.to_json() if as_json else best)


@takes_problem()
def shortlist(
    flags: Flags,
    top: Annotated[int, typer.Option(metavar="N", help="How many.")] = 8,
    as_json: Json = False,
) -> None:
    """List the best distinct schedules, best first. The table has the fields in which they differ."""
    from tileproof.planner.search import solve
    from tileproof.planner.tools.cli.problems import read_problem
    from tileproof.planner.tools.tables import aligned

    problem = read_problem(flags)
    plans = solve.shortlist(problem.op, problem.targets, top, **problem.search)
    if as_json:
        show_json({"status": plans[0].status, "plans": [json.loads(item.to_json()) for item in plans]})
        return
    first = plans[0].schedule
    differing = [name for name in first if any(item.schedule[name] != first[name] for item in plans)]
    rows = [
        [rank, round(item.predicted_us, 1), item.resources.shared_bytes, *map(item.schedule.get, differing)]
        for rank, item in enumerate(plans, 1)
    ]
    shared = [f"{name}={value}" for name, value in first.items() if name not in differing and value != "auto"]
    show(str(plans[0]).partition("\n")[0])
    show(aligned(["rank", "predicted_us", "shared_bytes", *differing], rows))
    show(f"all have: {' '.join(shared)}")


@takes_problem(without=("minimize",))
def dispatch(
    flags: Flags,
    within: Annotated[
        float, typer.Option(metavar="SHARE", help="How much slower than the best a plan may be.")
    ] = 0.04,
    solves: Annotated[int, typer.Option(metavar="N", help="Find the best schedule at up to N sizes.")] = 48,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the table as JSON.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Cut ranges of sizes into a few regions, each with a plan, and prove that they cover every size.

    Given a saved table, it proves that again and prints it.
    """
    from tileproof.planner.search import dispatch as tables
    from tileproof.planner.tools.cli.problems import read_problem, saved_table

    if table := saved_table(flags):
        check_output(output, [Path(flags["source"])])
    else:
        problem = read_problem(flags)
        check_output(output, problem.inputs)
        search = problem.search
        if search.pop("minimize") != "time":
            raise InputError("a dispatch table minimises time, and nothing else")
        table = tables.dispatch(problem.op, problem.targets, within, solves=solves, **search)
    if output:
        save(output, table.to_json() + "\n")
    if as_json:
        answer = {"status": table.proof.status, "proof": table.proof.to_dict(), "warnings": table.warnings}
        show_json({**answer, "table": json.loads(table.to_json())})
    else:
        show(table)
    finish(table.proof.status)


@takes_problem()
def report(
    flags: Flags,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The page. By default it is printed."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Draw a plan, or the conflict that rules it out, as one self-contained HTML page.

    With --schedule it draws the verdict of 'check'. For a conflict, it writes the page and exits 1.
    """
    from tileproof.planner.search.explain import Infeasible, check
    from tileproof.planner.tools import report as pages
    from tileproof.planner.tools.cli.problems import plan_of, read_problem

    problem = read_problem(flags)
    check_output(output, problem.inputs)
    answer: Any
    try:
        if problem.checked and problem.saved is None:
            settings: dict[str, Any] = {"where": problem.where, "budget": problem.budget}
            answer = check(
                problem.op, problem.targets, problem.checked, lowering=problem.lowering, **settings
            )
        else:
            answer = plan_of(problem)
    except Infeasible as error:
        answer = error.explanation
    html = pages.report(answer).html
    if output:
        save(output, html)
    if as_json:
        show_json({"status": answer.status, **({"output": str(output)} if output else {"html": html})})
    else:
        show(answer if output else html.rstrip())
    finish(answer.status)
