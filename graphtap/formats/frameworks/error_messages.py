"""Messages for a framework's own exceptions, and for a package that is not installed."""

from __future__ import annotations

from graphtap.errors import ModelError


def one_line(error: BaseException) -> str:
    """An exception's root cause in one line, without the pages of advice that frameworks add."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    paragraphs = [" ".join(part.split()) for part in text.split("\n\n") if part.strip()]
    wrapped = len(paragraphs) > 1 and paragraphs[0].startswith("Exception encountered")
    return f"{type(error).__name__}: {' '.join(paragraphs[: 1 + wrapped])[:400]}"


def missing_package(what: str, extra: str, cause: ImportError) -> ModelError:
    return ModelError(
        f"{what} needs {cause.name or 'a package'}, which cannot be imported ({cause}). "
        f"Install graphtap with its extra `{extra}`: `pip install '.[{extra}]'` in its folder."
    )
