"""What a response's entries show. A finding in any of them stands, whatever a later one says."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .entries import Entry

FINDINGS = "exposed", "crossed", "blank"  # the verdicts that are findings, worst first


class Standing(NamedTuple):
    entries: list[Entry]  # of one response, oldest first

    @property
    def verdict(self) -> str:
        verdicts = [entry.verdict for entry in self.entries]
        return next((finding for finding in FINDINGS if finding in verdicts), verdicts[-1])

    @property
    def differed(self) -> bool:
        return any(entry.differed for entry in self.entries)

    @property
    def disclosed(self) -> bool:
        return any(entry.disclosed for entry in self.entries)

    @property
    def is_affected(self) -> bool:
        """A faulty response that delivered nothing affects nobody."""
        return self.disclosed or (self.verdict in FINDINGS and any(entry.delivered_tokens for entry in self.entries))

    @property
    def findings(self) -> list[str]:
        name = self.entries[0].request_id
        sentences = {
            f"The verdict on {name} is `{self.verdict}`.": self.verdict in FINDINGS,
            f"{name} gave other output when it was computed again.": self.differed,
            f"The data of {name} reached another tenant.": self.disclosed,
        }
        return [sentence for sentence, holds in sentences.items() if holds]


def standings(entries: Iterable[Entry]) -> dict[str, Standing]:
    """By each response's id."""
    by_response = defaultdict(list)
    for entry in entries:
        by_response[entry.request_id].append(entry)
    return {name: Standing(own) for name, own in by_response.items()}


def adapter_finding(digest: str) -> str:
    return f"The adapter {digest} was used for another tenant."


def severity(verdict: str) -> int:
    return len(FINDINGS) - FINDINGS.index(verdict) if verdict in FINDINGS else 0
