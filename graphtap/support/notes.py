"""Notes: what a user should know in order to read a result."""

from __future__ import annotations

import enum
from collections.abc import Iterable


class NoteKind(enum.Enum):
    """How long a note stays true. Code selects notes by kind, and never by their wording."""

    # True of the model, the tap or the data. A plain `str` has this kind.
    GENERAL = enum.auto()
    # Describes how one batch was run, and says nothing of the others.
    ONE_BATCH = enum.auto()
    # Reports an assumed input shape, which real inputs replace.
    ASSUMED_SHAPE = enum.auto()
    # Names the work that runs on the CPU in place of the device.
    FALLBACK = enum.auto()
    # Says that a training mode was turned off or left on. A diff's verdict repeats it.
    MODE = enum.auto()
    # Says that the numbers may be wrong, and so comes before all others.
    WARNING = enum.auto()


class Note(str):
    """A sentence with a kind. To users, and in files, it is a plain `str`."""

    kind: NoteKind

    def __new__(cls, text: str, kind: NoteKind = NoteKind.GENERAL) -> Note:
        note = super().__new__(cls, text)
        note.kind = kind
        return note


def of_kind(notes: Iterable[str], kind: NoteKind) -> list[str]:
    """The notes of one kind."""
    return [note for note in notes if _kind_of(note) is kind]


def without_kind(notes: Iterable[str], kind: NoteKind) -> list[str]:
    """The notes of every other kind."""
    return [note for note in notes if _kind_of(note) is not kind]


def warnings_first(notes: Iterable[str]) -> list[str]:
    """The notes in their order, but with the warnings at the start."""
    return sorted(notes, key=lambda note: _kind_of(note) is not NoteKind.WARNING)


def _kind_of(note: str) -> NoteKind:
    return note.kind if isinstance(note, Note) else NoteKind.GENERAL
