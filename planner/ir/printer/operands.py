"""The text of one program's indices, addresses and register fragments."""

from tileproof.constraints.ctext import ATOM, PRODUCT, SUM, Code, CText, is_wide
from tileproof.constraints.expr import Expr, integer, lift, maximum, rebuild, total
from tileproof.planner.ir.memory import (
    MBARRIER_BYTES,
    Address,
    Fragment,
    MatrixDescriptor,
    Registers,
    Tensor,
)
from tileproof.planner.ir.printer import ptx_math
from tileproof.planner.ir.printer.helpers import Helpers
from tileproof.planner.ir.printer.names import Names
from tileproof.planner.ir.program import THREAD_AXES, WARP, Program, all_statements
from tileproof.targets.dtypes import bits, itemsize

# The dot keeps these apart from any name that a program can have.
WARP_INDEX, LANE_INDEX = "warp.id", "lane.id"


def word_type(dtype: str) -> str:
    """The C type of a value, and of the words of a register array."""
    return {"f32": "float", "i32": "int", "bool": "bool"}.get(dtype, "unsigned")


def _divide_exactly(expr: Expr, divisor: int) -> Expr:
    """`expr // divisor`, term by term where each divides, so that constant terms stay constants."""
    if expr.op in ("add", "sub") and all(arg.factor % divisor == 0 for arg in expr.args):
        return rebuild(expr, [_divide_exactly(arg, divisor) for arg in expr.args])
    if expr.op == "mul" and expr.args[1].is_const and expr.args[1].lo % divisor == 0:
        return expr.args[0] * (expr.args[1].lo // divisor)
    return (expr if expr.lo >= 0 else maximum(expr, 0)) // divisor


def _row_axis(address: Address) -> int | None:
    """An axis whose term is one instruction if counted in bytes: 32 bits times a stride that the call gives."""
    size = itemsize(address.buffer.dtype)
    for axis, (at, step) in enumerate(zip(address.coords, address.buffer.strides, strict=True)):
        given = step.op == "var" and step.lo == 0 and not is_wide(0, step.hi * size)
        if given and not at.is_const and max(-at.lo, at.hi) * step.hi * size < 2**63:
            return axis
    return None


class Operands:
    def __init__(self, program: Program, helpers: Helpers, names: Names) -> None:
        self.helpers, self.names = helpers, names
        self.used: set[str] = set()
        """The variables that the text so far refers to."""
        self.wide: dict[str, bool] = {}
        """How each variable in scope was declared, where its bounds do not say."""
        self.definitions: dict[Expr, Expr] = {}
        self._pinned = {array for item in all_statements(program.body) for array in item.effects.pins}
        self._text = CText(self._variable)
        self._tidy: dict[Expr, Expr] = {}
        x, y, z = (
            integer(axis, 0, extent - 1) if extent > 1 else lift(0)
            for axis, extent in zip(THREAD_AXES, program.block, strict=True)
        )
        self.thread = x + y * program.block[0] + z * (program.block[0] * program.block[1])
        self.warps = -(-program.threads // WARP)
        self._whole_warps = program.threads % WARP == 0
        self.warp, self.lane = self.thread // WARP, self.thread % WARP
        if self._whole_warps and self.warps > 1:
            self.warp, self.lane = integer(WARP_INDEX, 0, self.warps - 1), integer(LANE_INDEX, 0, WARP - 1)

    def _variable(self, var: Expr) -> Code:
        self.used.add(var.name)
        return Code(self.names("integer", var.name), ATOM, self.wide.get(var.name, is_wide(var.lo, var.hi)))

    def _tidied(self, expr: Expr) -> Expr:
        """`expr` in terms of the warp and lane indices where it can be, and without repeated remainders.

        The compiler knows the warp index to be uniform, so what follows from it alone stays scalar.
        """
        if not expr.args:
            return expr
        if expr not in self._tidy:
            args = [self._tidied(arg) for arg in expr.args]
            same = all(new is old for new, old in zip(args, expr.args, strict=True))
            result = expr if same else rebuild(expr, args)
            if expr.op in ("div", "mod") and expr.args[1].is_const:
                simpler = self._simpler(expr.op, expr.args[0], expr.args[1].lo)
                result = result if simpler is None else simpler
            self._tidy[expr] = result
        return self._tidy[expr]

    def _simpler(self, op: str, dividend: Expr, divisor: int) -> Expr | None:
        period = None
        if op == "div":  # `t // 32` is the warp too where t only names the thread's index
            dividend = self.definitions.get(dividend, dividend)
        if dividend.op == "mod" and dividend.args[1].is_const:
            dividend, period = dividend.args[0], dividend.args[1].lo
        if op == "mod" and period is not None:
            return self._tidied(dividend % divisor) if period % divisor == 0 else None
        if dividend is not self.thread or not self._whole_warps:
            return None
        if op == "mod":
            return self.lane % divisor if WARP % divisor == 0 else None
        if divisor % WARP or (period or 0) % WARP:
            return None
        return (self.warp if period is None else self.warp % (period // WARP)) // (divisor // WARP)

    def define(self, var: Expr, value: Expr | None) -> None:
        """Notes that `var` is bound anew, to `value` if it is a Let."""
        self._tidy.clear()
        self.wide.pop(var.name, None)
        self.definitions.pop(var, None)
        if value is not None:
            self.definitions[var] = value

    def code(self, expr: Expr, narrow: bool = False) -> Code:
        code = (self._text.narrow if narrow else self._text)(self._tidied(expr))
        self.helpers.divisions(self._text)
        return code

    def __call__(self, expr: Expr) -> str:
        return self.code(expr).text

    def _plus(self, base: str, offset: Expr, narrow: bool, level: int = SUM) -> str:
        return base if offset is lift(0) else f"{base} + {self.code(offset, narrow).within(level)}"

    def address(self, address: Address) -> str:
        """A pointer into a tensor, or a 32-bit shared address."""
        buffer = address.buffer
        base, size = self.names("buffer", buffer.name), itemsize(buffer.dtype)
        if not isinstance(buffer, Tensor):
            return self._plus(base, total(address.terms(size)), True)
        elements, row = address.terms(), _row_axis(address) if buffer.index_bits == 64 else None
        if row is None:
            return self._plus(base, address.offset, buffer.index_bits == 32, PRODUCT)
        del elements[row]
        start = f"(char*)({self._plus(base, total(elements), False, PRODUCT)})"
        return self._plus(start, address.terms(size)[row], False, PRODUCT)

    def barrier(self, name: str, index: Expr) -> str:
        return self._plus(self.names("barriers", name), index * MBARRIER_BYTES, True)

    def descriptor(self, operand: MatrixDescriptor) -> str:
        buffer = operand.start.buffer
        nbytes = total(operand.start.terms(itemsize(buffer.dtype)))
        chunks = self.code(_divide_exactly(nbytes, 16), narrow=True).text
        figures = f"{operand.leading_bytes}, {operand.stride_bytes}, {operand.swizzle}"
        base = self.names("buffer", buffer.name)
        return f"{ptx_math.descriptor(self.helpers)}<{figures}>({base}, {chunks})"

    def _is_scalar(self, registers: Registers) -> bool:
        return registers.count == 1 and bits(registers.dtype) == 32 and registers not in self._pinned

    def declaration(self, registers: Registers) -> str:
        declared = f"{word_type(registers.dtype)} {self.names('registers', registers.name)}"
        declared += "" if self._is_scalar(registers) else f"[{registers.words}]"
        if bits(registers.dtype) == 32:
            return f"{declared};"
        # Setting one field reads the whole word, so packed words start defined.
        return f"{declared} = {{}};  // {registers.count} x {registers.dtype}"

    def array(self, registers: Registers) -> str:
        """A pointer to the first word."""
        return "&" * self._is_scalar(registers) + self.names("registers", registers.name)

    def word(self, registers: Registers, index: Expr) -> str:
        name = self.names("registers", registers.name)
        return name if self._is_scalar(registers) else f"{name}[{self(index)}]"

    def fragment(self, fragment: Fragment) -> str:
        """A pointer to the fragment's first word. It is constant after unrolling, so no memory is involved."""
        per_word = 32 // bits(fragment.registers.dtype)
        first = _divide_exactly(fragment.start, per_word) if per_word > 1 else fragment.start
        registers = fragment.registers
        return self.array(registers) if first is lift(0) else f"&{self.word(registers, first)}"

    def field(self, fragment: Fragment) -> tuple[int, str]:
        """A fragment smaller than a word, as the width and the arguments of get_field and set_field."""
        index = _divide_exactly(fragment.start, fragment.count) if fragment.count > 1 else fragment.start
        return fragment.nbytes * 8, f"{self.array(fragment.registers)}, {self(index)}"

    @staticmethod
    def words(fragment: Fragment) -> ptx_math.Words:
        return word_type(fragment.registers.dtype), fragment.nbytes // 4
