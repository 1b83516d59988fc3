"""Reads vectors.txt, and computes a vector's digests."""

import hashlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tenure.engine.models.files import ModelFiles
from tests.arithmetic import checkpoints
from tests.arithmetic.answers import (
    Question,
    engine_logits,
    engine_sample,
    engine_vectors,
    plain_logits,
    plain_sample,
    plain_vectors,
)
from tests.arithmetic.models import MODELS

FILE = Path(__file__).with_name("vectors.txt")
PUBLISHED = {
    "SmolLM2-135M-Instruct": ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac")
}

# A token is sampled at every position, with these settings in turn.
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.3, "top_k": 20},
    {"temperature": 2, "min_p": 0.05},
    {"temperature": 1.5, "top_k": 50, "top_p": 0.8, "min_p": 0.01},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.7, "logit_bias": ((7, 2.1), (9, -5))},
]


class Vector(NamedTuple):
    model: str
    dtype: str
    quantize: str | None
    length: int

    def __str__(self):
        return "-".join(str(part) for part in self if part)

    def files(self, folder):
        if self.model in PUBLISHED:
            return ModelFiles.locate(*PUBLISHED[self.model])
        return checkpoints.write(folder / self.model, MODELS[self.model])

    @property
    def tokens(self):
        return (checkpoints.hashed("tokens", (self.length,), "<u2") % 211).tolist()

    @property
    def prompts(self):
        """Only for a model that gives vectors, which then stand in the place of its logits."""
        config = MODELS.get(self.model, {})
        return (
            [self.tokens[: self.length // n] for n in (1, 3, 7)] if config.keys() & {"pooling", "num_labels"} else None
        )

    def by_engine(self, files, kernels):
        return self.by_each(files, [kernels])[0]

    def by_each(self, files, all_kernels):
        compute = engine_vectors if self.prompts else engine_logits
        found = compute(all_kernels, files, self.dtype, self.quantize, self.prompts or self.tokens)
        return [
            self._digests(logits, partial(engine_sample, kernels)) | {"fingerprint": fingerprint.digest}
            for kernels, (logits, fingerprint) in zip(all_kernels, found, strict=True)
        ]

    def by_plain_implementation(self, files):
        """It knows nothing of fingerprints."""
        compute = plain_vectors if self.prompts else plain_logits
        return self._digests(compute(files, self.dtype, self.quantize, self.prompts or self.tokens), plain_sample)

    def _digests(self, logits, sample):
        """The first half of the tokens so far counts as the prompt, and the rest as the output."""
        if self.prompts:
            assert np.isfinite(logits).all()
            return {"logits": _digest(logits), "tokens": "-" * 12, "logprobs": "-" * 12}
        tokens, samples, logprobs = self.tokens, [], []
        for last, row in enumerate(logits):
            prompt, output = tokens[: last // 2 + 1], tokens[last // 2 + 1 : last + 1]
            token, logprob, best = sample(row, Question(prompt, output, SETTINGS[last % len(SETTINGS)], 7, last % 3))
            samples.append(token)
            logprobs += [logprob, *np.ravel(best)]
        return {"logits": _digest(logits), "tokens": _digest(samples), "logprobs": _digest(logprobs)}


def _digest(numbers):
    return hashlib.sha256((np.asarray(numbers, "<f8") + 0.0).tobytes()).hexdigest()[:12]  # the sum makes -0 into 0


def read():
    """Each vector, with its digests by name."""
    heading, *rows = (line.split() for line in FILE.read_text().splitlines() if not line.startswith("#"))
    return {
        Vector(model, dtype, quantize.strip("-") or None, int(length)): dict(zip(heading[4:], digests, strict=True))
        for model, dtype, quantize, length, *digests in rows
    }
