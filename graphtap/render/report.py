"""The page of `graphtap report`. Its script builds rows and plots only as they are looked at."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from markupsafe import Markup

from graphtap.analysis.report.contents import ReportContents, TensorEntry
from graphtap.analysis.statistics.accumulator import Accumulator
from graphtap.analysis.statistics.checks import Alert
from graphtap.analysis.structure.compute import Compute
from graphtap.analysis.structure.summary import summarise
from graphtap.analysis.structure.summary_records import Summary
from graphtap.analysis.structure.tree import UNNAMED, Module
from graphtap.graph import topology
from graphtap.graph.layers.outline import ROOT
from graphtap.graph.names import public_name
from graphtap.render import html, summary_table, thumbnails, words
from graphtap.render.blocks import MissingLayoutError
from graphtap.render.chart import chart
from graphtap.render.picture import figure, title
from graphtap.render.terminal import number, safe

# What all thumbnails may take together, as text.
_PICTURE_BYTES = 5_000_000


class ReportLayout:
    """Lays out a report. Its rows are the layers in forward order, each above its own nodes."""

    def __init__(self, contents: ReportContents, dims: Mapping[str, int]) -> None:
        self._contents, self._tree = contents, contents.tree
        self._sizes = contents.counted_at(dims)
        self._summary: Summary = summarise(contents.tree, self._sizes, select="*")
        self._macs = Compute(contents.tree.source, self._sizes)
        self._weights = contents.weights()
        self.alerts: list[Alert] = contents.alerts(self._weights)
        self._rows: list[dict[str, Any]] = []
        # The deepest row that shows each tensor and weight.
        self._row_of: dict[str, int] = {}
        # The outputs of layers, which the charts follow.
        self._steps: dict[str, None] = {}
        self._place = {node: at for at, node in enumerate(contents.tree.root.work)}
        self._add_module(contents.tree.root, -1)

    def page(self, notes: Sequence[str]) -> Markup:
        contents, tensors = self._contents, self._contents.tensors
        steps = [
            name for name in tensors if name in self._steps and tensors[name].statistics.is_float
        ]
        try:
            canvas = figure(self._tree, self._sizes)
        except MissingLayoutError as missing:
            drawing, tall = Markup("<p>Not drawn: {}</p>").format(missing), False
        else:
            left, top, right, bottom = canvas.bounds
            drawing = canvas.svg(title(self._tree.source))
            tall = bottom - top > right - left and bool(steps)
        pictures, dropped = self._pictures()
        left_out = f"To keep the file small, {dropped:,} tensors inside layers have no thumbnails."
        notes = [*notes, *contents.notes, *([left_out] if dropped else [])]
        if any(entry.statistics.values.masked for entry in tensors.values()):
            notes.append(
                "What attention masks hide is counted as masked, and left out of the figures and "
                "warnings. A model in float16 needs a mask value that float16 can hold."
            )
        troubles: dict[str, list[tuple[bool, str]]] = {}
        for alert in self.alerts:
            for at, (name, text) in enumerate(alert.found.items()):
                said = f"{alert.title}: {text}. {'' if at else safe(alert.reason)}".strip()
                troubles.setdefault(name, []).append((alert.grave, said))
        return html.render(
            "report.html",
            title=title(self._tree.source),
            totals=summary_table.totals(self._summary),
            notes=list(dict.fromkeys(notes)),
            images={
                name: thumbnails.input_image(pixels) for name, pixels in contents.images.items()
            },
            samples=contents.samples,
            alerts=self.alerts,
            home=self._row_of,
            picture=drawing,
            tall=tall,
            objective=contents.differentiated,
            charts=self._charts(steps, 640 if tall else 610),
            data={
                "rows": self._rows,
                "colours": thumbnails.COLOURS,
                "steps": [self._row_of[name] for name in steps],
                "tensors": [
                    [safe(name), _entry_data(p) | pictures.get(name, {}), troubles.get(name, [])]
                    for name, p in tensors.items()
                ],
                "weights": [
                    [safe(path), _entry_data(p), troubles.get(path, [])]
                    for path, p in self._weights.items()
                ],
            },
        )

    def _add_row(
        self, parent: int, path: str, name: str, about: str, facts: Mapping[str, str]
    ) -> int:
        shown = {what: text for what, text in facts.items() if text}
        row = {"parent": parent, "path": safe(path), "name": safe(name), "about": safe(about)}
        self._rows.append({**row, "facts": list(shown.items()), "tensors": [], "weights": []})
        return len(self._rows) - 1

    def _show(self, index: int, what: str, names: Iterable[str]) -> None:
        known = self._contents.tensors if what == "tensors" else self._weights
        kept = [name for name in dict.fromkeys(names) if name in known]
        self._rows[index][what] = list(map(safe, kept))
        self._row_of.update(dict.fromkeys(kept, index))

    def _add_module(self, module: Module, parent: int) -> None:
        layer, (cells,) = module.layer, summary_table.cells([self._summary.layers[module.path]])
        facts = dict(zip(summary_table.HEADER[2:], cells[2:], strict=True))
        about = "" if module.type == UNNAMED else words.signature(module.type, module.settings)
        index = self._add_row(parent, module.path, module.name, about, facts)
        maps = [n for n in module.own if self._tree.operations.family(n) == "attention"]
        inputs = layer.inputs if module.path == ROOT else ()
        self._show(index, "tensors", [*inputs, *_output_names(maps), *layer.outputs])
        below = {path for child in module.children for path in child.layer.parameters}
        self._show(index, "weights", (path for path in layer.parameters if path not in below))
        self._steps.update(dict.fromkeys(layer.outputs))
        if module.depth and not module.children and len(module.own) == 1:
            self._show(index, "tensors", [*layer.outputs, *_output_names(module.own)])
            self._name_node(index, module.own[0])
            return
        places: dict[Module | ir.Node, int] = {node: self._place[node] for node in module.own}
        for child in module.children:
            places[child] = min((self._place[node] for node in child.work), default=0)
        for item in sorted(places, key=places.__getitem__):
            if isinstance(item, Module):
                self._add_module(item, index)
            else:
                self._add_node(item, index, module)

    def _add_node(self, node: ir.Node, parent: int, module: Module) -> None:
        name, operations = topology.name_of(node), self._tree.operations
        about = words.signature(node.op_type, operations.settings([node]))
        macs = self._macs.total([name])
        facts = {"MACs": words.at_least(words.count(macs.value), *macs)}
        index = self._add_row(parent, name, name.rpartition("/")[2] or name, about, facts)
        self._rows[index]["node"] = True
        self._name_node(index, node)
        self._show(index, "tensors", _output_names([node]))
        if not module.depth and not module.children:
            self._steps.update(dict.fromkeys(_output_names([node])))

    def _name_node(self, index: int, node: ir.Node) -> None:
        """Let a search find a row by the node that it stands for."""
        self._rows[index] |= {"op": safe(node.op_type), "source": safe(topology.name_of(node))}

    def _charts(self, names: Sequence[str], width: int) -> dict[str, Markup]:
        tensors = [self._contents.tensors[name] for name in names]
        labels = [self._rows[self._row_of[name]]["path"] for name in names]
        grave = {name for alert in self.alerts if alert.grave for name in list(alert.found)[:1]}
        found = {}
        for heading, part in (("Activations", "values"), ("Gradients", "grads")):
            accumulators: list[Accumulator] = [getattr(entry.statistics, part) for entry in tensors]
            if any(map(_largest, accumulators)):
                found[heading] = chart(
                    labels,
                    {
                        "root mean square": [accumulator.rms for accumulator in accumulators],
                        "largest": list(map(_largest, accumulators)),
                    },
                    log=True,
                    across=f"{words.several(len(names), 'layer')}, from input to output",
                    marked=[i for i, name in enumerate(names) if name in grave],
                    width=width,
                )
        return found

    def _pictures(self) -> tuple[dict[str, dict[str, Any]], int]:
        """The thumbnails that fit, and the number of tensors left without any.

        Attention comes first, then layers' outputs, then the rest.
        """
        tiled = {name: p.tiles for name, p in self._contents.tensors.items() if p.tiles is not None}
        found, room = {}, _PICTURE_BYTES
        # Going by a stride spreads what fits over the whole depth.
        order = sorted(enumerate(tiled), key=lambda item: f"{item[0]:b}"[::-1])
        names = sorted(
            (name for _, name in order),
            key=lambda name: (tiled[name].kind != "attention", name not in self._steps),
        )
        for name in names:
            if room > 0:
                found[name] = {"tiles": thumbnails.strip(tiled[name])}
                room -= len(found[name]["tiles"]["url"])
        return found, len(tiled) - len(found)


def _output_names(nodes: Iterable[ir.Node]) -> list[str]:
    return [public_name(value) for node in nodes for value in topology.outputs_of(node)]


def _largest(accumulator: Accumulator) -> float | None:
    if accumulator.nans:
        return math.nan
    return math.inf if accumulator.infinities else accumulator.peak or None


def _entry_data(entry: TensorEntry) -> dict[str, Any]:
    values, grads = entry.statistics.values, entry.statistics.grads
    return {"about": entry.about, "values": _distribution(values), "grads": _distribution(grads)}


def _distribution(accumulator: Accumulator) -> dict[str, Any] | None:
    odd = {
        "NaN": accumulator.nans,
        "infinite": accumulator.infinities,
        "masked": accumulator.masked,
    }
    facts = [f"{count:,} {what}" for what, count in odd.items() if count]
    if (s := accumulator.finite) is None or accumulator.histogram is None:
        return {"facts": facts, "counts": []} if facts else None
    share = f"{s.zeros:.1%}" if s.zeros >= 0.001 else "<0.1%"
    zeros = [f"zeros {share}"] if s.zeros else []
    numbers = {"mean": s.mean, "std": s.std, "min": s.min, "max": s.max}
    edges = accumulator.histogram.edges
    return {
        "facts": [*(f"{k} {number(x)}" for k, x in numbers.items()), *zeros, *facts],
        "counts": accumulator.histogram.counts.tolist() if s.min < s.max else [],
        "span": [float(edges[0]), float(edges[-1])],
    }


def headline(alert: Alert) -> str:
    """One line on an alert, for a terminal."""
    (name, text), *rest = alert.found.items()
    more = f" (and in {words.several(len(rest), 'more tensor')})" if rest else ""
    return f"{alert.title}: in {name!r}, {text}{more}. {alert.reason}".strip()
