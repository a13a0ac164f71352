"""PTX that computes: matrix instructions, conversions and approximations.

A value of a type narrower than 32 bits, or of tf32, is held as its bits, low in an `unsigned`.
"""

from tileproof.planner.ir.printer.helpers import Helpers, asm, operands, words
from tileproof.targets.dtypes import bits
from tileproof.targets.instruction import Instruction

Words = tuple[str, int]
"""The C type of a fragment's array, and how many words the fragment takes."""

_PTX_TYPES = {"i8": "s8", "i32": "s32"}


def _types(*dtypes: str) -> str:
    return ".".join(_PTX_TYPES.get(dtype, dtype) for dtype in dtypes)


def _as_bits(array: str, fragment: Words) -> list[str]:
    c_type, count = fragment
    if c_type == "float":
        return [f'"r"(__float_as_uint({array}[{i}]))' for i in range(count)]
    return words(array, c_type, count)


def mma(helpers: Helpers, instruction: Instruction, d: Words, a: Words, b: Words) -> str:
    shape, dtype, acc = (
        f"m{instruction.m}n{instruction.n}k{instruction.k}",
        instruction.dtype,
        instruction.acc_dtype,
    )
    sums = operands(0, d[1])
    ptx = f"mma.sync.aligned.{shape}.row.col.{_types(acc, dtype, dtype, acc)}"
    ptx += f" {sums}, {operands(d[1], a[1])}, {operands(d[1] + a[1], b[1])}, {sums};"
    return helpers.function(
        f"mma_{shape}_{dtype}",
        f"d += a * b across the warp, accumulating in {acc}.",
        f"{d[0]}* d, const {a[0]}* a, const {b[0]}* b",
        asm(ptx, words("d", *d, "+"), _as_bits("a", a) + _as_bits("b", b)),
    )


def wgmma(
    helpers: Helpers, instruction: Instruction, d: Words, a: Words | None, k_major: tuple[bool, ...]
) -> str:
    """`a` is None for an operand in shared memory. `k_major` has an entry for each such operand."""
    shape, dtype, acc = (
        f"m{instruction.m}n{instruction.n}k{instruction.k}",
        instruction.dtype,
        instruction.acc_dtype,
    )
    inputs = ['"l"(a)'] if a is None else _as_bits("a", a)
    b_at = d[1] + len(inputs)
    tail = "" if dtype == "i8" else ", 1, 1"
    if bits(dtype) == 16:
        tail += "".join(f", {int(not major)}" for major in k_major)
    ptx = [
        f"{{ .reg .pred p; setp.ne.b32 p, %{b_at + 1}, 0;",
        f"  wgmma.mma_async.sync.aligned.{shape}.{_types(acc, dtype, dtype)}",
        f"  {operands(0, d[1])},",
        f"  {f'%{d[1]}' if a is None else operands(d[1], a[1])}, %{b_at}, p{tail}; }}",
    ]
    flipped = [name for name, major in zip("ab"[-len(k_major) :], k_major, strict=True) if not major]
    about = f"Starts d = a * b + (accumulate ? d : 0) across the warpgroup, in {acc}."
    about += "".join(f" Operand {name} has {'M' if name == 'a' else 'N'} contiguous." for name in flipped)
    first = "unsigned long long a" if a is None else f"const {a[0]}* a"
    return helpers.function(
        f"wgmma_{shape}_{dtype}" + "".join(f"_t{name}" for name in flipped),
        about,
        f"{d[0]}* d, {first}, unsigned long long b, bool accumulate",
        asm(ptx, words("d", *d, "+"), [*inputs, '"l"(b)', '"r"((int)accumulate)']),
    )


def part_results(helpers: Helpers) -> str:
    return helpers.instruction(
        "part_results",
        "A branch that no kernel with shared memory takes. Without it ptxas can confuse two results of wgmma.",
        "{ .reg .pred p; .reg .b32 n; mov.u32 n, %dynamic_smem_size; setp.eq.u32 p, n, 0; @p exit; }",
    )


