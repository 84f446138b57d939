"""The page of `graphtap report`. Its script builds rows and plots only as they are looked at."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from markupsafe import Markup

from graphtap.analysis.report.contents import ReportContents, TensorEntry
from graphtap.analysis.report.measures import measures
from graphtap.analysis.statistics.accumulator import Accumulator
from graphtap.analysis.statistics.checks import Alert
from graphtap.analysis.structure.boxes import Box, boxes_of
from graphtap.analysis.structure.compute import Compute
from graphtap.analysis.structure.summary import summarise
from graphtap.analysis.structure.summary_records import Summary
from graphtap.analysis.structure.tree import Module
from graphtap.graph import topology
from graphtap.graph.layers.outline import ROOT
from graphtap.render import html, summary_table, thumbnails, words
from graphtap.render.blocks import MissingLayoutError
from graphtap.render.chart import chart
from graphtap.render.explorer import Explorer
from graphtap.render.picture import figure, title
from graphtap.render.prose import prose
from graphtap.render.terminal import number, safe

# What all thumbnails may take together, as text.
_PICTURE_BYTES = 5_000_000


class ReportLayout:
    """Lays out a report. Its rows are the layers in forward order, each above its own nodes."""

    def __init__(self, contents: ReportContents, dims: Mapping[str, int], time: bool) -> None:
        self._contents, self._tree = contents, contents.tree
        self._sizes = contents.counted_at(dims)
        self._summary: Summary = summarise(contents.tree, self._sizes, select="*")
        self._macs = Compute(contents.tree.source, contents.tree.at(self._sizes))
        self._weights = contents.weights()
        self.alerts: list[Alert] = contents.alerts(self._weights)
        self._explorer = explorer = Explorer(boxes_of(contents.tree, self._sizes))
        timing = contents.timing(dims) if time else None
        self.measures = measures(contents, explorer.root, self._sizes, self._weights, timing)
        # The deepest row that shows each tensor and weight.
        self._row_of: dict[str, int] = {}
        # The outputs of layers, which the charts follow.
        self._steps: dict[str, None] = {}
        for box in explorer.index:
            self._fill_row(box)
        if not contents.tree.root.children:
            self._steps |= {n: None for b in explorer.index if b.node for n in b.tensors}

    def page(self, notes: Sequence[str]) -> Markup:
        contents, tensors = self._contents, self._contents.tensors
        steps = [
            name for name in tensors if name in self._steps and tensors[name].statistics.is_float
        ]
        try:
            canvas = figure(self._tree, self._sizes)
        except MissingLayoutError as missing:
            drawing, tall = Markup("<p>Not drawn: {}</p>").format(prose(str(missing))), False
        else:
            left, top, right, bottom = canvas.bounds
            drawing = canvas.svg(title(self._tree.source))
            tall = bottom - top > right - left and right - left < 720 and bool(steps)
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
            is_drawn=drawing.startswith("<svg"),
            tall=tall,
            objective=contents.differentiated,
            charts=self._charts(steps, 680),
            data=self._explorer_data(steps)
            | {
                "colours": thumbnails.COLOURS,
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

    def _explorer_data(self, steps: Sequence[str]) -> dict[str, Any]:
        grave = next((alert for alert in self.alerts if alert.grave), None)
        starts = [*self._contents.origins, *(grave.found if grave else ())]
        return self._explorer.data(
            self.measures,
            "nan" if grave else "activation" if self.measures[0].values else "kind",
            next((self._row_of[name] for name in starts if name in self._row_of), None),
            [self._row_of[name] for name in steps],
            self._tree.source,
        )

    def _fill_row(self, box: Box) -> None:
        if box.module is not None:
            facts = self._fill_layer(box, box.module)
        else:
            nodes = (topology.name_of(leaf.node) for leaf in box.leaves() if leaf.node)
            macs = self._macs.total(nodes)
            facts = {"MACs": words.at_least(words.count(macs.value), *macs)}
            self._show(box, "tensors", box.tensors)
        self._explorer.rows[box]["facts"] = [fact for fact in facts.items() if fact[1]]

    def _fill_layer(self, box: Box, module: Module) -> dict[str, str]:
        layer, (cells,) = module.layer, summary_table.cells([self._summary.layers[module.path]])
        own = [leaf for leaf in box.leaves() if leaf.family == "attention" and leaf.kind == "node"]
        maps = [name for leaf in own if leaf.node in module.own for name in leaf.tensors]
        inputs = () if module.depth else layer.inputs
        self._show(box, "tensors", [*inputs, *maps, *layer.outputs, *box.tensors])
        below = {path for child in module.children for path in child.layer.parameters}
        self._show(box, "weights", (path for path in layer.parameters if path not in below))
        self._steps.update(dict.fromkeys(layer.outputs))
        return dict(zip(summary_table.HEADER[2:], cells[2:], strict=True))

    def _show(self, box: Box, what: str, names: Iterable[str]) -> None:
        known = self._contents.tensors if what == "tensors" else self._weights
        kept = [name for name in dict.fromkeys(names) if name in known]
        self._explorer.rows[box][what] = list(map(safe, kept))
        if box.family != "output":
            self._row_of.update(dict.fromkeys(kept, self._explorer.index[box]))

    def _charts(self, names: Sequence[str], width: int) -> dict[str, Markup]:
        tensors = [self._contents.tensors[name] for name in names]
        makers = self._tree.source.outline.tensors
        labels = [name if makers[name].layer == ROOT else makers[name].layer for name in names]
        grave = {name for alert in self.alerts if alert.grave for name in list(alert.found)[:1]}
        found = {}
        for heading, part in (("Activations", "values"), ("Gradients", "grads")):
            accumulators: list[Accumulator] = [getattr(entry.statistics, part) for entry in tensors]
            if any(map(_largest, accumulators)):
                found[heading] = chart(
                    labels,
                    {
                        "root mean square": [accumulator.rms for accumulator in accumulators],
                        "largest magnitude": list(map(_largest, accumulators)),
                    },
                    title=f"{heading} against depth",
                    up=f"{heading.lower()[:-1]} size",
                    log=True,
                    across=f"{words.several(len(names), 'layer')}, from input to output",
                    marked=[i for i, name in enumerate(names) if name in grave],
                    mark="first NaN or infinity",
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
