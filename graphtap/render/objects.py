"""What `print` and a notebook show of graphtap's objects: names and shapes, never the numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from graphtap.analysis.summary import Summary
from graphtap.analysis.tree import Tree
from graphtap.graph.parameters import Parameter
from graphtap.model import Model
from graphtap.render import html, summary_table, trees
from graphtap.render.trees import Line
from graphtap.results import Collection, Result, Tensors, brief


def as_text(item: object) -> str:
    if isinstance(item, Summary):
        return "\n".join(summary_table.lines(item))
    if isinstance(item, Model | Collection):
        return trees.text(_tree(item))
    return repr(item)


def as_html(item: object) -> str:
    if isinstance(item, Summary):
        layers, more = summary_table.shown(item)
        return html.render(
            "notebook_table.html",
            header=summary_table.HEADER,
            rows=summary_table.cells(layers),
            footer=summary_table.footer(item, more)[1:],
        )
    return html.render("notebook_tree.html", tree=_tree(item))


def _tree(item: object) -> Line:
    if isinstance(item, Model):
        root = trees.layers(Tree(item._source).root)
        return replace(root, name=item._source.name, about=item.layers["model"].type)
    if isinstance(item, Collection):
        entries = {path: _entry(get) for path, get in item._getters.items()}
        return Line(f"Collection ({len(item)})", below=trees.by_path(entries))
    if isinstance(item, Tensors):
        return _tensors("Tensors", item)
    if isinstance(item, Result):
        sections = {"values": item.values, "grads": item.grads, "outputs": item.outputs}
        shown = [_tensors(title, tensors) for title, tensors in sections.items() if tensors]
        return Line("Result", below=(*shown, *map(Line, item.notes)))
    first, *rest = repr(item).split("\n")
    return Line(first, below=tuple(map(Line, rest)))


def _tensors(title: str, tensors: Mapping[str, Any]) -> Line:
    lines = tuple(Line(name, brief(value)) for name, value in tensors.items())
    return Line(f"{title} ({len(tensors)})", below=lines)


def _entry(get: Callable[[], Any]) -> str:
    weight = getattr(get, "__self__", None)
    if isinstance(weight, Parameter):
        # Its bytes may be in a file of many gigabytes.
        tensor = weight.tensor
        return f"{tensor.dtype.numpy()}[{','.join(map(str, tensor.shape.numpy()))}]"
    return brief(get())
