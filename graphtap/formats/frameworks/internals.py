"""The private parts of the frameworks that graphtap uses, which any release may remove.

Ask for one before the model runs, so that its loss is not reported as the model's fault.
"""

from __future__ import annotations

import importlib.metadata
import pkgutil
from typing import Any

from graphtap.errors import ModelError

# The newest release of each package that is known to have all of these parts.
_KNOWN_GOOD = {"jax": "0.10", "keras": "3.16", "mlx": "0.32", "torch": "2.13"}


def internal(path: str) -> Any:
    """The private part at a dotted path, which starts with the name of its package."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as cause:
        raise _lost(path.partition(".")[0], path) from cause


def internal_attribute(package: str, owner: Any, name: str) -> Any:
    """A private attribute of one of a package's objects."""
    try:
        return getattr(owner, name)
    except AttributeError as cause:
        raise _lost(package, f"{type(owner).__name__}.{name}") from cause


def _lost(package: str, part: str) -> ModelError:
    return ModelError(
        f"graphtap needs {part}, which {package} {importlib.metadata.version(package)} does not "
        f'have. Upgrade graphtap, or run `pip install "{package}=={_KNOWN_GOOD[package]}.*"`.'
    )
