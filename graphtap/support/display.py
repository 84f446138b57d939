"""Lets an object of any layer be printed, shown in a notebook, and saved as a picture.

This is the one place that imports upwards, and it does so only when something is shown.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any


class Shown:
    """A mixin for printing. `render.objects` lays out each kind of object, or uses its `repr`."""

    def __str__(self) -> str:
        from graphtap.render import objects

        return objects.as_text(self)

    def _repr_html_(self) -> str:
        from graphtap.render import objects

        return objects.as_html(self)


def save_explanation(explanation: Any, path: Path) -> None:
    from graphtap.render import saliency

    saliency.save(explanation, path)
