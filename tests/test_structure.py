"""Rules for the package as a whole, which no linter checks."""

import ast
from collections import Counter
from pathlib import Path

import networkx as nx

import graphtap
from graphtap.cli import options
from graphtap.engines import DEFAULT_ENGINE, ENGINES

ROOT = Path(graphtap.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text(encoding="utf-8"))
    )
    for path in ROOT.rglob("*.py")
}


def test_no_modules_import_each_other_in_a_cycle():
    """Late imports and imports for annotations count too."""
    imports = nx.DiGraph()
    for name, tree in MODULES.items():
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                imports.add_edge(name, inner if inner in MODULES else node.module)
    # These two import upwards by design: the public names, and printing.
    imports.remove_nodes_from(["graphtap", "graphtap.support.display"])
    assert imports.has_edge("graphtap.tap", "graphtap.runs.runner")
    assert [group for group in nx.strongly_connected_components(imports) if len(group) > 1] == []


def test_a_public_class_name_means_one_thing():
    classes = (node for tree in MODULES.values() for node in tree.body)
    counts = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert counts["Run"] == 1
    assert [name for name, count in counts.items() if count > 1 and name[0] != "_"] == []


def test_the_command_line_offers_every_engine():
    assert tuple(ENGINES) == options.ENGINES
    assert options.ENGINES[0] == DEFAULT_ENGINE
