"""`check`, `prove` and `audit`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from tileproof.constraints.errors import InputError
from tileproof.planner.tools.cli.options import Flags, Json, takes_problem
from tileproof.planner.tools.cli.output import check_output, finish, save, show
from tileproof.planner.tools.cli.python_files import python_object

if TYPE_CHECKING:
    from tileproof.planner.tools.cli.problems import Problem

_Assume = Annotated[
    list[str] | None,
    typer.Option("--assume", metavar="CONDITION", help="Limits the cases, as --where does. May be repeated."),
]
_Pytest = Annotated[
    Path | None,
    typer.Option("--pytest", metavar="FILE", help="Write a regression test for this answer."),
]
_Smtlib = Annotated[
    Path | None, typer.Option("--smtlib", metavar="FILE", help="Write the problem as SMT-LIB.")
]


@takes_problem(without=("minimize",))
def check(flags: Flags, pytest: _Pytest = None, smtlib: _Smtlib = None, as_json: Json = False) -> None:
    """Say whether a full or partial schedule, or a saved plan, is legal.

    A partial schedule is completed with the least shared memory. An illegal one gets its conflicts and
    the nearest repairs, and exits 1. With --lowering hardware, only the hardware's own rules apply.
    """
    from tileproof.planner.search import explain

    problem = _read(flags, smtlib, pytest)
    asked = problem.op, problem.targets, problem.checked
    verdict = explain.check(*asked, lowering=problem.lowering, where=problem.where, budget=problem.budget)
    if smtlib:
        from tileproof.planner.search.prove import to_smtlib

        save(smtlib, to_smtlib(*asked, where=problem.where, lowering=problem.lowering))
    _conclude(verdict, pytest, as_json)


@takes_problem(without=("minimize",))
def prove(
    flags: Flags,
    claim: Annotated[
        list[str] | None, typer.Option("--claim", metavar="CONDITION", help="What to prove. May be repeated.")
    ] = None,
    assume: _Assume = None,
    pytest: _Pytest = None,
    smtlib: _Smtlib = None,
    as_json: Json = False,
) -> None:
    """Prove that every legal schedule, at every size in the ranges, has a property.

    Exits 0 if it is proved, and 1 with the smallest counterexample or if the assumptions leave no case.
    """
    from tileproof.planner.search import prove as proofs

    problem = _read({**flags, "claim": claim or (), "assume": assume or ()}, smtlib, pytest)
    if not problem.claim:
        raise InputError("give a claim, such as --claim 'stages <= 3'")
    asked, assumed, lowering = (problem.op, problem.targets), problem.requirements, problem.lowering
    proof = proofs.prove(*asked, problem.claim, assume=assumed, lowering=lowering, budget=problem.budget)
    if smtlib:
        save(smtlib, proofs.to_smtlib(*asked, where=assumed, claim=problem.claim, lowering=lowering))
    _conclude(proof, pytest, as_json)


@takes_problem(without=("minimize",))
def audit(
    flags: Flags,
    heuristic: Annotated[
        list[str] | None,
        typer.Option(
            "--heuristic",
            metavar="FIELDS",
            help="FILE.py:FUNCTION; or fields as expressions of the sizes, 'tile_k = min(k, 64)', JSON or a file.",
        ),
    ] = None,
    assume: _Assume = None,
    rule: Annotated[
        list[str] | None,
        typer.Option(
            "--rule",
            metavar="CONDITION",
            help="A further rule that each schedule must obey. May be repeated.",
        ),
    ] = None,
    pytest: _Pytest = None,
    as_json: Json = False,
) -> None:
    """Prove that your heuristic gives a legal schedule for every size in the ranges.

    Exits 0 if it does, and 1 with the smallest size at which it does not, and why.
    """
    from tileproof.planner.search import prove as proofs

    function = python_object(heuristic[0]) if heuristic and len(heuristic) == 1 else None
    problem = _read(
        {**flags, "heuristic": () if function else heuristic or (), "assume": assume or ()}, pytest
    )
    fields = {**(problem.schedule if problem.heuristic else problem.checked), **problem.heuristic}
    if function:
        check_output(pytest, [function[1]])
        fields, rule = function[0], [*(rule or ()), *filter(None, [problem.schedule])]  # type: ignore[list-item]
    if not fields:
        raise InputError("give a heuristic, such as --heuristic 'tile_k = min(k, 64)'")
    settings: dict[str, Any] = {
        "assume": problem.where,
        "where": rule,
        "lowering": problem.lowering,
        "budget": problem.budget,
    }
    _conclude(proofs.audit(problem.op, problem.targets, fields, **settings), pytest, as_json)


def _read(flags: Flags, *outputs: Path | None) -> Problem:
    from tileproof.planner.tools.cli.problems import read_problem

    problem = read_problem(flags)
    for output in outputs:
        check_output(output, problem.inputs)
    return problem


def _conclude(answer: Any, test: Path | None, as_json: bool) -> NoReturn:
    if test and answer.status != "unknown":
        from tileproof.planner.tools.testing import to_pytest

        save(test, to_pytest(answer))
    show(answer, as_json)
    finish(answer.status)
