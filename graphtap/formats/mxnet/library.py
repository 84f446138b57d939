"""Imports MXNet, and keeps it from fusing operators and from printing."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from graphtap.errors import DeviceError
from graphtap.support.forks import ForkSafeLock
from graphtap.support.mxnet_import import as_mxnet_expects

# Binding changes the environment and the standard error, which all threads share.
_BINDING = ForkSafeLock()


def import_mxnet() -> Any:
    """The `mxnet` package. NumPy is left as it was found."""
    if sys.modules.get("mxnet") is not None:
        return sys.modules["mxnet"]
    try:
        with as_mxnet_expects():
            import mxnet
    except (ImportError, OSError, AttributeError) as cause:
        for name in [name for name in sys.modules if name.startswith("mxnet.")]:
            del sys.modules[name]
        raise DeviceError(
            f"MXNet cannot be imported: {str(cause).splitlines()[0]}. Run "
            '`pip install "graphtap[mxnet]"` (on Python 3.13, `pip install --no-deps mxnet`), or '
            "leave the engine at onnxruntime, which needs no MXNet."
        ) from cause
    return mxnet


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Bind executors without operator fusion, which computes some networks wrongly."""
    key = "MXNET_SUBGRAPH_BACKEND"
    with _BINDING, _unlogged(key.encode()):
        before, os.environ[key] = os.environ.get(key), "NONE"
        try:
            yield
        finally:
            if before is None:
                del os.environ[key]
            else:
                os.environ[key] = before


@contextlib.contextmanager
def _unlogged(word: bytes) -> Iterator[None]:
    """Drop the lines with `word` from the standard error. No setting silences MXNet's log."""
    with contextlib.ExitStack() as undo:
        # A process may have no standard error, or nowhere to hold it.
        with contextlib.suppress(OSError):
            held, real = undo.enter_context(tempfile.TemporaryFile()), os.dup(2)

            @undo.callback
            def restore() -> None:
                os.dup2(real, 2)
                os.close(real)
                held.seek(0)
                if rest := b"".join(line for line in held if word not in line):
                    os.write(2, rest)

            os.dup2(held.fileno(), 2)
        yield


def plain(error: Exception) -> str:
    """MXNet's message without its stack trace and source paths."""
    text = str(error).split("Stack trace")[0].strip().rpartition("MXNetError: ")[2]
    return " ".join(re.sub(r"\[[\d:]+\] \S+:\d+: ", "", text).split())[:400]
