"""Opens what graphtap has stored."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from graphtap.results import open_file


def open(path: str | os.PathLike[str]) -> Any:
    """Read back a `.npz` or `.safetensors` file as a `Result`, or a store's folder as a `Run`."""
    if os.path.isdir(path):
        from graphtap.runs.store.reading import Run

        return Run(Path(path))
    return open_file(Path(path))
