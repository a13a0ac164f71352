"""`plan_many`: spreads problems over processes, and keeps going past the ones that fail."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass, replace
from itertools import islice

from tileproof.constraints.errors import InputError, Undecided
from tileproof.constraints.outcome import Budget
from tileproof.planner.backends import get_lowering
from tileproof.planner.files import PathLike
from tileproof.planner.operations import Operation
from tileproof.planner.search.explain import Infeasible
from tileproof.planner.search.question import TargetLike, read_targets
from tileproof.planner.search.requirements import Condition, Where
from tileproof.planner.search.solve import plan
from tileproof.planner.tools.batch.models import read_model
from tileproof.planner.tools.batch.results import Batch, Result, with_shares
from tileproof.planner.tools.batch.rows import MAX_ROWS, Row, Workload
from tileproof.planner.tools.batch.shapes import read_shapes
from tileproof.planner.tools.progress import progress_bar
from tileproof.targets.target import Target

_IN_FLIGHT = 1024
_SECONDS_ALONE = 0.3  # a job that is over by then is not worth starting processes for


def plan_many(
    problems: Iterable[Operation | Row] | PathLike,
    target: TargetLike | Sequence[TargetLike],
    *,
    where: Where = (),
    minimize: Condition = "time",
    lowering: str | None = None,
    budget: float | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Batch:
    """`plan` for each of some operations, or of the rows that `read_shapes` or `read_model` gives.

    A path is read with those two's defaults. Equal problems are solved once, and `budget` is for each.
    The work runs on `executor`, which is left open, or else on `workers` processes: by default, one a core.
    """
    if isinstance(problems, str | os.PathLike):
        is_model = os.path.isdir(problems) or os.fspath(problems).lower().endswith(".json")
        problems = read_model(problems) if is_model else read_shapes(problems)
    rows, targets = _rows(problems), read_targets(target)
    if workers is not None and (type(workers) is not int or not 1 <= workers <= 1024):
        raise InputError(f"workers must be a whole number from 1 to 1,024, not {workers!r}")
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}")
    for each in targets:
        get_lowering(lowering, each)
    conditions = list(where) if isinstance(where, Iterator) else where
    job = _Job(targets, conditions, minimize, lowering, Budget.of(budget).units)
    distinct = list(dict.fromkeys(row.op for row in rows if row.op is not None))
    solved: dict[Operation, Result] = {}
    with progress_bar("planning", len(distinct), progress) as advance:

        def keep(op: Operation, result: Result) -> None:
            # A plan from another process brings its own copies, which would be most of the memory.
            shared = result.plan and replace(result.plan, op=op, targets=targets)
            solved[op] = replace(result, plan=shared)
            advance()

        if executor is not None:
            _spread(job, distinct, executor, keep)
        else:
            _on_cores(job, distinct, workers or _cores(), keep)
    messages = {result.message if result.status == "invalid" else None for result in solved.values()}
    if len(solved) > 1 and len(messages) == 1 and None not in messages:  # the call is at fault, not the rows
        raise InputError(messages.pop())
    results = [
        Result(row, "invalid", message=row.error) if row.op is None else replace(solved[row.op], row=row)
        for row in rows
    ]
    notes = list(problems.notes) if isinstance(problems, Workload) else []
    if len({result.plan is None for result in results if result.row.tokens}) > 1:
        notes.append("the shares leave out the rows that have no plan")
    if names := [each.name for each in targets if each.calibration is None]:
        notes.append(f"the cost model is uncalibrated for {', '.join(names)}, so times are rough estimates")
    return Batch(with_shares(results), tuple(each.name for each in targets), tuple(notes))


def _rows(problems: Iterable[Operation | Row]) -> list[Row]:
    if isinstance(problems, bytes | Operation) or not isinstance(problems, Iterable):
        raise InputError("plan_many takes a list of operations, or what read_shapes or read_model gives")
    given = list(islice(problems, MAX_ROWS + 1))
    if len(given) > MAX_ROWS:
        raise InputError(f"there are more problems than the limit of {MAX_ROWS:,}")
    return [_row(item) for item in given]


def _row(item: object) -> Row:
    if isinstance(item, Row):
        return item
    if isinstance(item, Operation):
        return Row(item)
    return Row(None, error=f"expected an operation, not {repr(item)[:100]}")


@dataclass(frozen=True)
class _Job:
    targets: tuple[Target, ...]
    where: Where
    minimize: Condition
    lowering: str | None
    budget: float

    def __call__(self, op: Operation) -> Result:
        row = Row(op)
        try:
            best = plan(
                op,
                self.targets,
                where=self.where,
                minimize=self.minimize,
                lowering=self.lowering,
                budget=self.budget,
            )
        except Infeasible as error:
            why = error.explanation
            blamed = (
                rule
                for conflict in why.conflicts
                for rule in conflict
                if rule is conflict[0] or rule.kind != "requirement"
            )
            causes = "; ".join(str(rule).partition("\n")[0] for rule in blamed)
            return Result(row, why.status, message=causes, explanation=why)
        except InputError as error:
            return Result(row, "invalid", message=str(error))
        except Undecided as error:
            return Result(row, "unknown", message=str(error))
        except Exception as error:  # one row's crash must not cost the others their results
            return _lost(op, error)
        return Result(row, best.status, best)


def _lost(op: Operation, error: BaseException) -> Result:
    return Result(Row(op), "unknown", message=f"planning failed: {type(error).__name__}: {error}")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_cores(
    job: _Job, ops: list[Operation], workers: int, keep: Callable[[Operation, Result], None]
) -> None:
    alone = workers == 1 or multiprocessing.current_process().daemon
    started, done = time.monotonic(), 0
    while done < len(ops) and (alone or done == len(ops) - 1 or time.monotonic() - started < _SECONDS_ALONE):
        keep(ops[done], job(ops[done]))
        done += 1
    if rest := ops[done:]:
        # A fork inherits the loaded solvers, and needs no `if __name__ == "__main__"` in the user's script.
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        with ProcessPoolExecutor(min(workers, len(rest)), context, initializer=_start_worker) as pool:
            _spread(job, rest, pool, keep)


def _start_worker() -> None:
    """A worker ends in silence on Ctrl-C, and does not outlive a parent that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _spread(
    job: _Job, ops: list[Operation], executor: Executor, keep: Callable[[Operation, Result], None]
) -> None:
    waiting = iter(ops)
    running: dict[Future[Result], Operation] = {}
    try:
        while True:
            for op in islice(waiting, _IN_FLIGHT - len(running)):
                try:
                    running[executor.submit(job, op)] = op
                except BrokenExecutor as error:
                    for lost in (op, *waiting):
                        keep(lost, _lost(lost, error))
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                op, failure = running.pop(future), future.exception()
                keep(op, future.result() if failure is None else _lost(op, failure))
    finally:
        for future in running:
            future.cancel()