def descriptor(helpers: Helpers) -> str:
    return helpers.function(
        "descriptor",
        "A wgmma operand that starts `chunks` x 16 bytes into a shared buffer. The other figures are bytes. "
        "Only the low word varies, so moving on costs one 32-bit add.",
        "unsigned buffer, int chunks",
        "constexpr unsigned mode = Swizzle == 128 ? 1 : Swizzle == 64 ? 2 : Swizzle == 32 ? 3 : 0;",
        "const unsigned low = ((buffer & 0x3FFFF) >> 4) + ((Leading >> 4 & 0x3FFF) << 16) + chunks;",
        "const unsigned high = (Stride >> 4 & 0x3FFF) | mode << 30;",
        "unsigned long long both;",
        asm("mov.b64 %0, {%1, %2};", ['"=l"(both)'], ['"r"(low)', '"r"(high)'], pure=True),
        "return both;",
        returns="unsigned long long",
        template="unsigned Leading, unsigned Stride, unsigned Swizzle",
    )


def pin(helpers: Helpers, c_type: str) -> str:
    letter = "f" if c_type == "float" else "r"
    return helpers.function(
        "pin",
        "Emits nothing, but keeps the compiler from moving accesses to these registers across it.",
        f"{c_type} (&registers)[N]",
        "#pragma unroll",
        "for (int i = 0; i < N; ++i) " + asm("", [f'"+{letter}"(registers[i])']),
        template="int N",
    )


# function: (the opcode, what it gives)
_INSTRUCTIONS = {
    "exp2": ("ex2.approx.ftz", "2 to the x, to about 2 ulp. Subnormals are flushed."),
    "log2": ("lg2.approx.ftz", "log2(x), to about 2^-22. Subnormals are flushed."),
    "rcp": ("rcp.approx.ftz", "1 / x, to about 2 ulp. Subnormals are flushed."),
    "rsqrt": ("rsqrt.approx.ftz", "1 / sqrt(x), to about 2 ulp. Subnormals are flushed."),
    "fma_f16x2": ("fma.rn.f16x2", "x * y + z on two f16 values at once."),
    "fma_bf16x2": ("fma.rn.bf16x2", "x * y + z on two bf16 values at once."),
    "max_nan": ("max.NaN", "The greater, or NaN if either is."),
    "min_nan": ("min.NaN", "The lesser, or NaN if either is."),
    "div": ("div", "x / y towards zero. Unlike C's, it has some value for every y."),
    "rem": ("rem", "The remainder of x / y. Unlike C's, it has some value for every y."),
    "shl": ("shl", "x << y, which is 0 past 31."),
    "shr": ("shr", "x >> y, which leaves only the sign past 31."),
    "abs": ("abs", "|x|, which wraps."),
}


def instruction(helpers: Helpers, function: str, dtype: str, c_type: str, count: int) -> str:
    """A function of `count` arguments that is one instruction."""
    opcode, about = _INSTRUCTIONS[function]
    kind, letter = "b32" if opcode == "shl" else _types(dtype), "f" if dtype == "f32" else "r"
    typed = opcode if opcode.endswith("x2") else f"{opcode}.{kind}"
    ptx = f"{typed} %0, {', '.join(f'%{n}' for n in range(count))};"
    body = asm(
        ptx, [f'"+{letter}"(x)'], [f'"{letter}"({each})' for each in "yz"[: count - 1]], pure=True
    ).replace(" :);", ");")
    if opcode.endswith("NaN") and helpers.sm < 80:
        body = f"x = x != x || y != y ? x + y : f{function[:3]}f(x, y);"
    name = f"fast_{function}" if "approx" in opcode else f"{function}_{dtype}"
    parameters = ", ".join(f"{c_type} {each}" for each in "xyz"[:count])
    return helpers.function(name, about, parameters, body, "return x;", returns=c_type)


def wrapping(helpers: Helpers, function: str, symbol: str) -> str:
    about, body = (
        f"x {symbol} y modulo 2^32, which C leaves undefined for int.",
        f"return (unsigned)x {symbol} y;",
    )
    return helpers.function(f"{function}_i32", about, "int x, int y", body, returns="int")


def get_field(helpers: Helpers) -> str:
    return helpers.function(
        "get_field",
        "Element i of an array of packed `Bits`-bit values.",
        "const Word* words, unsigned i",
        "unsigned word;",
        "memcpy(&word, &words[i / (32 / Bits)], 4);",
        "return word >> i % (32 / Bits) * Bits & (1u << Bits) - 1;",
        returns="unsigned",
        template="int Bits, typename Word",
    )


