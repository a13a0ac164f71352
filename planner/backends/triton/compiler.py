"""Compiling a jitted function for any target with no GPU, specialised as a launch would specialise it."""

import importlib
import math
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tileproof.constraints.errors import CompileError, InputError
from tileproof.planner.backends.base import Compiled
from tileproof.planner.backends.triton.dialect import capability
from tileproof.planner.operations.base import last_offset
from tileproof.planner.runtime.compiler import CompilerMissing
from tileproof.targets.target import Target

_QUOTED = 600


def import_triton(module: str = "triton") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CompilerMissing(f"this needs Triton: pip install 'tileproof[triton]' ({error})") from None


@dataclass(frozen=True)
class StandIn:
    """As much of a tensor as Triton looks at when it specialises a kernel."""

    dtype: Any
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    address: int = 0

    @classmethod
    def of(cls, name: str, shape: Sequence[int] = (), strides: Sequence[int] = ()) -> "StandIn":
        """An aligned tensor of the type that `triton.language` calls `name`, by default packed."""
        packed = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(getattr(import_triton("triton.language"), name), tuple(shape), tuple(strides or packed))

    def data_ptr(self) -> int:
        return self.address

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def ptr_range(self) -> int:
        last = last_offset(self.shape, self.strides)
        return int((last + 1) * self.dtype.primitive_bitwidth // 8)


@dataclass(frozen=True)
class Request:
    """What `triton.compile` takes."""

    source: Any
    gpu: Any
    options: Any

    def compile(self) -> Any:
        try:
            return import_triton().compile(self.source, target=self.gpu, options=self.options.__dict__)
        except (import_triton("triton.errors").TritonError, RuntimeError) as error:
            cause: BaseException = error
            while cause.__cause__ is not None:  # the outer errors only say where
                cause = cause.__cause__
            words = str(error) if cause is error else f"{error}\n{cause}"
            if len(words) > 2 * _QUOTED:
                words = f"{words[:_QUOTED]}\n...\n{words[-_QUOTED:]}"
            raise CompileError(f"Triton could not compile {self.source.name}: {words}") from error


def specialise(function: Any, target: Target, args: Sequence[Any], keywords: Mapping[str, Any]) -> Request:
    """The compilation that `function[grid](*args, **keywords)` would start on the target."""
    compiler, jit = import_triton("triton.compiler"), import_triton("triton.runtime.jit")
    gpu_target = import_triton("triton.backends.compiler").GPUTarget
    if target.vendor == "nvidia":
        gpu = gpu_target("cuda", capability(target), target.warp_size)
    else:
        gpu = gpu_target("hip", target.arch, target.warp_size)
    backend = compiler.make_backend(gpu)
    if target.vendor == "amd":
        backend.get_tensor_specialization = _amd_tensor_hints
    bind = jit.create_function_from_signature(function.signature, function.params, backend)
    keywords = {"debug": function.debug, **keywords}
    try:
        bound, hints, rest = bind(*args, **keywords)
        options, signature, constants, attributes = function._pack_args(backend, keywords, bound, hints, rest)
    except (TypeError, KeyError, ValueError, AssertionError, OverflowError) as error:
        reason = str(error.args[0]).replace("dynamic_func()", function.__name__)
        raise InputError(f"cannot launch {function.__name__} with these arguments: {reason}") from None
    source = (
        import_triton("triton.experimental.gluon._runtime").GluonASTSource
        if function.is_gluon()
        else compiler.ASTSource
    )
    return Request(source(function, signature, constants, attributes), gpu, options)


def _amd_tensor_hints(tensor: Any, align: bool = False, **_: Any) -> str:
    """The AMD back end's own version imports torch, which compiling does not otherwise need."""
    if hasattr(tensor, "ptr_range"):
        span = tensor.ptr_range()
    else:
        span = tensor.untyped_storage().size() if hasattr(tensor, "untyped_storage") else math.inf
    buffer_loads = import_triton().knobs.amd.use_buffer_ops and span < 2**31
    return ("D" if align and tensor.data_ptr() % 16 == 0 else "") + ("S" if buffer_loads else "")


def usage(binary: Any, target: Target) -> Compiled:
    """The resources of what `Request.compile` returned. Spills are a thread's bytes of stack."""
    triton = import_triton()
    if target.vendor == "amd":
        log = binary.asm["amdgcn"].rpartition(".amdgpu_metadata")[2]
        patterns = r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)"
    else:
        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder, "kernel.cubin")
            cubin.write_bytes(binary.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(cubin)]
            log = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    figures = [int(found[1]) for pattern in patterns if (found := re.search(pattern, log))]
    if len(figures) < len(patterns):
        raise CompileError(f"Triton's binary states no register count: {log[-500:]}")
    return Compiled(figures[0], figures[1], binary.metadata.shared, (), log)
