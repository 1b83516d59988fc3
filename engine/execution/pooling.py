"""Runs an embedding model or a reranker, whose program gives a prompt one vector in place of logits."""

from collections.abc import Sequence

import numpy as np

from tenure.engine.api import Failure, Sample
from tenure.engine.execution.culprits import Results
from tenure.engine.execution.runner import ModelRunner
from tenure.engine.execution.step import Run
from tenure.kernels.interface import Span


class PoolingRunner(ModelRunner):
    def _step(self, runs: Sequence[Run], spans: Sequence[Span]) -> Results:
        """Only a prompt's last chunk has a `sample_for`, and so a row of the result."""
        typed = [
            span._replace(second_text=run.sample_for.second_text) if run.sample_for else span
            for run, span in zip(runs, spans, strict=True)
        ]
        rows = self._program.run(typed, self._pools)
        self.on_launch()
        vectors = rows.cpu().numpy().astype("<f4")
        ended = (run.holder for run in runs if run.sample_for)
        return {
            holder: [Sample(0, vector=vector.tobytes())]
            if is_finite
            else Failure(holder, "model_error", "the vector is not finite")
            for holder, vector, is_finite in zip(ended, vectors, np.isfinite(vectors).all(1), strict=True)
        }
