"""Runs the examples of the README and the manual, each page in a folder of its own.

```python blocks run top to bottom as one script. So do the `tileproof` lines of ```sh blocks, which must exit 0
unless they end in `# exits N`. A block marked `gpu` needs one, and a block marked `file=NAME` is saved first.
"""

import inspect
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from command_line import tileproof

import tileproof as tp
from tileproof.planner.tools.cli.commands import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if page.exists()]
IN_A_NEW_PROCESS = ("README.md", "extending.md")  # a reader's first run, and one that adds an operation


class Block(NamedTuple):
    language: str
    marks: list[str]
    line: int
    text: str


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(r"^( *)```(\w*)([^\n]*)\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL):
        body = re.sub(rf"(?m)^{found[1]}", "", found[4])
        yield Block(found[2], found[3].split(), text.count("\n", 0, found.start(4)), body)


def pages_with(*languages):
    """A page comes once without its GPU blocks, and once with them if it has any."""
    for page in PAGES:
        found = [block for block in blocks(page) if block.language in languages]
        if plain := [block for block in found if "gpu" not in block.marks]:
            yield pytest.param(page, plain, id=page.name)
        if plain != found:
            yield pytest.param(page, found, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


def prepare(page, folder):
    for name in ("benchmarks", "examples"):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name)
    for block in blocks(page):
        for name in (mark.removeprefix("file=") for mark in block.marks if mark.startswith("file=")):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(block.text, encoding="utf-8")


def run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        command, cwd=folder, env={**os.environ, "PATH": path}, capture_output=True, text=True, timeout=900
    )


@pytest.mark.parametrize(("page", "chosen"), list(pages_with("python")))
def test_python_examples_run(page, chosen, folder):
    script = ""
    for block in chosen:  # padded, so that a traceback has the page's line numbers
        script += "\n" * (block.line - script.count("\n")) + block.text
    for optional in re.findall(r"(?m)^(?:import|from) (torch|triton|cupy|jax|liger_kernel)\b", script):
        pytest.importorskip(optional)
    prepare(page, folder)
    (folder / "page.py").write_text(script, encoding="utf-8")
    if page.name in IN_A_NEW_PROCESS or any("gpu" in block.marks for block in chosen):
        done = run([sys.executable, "page.py"], folder)
        assert done.returncode == 0, done.stderr
    else:
        sys.path.insert(0, str(folder))
        for file in folder.glob("*.py"):  # another test may have imported one of this name
            sys.modules.pop(file.stem, None)
        runpy.run_path(str(folder / "page.py"), run_name="__main__")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder. What a command imports from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.parametrize(("page", "chosen"), list(pages_with("sh", "bash")))
def test_commands_run(page, chosen, folder):
    prepare(page, folder)
    text = "".join(block.text for block in chosen).replace("\\\n", " ")
    for line in re.findall(r"(?m)^(?:\$ )?(?:\.venv/bin/)?(tileproof\b.*)", text):
        expected = re.search(r"# exits (\d)", line)
        split = run(["bash", "-c", f"printf '%s\\0' {line}"], folder)  # as a shell would, but run here
        name, *words, _ = split.stdout.split("\0")
        done = tileproof(shlex.join(words))
        assert (name, done.code) == ("tileproof", int(expected[1]) if expected else 0), f"{line}\n{done}"


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    dead = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            dead.append(link)
    assert dead == []


def test_the_interface_page_has_every_name_argument_and_command():
    text = (ROOT / "docs/interface.md").read_text(encoding="utf-8")
    missing = [name for name in (*tp.__all__, *COMMANDS) if not re.search(rf"`{name}\b", text)]
    for name in tp.__all__:
        if inspect.isfunction(call := getattr(tp, name)):
            shown = re.findall(rf"`{name}\((.*?)\)`", text)
            wanted = list(inspect.signature(call).parameters)
            if wanted not in [re.findall(r"\w+", arguments) for arguments in shown]:
                missing.append(f"{name}({', '.join(wanted)})")
    for kind in (tp.Matmul, tp.ScaledMatmul, tp.Conv2d, tp.GroupedMatmul, tp.Attention):
        (row,) = re.findall(rf"(?m)^\| `{kind.__name__}` .*", text)
        missing += [
            name for name in kind.model_fields if name != "kind" and not re.search(rf"\b{name}\b", row)
        ]
    assert missing == []


def test_the_rules_page_is_current():
    from tileproof.planner.tools.cli.rulebook import reference_page

    is_current = (ROOT / "docs/rules.md").read_text(encoding="utf-8") == reference_page()
    assert is_current, "run: tileproof rules --markdown --output docs/rules.md"
