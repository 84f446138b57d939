"""Runs the examples of each page of the manual, in order, in a folder of their own.

`<!-- not run -->` above a block leaves it out, and `<!-- exit 1 -->` gives its commands' status.
"""

import importlib.util
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from graphtap.cli import main

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(?:<!-- ([^\n]*?) -->\n+)?^```(\w+)\n(.*?)^```$", re.M | re.S)
OPTIONAL = ("keras", "flax", "jax", "mlx", "mxnet")


def examples(page):
    """Each example as its line number, its language, its code and its exit status."""
    text = page.read_text(encoding="utf-8")
    for match in BLOCK.finditer(text):
        remark, language, code = match[1] or "", match[2], match[3]
        line = text.count("\n", 0, match.start(3))
        if remark == "not run":
            continue
        if language == "python":
            yield line, language, code, 0
        elif language == "sh":
            status = int(remark[5:]) if remark.startswith("exit ") else 0
            for command in code.replace("\\\n", " ").splitlines():
                command = command.removeprefix("python tools/run.py ")
                if command.startswith("graphtap "):
                    yield line, language, command, status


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


@by_name([page for page in PAGES if any(examples(page))])
def test_the_examples_run(page, folder):
    names = {"__name__": "example"}
    for line, language, code, status in examples(page):
        if language == "sh":
            result = CliRunner().invoke(
                main, shlex.split(code, comments=True)[1:], catch_exceptions=False
            )
            assert result.exit_code == status, f"{code}\n{result.output}"
            continue
        for package in OPTIONAL:
            imported = re.search(rf"^(import|from) {package}\b", code, re.M)
            if imported and importlib.util.find_spec(package) is None:
                pytest.skip(f"needs {package}")
        exec(compile("\n" * line + code, str(page), "exec"), names)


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
