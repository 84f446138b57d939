"""The data of a page's layer tree and graph, which `explorer.js` shows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from graphtap.analysis.structure import aliases, grouping
from graphtap.analysis.structure.boxes import Box, calls
from graphtap.analysis.structure.measures import Measure
from graphtap.analysis.structure.tree import UNNAMED
from graphtap.formats.source import Source
from graphtap.graph.layers.outline import ROOT
from graphtap.graph.topology import name_of
from graphtap.render import words
from graphtap.render.canvas import colour
from graphtap.render.terminal import safe

# A layer with more boxes than this has them grouped, so that no layout takes long.
_MOST_BOXES = 32
_FAMILIES = {
    "conv": "convolution",
    "upsample": "upsampling",
    "dense": "dense",
    "attention": "attention",
    "recurrent": "recurrent",
    "embedding": "embedding",
    "pool": "pooling",
    "norm": "normalisation",
    "activation": "activation",
}


class Explorer:
    """A row for each box, in forward order, each above those inside it. Pages add to the rows."""

    def __init__(self, root: Box, has_shapes: bool = True) -> None:
        grouping.group(root, _MOST_BOXES)
        self.root, self.index = root, {box: at for at, box in enumerate(root.walk())}
        self.rows = {box: _row(box, has_shapes) for box in self.index}
        # The row of the node or input that gives each tensor.
        self.home: dict[str, int] = {}
        for box, at in self.index.items():
            self.rows[box]["sources"] = [self.index[source] for source in box.sources]
            for inner in box.inside:
                self.rows[inner]["parent"] = at
            if not box.inside and box.kind != "output":
                self.home |= dict.fromkeys(box.tensors, at)
        # A layer that is called in several places, as a ReLU may be, is drawn in each of them.
        for box, row in self.rows.items():
            if box.inside and box.module and box.module.depth and calls(box.module)[1:]:
                row["split"] = True
            row["order"] = box.place

    def data(
        self,
        measures: Sequence[Measure],
        first_colour: str,
        first_in_view: int | None,
        steps: Sequence[int | None],
        source: Source | None,
    ) -> dict[str, Any]:
        """`steps` are the rows of a chart's columns. `source` gives further names to search by."""
        selectors = aliases.selector_tensors(source) if source else {}
        others = aliases.other_names(source.outline) if source else []
        return {
            "rows": [{k: x for k, x in row.items() if x or x == 0} for row in self.rows.values()],
            "measures": list(map(self._measure, measures)),
            "families": [[family, text, colour(family)] for family, text in _FAMILIES.items()],
            "firstColour": first_colour,
            "firstInView": first_in_view,
            "steps": steps,
            "selectors": {g: list(map(self.home.get, names)) for g, names in selectors.items()},
            "aliases": [[safe(name), self.home[t]] for name, t in others if t in self.home],
        }

    def _measure(self, measure: Measure) -> dict[str, Any]:
        values = [_plain(measure.values.get(box)) for box in self.index]
        return vars(measure) | {
            "values": values if measure.values else None,
            "adds": measure.adds,
            # A layer's facts and cards hold the others.
            "isListed": measure.unit in ("seconds", "error"),
        }


def _plain(value: float | None) -> float | str | None:
    """A number for JSON, which has no NaN or infinity."""
    if value is None or math.isfinite(value):
        return value and float(f"{value:.4g}")
    return "NaN" if math.isnan(value) else "Infinity"


def _row(box: Box, has_shapes: bool) -> dict[str, Any]:
    name = box.module.name if box.module else box.path.rpartition("/")[2] or box.path
    about = "" if box.title == UNNAMED else words.signature(box.title, box.settings)
    label, note = f"{box.title} {_key_setting(box)}".strip(), name
    if isinstance(box, grouping.Group):
        name, note = box.path, box.contents
        about = "" if about == box.noun else about
        about = " of ".join(filter(None, (about, box.contents)))
    elif box.is_end:
        name, label, note = box.path, box.path, box.title.lower()
    elif box.title == UNNAMED or (box.module and box.module.children):
        label, note = name, "" if box.title == UNNAMED else label
        note = note or ("" if box.path == ROOT else grouping.purpose(box))
    elif name.startswith(box.title):
        note = ""
    texts: Mapping[str, str] = {
        "path": box.path,
        "name": name,
        "about": about,
        "label": label,
        "note": note,
        "shape": words.shape(box.shape) if has_shapes and box.shape else "",
        "op": box.node.op_type if box.node else "",
        "source": name_of(box.node) if box.node else "",
    }
    return {"kind": box.kind, "family": box.family} | {k: safe(x) for k, x in texts.items()}


def _key_setting(box: Box) -> str:
    if box.family == "dense" and {"in", "out"} <= box.settings.keys():
        return f"{box.settings['in']}→{box.settings['out']}"
    return "" if isinstance(box, grouping.Group) else str(box.settings.get("kernel", ""))
