"""Pages and figures from the templates beside this file, each one file that works offline.

Escaping is on, in SVG too, so a name from a model is only ever text. A page extends `base.html`
and fills its blocks `style`, `body` and `script`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from graphtap.errors import byte_size
from graphtap.formats.files import atomic, check_writable
from graphtap.render.prose import breakable, prose
from graphtap.render.terminal import number, safe_lines


def _printable(value: Any) -> Any:
    """A value without control characters, which XML forbids and which can reorder text."""
    return safe_lines(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _verbatim(name: str) -> Markup:
    """A file beside the templates that is no template, such as a library."""
    return Markup(files("graphtap.render").joinpath("templates", name).read_text("utf-8"))


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("graphtap.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(number=number, byte_size=byte_size, prose=prose, breakable=breakable)
    templates.globals["verbatim"] = _verbatim
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates


def render(template: str, **context: Any) -> Markup:
    """A template filled in. The result can be given to another, which does not escape it again."""
    return Markup(_templates().get_template(template).render(context))


def write(path: Path, text: str, sources: Iterable[Path] = ()) -> None:
    """Write a page or figure whole or not at all, and never over one of `sources`."""
    check_writable(path, sources)
    with atomic(path) as partial:
        partial.write_text(text, "utf-8")
