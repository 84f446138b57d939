"""Notes and names, which are written for a terminal, as a page shows them."""

from __future__ import annotations

import os
import re

from markupsafe import Markup

from graphtap.render.terminal import safe_lines

_PATH_START = re.compile(r"""(?:^|(?<=[\s'"`(=]))(?:/|[A-Za-z]:[\\/])""")
_PATH_END = re.compile(r"""[\s'"`),;:.]|$""")
_BETWEEN_PARTS = re.compile(r"(?<=[^\W_][/._])(?=[^\W_])")
_LONGEST_PATH, _LONGEST_WHOLE = 1024, 20


def prose(note: str) -> Markup:
    """A note with `code` set as code, and with files named without their folders."""
    parts = re.split("`([^`]+)`", safe_lines(without_folders(note)))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts)
    )


def breakable(name: str) -> Markup:
    """A text whose long names can wrap between their parts."""
    words = safe_lines(name).split(" ")
    parts = (_BETWEEN_PARTS.split(w) if len(w) > _LONGEST_WHOLE else [w] for w in words)
    return Markup(" ").join(map(Markup("<wbr>").join, parts))


def short_paths(*paths: str) -> list[str]:
    """The names of some files, with as few of their folders as tell them apart."""
    parts = [re.split(r"[\\/]", path) for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        found = ["/".join(own[-count:]) for own in parts]
        if len(set(found)) == len(set(paths)):
            return found
    return list(paths)


def without_folders(text: str) -> str:
    """Tensors have names like paths, so only what is on the disk counts as one."""
    at = 0
    while start := _PATH_START.search(text, at):
        at = start.start()
        rest = text[at : at + _LONGEST_PATH]
        tried = [rest[: end.start()] for end in _PATH_END.finditer(rest)]
        path = next(filter(os.path.exists, reversed(tried)), "")
        name = os.path.basename(os.path.normpath(path)) if path else ""
        text = text[:at] + name + text[at + len(path) :] if name else text
        at += len(name) or 1
    return text
