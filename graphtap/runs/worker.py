"""The work on one batch, which is the same in this process and on a worker."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from graphtap.datasets.preprocessing import Preprocessor
from graphtap.datasets.samples import Chunk, Samples
from graphtap.runs.batch import Batch
from graphtap.runs.batch_runner import BatchRunner
from graphtap.runs.store.shards import Writer


@dataclass
class FinishedBatch:
    """A computed batch, whose shard is written but not yet moved into the store."""

    index: int
    # None if every sample was skipped.
    batch: Batch | None
    skipped: list[tuple[Any, str]]
    notes: list[str] = field(default_factory=list)


@dataclass
class Worker:
    """Decodes, runs and writes batches."""

    prepare: Preprocessor
    compute: BatchRunner
    writer: Writer | None

    def read(self, chunk: Chunk) -> tuple[Samples, dict[str, Any]]:
        """Decode a chunk and fingerprint it. This part can run ahead, in threads."""
        identity = {} if self.writer is None else self.writer.identity(chunk)
        return self.prepare(chunk), identity

    def run(self, samples: Samples, identity: dict[str, Any]) -> FinishedBatch:
        """Compute a batch and write its shard, before any callback can change it."""
        batch = self.compute(samples) if len(samples) else None
        done = FinishedBatch(samples.index, batch, samples.skipped)
        if self.writer is not None:
            done.notes = self.writer.write(
                samples, batch, identity, self.compute.finder.known.constants
            )
        return done
