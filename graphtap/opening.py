"""Opens what graphtap has stored."""

from __future__ import annotations

import os
from pathlib import Path

from graphtap.results import Result, open_file


def open(path: str | os.PathLike[str]) -> Result:
    """Read back a `.npz` or `.safetensors` file."""
    return open_file(Path(path))
