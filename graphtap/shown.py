"""Lets an object of any layer be printed, and shown in a notebook.

This is the one place that imports upwards, and it does so only when something is shown.
"""

from __future__ import annotations


class Shown:
    """`graphtap.render.objects` lays out each kind of object; any other shows as its `repr`."""

    def __str__(self) -> str:
        from graphtap.render import objects

        return objects.as_text(self)

    def _repr_html_(self) -> str:
        from graphtap.render import objects

        return objects.as_html(self)
