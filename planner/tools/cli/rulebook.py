"""A model's fields and rules, written out: for one problem, or as the reference page for all of them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tileproof.constraints.errors import InputError, unknown_name
from tileproof.constraints.expr import Expr, Scalar, walk
from tileproof.constraints.formulation import Formulation
from tileproof.constraints.rule import Rule
from tileproof.constraints.text import to_text
from tileproof.planner.backends import get_model
from tileproof.planner.operations import Operation
from tileproof.planner.operations.arguments import make_operation
from tileproof.planner.search.question import Question
from tileproof.targets import get_target
from tileproof.targets.target import Target

_ANY = "1..65536"
ANY_SIZE: dict[str, dict[str, Any]] = {
    "matmul": {"m": _ANY, "n": _ANY, "k": _ANY, "dtype": "bf16"},
    "scaled_matmul": {"m": _ANY, "n": _ANY, "k": "128..65536/128", "dtype": "mxfp4"},
    "attention": {"batch": "1..64", "heads": 32, "seq": _ANY, "head_dim": 128, "dtype": "f16"},
    "grouped_matmul": {"groups": 8, "m": _ANY, "n": _ANY, "k": _ANY, "dtype": "bf16"},
    "conv2d": {"batch": "1..64", "height": 56, "width": 56, "in_channels": 64, "out_channels": 64,
               "kernel_size": 3, "padding": 1, "dtype": "bf16"},
    "compute": {"dtype": "bf16"},
}  # fmt: skip
_WIDTH = 110
_LONGEST_FORMULA = 300
_LISTED_VALUES = 6


@dataclass(frozen=True)
class Listing:
    subject: str
    model: Formulation
    only: tuple[str, ...]

    @staticmethod
    def of(op: Operation, targets: Sequence[Target], lowering: str | None, only: Sequence[str]) -> Listing:
        question = Question.of(op, targets, lowering)
        known = {rule.id for rule in _all_rules(question.model)}
        for name in set(only) - known:
            raise unknown_name("rule", name, known)
        return Listing(question.subject, question.model, tuple(only))

    def to_dict(self) -> dict[str, Any]:
        model = self.model
        rules = [rule for rule in _all_rules(model) if not self.only or rule.id in self.only]
        quantities = {name: expr for name, expr in model.names.items() if expr.args}
        short = _abbreviations({expr: name for name, expr in quantities.items()}, model)
        return {
            "subject": self.subject,
            "fields": [
                {"name": name, "values": _values(item.var.domain), "meaning": item.meaning}
                for name, item in model.fields.items()
            ],
            "quantities": sorted(model.names.keys() - model.fields.keys()),
            "rules": [
                {
                    "id": rule.id,
                    "kind": rule.kind,
                    "sentence": rule.sentence,
                    "formula": _formula(rule, short),
                }
                for rule in rules
            ],
        }

    def __str__(self) -> str:
        listed = self.to_dict()
        lines = [self.subject]
        if not self.only:
            lines += ["", "Fields:"]
            lines += [_wrapped(f"{f['name']} ({f['values']}): {f['meaning']}", 2) for f in listed["fields"]]
            lines += [
                "",
                "Conditions may also name:",
                _wrapped(", ".join(listed["quantities"]), 2),
                "",
                "Rules:",
            ]
        for rule in listed["rules"]:
            formula = rule["formula"]
            if len(formula) > _LONGEST_FORMULA and not self.only:
                formula = f"{formula[:_WIDTH].rpartition(' ')[0]} ... (all of it: --rule {rule['id']})"
            lines += [_wrapped(f"{rule['id']} ({rule['kind']}): {rule['sentence']}", 2), _wrapped(formula, 8)]
        return "\n".join(lines)


def _all_rules(model: Formulation) -> tuple[Rule, ...]:
    return (*model.rules, *model.guarantees, *model.pruning)


def _wrapped(text: str, indent: int) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=" " * indent, subsequent_indent=" " * (indent + 2))


def _values(domain: Sequence[Scalar]) -> str:
    if isinstance(domain, range) and len(domain) > 2:
        return f"{domain[0]}..{domain[-1]}" + (f"/{domain.step}" if domain.step > 1 else "")
    more = f" and {len(domain) - _LISTED_VALUES} more" if len(domain) > _LISTED_VALUES else ""
    return " | ".join(map(str, domain[:_LISTED_VALUES])) + more


def _formula(rule: Rule, short: Mapping[Expr, str]) -> str:
    holds = rule.holds
    if holds.is_const:
        return f"{'always' if holds.payload else 'never'} holds for this problem"
    return short[holds][1:-1] if short.get(holds, "").startswith("(") else to_text(holds, short)


def _abbreviations(named: Mapping[Expr, str], model: Formulation) -> dict[Expr, str]:
    """Beside the model's own names, the idioms that expressions are expanded from."""
    short = dict(named)
    for node in walk(*(rule.holds for rule in _all_rules(model))):  # arguments come before what uses them
        if node not in short and (idiom := _idiom(node, short)):
            short[node] = idiom
    return short


def _idiom(node: Expr, short: Mapping[Expr, str]) -> str | None:
    args = node.args
    if node.op == "table" and len(node.payload) > _LISTED_VALUES:
        return f"table[{to_text(args[0], short)}]"
    if node.op == "div" and args[0].op == "add" and args[0].args[1] is args[1] - 1:
        return f"ceil_div({to_text(args[0].args[0], short)}, {to_text(args[1], short)})"
    if node.op == "or" and all(arg.op == "eq" and arg.args[0] is args[0].args[0] for arg in args):
        options = ", ".join(to_text(arg.args[1], short) for arg in args)
        return f"({to_text(args[0].args[0], short)} in ({options}))"
    return None


