"""A module loaded on one GPU, and launches with their arguments built ahead."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from ctypes import c_uint64
from typing import Any, NamedTuple

from tileproof.constraints.errors import CompileError, InputError
from tileproof.constraints.evaluate import evaluate
from tileproof.constraints.expr import Expr, ceil_div, lift, select
from tileproof.planner.ir.memory import TensorMap
from tileproof.planner.ir.printer import Entry, Source
from tileproof.planner.ir.program import WARP, Program, all_statements
from tileproof.planner.ir.signature import Placement, Signature, check_pointers
from tileproof.planner.ir.statements import Role
from tileproof.planner.runtime import driver
from tileproof.planner.runtime.compiler import Binary, CompilerMissing, compile_source
from tileproof.planner.runtime.driver import Device, cuda
from tileproof.targets.dtypes import itemsize

PORTABLE_CLUSTER = 8
WORKSPACE_ALIGN = 256
_REMEMBERED = 4096


class WrongGpu(InputError):
    """This GPU lacks the kernel's instructions, or room for it."""


def check_register_trade(program: Program, compiled: int) -> None:
    """Refuses roles that the registers compiled for cannot cover: setmaxnreg would wait for ever."""
    roles = [item for item in all_statements(program.body) if isinstance(item, Role) and item.registers]
    held, assumed = -(-compiled // 8) * 8, program.entry_registers
    budgets = dict.fromkeys(range(-(-program.threads // WARP)), held)
    for role in roles:
        budget = role.registers or held
        if budget < held if budget >= assumed else budget > held:
            raise InputError(
                f"role {role.name} moves to {budget} registers from {assumed}, but {program.name} "
                f"was compiled with {compiled}"
            )
        budgets.update(dict.fromkeys(range(role.first_warp, role.first_warp + role.warps), budget))
    needed, available = sum(budgets.values()) * WARP, len(budgets) * held * WARP
    if needed > available:
        raise InputError(
            f"{program.name} would hang: its roles need {needed:,} registers, and at {compiled} a thread "
            f"it is launched with {available:,}"
        )


def compile_for(source: Source, device: Device) -> Binary:
    for entry in source.entries:
        if entry.program.shared_bytes > device.shared_per_block:
            raise WrongGpu(
                f"{entry.program.name} needs {entry.program.shared_bytes:,} bytes of shared memory, "
                f"and {device.name} gives a block {device.shared_per_block:,}"
            )
    try:
        return compile_source(source.text, source.arch(device.sm))
    except CompileError as error:
        if device.sm == source.sm or isinstance(error, CompilerMissing):
            raise
        first = next((line for line in str(error).splitlines() if "error" in line), str(error))
        raise WrongGpu(
            f"this kernel was planned for sm_{source.sm}, and {device.name} (sm_{device.sm}) "
            f"lacks its instructions: {first}"
        ) from error


class Loaded:
    """Never unloaded, because a captured graph may outlive the kernel object."""

    def __init__(self, source: Source, device: Device) -> None:
        self.device, self.entries = device, source.entries
        binary = compile_for(source, device)
        with device.current(), driver.outside_capture():
            module = driver.call("cuModuleLoadData", binary.cubin)
            self.functions = [self._function(module, entry) for entry in self.entries]

    @staticmethod
    def _function(module: Any, entry: Entry) -> Any:
        function, program = driver.call("cuModuleGetFunction", module, entry.name.encode()), entry.program
        attributes = cuda().CUfunction_attribute
        registers = driver.call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
        check_register_trade(program, registers)
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.call("cuFuncSetAttribute", function, limit, program.shared_bytes)
        if program.cluster > PORTABLE_CLUSTER:
            allowed = attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            driver.call("cuFuncSetAttribute", function, allowed, 1)
        return function

    def occupancy(self, index: int) -> int:
        """The driver's count of blocks per SM, for the program at `index`."""
        program = self.entries[index].program
        launch = self.functions[index], program.threads, program.shared_bytes
        with self.device.current():
            return int(driver.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", *launch))


def remember(known: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(known) >= _REMEMBERED:
        known.clear()
    known[key] = value
    return value


class MapLayout(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled that differ between maps, innermost axis first."""

    kind: str
    dims: Sequence[Expr]
    byte_strides: Sequence[Expr]
    box: Sequence[int]
    steps: Sequence[int]
    swizzle: str


def map_layout(box: TensorMap) -> MapLayout:
    tensor, size = box.tensor, itemsize(box.tensor.dtype)
    # An axis of extent 1 never uses its stride, but the driver still checks it.
    strides = [
        select(extent > 1, stride * size, ceil_div(stride * size, 16) * 16)
        for extent, stride in zip(tensor.shape[-2::-1], tensor.strides[-2::-1], strict=True)
    ]
    kind = "TFLOAT32" if tensor.dtype == "tf32" else f"UINT{size * 8}"  # TMA rounds what it loads as tf32
    swizzle = f"CU_TENSOR_MAP_SWIZZLE_{f'{box.swizzle}B' if box.swizzle else 'NONE'}"
    lists = tensor.shape[::-1], strides, box.reach[::-1], box.each_step[::-1]
    return MapLayout(f"CU_TENSOR_MAP_DATA_TYPE_{kind}", *lists, swizzle)


class _MapEncoder:
    """One tensor map at known sizes. Encodings are remembered by address."""

    def __init__(self, box: TensorMap, place: Placement, sizes: Mapping[str, int]) -> None:
        layout, cu = map_layout(box), cuda()
        self.tensor = box.tensor.name
        self._kind = getattr(cu.CUtensorMapDataType, layout.kind), len(layout.dims)
        self._layout = (
            [cu.cuuint64_t(evaluate(extent, sizes)) for extent in layout.dims],
            [cu.cuuint64_t(evaluate(stride, sizes)) for stride in layout.byte_strides or [lift(0)]],
            [*map(cu.cuuint32_t, layout.box)],
            [*map(cu.cuuint32_t, layout.steps)],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, layout.swizzle),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        # Drivers up to 13.1 can set bit 85 for a tensor under 128 KiB, and Blackwell then reads outside it.
        # CUTLASS (copy_traits_sm90_tma.hpp) and Triton (issues 10442 and 11011) clear it too.
        self._clears_bit_85 = place.nbytes < 2**17 and driver.call("cuDriverGetVersion") <= 13010
        self._known: dict[int, Any] = {}

    def encode(self, pointer: int, device: Device) -> Any:
        found = self._known.get(pointer)
        if found is None:
            with device.current():
                found = driver.call("cuTensorMapEncodeTiled", *self._kind, pointer, *self._layout)
            if self._clears_bit_85:
                c_uint64.from_address(found.getPtr() + 8).value &= ~(1 << (85 - 64))
            remember(self._known, pointer, found)
        return found


class Sized:
    """A loaded module at known sizes. Its pointers are `arrays`, then one for all the workspace."""

    def __init__(self, loaded: Loaded, signature: Signature, sizes: Mapping[str, int]) -> None:
        self.device, self._loaded, self._sizes = loaded.device, loaded, sizes
        placed = signature.place(sizes)
        self.arrays = [placed[tensor.name] for tensor in signature.inputs + signature.outputs]
        self.workspace_bytes, self._workspace = 0, {}
        for tensor in signature.workspace:
            start = self._workspace[tensor.name] = (
                -(-self.workspace_bytes // WORKSPACE_ALIGN) * WORKSPACE_ALIGN
            )
            self.workspace_bytes = start + placed[tensor.name].nbytes
        programs = [entry.program for entry in loaded.entries]
        self._grids = [tuple(evaluate(extent, sizes) for extent in program.grid) for program in programs]
        self._encoders = [
            [_MapEncoder(box, placed[box.tensor.name], sizes) for box in program.tensor_maps]
            for program in programs
        ]
        self._configs: dict[int, list[Any]] = {}
        self._prepared: dict[tuple[int, ...], Prepared] = {}

    def _config(self, program: Program, grid: tuple[int, ...], stream: int) -> Any:
        config = cuda().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = program.block
        config.sharedMemBytes, config.hStream = program.shared_bytes, stream
        if program.dependent_launch and self.device.sm >= 90:
            overlap = cuda().CUlaunchAttribute()
            overlap.id = cuda().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        return config

    def prepare(self, key: tuple[int, ...]) -> Prepared:
        """Every launch, where `key` is the pointers and then the stream."""
        found: Prepared = self._prepared.get(key) or remember(self._prepared, key, self.build(key, {}))
        return found

    def build(self, key: tuple[int, ...], floats: Mapping[str, int]) -> Prepared:
        """As `prepare`, with the bits of other values for f32 scalars."""
        entries, given, stream = self._loaded.entries, key[: len(self.arrays)], key[-1]
        check_pointers(self.arrays, given)
        pointers = {item.tensor.name: at for item, at in zip(self.arrays, given, strict=True)}
        pointers |= {name: key[-2] + offset for name, offset in self._workspace.items()}
        configs = self._configs.get(stream) or remember(
            self._configs,
            stream,
            [
                self._config(entry.program, grid, stream)
                for entry, grid in zip(entries, self._grids, strict=True)
            ],
        )
        prepared = Prepared(self.device)
        for index, entry in enumerate(entries):
            if 0 in self._grids[index]:
                continue
            maps = [item.encode(pointers[item.tensor], self.device) for item in self._encoders[index]]
            # Each scalar gets eight bytes; an `int` parameter reads the low four.
            sizes = [self._sizes[size.name] for size in entry.program.sizes]
            sizes += [floats.get(name, self._sizes[name]) for name in entry.program.floats]  # as their bits
            scalars = array("q", [pointers[item.name] for item in entry.pointers] + sizes)
            first, count = scalars.buffer_info()
            parameters = array("Q", [*(item.getPtr() for item in maps), *range(first, first + 8 * count, 8)])
            function = self._loaded.functions[index]
            prepared.launches.append((configs[index], function, parameters.buffer_info()[0], 0))
            prepared.storage += (maps, scalars, parameters)
        return prepared


class Prepared:
    """Calling this enqueues a kernel's launches. That changes nothing, so threads may share it."""

    __slots__ = ("device", "launches", "storage")

    def __init__(self, device: Device) -> None:
        self.device = device
        self.launches: list[tuple[Any, ...]] = []
        self.storage: list[Any] = []

    def __call__(self) -> None:
        cu = cuda()
        if int(cu.cuCtxGetCurrent()[1] or 0) != self.device.context:
            with self.device.current():
                return self()
        for launch in self.launches:
            if status := cu.cuLaunchKernelEx(*launch)[0]:
                raise driver.failure("cuLaunchKernelEx", status)
        return None
