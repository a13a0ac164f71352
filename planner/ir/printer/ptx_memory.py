"""PTX that moves data. Shared memory is reached by 32-bit addresses, global memory by pointers."""

from tileproof.planner.ir.printer.helpers import Helpers, asm, operands, words


def _address(space: str, const: str = "const ") -> tuple[str, str]:
    """The parameter and the asm operand for an address in this state space."""
    if space == "shared":
        return "unsigned address", '"r"(address)'
    return f"{const}void* address", '"l"(address)'


def _access(nbytes: int) -> tuple[str, int]:
    """The PTX type of an access, and how many registers it takes."""
    return {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[nbytes], max(nbytes // 4, 1)


def load(helpers: Helpers, space: str, nbytes: int, c_type: str, guarded: bool) -> str:
    """`space` is shared, global or global.nc. A load of under four bytes returns its bits."""
    kind, count = _access(nbytes)
    parameter, address = _address(space)
    name = f"load_{space.replace('global.nc', 'readonly')}_{nbytes}B"
    about = f"Loads {nbytes} aligned bytes" + (", or gives zeros where `guard` fails." if guarded else ".")
    outputs = ['"=r"(bits)'] if nbytes < 4 else words("to", c_type, count, "=")
    ptx, inputs = [f"ld.{space}.{kind} {operands(0, count)}, [%{count}];"], [address]
    if guarded:
        zeros = " ".join(f"mov.b32 %{i}, 0;" for i in range(count))
        ptx = [f"{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0;", f"  {zeros}", f"  @p {ptx[0]} }}"]
        parameter, inputs = f"{parameter}, bool guard", [address, '"r"((int)guard)']
    body = asm(ptx, outputs, inputs)
    if nbytes < 4:
        return helpers.function(
            name, about, parameter, "unsigned bits;", body, "return bits;", returns="unsigned"
        )
    return helpers.function(name, about, f"{c_type}* to, {parameter}", body)


def store(helpers: Helpers, space: str, nbytes: int, c_type: str) -> str:
    kind, count = _access(nbytes)
    parameter, address = _address(space, const="")
    source, inputs = f"const {c_type}* from", words("from", c_type, count)
    if nbytes < 4:
        source, inputs = "unsigned bits", ['"r"(bits)']
    return helpers.instruction(
        f"store_{space}_{nbytes}B",
        f"Stores {nbytes} aligned bytes.",
        f"st.{space}.{kind} [%0], {operands(1, count)};",
        f"{parameter}, {source}",
        address,
        *inputs,
    )


def send(helpers: Helpers, nbytes: int, c_type: str) -> str:
    kind, count = _access(nbytes)
    ptx = [
        "{ .reg .b32 to, signal;",
        "  mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 signal, %1, %2;",
        f"  st.async.shared::cluster.mbarrier::complete_tx::bytes.{kind}",
        f"    [to], {operands(3, count)}, [signal]; }}",
    ]
    inputs = ['"r"(address)', '"r"(barrier)', '"r"(rank)', *words("from", c_type, count)]
    return helpers.function(
        f"send_{nbytes}B",
        f"Starts a store of {nbytes} bytes in block `rank` of the cluster, counted off its `barrier`.",
        f"unsigned address, unsigned barrier, int rank, const {c_type}* from",
        asm(ptx, inputs=inputs),
    )


def atomic(helpers: Helpers, space: str, operation: str, dtype: str, c_type: str) -> str:
    parameter, address = _address(space, const="")
    opcode = {"exchange": "exch", "compare_swap": "cas"}.get(operation, operation)
    kind = {"i32": "s32"}.get(dtype, dtype) if operation in ("add", "min", "max") else "b32"
    ptx = f"atom.{space}.{opcode}.{kind} %0, [%1], %0{', %2' * (opcode == 'cas')};"
    body = [asm(ptx, words("data", c_type, 1, "+"), [address, *['"r"(data[1])'] * (opcode == "cas")])]
    if dtype in ("f16", "bf16"):
        ptx = ptx.replace(".add.", ".add.noftz.")
        body = ["unsigned short half = *data;", asm(ptx, ['"+h"(half)'], [address]), "*data = half;"]
    about = "Updates one element with the operands in `data`, where it leaves the old value."
    return helpers.function(
        f"atomic_{operation}_{space}_{dtype}", about, f"{parameter}, {c_type}* data", *body
    )


def async_copy(helpers: Helpers, nbytes: int, partial: bool) -> str:
    # Only 16-byte copies may bypass L1.
    ptx = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global.L2::128B [%0], [%1], {nbytes}"
    name, about = f"cp_async_{nbytes}B", f"Starts a copy of {nbytes} bytes from global to shared memory."
    parameters, inputs = "unsigned to, const void* from", ('"r"(to)', '"l"(from)')
    if not partial:
        return helpers.instruction(name, about, f"{ptx};", parameters, *inputs)
    about += " Bytes past the first `valid` become zeros."
    return helpers.instruction(name, about, f"{ptx}, %2;", f"{parameters}, int valid", *inputs, '"r"(valid)')


def matrices(helpers: Helpers, opcode: str, count: int, transpose: bool, c_type: str) -> str:
    """`opcode` is ldmatrix or stmatrix."""
    name = f"{opcode}_x{count}{'_trans' if transpose else ''}"
    ptx = f"{opcode}.sync.aligned.m8n8.x{count}{'.trans' if transpose else ''}.shared.b16"
    about = f"The warp moves {count} 8x8 matrices of 16-bit values. Lane 8i + r addresses row r of matrix i."
    if opcode == "ldmatrix":
        body = asm(f"{ptx} {operands(0, count)}, [%{count}];", words("to", c_type, count, "="), ['"r"(row)'])
        return helpers.function(name, about, f"{c_type}* to, unsigned row", body)
    body = asm(f"{ptx} [%0], {operands(1, count)};", (), ['"r"(row)', *words("from", c_type, count)])
    return helpers.function(name, about, f"unsigned row, const {c_type}* from", body)


def tensor_map_type(helpers: Helpers) -> str:
    text = "struct alignas(64) TensorMap {\n  unsigned long long opaque[16];\n};"
    return helpers.define("TensorMap", "A CUtensorMap, made on the host by cuTensorMapEncodeTiled.", text)


def prefetch_tensor_map(helpers: Helpers) -> str:
    about = "Fetches a descriptor ahead of its first use."
    parameter = f"const {tensor_map_type(helpers)}& map"
    return helpers.instruction(
        "prefetch_tensor_map", about, "prefetch.tensormap [%0];", parameter, '"l"(&map)'
    )


def _coordinates(rank: int) -> tuple[str, list[str]]:
    return ", ".join(f"int {axis}" for axis in "xyzwv"[:rank]), [f'"r"({axis})' for axis in "xyzwv"[:rank]]


def tma_load(helpers: Helpers, rank: int, multicast: bool) -> str:
    coordinates, inputs = _coordinates(rank)
    name = f"tma_load_{rank}d"
    about = "Starts a copy of one box (x is the contiguous axis), and counts its bytes off `barrier`."
    parameters = f"unsigned to, const TensorMap& map, unsigned barrier, {coordinates}"
    # On sm_120 a cluster destination compiles to a library call, and that disables setmaxnreg.
    space = "cta" if helpers.sm >= 100 and not multicast else "cluster"
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global.mbarrier::complete_tx::bytes"
    arguments = f"[%0], [%1, {operands(3, rank)}], [%2]"
    if multicast:
        name, about = f"{name}_multicast", f"{about} Both go to every block in the mask `ranks`."
        parameters, inputs = f"{parameters}, unsigned short ranks", [*inputs, '"h"(ranks)']
        opcode, arguments = f"{opcode}.multicast::cluster", f"{arguments}, %{3 + rank}"
    ptx = f"{opcode} {arguments};"
    return helpers.instruction(name, about, ptx, parameters, '"r"(to)', '"l"(&map)', '"r"(barrier)', *inputs)


def tma_prefetch(helpers: Helpers, rank: int) -> str:
    coordinates, inputs = _coordinates(rank)
    return helpers.instruction(
        f"tma_prefetch_{rank}d",
        "Starts to bring one box into L2 (x is the contiguous axis).",
        f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global [%0, {operands(1, rank)}];",
        f"const TensorMap& map, {coordinates}",
        '"l"(&map)',
        *inputs,
    )


def tma_store(helpers: Helpers, rank: int) -> str:
    coordinates, inputs = _coordinates(rank)
    return helpers.instruction(
        f"tma_store_{rank}d",
        "Starts a copy of one box to global memory (x is the contiguous axis), clipped to the tensor.",
        f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [%0, {operands(2, rank)}], [%1];",
        f"const TensorMap& map, unsigned from, {coordinates}",
        '"l"(&map)',
        '"r"(from)',
        *inputs,
    )
