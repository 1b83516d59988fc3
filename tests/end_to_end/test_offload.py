"""KV offload in a whole server, with real files. Log-probabilities are compared exactly."""

import asyncio
import errno
import os
import random
import shutil
from pathlib import Path

import pytest

from tenure.engine.audit.queries.pages import page
from tenure.engine.audit.queries.requests import request
from tenure.engine.audit.times.period import Period
from tenure.engine.offload import closing
from tenure.gateway.tenancy import accounts, leaving
from tenure.ops.loading.models import load
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.inquiries import open_keeper
from tenure.ops.storage.opening import open_database
from tests.support.archives import archive, problems, use_small_segments
from tests.support.bodies import receipt_of
from tests.support.databases import query
from tests.support.families import servable
from tests.support.models import REAL_MODEL
from tests.support.ranks import followers_of
from tests.support.servers import serving
from tests.support.speculation import make_drafts_pay
from tests.support.system import eventually, wait_for

long = pytest.mark.long
CHATS = [random.Random(seed).choices(range(3, 200), k=100) for seed in range(9)]
POOL = {"prefill_pool_tokens": 112}  # for one chat
UNSCRUBBED = """SELECT count(CASE kind WHEN 'allocate' THEN 1 END) - count(CASE kind WHEN 'scrub' THEN 1 END)
                FROM page_events WHERE pool IN ('host', 'disk')"""


async def turn(server, prompt, **body):
    """The answer with its log-probabilities, and the cached tokens."""
    reply = (await server.complete(prompt, max_tokens=3, temperature=0, logprobs=1, ignore_eos=True, **body)).json
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def fill(server, chats=CHATS, **body):
    for chat in chats:
        await turn(server, chat, **body)
    await eventually(lambda: not any(tier.unwritten for tier in server.parts.tiers))


async def all_clean(server):
    await eventually(lambda: server.sql("SELECT DISTINCT verdict FROM responses") == [("clean",)])


@pytest.fixture(autouse=True)
def no_rank_is_left():
    yield
    for follower in followers_of(os.getpid()):
        follower.kill()


def files(folder):
    return list(folder.rglob("*.page"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("smollm3", {}),
        ("qwen3_5", {"prefill_pool_states": 4}),
        pytest.param("qwen3_5", {"prefill_pool_states": 4, "tensor_parallel": 2}, marks=long),
        pytest.param("gemma3", {"draft_model": "smollm3"}, marks=long),
    ],
)
async def test_a_next_turn_from_either_tier_has_the_bits_of_a_cold_run(
    serve, family_checkpoint, real_checkpoint, tmp_path, monkeypatch, family, options
):
    def folder(name):
        return servable(family_checkpoint(name), tmp_path / name, real_checkpoint)

    make_drafts_pay(monkeypatch)
    drafts = {"draft_model": folder(options["draft_model"])} if "draft_model" in options else {"speculate": "off"}
    tiers = {"offload_memory": "150KB", "offload_dir": tmp_path / "offload", "offload_disk": "50MB"}
    server = await serve(model=folder(family), **POOL, **tiers, **options | drafts)
    other = server.tenant("other")
    await fill(server)
    turns = [[*chat[:98], 7, 8, 9] for chat in reversed(CHATS)]
    warm = [await turn(server, prompt) for prompt in turns]
    cold = [await turn(server, prompt, key=other) for prompt in turns]
    assert [answer for answer, _ in warm] == [answer for answer, _ in cold]
    assert ({cached for _, cached in warm}, {cached for _, cached in cold}) == ({96}, {0})
    await all_clean(server)
    sent = server.sql("SELECT DISTINCT pool, cache_group FROM page_events WHERE kind = 'share'")
    assert {pool for pool, _ in sent} >= {"host", "disk"}
    assert {name for pool, name in sent if pool == "disk"} == {group.name for group in server.runtime.groups}


async def test_damaged_files_and_a_deleted_folder_are_counted_misses(serve, tmp_path):
    server = await serve(**POOL, offload_disk="1MB")
    folder = tmp_path / "data" / "offload"
    expected, _ = await turn(server, CHATS[0])

    def rotate():
        contents = [file.read_bytes() for file in files(folder)]
        for file, content in zip(files(folder), contents[1:] + contents[:1], strict=True):
            file.write_bytes(content)

    for damage, cached in [(rotate, 0), (lambda: shutil.rmtree(folder), 0), (lambda: None, 96)]:
        await fill(server, CHATS[1:2], cache_salt=str(id(damage)))
        damage()
        assert await turn(server, CHATS[0]) == (expected, cached)
    await all_clean(server)
    status = (await server.ask("GET", "/admin/workers")).json
    assert (status["disabled_because"], status["workers"][0]["tiers"]["disk"]["pages"]["damaged"]) == (None, 12)
    metrics = (await server.ask("GET", "/metrics")).text.splitlines()
    assert any(line.startswith("tenure_offload_pages") and '"damaged"' in line and "12" in line for line in metrics)
    assert any(line.startswith("tenure_pages{") and 'pool="disk"' in line for line in metrics)


@pytest.mark.parametrize("end", ["suspension", "closing", "no prefix cache", "kill switch"])
async def test_an_operators_decision_reaches_every_tier(serve, tmp_path, end):
    server = await serve(**POOL, offload_memory="400B", offload_disk="1MB")
    other = server.tenant("other")
    await fill(server, CHATS[:1], key=other)
    await fill(server, CHATS[:4])
    if end == "kill switch":
        assert (await server.ask("POST", "/admin/models/disable", reason="test")).status == 200
    elif end == "no prefix cache":
        server.change(accounts.update_tenant, "acme", prefix_cache=False)
    else:
        server.change(*[(accounts.set_suspended, "acme", True), (leaving.close_tenant, "acme")][end == "closing"])
    await eventually(lambda: server.sql(f"{UNSCRUBBED} AND tenant = 'acme'") == [(0,)])
    assert len(server.sql("SELECT DISTINCT pool FROM page_events WHERE tenant = 'acme'")) == 4
    if end == "kill switch":
        await eventually(lambda: server.sql(UNSCRUBBED) == [(0,)] and not files(tmp_path))
    else:
        assert len(files(tmp_path)) <= 6
        assert (await turn(server, CHATS[0], key=other))[1] == 96


