"""Turns the tokens that the engine generates for one sequence into deltas of text."""

from collections.abc import Sequence
from typing import NamedTuple

from tenure.engine.api import FinishReason, Output, Progress, Sample, State, Submission
from tenure.gateway.chat.parsing.splitter import thinking_splitter
from tenure.gateway.generation.request import Generation
from tenure.gateway.text.transcript import Transcript
from tenure.gateway.text.vocabulary import Vocabulary


class Delta(NamedTuple):
    choice: int  # the sequence's number. With several prompts, the numbering continues from one prompt to the next.
    text: str
    samples: list[tuple[int, Sample]]  # each token, with the offset of its text in the choice's output
    finish: FinishReason | None
    stop: str | None = None  # the stop string that ended the choice, if any
    scores: Sequence[Sample] = ()  # the prompt's log-probabilities, if requested. Only the first delta has them.
    thought: str = ""  # the thinking, which comes before any text
    is_thinking: bool = False  # the thinking is still open after this delta
    vector: bytes = b""  # from an embedding or reranking model, as in a Sample

    @property
    def size(self) -> int:
        """How many tokens a reply must render for this delta, counting their log-probability alternatives."""
        example = self.samples[0][1] if self.samples else self.scores[0] if self.scores else None
        return (len(self.samples) + len(self.scores)) * (1 + len(example.alternatives)) if example else 0


def joined(deltas: Sequence[Delta]) -> Delta:
    samples = [sample for delta in deltas for sample in delta.samples]
    text, thought = "".join(delta.text for delta in deltas), "".join(delta.thought for delta in deltas)
    return deltas[-1]._replace(text=text, thought=thought, samples=samples, scores=deltas[0].scores)


class Choice:
    def __init__(
        self, submission: Submission, vocabulary: Vocabulary, generation: Generation, begins_text: bool
    ) -> None:
        """`begins_text` says that the output is a text of its own, and does not continue the prompt's."""
        self.prompt_tokens = self.cached_tokens = 0
        self.finish: FinishReason | None = None
        self.thinking = thinking_splitter(generation.style)
        self.submission = submission
        self._vocabulary = vocabulary
        self._tag_tokens = generation.style.tag_tokens
        self._transcript = Transcript(generation.stops)
        self._spell = vocabulary.first_spelling if begins_text else vocabulary.spelling

    def note(self, progress: Progress) -> bool:
        """Records the prompt's usage once the engine starts on it, and returns whether this call did so.

        A prompt is charged once, so only its first choice records anything.
        """
        if progress.state is State.QUEUED or self.prompt_tokens or self.submission.choice:
            return False
        self.prompt_tokens, self.cached_tokens = len(self.submission.prompt), progress.cached_tokens
        return True

    def take(self, output: Output) -> Delta:
        sample, transcript, offset = output.sample, self._transcript, self._transcript.length
        number = self.submission.sequence
        if self.submission.max_tokens == 0:  # it ran only to score the prompt, or for its vector
            self.finish = "length"
            return Delta(number, "", [], "length", scores=sample.prompt, vector=sample.vector)
        is_hidden = self._vocabulary.is_hidden(sample.token, self._tag_tokens)
        spelling = b""
        if output.finish != "stop" and not is_hidden:
            spelling, self._spell = self._spell(sample.token), self._vocabulary.spelling
        last = bool(output.finish)
        thought, answer = self.thinking.divide(transcript.decode(spelling, last=last), last=last)
        text = transcript.release(answer, last=last)
        self.finish = "stop" if transcript.stopped else output.finish
        samples, stop = [(offset, sample)], transcript.stopped
        return Delta(number, text, samples, self.finish, stop, sample.prompt, thought, self.thinking.is_open)
