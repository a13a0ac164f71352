"""Turns a jitted function into Triton's IR, as a launch would, with no GPU."""

from __future__ import annotations

import gc
import io
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import Any

from tileproof.planner.backends.triton.compiler import import_triton, specialise
from tileproof.planner.readers.triton.ttir import Module, read_module
from tileproof.targets.target import Target


def to_module(
    function: Any, target: Target, arguments: Mapping[str, Any], at_run_time: Collection[str] = ()
) -> tuple[Module, dict[str, Any]]:
    """The module, and each argument's type. The constexprs `at_run_time` become 32-bit arguments."""
    triton, native = import_triton(), import_triton("triton._C.libtriton")
    # Fusion comes after this IR, but Triton 3.9 warns unless it is stated.
    options = {"sanitize_overflow": False, "debug": False, "enable_fp_fusion": True}
    request = specialise(function, target, (), {**arguments, **options})
    signature = {**request.source.signature, **dict.fromkeys(at_run_time, "i32")}
    freed = {(function.arg_names.index(name),) for name in at_run_time}
    constants = {path: value for path, value in request.source.constants.items() if path not in freed}
    source = type(request.source)(function, signature, constants)

    backend, context = triton.compiler.make_backend(request.gpu), native.ir.context()
    native.ir.load_dialects(context)
    backend.load_dialects(context)
    hooks = backend.get_codegen_implementation(request.options), backend.get_module_map()
    with (
        triton.knobs.compilation.scope(),
        redirect_stdout(io.StringIO()),
    ):  # it prints a module that is ill formed
        triton.knobs.compilation.disable_line_info = False
        module = source.make_ir(request.gpu, request.options, *hooks, context)

    # After these, block pointers and descriptors are masked loads and stores. Triton 3.9 has no block pointers.
    manager, common, ttir = native.ir.pass_manager(context), native.passes.common, native.passes.ttir
    common.add_inliner(manager)
    if hasattr(ttir, "add_rewrite_tensor_pointer"):
        ttir.add_rewrite_tensor_pointer(manager)
    ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    for add in (common.add_canonicalizer, common.add_cse, common.add_symbol_dce):
        add(manager)
    manager.run(module, "tileproof")

    result_types: list[tuple[str, Sequence[str]]] = []

    def note_types(op: Any) -> None:
        if count := op.get_num_results():
            result_types.append((op.get_name(), [str(op.get_result(n).get_type()) for n in range(count)]))

    module.walk(note_types)
    library = os.path.dirname(triton.__file__) + os.sep
    return read_module(module.str(), result_types, library), signature


@cache
def _jitted_class() -> type:
    """A JITFunction with the layout of an interpreted function, so that one can turn into the other."""
    jit = import_triton("triton.runtime.jit")
    return type("JITFunction", (type("Kernel", (jit.KernelInterface,), {}), jit.JITFunction), {})


@contextmanager
def compilable() -> Iterator[None]:
    """Under TRITON_INTERPRET=1, `triton.jit` makes functions that cannot be compiled. Here they can."""
    triton, interpreter = import_triton(), import_triton("triton.runtime.interpreter")
    kind, language = interpreter.InterpretedFunction, import_triton("triton.language")
    interpreted = [(x, x.__dict__) for x in gc.get_referrers(kind) if type(x) is kind]
    members = {
        name: getattr(language.tensor, name)
        for name in {x.__name__ for x, _ in interpreted}
        if hasattr(language.tensor, name)
    }
    # The interpreter leaves its own functions in `core` once a kernel has called one such as `tl.sum`.
    for name, member in list(vars(language.core).items()):
        if (
            member is print
            or getattr(getattr(member, "func", member), "__module__", "") == interpreter.__name__
        ):
            usual = (getattr(member, "__kwdefaults__", None) or {}).get("member")
            setattr(language.core, name, usual or getattr(language, name))
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        try:
            for function, state in interpreted:
                if "compilable" not in state:
                    state["compilable"] = triton.JITFunction(state["fn"], **state["kwargs"])
                function.__class__, function.__dict__ = _jitted_class(), vars(state["compilable"])
                name = state["fn"].__name__
                if name in members and getattr(language, name, None) is function:
                    setattr(language.tensor, name, function)
            yield
        finally:
            for name, member in members.items():
                setattr(language.tensor, name, member)
            for function, state in interpreted:
                function.__class__, function.__dict__ = kind, state
