"""`gt.draw` and `gt.report`, and the figure and the page that they give."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from markupsafe import Markup

from graphtap.analysis.report import running
from graphtap.analysis.report.contents import ReportContents
from graphtap.analysis.structure.compute import usual_sizes
from graphtap.analysis.structure.tree import Tree
from graphtap.datasets.dataset import Dataset, dataset
from graphtap.datasets.sources import tables
from graphtap.errors import InputError, listing
from graphtap.inputs import examples, sizes, synthetic
from graphtap.model import load
from graphtap.render import html, node_data, picture
from graphtap.render.report import ReportLayout, headline
from graphtap.render.terminal import safe
from graphtap.runs.outputs import check_outputs

# A `.txt` file is one text.
_MANIFESTS = tuple(suffix for suffix in tables.SUFFIXES if suffix != ".txt")
_STYLES = ("auto", "perspective", "blocks")


class Drawing:
    """What `gt.draw` gives: a figure that shows in a notebook. `svg` is its text."""

    def __init__(self, tree: Tree, dims: Mapping[str, int], style: str, depth: int | None) -> None:
        self._source = source = tree.source
        canvas = picture.figure(tree, usual_sizes(source, dims), style, depth)
        self.svg = str(canvas.svg(picture.title(source)))
        self.notes = list(source.notes)

    def __repr__(self) -> str:
        return f"Drawing of {safe(self._source.name)}. `.save('model.svg')` writes it."

    def _repr_svg_(self) -> str:
        return self.svg

    @staticmethod
    def check_suffix(path: Path) -> None:
        if path.suffix.lower() != ".svg":
            raise InputError(f"a figure is written as SVG, so {path} must end in .svg.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the figure to an `.svg` file."""
        self.check_suffix(Path(path))
        html.write(Path(path), self.svg, self._source.files)


class Report:
    """What `gt.report` gives: a page that shows in a notebook. `html` is its text.

    `warnings` has a line for each check that failed.
    """

    def __init__(
        self,
        contents: ReportContents,
        dims: Mapping[str, int],
        notes: Sequence[str],
        example: examples.Example | None = None,
        data: Dataset | None = None,
        time: bool = False,
    ) -> None:
        layout = ReportLayout(contents, dims, time)
        self._measures = layout.measures
        self.html = str(layout.page(notes))
        self.warnings = list(map(headline, layout.alerts))
        self.notes = list(dict.fromkeys([*notes, *contents.notes]))
        self._source, self._data = contents.tree.source, data
        self._files = example.files if example else []

    def __repr__(self) -> str:
        first = f"Report on {self._source.name}. `.save('report.html')` writes it."
        return "\n".join(map(safe, [first, *self.warnings, *self.notes]))

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles and script apart from the notebook's.
        frame = '<iframe sandbox="{}" width="100%" height="800" srcdoc="{}"></iframe>'
        return Markup(frame).format("allow-scripts allow-downloads", self.html)

    @staticmethod
    def check_suffix(path: Path) -> None:
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"a report is a web page, so {path} must end in .html.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to an `.html` file, which works offline."""
        self.check_suffix(Path(path))
        check_outputs([Path(path)], [self._source], self._data, inputs=self._files)
        html.write(Path(path), self.html)

    def save_node_data(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write each colouring of the graph as node data for Model Explorer, and list the files."""
        return node_data.write(Path(folder), self._source, self._measures)


def draw(
    model: Any,
    *,
    style: str = "auto",
    depth: int | None = None,
    dims: Mapping[str, int] | None = None,
) -> Drawing:
    """A figure of a model's architecture.

    `style` is `perspective`, the default for convolutional networks, or `blocks`. `depth` counts
    the levels of layers that are drawn as blocks. `dims` sets dynamic dimensions by name.
    """
    if style not in _STYLES:
        raise InputError(f"there is no style {style!r:.60}. There are: {listing(_STYLES)}.")
    _check_counts({"depth": depth, **(dims or {})})
    return Drawing(Tree(load(model).source), dims or {}, style, depth)


def report(
    model: Any,
    inputs: Any = None,
    *,
    grad: Any = None,
    labels: Any = None,
    samples: int | None = None,
    preprocess: Any = None,
    dims: Mapping[str, int] | None = None,
    time: bool = False,
) -> Report:
    """One page on a model, and on the values and gradients inside it.

    `inputs` are arrays, images or texts, with `preprocess` as for `gt.explain`; by default they
    are synthetic. They can also be a `gt.dataset`, a folder or a manifest, of which 32 `samples`
    are run. `grad` and `labels` are as for a tap. `dims` sets dynamic dimensions by name. With
    `time`, each node is timed, as `gt.summary` does it.
    """
    dims = dims or {}
    _check_counts({"samples": samples, **dims})
    has_data = _is_data_set(inputs)
    if samples is not None and not has_data:
        raise InputError("`samples` counts those of a data set. Give a `gt.dataset` as the inputs.")
    has_arrays = not has_data and (hasattr(inputs, "shape") or isinstance(inputs, dict | tuple))
    loaded = load(model, inputs if has_arrays else None)
    source, contents = loaded.source, ReportContents(loaded, grad)
    chosen = sizes.chosen_sizes(source, dims)
    if has_data:
        # Every tensor of a batch is held at once.
        data = dataset(inputs, labels=labels, preprocess=preprocess)
        data = dataset(data, batch_size=data.batch_size or 1)
        data = replace(data, preparation=replace(data.preparation, sizes=chosen))
        notes = running.run_data(contents, loaded, data, samples)
        return Report(contents, dims, notes, data=data, time=time)
    if inputs is not None:
        example = examples.example(source, inputs, preprocess)
        contents.run(example.inputs, labels, example.recipe, tokenizer=example.tokenizer)
        return Report(contents, dims, example.notes, example, time=time)

    def run_synthetic() -> list[str]:
        names = list(loaded.inputs)
        synthetic.run_on_synthetic(source, lambda made: contents.run(made, labels), names, chosen)
        return ["No inputs were given, so these are made up (seeded, random)."]

    notes = running.run_if_possible(run_synthetic, grad is not None or labels is not None)
    return Report(contents, dims, notes, time=time)


def _is_data_set(given: Any) -> bool:
    if isinstance(given, str | os.PathLike):
        return os.path.isdir(given) or os.fspath(given).lower().endswith(_MANIFESTS)
    return isinstance(given, Dataset)


def _check_counts(counts: Mapping[str, Any]) -> None:
    for name, count in counts.items():
        if count is not None and not (hasattr(count, "__index__") and count >= 1):
            raise InputError(f"{name} is a whole number from 1, not {count!r:.80}.")