def set_field(helpers: Helpers) -> str:
    return helpers.function(
        "set_field",
        "Sets element i of an array of packed `Bits`-bit values.",
        "Word* words, unsigned i, unsigned value",
        "const unsigned shift = i % (32 / Bits) * Bits;",
        "unsigned word;",
        "memcpy(&word, &words[i / (32 / Bits)], 4);",
        "word = (word & ~(((1u << Bits) - 1) << shift)) | value << shift;",
        "memcpy(&words[i / (32 / Bits)], &word, 4);",
        template="int Bits, typename Word",
    )


def _convert(ptx: str | list[str], operand: str) -> tuple[str, ...]:
    return (
        "float value;",
        asm(ptx, ['"=f"(value)'], [f'"h"((unsigned short){operand})'], pure=True),
        "return value;",
    )


# Small floats are shifted into f32's fields; a power of two then corrects the bias, of subnormals too.
_TO_F32 = {
    "f16": _convert("cvt.f32.f16 %0, %1;", "bits"),
    "bf16": ("return __uint_as_float(bits << 16);",),
    "e5m2": _convert("cvt.f32.f16 %0, %1;", "(bits << 8)"),
    "e4m3": (
        "if ((bits & 0x7F) == 0x7F) return __uint_as_float(0x7FC00000);",
        "return __uint_as_float((bits & 0x80) << 24 | (bits & 0x7F) << 20) * 0x1p120f;",
    ),
    "e2m1": ("return __uint_as_float((bits & 8) << 28 | (bits & 7) << 22) * 0x1p126f;",),
    "e8m0": ("return __uint_as_float(bits == 0 ? 0x00400000 : bits == 255 ? 0x7FC00000 : bits << 23);",),
    # An integer in the low bits of 2^23 is exact, and that is several times quicker than cvt.
    **{
        name: (f"return __uint_as_float(bits ^ {0x4B000000 + half:#x}) - {2**23 + half}.0f;",)
        for name, half in (("u4", 0), ("i4", 8), ("u8", 0), ("i8", 128))
    },
}
_E4M3_IN_HARDWARE = _convert(
    [
        "{ .reg .b32 pair; .reg .b16 low, high;",
        "  cvt.rn.f16x2.e4m3x2 pair, %1; mov.b32 {low, high}, pair; cvt.f32.f16 %0, low; }",
    ],
    "bits",
)


def to_f32(helpers: Helpers, dtype: str) -> str:
    dtype = {"mxfp4": "e2m1", "mxfp8": "e4m3"}.get(dtype, dtype)
    body = _E4M3_IN_HARDWARE if dtype == "e4m3" and helpers.sm >= 89 else _TO_F32[dtype]
    return helpers.function(f"from_{dtype}", "Exact.", "unsigned bits", *body, returns="float")


def pack(helpers: Helpers, dtype: str) -> str:
    """The function that converts as many floats as fill a word."""
    ptx: str | list[str]
    if dtype == "tf32":
        about, ptx = "Rounds to nearest, ties away from zero.", "cvt.rna.tf32.f32 %0, %1;"
    elif dtype == "f16" and helpers.sm < 80:
        about = "Rounds a pair to nearest even; x0 goes low."
        ptx = ["{ .reg .b16 low, high;", "  cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2;"]
        ptx.append("  mov.b32 %0, {low, high}; }")
    elif dtype in ("f16", "bf16"):
        about, ptx = "Rounds a pair to nearest even; x0 goes low.", f"cvt.rn.{dtype}x2.f32 %0, %2, %1;"
    else:
        about, cvt = (
            "Rounds four to nearest even, saturating; x0 goes low.",
            f"cvt.rn.satfinite.{dtype}x2.f32",
        )
        ptx = ["{ .reg .b16 low, high;", f"  {cvt} low, %2, %1;", f"  {cvt} high, %4, %3;"]
        ptx.append("  mov.b32 %0, {low, high}; }")
    names = [f"x{i}" for i in range(32 // bits(dtype))]
    body = asm(ptx, ['"=r"(word)'], [f'"f"({name})' for name in names], pure=True)
    parameters = ", ".join(f"float {name}" for name in names)
    return helpers.function(
        f"pack_{dtype}", about, parameters, "unsigned word;", body, "return word;", returns="unsigned"
    )
