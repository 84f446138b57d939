"""Runs the examples of each page of the manual, in order, in a folder of their own.

`<!-- not run -->` above a block leaves it out, and `<!-- exit 1 -->` gives its commands' status. A
`text` block right below an example is compared with its output; a line `...` stands for any lines.
"""

import contextlib
import importlib.util
import io
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from graphtap.cli import main

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(?:<!-- ([^\n]*?) -->\n+)?^```(\w+)\n(.*?)^```$", re.M | re.S)
OUTPUT = re.compile(r"\n+```text\n(.*?)^```$", re.M | re.S)
RECORD = json.loads((ROOT / "tests" / "released" / "interface.json").read_text(encoding="utf-8"))
RELEASE = RECORD["commit"]
OPTIONAL = ("keras", "flax", "jax", "mlx", "mxnet", "openvino")


class Example(NamedTuple):
    line: int
    language: str
    # Python code, or the lines of graphtap commands.
    code: str | tuple
    status: int
    # What the page shows as the output, if anything.
    shown: str | None


def examples(text):
    for match in BLOCK.finditer(text):
        remark, language, code = match[1] or "", match[2], match[3]
        if remark == "not run" or language not in ("python", "sh"):
            continue
        if language == "sh":
            lines = code.replace("\\\n", " ").splitlines()
            commands = (line.removeprefix("python tools/run.py ") for line in lines)
            code = tuple(command for command in commands if command.startswith("graphtap "))
        if code:
            status = int(remark[5:]) if remark.startswith("exit ") else 0
            output = OUTPUT.match(text, match.end())
            yield Example(
                text.count("\n", 0, match.start(3)), language, code, status, output and output[1]
            )


def run_command(command, status):
    words = shlex.split(command, comments=True)[1:]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, f"{command}\n{result.output}"
    return result.stdout


def run_python(example, name, names):
    for package in OPTIONAL:
        imported = re.search(rf"^(import|from) {package}\b", example.code, re.M)
        if imported and importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile("\n" * example.line + example.code, name, "exec"), names)
    return printed.getvalue()


def run_examples(found, name):
    """Each example with what it printed."""
    names = {"__name__": "example"}
    for example in found:
        if example.language == "sh":
            yield example, "".join(run_command(line, example.status) for line in example.code)
        else:
            yield example, run_python(example, name, names)


def shows(shown, printed):
    """Whether the printed text starts with the lines that a page shows."""
    lines = (line.rstrip() for line in shown.splitlines())
    pattern = "".join(
        r"(?:.*\n)*?" if line == "..." else re.escape(line) + r" *\n" for line in lines
    )
    return re.match(pattern, printed) is not None


def released_page(page):
    """A page as it was in the last release."""
    git = ["git", "-C", str(ROOT)]
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", RELEASE]).returncode:
        pytest.skip(f"this copy has no git history back to {RELEASE}")
    name = f"{RELEASE}:{page}"
    return subprocess.run([*git, "show", name], capture_output=True, check=True).stdout.decode()


def by_name(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    random = np.random.default_rng(0)
    for channel, name in enumerate(("cat", "dog", "fox")):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for i in range(8):
            pixels = random.integers(0, 128, (40, 48, 3), np.uint8)
            pixels[..., channel] += 127
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{i}.jpg")
    monkeypatch.chdir(tmp_path)


@by_name([page for page in PAGES if any(examples(page.read_text(encoding="utf-8")))])
def test_the_examples_run_and_print_what_the_page_shows(page, folder):
    for example, printed in run_examples(examples(page.read_text(encoding="utf-8")), str(page)):
        if example.shown is not None:
            assert shows(example.shown, printed), f"line {example.line} printed:\n{printed}"


@pytest.mark.parametrize(
    ("shown", "expected"), [("a\nb", True), ("a\n...\nd", True), ("a\nc", False), ("b", False)]
)
def test_shown_output_is_compared_line_by_line(shown, expected):
    assert shows(shown, "a\nb\nc\nd\n") is expected


@pytest.mark.parametrize("page", RECORD["pages"])
def test_the_examples_of_the_released_manual_still_run(page, folder):
    old = list(examples(released_page(page)))
    path = ROOT / page
    today = examples(path.read_text(encoding="utf-8")) if path.exists() else ()
    assert old
    # The test above has run them already if the page still has the same ones.
    if [(e.code, e.status) for e in old] != [(e.code, e.status) for e in today]:
        assert len(list(run_examples(old, page))) == len(old)


@by_name(PAGES)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_readme_leads_to_every_page():
    found, pending = set(), [PAGES[0]]
    while pending:
        page = pending.pop()
        found.add(page)
        links = re.findall(r"\]\(([\w./-]+\.md)", page.read_text(encoding="utf-8"))
        pending += {(page.parent / link).resolve() for link in links} - found
    assert found == set(PAGES)
