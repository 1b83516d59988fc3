"""What a precision costs in quality: the KL divergence of its next-token distributions from those of float32."""

import functools
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics as manual

import torch
from torch import Tensor

from tenure.engine.models.files import ModelFiles
from tenure.engine.models.model import load_model
from tenure.gateway.text.vocabulary import Vocabulary
from tenure.kernels.interface import Kernels, Span
from tenure.kernels.shapes import Precision

_TOPICS = "objects", "naming", "exceptions", "truth"  # prose from Python's manual, which comes with Python
_TOKENS = 512  # of each

Logits = Callable[[Sequence[int]], Tensor]


class Judge:
    def __init__(self, files: ModelFiles, kernels: Kernels) -> None:
        self._files, self._kernels = files, kernels
        vocabulary = Vocabulary(files)
        self._texts = [
            vocabulary.encode(" ".join(manual[name].split()), add_special=False)[:_TOKENS] for name in _TOPICS
        ]

    def divergence(self, logits_of: Logits) -> float:
        """The mean over all positions, in nats."""
        each = [
            (exact.exp() * (exact - logits_of(tokens).log_softmax(1))).sum(1)
            for tokens, exact in zip(self._texts, self._exact, strict=True)
        ]
        return float(torch.cat(each).mean())

    def tenure(self, dtype: torch.dtype, quantize: Precision | None) -> Logits:
        model = load_model(self._files, self._kernels, dtype, _TOKENS, quantize)

        def logits_of(tokens: Sequence[int]) -> Tensor:
            pools = [memory.kv for memory in model.scratch(_TOKENS, _TOKENS)]  # each text's state must start from zero
            return model.program.run([Span(tokens, 0, [[0]] * len(pools), len(tokens))], pools).cpu()

        return logits_of

    @functools.cached_property
    def _exact(self) -> list[Tensor]:
        logits_of = self.tenure(torch.float32, None)
        return [logits_of(tokens).log_softmax(1) for tokens in self._texts]
