"""`emit`: a plan or a table as one CUDA file, with a C++ launcher that needs no Python."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tileproof.constraints.ctext import ATOM, FUNCTIONS, Code, CText
from tileproof.constraints.errors import InputError
from tileproof.constraints.expr import Expr, ceil_div, lift
from tileproof.planner.backends import lower
from tileproof.planner.backends.base import Kernel
from tileproof.planner.backends.cuda.kernel import CudaKernel
from tileproof.planner.backends.planned import Planned, Table
from tileproof.planner.backends.table import TableKernel
from tileproof.planner.files import PathLike, write_text
from tileproof.planner.ir.memory import Tensor, TensorMap
from tileproof.planner.ir.printer import Entry, print_module
from tileproof.planner.ir.printer.lines import indent, wrapped
from tileproof.planner.ir.printer.names import RESERVED, Names, comment
from tileproof.planner.ir.signature import Signature, describe_range
from tileproof.planner.operations.base import last_offset
from tileproof.planner.runtime.launch import PORTABLE_CLUSTER, WORKSPACE_ALIGN, map_layout
from tileproof.targets.dtypes import itemsize
from tileproof.targets.target import Target

_SUPPORT = """\
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

inline bool usable(const void* pointer, size_t align) { return pointer && (uintptr_t)pointer % align == 0; }