_LETTERS = {"cuda": "C", "iree": "I", "triton": "T", "hardware": "H"}
# A model leaves out the rules that cannot apply to its problem, so the page gathers them from several.
_PLANE = {"m": _ANY, "n": 4096, "k": 4096}
_VARIANTS: dict[str, tuple[tuple[str, dict[str, Any]], ...]] = {
    "Matmul": (
        ("matmul", {}),
        ("matmul", {"dtype": "f32"}),
        ("matmul", {"dtype": "e4m3", "batch": 2, "bias": True}),
    ),
    "Scaled": (("scaled_matmul", {}),),
    "Formula": (
        ("compute", {"formula": "out[m,n] = sum(a[m,k] * b[n,k])", **_PLANE}),
        ("compute", {"formula": "out[m,n] = sum(a[m,k] * b[n,k])", **_PLANE, "dtype": "f32"}),
        (
            "compute",
            {
                "formula": "out[m,n] = sum(a[m,k] * b[n,k] * s[n,k//32])",
                **_PLANE,
                "dtypes": "b=e2m1 s=e8m0",
            },
        ),
        (
            "compute",
            {
                "formula": "out[m,p,q] = sum(a[m,2*k] * b[p+q,k])",
                "sizes": "m=64 k=64 p=64 q=64",
            },
        ),
        ("conv2d", {}),
        ("grouped_matmul", {"dtype": "e4m3", "scales": "block"}),
    ),
    "Attention": (("attention", {}), ("attention", {"causal": True})),
}
_INTRODUCTION = """\
# Fields and rules

This page is generated by `tileproof rules --markdown --output docs/rules.md`. To see each field's values and each
rule's formula for one problem, run a command such as `tileproof rules matmul --target l40s`.

The last four columns of each table are operations. "Formula" stands for `Compute`, `Conv2d` and `GroupedMatmul`.
The letters in them are the lowerings that have the field or the rule: **C** `cuda`, **I** `iree`, **T** `triton`
and **H** `hardware` (on NVIDIA, on AMD or on both). A formula with
[several sums](formulas.md#how-operands-are-loaded) repeats the fields and rules of `a` and `b` as `a2`, `b2` and so on.

| Term | Meaning |
|---|---|
| Step | One iteration of the main loop, over `tile_k` elements of K or `tile_kv` keys |
| Producer, consumer | A warp that only loads, and a warp that computes |
| Ring | The `stages` shared buffers that producers fill and consumers read in rotation, guarded by mbarriers |
| Panel | A strip of a shared tile's columns that is one swizzle wide, such as 128 bytes |
| Staging | Passing results through shared memory on their way out. A *direct* store goes straight from registers |
| Repacking | Copying an operand into an aligned workspace, in a separate launch before the main one |
| Phase | One of a matmul's four parts: `load_a`, `load_b`, `compute` and `store` |
| Binding | The loop that a thread axis indexes in one phase. `guard` lets only the axis's first thread write |
| QK, PV | Attention's first product, which gives the scores, and its second, which multiplies the probabilities by V |
"""
_KINDS = {
    "hardware": ("Hardware rules", "These hold for any kernel on the GPU."),
    "lowering": ("Lowering rules", "These are limits of one code generator. Another kernel may break them."),
    "preference": (
        "Preferences",
        "`plan` [keeps these](explanations.md#what-optimal-means) if it can. `check` only warns.",
    ),
    "pruning": (
        "Pruning rules",
        "These decide ties: `plan` breaks one only for a faster schedule. `check` ignores them.",
    ),
}


def reference_page() -> str:
    fields: dict[tuple[str, ...], dict[str, set[str]]] = {}
    rules: dict[str, dict[tuple[str, ...], dict[str, set[str]]]] = {kind: {} for kind in _KINDS}
    for column, lowering, model in _models():
        for name, item in model.fields.items():
            fields.setdefault((name, item.meaning), {}).setdefault(column, set()).add(lowering)
        for rule in _all_rules(model):
            rules[rule.kind].setdefault((rule.id, rule.sentence), {}).setdefault(column, set()).add(lowering)
    sections = [_INTRODUCTION.rstrip(), "## Fields", _table(["Field", "Meaning"], fields)]
    for kind, (title, meaning) in _KINDS.items():
        sections += [f"## {title}", meaning, _table(["Rule", "Statement"], rules[kind])]
    return "\n\n".join(sections) + "\n"


def _models() -> Iterator[tuple[str, str, Formulation]]:
    for column, variants in _VARIANTS.items():
        for kind, changes in variants:
            op = make_operation(kind, {**ANY_SIZE[kind], **changes})
            for target in map(get_target, ("h100", "mi355x")):
                for lowering in ("cuda" if target.vendor == "nvidia" else "iree", "triton", "hardware"):
                    try:
                        yield column, lowering, get_model(op, target, lowering)
                    except InputError:  # not every lowering has every operation and type
                        continue


def _table(header: Sequence[str], entries: Mapping[tuple[str, ...], Mapping[str, set[str]]]) -> str:
    """Entries that differ in nothing but their name share a row."""
    grouped: dict[tuple[str, ...], list[str]] = {}
    for (name, *words), users in sorted(entries.items(), key=lambda entry: entry[0]):
        marks = (
            "".join(mark for n, mark in _LETTERS.items() if n in users.get(kind, ())) for kind in _VARIANTS
        )
        grouped.setdefault((*words, *marks), []).append(f"`{name}`")
    rows = [[*header, *_VARIANTS], ["---"] * (len(header) + len(_VARIANTS))]
    rows += [[", ".join(names), *cells] for cells, names in grouped.items()]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
