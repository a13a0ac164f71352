"""Plants one fault at a time in a kernel's IR."""

import dataclasses
from collections import Counter
from dataclasses import replace

from tileproof.constraints.evaluate import Substitution
from tileproof.constraints.expr import TRUE, Expr, lift, variables
from tileproof.planner.ir import statements as s
from tileproof.planner.ir.memory import MatrixDescriptor, SharedBuffer, Tensor
from tileproof.planner.ir.program import all_statements
from tileproof.planner.ir.traversal import map_expressions
from tileproof.targets.instruction import Instruction

DROPPABLE = (
    s.Barrier, s.WarpBarrier, s.ClusterBarrier, s.AsyncCommit, s.AsyncWait, s.WgmmaFence, s.WgmmaCommit,
    s.WgmmaWait, s.ProxyFence, s.TmaStoreCommit, s.TmaStoreWait, s.Release, s.Skip,
)  # fmt: skip


def swapped(module, old, new):
    """The module with `new` wherever it refers to `old`."""
    done = {id(old): new}

    def visit(item):
        if isinstance(item, tuple):
            parts = tuple(map(visit, item))
            return item if all(a is b for a, b in zip(parts, item, strict=True)) else parts
        if not dataclasses.is_dataclass(item) or isinstance(item, Instruction):
            return item
        if id(item) not in done:
            fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
            changed = {name: now for name, was in fields.items() if (now := visit(was)) is not was}
            done[id(item)] = replace(item, **changed) if changed else item
        return done[id(item)]

    return visit(module)


def _statement_faults(statement):
    kind = type(statement).__name__
    if isinstance(statement, DROPPABLE):
        yield f"drop {kind}", s.Comment("")
    if hasattr(statement, "pending"):
        yield f"loosen {kind}", replace(statement, pending=statement.pending + 1)
    if isinstance(statement, s.Load | s.Store) and statement.guard is not TRUE:
        yield f"unguard {kind}", replace(statement, guard=TRUE)
    if isinstance(statement, s.AsyncCopy) and not statement.valid_bytes.is_const:
        yield f"unguard {kind}", replace(statement, valid_bytes=lift(statement.nbytes))
    if isinstance(statement, s.If):
        yield "always If", replace(statement, condition=TRUE)
    if isinstance(statement, s.For) and not statement.unroll:
        yield f"shorten {statement.var.name}", replace(statement, stop=statement.stop - statement.step)
    if isinstance(statement, s.Barrier) and statement.threads:
        yield "miscount Barrier", replace(statement, threads=statement.threads + 32)
    if isinstance(statement, s.Produce) and statement.expect_bytes.hi:
        yield "underannounce Produce", replace(statement, expect_bytes=statement.expect_bytes - 16)
        yield "overannounce Produce", replace(statement, expect_bytes=statement.expect_bytes + 16)
    if isinstance(statement, s.TmaLoad) and statement.multicast is not None:
        yield "unicast TmaLoad", replace(statement, multicast=None)
    if isinstance(statement, s.Wgmma) and isinstance(b := statement.b, MatrixDescriptor):
        yield "restride Wgmma", replace(statement, b=replace(b, stride_bytes=b.stride_bytes * 2))
    if isinstance(statement, s.Wgmma) and statement.accumulate is not TRUE:
        yield "accumulate Wgmma", replace(statement, accumulate=TRUE)
    if isinstance(statement, s.Mma):
        yield "crowd Mma", replace(statement, d=replace(statement.d, start=statement.d.start // 2))
    for side in ("source", "target"):
        address = getattr(statement, side, None)
        if isinstance(getattr(address, "buffer", None), SharedBuffer):
            slot, *middle, last = (lift(0), *address.coords)[-max(len(address.coords), 2) :]
            keep = slice(-len(address.coords), None)
            shifted = replace(address, coords=(slot, *middle, last + 2)[keep])
            yield f"shift {kind}", replace(statement, **{side: shifted})
            if not slot.is_const:
                yield (
                    f"one slot {kind}",
                    replace(statement, **{side: replace(address, coords=(lift(0), *middle, last))}),
                )
    if isinstance(statement, s.Let | s.Store):
        yield from _unbound(statement)


def _unbound(statement):
    found = []
    map_expressions(statement, lambda expr: found.append(expr) or expr)
    for axis in ("thread_y", "block_y"):
        if axis in variables(*(expr for expr in found if isinstance(expr, Expr))):
            yield f"unbind {axis}", map_expressions(statement, Substitution({axis: 0}))


def _declaration_faults(program):
    for ring in program.rings:
        yield "flip producer phase", ring, replace(ring, producer_phase=1 - ring.producer_phase)
        yield "flip consumer phase", ring, replace(ring, consumer_phase=1 - ring.consumer_phase)
        yield "halve empty count", ring, replace(ring, empty_arrivals=ring.empty_arrivals // 2)
        yield "raise empty count", ring, replace(ring, empty_arrivals=ring.empty_arrivals + 1)
        yield "raise full count", ring, replace(ring, full_arrivals=ring.full_arrivals + 1)
        if ring.cluster_wide:
            local = ring.empty_arrivals // program.cluster
            yield "release locally", ring, replace(ring, cluster_wide=False, empty_arrivals=local)
    for item in program.tensor_maps:
        if item.swizzle:
            yield "unswizzle map", item, replace(item, swizzle=0)
    for buffer in program.shared:
        if buffer.offset >= 128:
            yield "move buffer", buffer, replace(buffer, offset=buffer.offset - 128)
        if buffer.shape[0].lo > 1:
            yield (
                "restride buffer",
                buffer,
                replace(buffer, strides=(buffer.strides[0] // 2, *buffer.strides[1:])),
            )
    for tensor in program.tensors:
        if isinstance(tensor, Tensor) and tensor.role == "workspace" and len(tensor.shape) > 2:
            yield (
                "restride workspace",
                tensor,
                replace(tensor, strides=(tensor.strides[0] // 2, *tensor.strides[1:])),
            )
    if program.grid[0].lo > program.cluster:
        yield (
            "shrink grid",
            program,
            replace(program, grid=(program.grid[0] - program.cluster, *program.grid[1:])),
        )


def mutants(module):
    """{name: a function that makes the mutant}. A name's number counts the places where the fault applies."""
    seen, found = Counter(), {}
    for program in module.programs:
        faults = [
            (label, old, new) for old in all_statements(program.body) for label, new in _statement_faults(old)
        ]
        for label, old, new in (*faults, *_declaration_faults(program)):
            seen[label] += 1
            found[f"{label} {seen[label]}"] = lambda old=old, new=new: swapped(module, old, new)
    return found
