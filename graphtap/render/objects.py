"""What `print` and a notebook show of graphtap's objects: names, shapes and scalars."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

from markupsafe import Markup

from graphtap.analysis.saliency import Explanation
from graphtap.analysis.structure.summary_records import Summary
from graphtap.analysis.structure.tree import Tree
from graphtap.graph.layers.parameters import Parameter
from graphtap.model import Model
from graphtap.render import html, saliency, summary_table, trees
from graphtap.render.terminal import safe_lines
from graphtap.render.trees import Line
from graphtap.results import Collection, Result, Tensors, brief
from graphtap.runs.store.reading import Run

# The module whose `lines` print each of these. It is imported only then.
_OWN_LINES = {
    "Summary": "summary_table",
    "Explanation": "saliency",
    "Diff": "diff",
    "Evaluation": "evaluation",
    "Ranking": "ranking",
    "Quantization": "quantization",
}
_MOST_TENSORS = 40


def as_text(item: object) -> str:
    if (module := _OWN_LINES.get(type(item).__name__)) is not None:
        return "\n".join(importlib.import_module(f"graphtap.render.{module}").lines(item))
    if isinstance(item, Model | Collection):
        return trees.text(_tree(item))
    if isinstance(item, Run):
        return trees.text(_tree(item, _MOST_TENSORS))
    return repr(item)


def as_html(item: object) -> str:
    if isinstance(item, Summary):
        layers, more = summary_table.shown(item)
        return html.render(
            "notebook_table.html",
            header=summary_table.columns(item),
            rows=summary_table.cells(layers, summary_table.columns(item)),
            footer=summary_table.footer(item, more)[1:],
        )
    if type(item).__name__ == "Ranking":
        return str(importlib.import_module("graphtap.render.ranking").fragment(item))
    if isinstance(item, Explanation):
        return saliency.fragment(item)
    if isinstance(item, Model | Collection | Tensors | Result | Run):
        return html.render("notebook_tree.html", tree=_tree(item))
    return Markup("<pre>{}</pre>").format(safe_lines(as_text(item)))


def _tree(item: Model | Collection | Tensors | Result | Run, most: int | None = None) -> Line:
    if isinstance(item, Model):
        root = trees.layers(Tree(item.source).root)
        name, kind = item.source.name, item.layers["model"].type
        return replace(root, name=name, about="" if kind == name else kind)
    if isinstance(item, Collection):
        entries = {path: _entry(get) for path, get in item.getters.items()}
        return Line(f"Collection ({len(item)})", below=trees.by_path(entries))
    if isinstance(item, Tensors):
        return _tensors("Tensors", item)
    sections = {name: getattr(item, name, None) for name in ("values", "grads", "outputs")}
    folded = {"outputs": item.context.caches} if isinstance(item, Result) else {}
    shown = [_tensors(title, x, most, folded.get(title, ())) for title, x in sections.items() if x]
    return Line(repr(item).partition("\n")[0], below=(*shown, *map(Line, item.notes)))


def _tensors(
    title: str, tensors: Mapping[str, Any], most: int | None = None, caches: Container[str] = ()
) -> Line:
    own = [name for name in tensors if name not in caches]
    lines = [Line(name, brief(tensors[name])) for name in own[:most]]
    lines += [Line(f"and {len(own) - len(lines)} more")] if len(own) > len(lines) else []
    lines += [Line(f"and {len(tensors) - len(own)} caches")] if len(tensors) > len(own) else []
    return Line(f"{title} ({len(tensors)})", below=tuple(lines))


def _entry(get: Callable[[], Any]) -> str:
    weight = getattr(get, "__self__", None)
    if isinstance(weight, Parameter):
        # Its bytes may be in a file of many gigabytes.
        tensor = weight.tensor
        return f"{tensor.dtype.numpy()}[{','.join(map(str, tensor.shape.numpy()))}]"
    return brief(get())
