"""Replay in stretches gives what one replay from start to end gives, whatever the waypoints say."""

import asyncio
import dataclasses

import pytest

from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.replay import parallel
from tenure.engine.audit.replay.parallel import replay_stretch
from tenure.engine.audit.times.period import Period
from tenure.ops.cluster.spread import over_ray
from tenure.ops.storage.inquiries import open_inquiry
from tenure.ops.storage.opening import open_database
from tenure.ops.storage.spread import over_cores
from tests.support.archives import archive, events, problems, use_small_segments
from tests.support.incidents import tamper


def rebuild(settings, spread, monkeypatch):
    """Returns the answer, how many stretches there were, and how many of them had to be replayed again."""
    stretches, stands_at, matches = [], parallel._stands_at, []

    def counting(given):
        for stretch, replayed in spread(given):
            stretches.append(stretch)
            yield stretch, replayed

    with open_inquiry(settings, "test") as inquiry, monkeypatch.context() as patch:
        patch.setattr(parallel, "_stands_at", lambda *place: matches.append(stands_at(*place)) or matches[-1])
        answer = affected(dataclasses.replace(inquiry, spread=spread and counting), Period(), rebuild=True)
    return answer | {"evidence": answer["evidence"]["problems"]}, len(stretches), len(stretches) - sum(matches)


def here(stretches):
    return ((stretch, replay_stretch(stretch)) for stretch in stretches)


@pytest.mark.parametrize("where", ["cores", pytest.param("ray", marks=pytest.mark.long)])
def test_stretches_are_replayed_in_other_processes_from_the_database_and_the_archive(incident, monkeypatch, where):
    use_small_segments(monkeypatch)
    settings = incident.settings
    spread = over_cores if where == "cores" else over_ray(settings.model_copy(update={"ray": "local"}), True)
    whole = rebuild(settings, None, monkeypatch)[0]
    archive(settings, min(reply_times(settings)[len(incident.replies) // 2 :]))
    answer, stretches, repeated = rebuild(settings, spread, monkeypatch)
    assert (answer, stretches > 4, repeated) == (whole, True, 0)


def reply_times(settings):
    with open_database(settings, create=False) as database, database.read() as connection:
        return connection.exec_driver_sql("SELECT started FROM audit_requests ORDER BY seq").scalars().all()


@pytest.mark.parametrize(
    "forgery",
    [
        "state = json_set(state, '$.state.pools.1.content', json('{}'))",  # the pages that were not scrubbed look empty
        "state = json_set(state, '$.writers', json('{}'))",
        "state = '{'",
        "heads = json_set(heads, '$[0][1]', json_extract(heads, '$[0][1]') + 7)",
        "heads = '[[13, 999999, \"f\"]]'",
    ],
)
def test_a_forged_waypoint_changes_no_verdict(incident, monkeypatch, forgery):
    use_small_segments(monkeypatch)
    whole = rebuild(incident.settings, None, monkeypatch)[0]
    tamper(incident.settings.data_dir, f"UPDATE replay_waypoints SET {forgery};", stealthily=True)
    assert rebuild(incident.settings, here, monkeypatch)[0] == whole
    assert whole["affected_responses"] == len(incident.leaks)


def test_damage_in_one_stretch_is_carried_into_those_after_it(incident, monkeypatch):
    use_small_segments(monkeypatch)
    rebuild(incident.settings, None, monkeypatch)
    tamper(incident.settings.data_dir, "DELETE FROM audit_pages WHERE seq BETWEEN 500 AND 510;", stealthily=True)
    answer, _, repeated = rebuild(incident.settings, here, monkeypatch)
    assert (answer["complete"], repeated > 0) == (False, True)
    assert answer == rebuild(incident.settings, None, monkeypatch)[0]


async def test_a_clusters_chains_are_cut_archived_and_replayed_together(cluster, monkeypatch):
    use_small_segments(monkeypatch, 200)
    for pool in ("prefill", "prefill", "decode", "decode"):
        await cluster.add(pool)
    server = await cluster.gateway()
    for wave in range(6):
        await asyncio.gather(*(server.complete(list(range(9 + n, 60 + wave)), max_tokens=20) for n in range(8)))
        await server.service.audit.auditor.next_round()
    await cluster.stop_gateways()
    await cluster.kill("decode-1")

    def check():
        settings = cluster.settings
        answer, stretches, repeated = rebuild(settings, here, monkeypatch)  # from the waypoints of live replay
        assert (answer["complete"], answer["verdicts"]["clean"], stretches > 2, repeated) == (True, 48, True, 0)
        rows, done = events(settings), archive(settings)
        assert (len(done.segments) > 2, done.problems) == (True, [])
        assert (rebuild(settings, here, monkeypatch)[::2], problems(settings)) == ((answer, 0), [])
        assert events(settings)[: len(rows) // 8] == rows[: len(rows) // 8]
        assert len(events(settings)) >= len(rows)

    await asyncio.to_thread(check)
