import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tenure.gateway.watchdog.canaries import Canaries


async def test_a_changed_answer_trips_the_switch_even_against_an_earlier_starts_baseline(server):
    await Canaries(server.service, server.service.models.find()).round()
    restarted = Canaries(server.service, server.service.models.find())
    await restarted.round()
    assert (+server.service.metrics.canary_results, server.service.models.find().switch.reason) == (
        {"matched": 4},
        None,
    )
    assert server.engine.workers()[0].pages["cached"] == 0

    memory = server.runtime.executors["decode"].memories[0]
    scatter = memory.scatter
    memory.scatter = lambda page, slots, payload: scatter(
        page, slots, b"\1" + payload[1:]
    )  # after G3, and unseen by the log
    await Canaries(server.service, replace(server.service.models.find(), fingerprint="another")).round()
    assert server.service.models.find().switch.reason is None
    await restarted.round()
    assert "differs from its first" in server.service.models.find().switch.reason
    assert (await server.complete()).error["code"] == "model_disabled"

    await server.ask("POST", "/admin/models/enable", new_baseline=True)
    await restarted.round()
    assert server.service.models.find().switch.reason is None


async def test_a_timeout_only_alerts(server, caplog):
    script = server.says("late")
    script.allowed.clear()
    await Canaries(server.service, server.service.models.find(), timeout_seconds=0.05).round()
    script.allowed.set()
    assert "got no answer" in caplog.text
    assert (+server.service.metrics.canary_results, (await server.complete()).status) == ({"unanswered": 1}, 200)


@pytest.mark.parametrize(("busy", "minutes"), [(False, [15, 30, 45]), (True, [1, 2, 3])])
async def test_an_idle_server_is_probed_less_often(server, monkeypatch, busy, minutes):
    canaries, slept, rounds = Canaries(server.service, server.service.models.find()), [], []

    async def sleep(seconds):
        slept.append(seconds)
        if busy:
            await server.complete()

    async def count_a_round():
        rounds.append(sum(slept) / 60)
        if len(rounds) == 3:
            raise asyncio.CancelledError

    monkeypatch.setattr("tenure.gateway.watchdog.canaries.asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(canaries, "round", count_a_round)
    with pytest.raises(asyncio.CancelledError):
        await canaries.run()
    assert rounds == minutes