async def test_erasure_reaches_the_tiers_even_if_the_name_is_taken_again_before_the_server_looks(serve):
    server = await serve(**POOL, offload_memory="400B", offload_disk="1MB")
    await fill(server, CHATS[:4])
    await all_clean(server)
    assert all(tier.used for tier in server.parts.tiers)
    with open_keeper(server.parts.settings, "test") as keeper:
        leaving.erase_tenant(keeper, "acme")
    key = server.tenant("acme")
    await eventually(lambda: server.sql(UNSCRUBBED) == [(0,)])
    assert [(await turn(server, CHATS[0], key=key))[1] for _ in range(2)] == [0, 96]


async def test_a_trip_changes_no_receipt_and_the_questions_show_it(serve):
    server = await serve(**POOL, offload_memory="400B", offload_disk="1MB")
    first = (await server.complete(CHATS[0], max_tokens=1)).request_id
    await all_clean(server)
    verdict = "SELECT v.* FROM replay_verdicts v JOIN audit_requests USING (request) WHERE request_id = :id"

    async def findings():
        receipt = await receipt_of(server, first)
        return server.sql(verdict, id=first), receipt | {"issued_at": None, "signature": None}

    before = await findings()
    await fill(server, CHATS[1:4])
    second = (await server.complete(CHATS[0], max_tokens=1)).request_id
    await server.settle()
    await all_clean(server)
    assert (await findings(), before[1]["verdict"]) == (before, "clean")

    inquiry = server.service.audit.inquiry
    wrote, read = [await asyncio.to_thread(request, inquiry, one) for one in (first, second)]
    assert {event["detail"].split(",")[0] for event in wrote["timeline"] if event["event"] == "receive"} == {
        "decode-0",
        "prefill-0-host",
        "prefill-0-disk",
    }
    assert read["pages"][0]["written_by"] == [{"writer": first, "tenant": "acme", "slots": 16}]
    holders = (await asyncio.to_thread(page, inquiry, Period(), "disk", 0))["holders"]
    assert [(one["request_id"], one["shared"]) for one in holders][:2] == [(first, False), (second, True)]


@pytest.mark.parametrize("can_delete", [True, False])
async def test_shutdown_scrubs_the_tiers_or_logs_what_is_left_as_lost(
    family_checkpoint, real_checkpoint, tmp_path, monkeypatch, can_delete
):
    def refuse(path, unlink=Path.unlink, **options):
        if path.suffix == ".page":
            raise OSError(errno.EROFS, "Read-only file system")
        unlink(path, **options)

    use_small_segments(monkeypatch)
    model = servable(family_checkpoint("smollm3"), tmp_path / "model", real_checkpoint)
    pools = POOL | {"decode_pool_tokens": 112, "page_size": 16, "threads": 1, "speculate": "off"}
    settings = Settings(data_dir=tmp_path / "data", model=model, offload_memory="50KB", offload_disk="9MB", **pools)
    async with serving(settings, [load(settings)]) as server:
        await fill(server, CHATS[:4] * 2)
        on_disk = len(files(tmp_path))
        if not can_delete:
            monkeypatch.setattr(Path, "unlink", refuse)
            monkeypatch.setattr(closing, "_PATIENCE_SECONDS", 0.5)
    left = 0 if can_delete else on_disk
    assert on_disk > 0
    assert len(files(tmp_path)) == left
    with open_database(settings, create=False) as database:
        assert query(database, UNSCRUBBED) == query(database, "SELECT count(*) FROM page_events WHERE kind = 'lost'")
        assert query(database, UNSCRUBBED) == [(left,)]
    archive(settings)
    assert problems(settings) == []


@long
def test_after_a_crash_the_tiers_pages_are_lost_and_their_files_go(launch, tenure, tmp_path):
    key = tenure.json("tenants", "create", "acme")["api_key"]
    flags = "--prefill-pool-tokens", 128, "--offload-memory", "3MB", "--offload-dir", tmp_path / "offload"
    server = launch(*flags)
    assert server.printed("host pool") == "3 MB of memory"
    for chat in CHATS[:5]:
        server.sdk(key).completions.create(model=REAL_MODEL, prompt=chat, max_tokens=1)
    wait_for(lambda: files(tmp_path / "offload"))
    tenure("backup", tmp_path / "backup")
    assert not files(tmp_path / "backup")
    server.kill()
    old = set(files(tmp_path / "offload"))
    server = launch(*flags)
    wait_for(lambda: not old & set(files(tmp_path / "offload")))
    assert (server.stop(), list((tmp_path / "offload").iterdir())) == (0, [])
    lost = tenure.json("audit", "sql", "SELECT DISTINCT pool FROM page_events WHERE kind = 'lost' AND tenant = 'acme'")
    assert {"host", "disk"} <= {row["pool"] for row in lost["rows"]}
    tenure("audit", "verify")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"offload_memory": "10B"}, "one page of the cache takes 64"),
        ({"offload_memory": "900TB"}, "is free beside"),
        ({"offload_dir": "/dev/null/offload"}, "Give another --offload-dir"),
    ],
)
async def test_tiers_that_cannot_work_are_refused(serve, options, words):
    with pytest.raises(BadSettings, match=words):
        await serve(**options)
