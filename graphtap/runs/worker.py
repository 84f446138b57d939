"""The work on one batch, which is the same in this process and on a worker."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from graphtap.datasets.preprocessing import Preparer
from graphtap.datasets.samples import Chunk, Samples
from graphtap.runs.batch import Batch
from graphtap.runs.computing import Computer
from graphtap.runs.store.shards import Writer


@dataclass
class Done:
    """A batch whose shard waits to be moved into the store."""

    index: int
    # None if every sample was skipped.
    batch: Batch | None
    skipped: list[tuple[Any, str]]
    notes: list[str] = field(default_factory=list)


@dataclass
class Worker:
    prepare: Preparer
    compute: Computer
    writer: Writer | None

    def read(self, chunk: Chunk) -> tuple[Samples, dict[str, Any]]:
        """The part that can run ahead, in threads."""
        identity = {} if self.writer is None else self.writer.identity(chunk)
        return self.prepare(chunk), identity

    def run(self, samples: Samples, identity: dict[str, Any]) -> Done:
        """The shard is written before any callback runs, so none can change what is stored."""
        batch = self.compute(samples) if len(samples) else None
        done = Done(samples.index, batch, samples.skipped)
        if self.writer is not None:
            done.notes = self.writer.write(samples, batch, identity, self.compute.survey.constants)
        return done