// The driver is reached through the runtime, so there is no need to link with -lcuda.
inline cudaError_t encode(CUtensorMap* map, CUtensorMapDataType type, const void* base, long long bytes,
                          std::initializer_list<long long> dims, std::initializer_list<long long> strides,
                          std::initializer_list<cuuint32_t> box, std::initializer_list<cuuint32_t> steps,
                          CUtensorMapSwizzle swizzle) {
  static const struct Driver {
    void* encode = nullptr;
    int version = 0;
    Driver() {
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault, nullptr);
      cudaDriverGetVersion(&version);
    }
  } driver;
  if (!driver.encode) return cudaErrorInsufficientDriver;
  cuuint64_t extents[5] = {}, pitches[5] = {};
  for (size_t i = 0; i < dims.size(); ++i) extents[i] = dims.begin()[i];
  for (size_t i = 0; i < strides.size(); ++i) pitches[i] = strides.begin()[i];
  const CUresult status = ((decltype(&cuTensorMapEncodeTiled))driver.encode)(
      map, type, dims.size(), (void*)base, extents, pitches, box.begin(), steps.begin(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  // Drivers up to 13.1 can set bit 85 for a tensor under 128 KiB, and Blackwell then reads outside it.
  if (bytes < 1 << 17 && driver.version <= 13010) map->opaque[1] &= ~(1ull << 21);
  return (cudaError_t)status;
}

inline cudaError_t enqueue(const void* kernel, dim3 grid, dim3 block, int shared_bytes, bool overlaps,
                           void** arguments, cudaStream_t stream) {
  if (!grid.x || !grid.y || !grid.z) return cudaSuccess;
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {grid, block, (size_t)shared_bytes, stream, &overlap, overlaps};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}"""
_OWN_NAMES = (
    *("workspace", "workspace_bytes", "stream", "status", "arguments", "maps", "device", "std", "dim3"),
    *("usable", "encode", "enqueue", "launch", "needed", "size_t", "int64_t", "main", *FUNCTIONS),
)


@dataclass(frozen=True, repr=False)
class Emitted:
    name: str
    header: str
    """The launcher's declarations, for C or C++."""
    source: str
    """The kernels and the launcher. It repeats the declarations, so it builds alone."""

    def __str__(self) -> str:
        return self.source

    def save(self, source: PathLike, header: PathLike | None = None) -> None:
        write_text(source, self.source)
        if header is not None:
            write_text(header, self.header)


def emit(plan: Planned | Table[Planned] | Kernel, name: str, target: Target | str | None = None) -> Emitted:
    """The functions `name` and `name_workspace_bytes`. No other symbol can clash with another file's."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII):
        raise InputError(f"a launcher's name is a C identifier, such as up_proj, not {repr(name)[:100]}")
    if name in RESERVED or name in ("main", "std") or re.match("cu[A-Z]|cuda[A-Z]", name):
        raise InputError(f"C++ or CUDA already uses the name {name}")
    if not isinstance(plan, Planned | Table | Kernel):
        raise InputError(f"emit takes a plan, a table or a kernel, not a {type(plan).__name__}")
    whole = plan if isinstance(plan, Kernel) else lower(plan, target)
    parts = whole.kernels if isinstance(whole, TableKernel) else (whole,)
    kernels = [kernel for kernel in parts if isinstance(kernel, CudaKernel)]
    if not kernels:
        raise InputError("another compiler writes this kernel, so it gets no C++ launcher")
    launcher = _Launcher(name, whole, kernels)
    return Emitted(name, _text(launcher.header()), _text(launcher.source()))


def _text(lines: Iterable[str]) -> str:
    return "\n".join(wrapped(lines)) + "\n"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _checked(call: str) -> Iterator[str]:
    yield f"status = {call};"
    yield "if (status) return status;"


def _nbytes(tensor: Tensor) -> Expr:
    return lift(last_offset(tensor.shape, tensor.strides) + 1) * itemsize(tensor.dtype)


class _Launcher:
    """Every size is a `long long` here, whatever the kernels take."""

    def __init__(self, name: str, whole: Kernel, kernels: Sequence[CudaKernel]) -> None:
        self.name, self.kernels, self.interface = name, kernels, whole.interface
        self.op = whole.table.op if isinstance(whole, TableKernel) else whole.plan.op if whole.plan else None
        self.printed = [print_module(kernel.ir) for kernel in kernels]
        self.regions = [f"region_{number}" for number in range(len(kernels))]
        self.scope = f"{name}_parts"
        self.names = Names([*_OWN_NAMES, *self.regions, name, self.scope, f"{name}_workspace_bytes"])
        self.print = CText(lambda var: Code(self.names("argument", var.name), ATOM, True))
        self.strides = {name for kernel in kernels for name in Signature(kernel.ir).strides}
        sizes = self._sizes(self.op.sizes if self.op else {}, kernels)
        self.sizes = dict(sorted(sizes.items(), key=lambda pair: (pair[0] in self.strides) * (pair[0],)))
        scalars = [item for item in self.interface.parameters if item not in self.interface.tensors]
        self.floats = [item for item in scalars if item not in self.sizes]

    @staticmethod
    def _sizes(planned: dict[str, Expr], kernels: Sequence[CudaKernel]) -> dict[str, Expr]:
        """The operation's that range, then any others that the kernels take."""
        found = {name: size for name, size in planned.items() if not size.is_const}
        for size in (size for kernel in kernels for size in kernel.ir.sizes):
            found.setdefault(size.name, size)
        return found

    def _c(self, expr: Expr | int) -> str:
        return self.print(lift(expr)).text

    def _parameters(self, typed: bool = True, only_sizes: bool = False) -> str:
        tensors = self.interface.tensors.items()
        arrays = [(f"{'const ' * (item.role == 'input')}void*", name) for name, item in tensors]
        sizes, floats = (
            [("long long", name) for name in self.sizes if not (only_sizes and name in self.strides)],
            [("float", name) for name in self.floats],
        )
        pairs = [
            (kind, self.names("tensor" if "*" in kind else "argument", name))
            for kind, name in (sizes if only_sizes else arrays + sizes + floats)
        ]
        pairs += [("void*", "workspace"), ("size_t", "workspace_bytes"), ("cudaStream_t", "stream")] * (
            not only_sizes
        )
        return _listed(f"{kind} {name}" if typed else name for kind, name in pairs) or "void" * typed

    def header(self) -> Iterator[str]:
        yield from comment(f"{self.op or self.kernels[0].ir.programs[-1].name}. Generated by tileproof.")
        yield from ("#include <cuda_runtime_api.h>", "", "#ifdef __cplusplus", 'extern "C" {', "#endif", "")
        yield f"// The device memory that {self.name} needs as its workspace, {WORKSPACE_ALIGN}-byte aligned."
        yield f"size_t {self.name}_workspace_bytes({self._parameters(only_sizes=True)});"
        yield ""
        yield "// Enqueues the kernel on the current GPU. Strides count elements. No output may overlap an argument."
        for name, item in self.interface.tensors.items():
            own = [each for kernel in self.kernels for each in kernel.ir.tensors if each.name == name]
            # A stride that the call gives is left out only by a region whose axis has extent 1.
            axes = zip(item.strides, *(each.given[1] for each in own), strict=True)
            strides = [next((step for step in steps[1:] if step.op == "var"), steps[0]) for steps in axes]
            layout, align = (
                f"shape ({_listed(item.shape)}), strides ({_listed(strides)})",
                max(each.align for each in own),
            )
            yield from comment(f"  {name}: {item.dtype} {item.role}, {layout}, {align}-byte aligned")
        for name, size in self.sizes.items():
            yield from comment(f"  {name}: {describe_range(size)}")
        yield "// It returns cudaErrorInvalidValue, and launches nothing, for a size outside its range,"
        yield "// a null or misaligned pointer, or too small a workspace. A workspace of no bytes may be null."
        yield f"cudaError_t {self.name}({self._parameters()});"
        yield from ("", "#ifdef __cplusplus", "}", "#endif")

    def source(self) -> Iterator[str]:
        arch = max(source.arch() for source in self.printed)
        yield f"// nvcc -std=c++17 -gencode=arch={arch.replace('sm_', 'compute_')},code={arch} -c"
        yield from self.header()
        yield from ("", "#include <cuda.h>", "", "#include <cstdint>", "#include <initializer_list>", "")
        # The kernels come first, so that the host's min and max do not hide CUDA's from them.
        for region, source in zip(self.regions, self.printed, strict=True):
            yield from (f"namespace {self.scope}::device::{region} {{", "")
            yield re.sub(r'(?m)^extern "C" ', "", source.text)
            yield from ("}", "")
        hosts = [line for number in range(len(self.kernels)) for line in self._region(number)]
        yield from (f"namespace {self.scope} {{", "", _SUPPORT, "")
        yield from (f"inline {FUNCTIONS[name]}" for name in self.print.called)
        yield from (*hosts, "", "}", "")
        yield f"size_t {self.name}_workspace_bytes({self._parameters(only_sizes=True)}) {{"
        yield from indent(self._choice(f"needed({self._parameters(False, True)})", "0", self.strides))
        yield from ("}", "", f"cudaError_t {self.name}({self._parameters()}) {{")
        yield from indent(self._choice(f"launch({self._parameters(False)})", "cudaErrorInvalidValue"))
        yield "}"

    def _choice(self, call: str, otherwise: str, unknown: Collection[str] = ()) -> Iterator[str]:
        for region, kernel in zip(self.regions, self.kernels, strict=True):
            tests = []
            for name, size in self._sizes(kernel.plan.op.sizes if kernel.plan else {}, [kernel]).items():
                if name in unknown:
                    continue
                own = self.names("argument", name)
                tests += [
                    f"{own} >= {size.lo}",
                    f"{own} <= {size.hi}",
                    *[f"{own} % {size.factor} == 0"] * (size.factor > 1),
                ]
            if not tests:
                yield f"return {self.scope}::{region}::{call};"
                return
            yield f"if ({' && '.join(tests)})"
            yield f"  return {self.scope}::{region}::{call};"
        yield f"return {otherwise};"

    def _region(self, number: int) -> Iterator[str]:
        module, end = self.kernels[number].ir, lift(0)
        places, unusable = {}, []
        for tensor in module.tensors:
            if tensor.role == "workspace":
                start = ceil_div(end, WORKSPACE_ALIGN) * WORKSPACE_ALIGN
                places[tensor.name], end = f"(char*)workspace + ({self._c(start)})", start + _nbytes(tensor)
            else:
                places[tensor.name] = self.names("tensor", tensor.name)
                unusable.append(f"!usable({places[tensor.name]}, {tensor.align})")
        if end.hi:
            sizes = self._parameters(False, True)
            unusable += [f"!usable(workspace, {WORKSPACE_ALIGN})", f"workspace_bytes < needed({sizes})"]
        yield from ("", f"namespace {self.regions[number]} {{", "")
        yield from (
            f"static size_t needed({self._parameters(only_sizes=True)}) {{",
            f"  return {self._c(end)};",
            "}",
        )
        yield from ("", f"static cudaError_t launch({self._parameters()}) {{")
        yield from (
            f"  if ({' || '.join(unusable)})",
            "    return cudaErrorInvalidValue;",
            "  cudaError_t status;",
        )
        for entry in self.printed[number].entries:
            yield from indent(["{", *indent(self._launch(entry, number, places.__getitem__)), "}"])
        yield from ("  return cudaSuccess;", "}", "", "}")

    def _launch(self, entry: Entry, number: int, place: Callable[[str], str]) -> Iterator[str]:
        program, function = entry.program, f"(const void*)device::{self.regions[number]}::{entry.name}"
        limit = "cudaFuncAttributeMaxDynamicSharedMemorySize"
        # This also makes the GPU's context current, which encoding a tensor map needs.
        yield from _checked(f"cudaFuncSetAttribute({function}, {limit}, {program.shared_bytes})")
        if program.cluster > PORTABLE_CLUSTER:
            yield from _checked(
                f"cudaFuncSetAttribute({function}, cudaFuncAttributeNonPortableClusterSizeAllowed, 1)"
            )
        if program.tensor_maps:
            yield f"CUtensorMap maps[{len(program.tensor_maps)}];"
        for index, item in enumerate(program.tensor_maps):
            yield from _checked(f"encode(&maps[{index}], {self._map(item, place(item.tensor.name))})")
        arguments = [f"&maps[{index}]" for index in range(len(program.tensor_maps))]
        for tensor in entry.pointers:
            yield f"const void* {self.names('pointer', f'{tensor.name}_at')} = {place(tensor.name)};"
            arguments.append(f"&{self.names('pointer', f'{tensor.name}_at')}")
        # An `int` parameter reads the low half of its size.
        arguments += [
            f"&{self.names('argument', name)}" for name in (*(s.name for s in program.sizes), *program.floats)
        ]
        yield f"void* arguments[] = {{{_listed(arguments) or 'nullptr'}}};"
        overlaps = str(program.dependent_launch and self.printed[number].sm >= 90).lower()
        shape = f"dim3({_listed(map(self._c, program.grid))}), dim3({_listed(program.block)})"
        yield from _checked(
            f"enqueue({function}, {shape}, {program.shared_bytes}, {overlaps}, arguments, stream)"
        )

    def _map(self, item: TensorMap, base: str) -> str:
        layout = map_layout(item)
        lists = layout.dims, layout.byte_strides, layout.box, layout.steps
        braced = (f"{{{_listed(self._c(value) for value in values)}}}" for values in lists)
        return _listed([layout.kind, base, self._c(_nbytes(item.tensor)), *braced, layout.swizzle])
