"""The small device functions that a kernel calls, gathered as they are used."""

import textwrap
from collections.abc import Sequence

from tileproof.constraints.ctext import FUNCTIONS, CText
from tileproof.planner.ir.printer.lines import WIDTH

INLINE = "__device__ __forceinline__"


class Helpers:
    """Definitions in the order of first use. `sm` is the architecture's number, such as 90."""

    def __init__(self, sm: int) -> None:
        self.sm = sm
        self.names: set[str] = set()
        self.definitions: dict[str, None] = {}

    def define(self, name: str, about: str, text: str) -> str:
        self.names.add(name)
        self.definitions["\n".join([*(f"// {line}" for line in textwrap.wrap(about, WIDTH - 3)), text])] = (
            None
        )
        return name

    def function(
        self, name: str, about: str, parameters: str, *body: str, returns: str = "void", template: str = ""
    ) -> str:
        """Defines a function, or an overload of one, and returns its name."""
        head = f"template <{template}>\n" if template else ""
        lines = textwrap.indent("\n".join(body), "  ")
        return self.define(name, about, f"{head}{INLINE} {returns} {name}({parameters}) {{\n{lines}\n}}")

    def divisions(self, text: CText) -> None:
        """Defines those that `text` has called."""
        for name in text.called:
            about = "Unsigned division is cheaper, and no dividend here is negative."
            self.define(name, about, f"{INLINE} {FUNCTIONS[name]}")

    def instruction(self, name: str, about: str, ptx: str, parameters: str = "", *inputs: str) -> str:
        """A function that is one statement of PTX with no result."""
        return self.function(name, about, parameters, asm(ptx, inputs=inputs))


def asm(
    ptx: str | Sequence[str], outputs: Sequence[str] = (), inputs: Sequence[str] = (), pure: bool = False
) -> str:
    """An asm statement. Unless it is `pure`, it keeps its place among the other memory accesses."""
    opening = "asm(" if pure else "asm volatile("
    lines = [ptx] if isinstance(ptx, str) else list(ptx)
    sections = [", ".join(outputs), ", ".join(inputs), *(() if pure else ('"memory"',))]
    short = f'{opening}"{lines[0]}"' + "".join(f" : {part}".rstrip() for part in sections) + ");"
    if len(lines) == 1 and len(short) <= WIDTH - 2:
        return short.replace(": : :", ":::").replace(": :", "::")
    parts = []
    for number, line in enumerate(lines):
        pieces = textwrap.wrap(line, WIDTH - 12, drop_whitespace=False, break_long_words=False)
        pieces[-1] += "\\n" if number < len(lines) - 1 else ""
        parts += [f'"{piece}"' for piece in pieces]
    for section in sections:
        parts += textwrap.wrap(section, WIDTH - 8, initial_indent=": ", subsequent_indent="  ") or [":"]
    return opening + "\n" + textwrap.indent("\n".join(parts), "    ") + ");"


def operands(first: int, count: int) -> str:
    """A PTX vector of asm operands: {%4, %5}."""
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def words(array: str, c_type: str, count: int, access: str = "") -> list[str]:
    """Asm operands for `count` words of an array; `access` is "", "=" or "+"."""
    letter = "f" if c_type == "float" else "r"
    return [f'"{access}{letter}"({array}[{i}])' for i in range(count)]
