"""Channels, and the outbox that holds messages until the log is durable."""

from types import SimpleNamespace

import pytest

from tenure.engine.audit.records.facts import Head
from tenure.engine.protocol.channel import SILENCE_SECONDS, NetworkChannel
from tenure.engine.protocol.messages import Disconnected
from tenure.engine.protocol.outbox import Outbox


@pytest.fixture
def channel():
    channel = NetworkChannel(lambda first, messages: channel.sent.extend(messages), lambda: None)
    channel.sent, channel.heard = [], []
    channel.on_message = channel.heard.append
    return channel


@pytest.mark.parametrize(
    ("numbers", "heard", "closed"),
    [([0, 1, 2], [0, 1, 2], False), ([0, 0, 1, 0], [0, 1], False), ([0, 2, 3], [0], True), ([1, 0], [], True)],
    ids=["in order", "repeated", "lost", "reordered"],
)
def test_a_channel_delivers_in_order_or_closes(channel, numbers, heard, closed):
    for number in numbers:
        channel.receive(number, Disconnected(number))
    assert ([message.worker for message in channel.heard], channel.closed) == (heard, closed)


def test_silence_closes_a_channel_only_while_it_is_listened_to(channel):
    for _ in range(2 * SILENCE_SECONDS):
        channel.tick(listening=False)
    assert not channel.closed
    for _ in range(SILENCE_SECONDS):
        channel.tick()
    assert channel.closed


def test_a_message_waits_for_all_that_was_logged_before_the_outbox_was_flushed(channel):
    journal = SimpleNamespace(head=Head(1, 3), last_seq=4)
    outbox = Outbox(journal)
    outbox.send(channel, Disconnected(0))
    journal.last_seq = 5
    assert (outbox.flush(), channel.sent) == (5, [])

    outbox.send(channel, Disconnected(1))
    journal.head, journal.last_seq = Head(1, 5), 6
    assert (outbox.flush(), channel.sent) == (6, [Head(1, 5), Disconnected(0)])
