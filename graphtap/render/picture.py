"""A model's figure, in the style that suits it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from graphtap.analysis.structure import backbone
from graphtap.analysis.structure.diagram import WANTED_BLOCKS, diagram
from graphtap.analysis.structure.tree import Tree
from graphtap.errors import InputError, listing
from graphtap.formats.source import Source
from graphtap.inputs.sizes import batch_dims
from graphtap.render import blocks, perspective
from graphtap.render.canvas import FAINT, Canvas

# Printed on A4 or Letter, a figure of this size has labels of at least 5 points.
_PAGE = 1000, 1350


def title(source: Source) -> str:
    """The model's name without its folder, since a figure is passed on to others."""
    path = PurePath(source.name)
    return (
        f"{path.parent.name}/{path.name}"
        if path.parent.name and path.name.startswith("model")
        else path.name
    )


def figure(
    tree: Tree, sizes: Mapping[str, int], style: str = "auto", depth: int | None = None
) -> Canvas:
    """A model's figure in the `style` `perspective` or `blocks`. `depth` is that of the blocks."""
    if style == "perspective" and depth is not None:
        raise InputError("the perspective style has no depth. Use `--style blocks` with `--depth`.")
    tried = []
    for canvas in _attempts(tree, sizes, style, depth):
        tried.append(canvas)
        if _excess(canvas) <= 1:
            break
    canvas = min(tried, key=_excess)
    batch = batch_dims(tree.source)
    if free := [f"{name} = {size}" for name, size in sizes.items() if name not in batch]:
        left, _, right, bottom = canvas.bounds
        caption = f"Shapes are one sample's, at {listing(free, 3)}."
        for at, line in enumerate(textwrap.wrap(caption, max(int((right - left) / 6), 50))):
            canvas.text((left, bottom + 22 + 13 * at), line, 10, fill=FAINT, anchor="start")
    return canvas


def _attempts(
    tree: Tree, sizes: Mapping[str, int], style: str, depth: int | None
) -> Iterator[Canvas]:
    """Figures with less and less detail."""
    suits = style == "auto" and depth is None and backbone.is_convolutional(tree)
    if suits or style == "perspective":
        for is_brief in (False, True):
            yield perspective.draw(backbone.backbone(tree, sizes, is_brief))
    elif depth is not None:
        yield blocks.draw(diagram(tree, sizes, depth))
    else:
        for most in range(WANTED_BLOCKS, 5, -4):
            yield blocks.draw(diagram(tree, sizes, most=most))


def _excess(canvas: Canvas) -> float:
    """How many times too wide or too high a figure is for a page."""
    left, top, right, bottom = canvas.bounds
    return max((right - left) / _PAGE[0], (bottom - top) / _PAGE[1])
