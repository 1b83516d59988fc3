"""Archiving and expiry as tests use them, every answer that they must leave alone, and a real S3 server."""

import os
import shutil
import subprocess
import urllib.request
from contextlib import suppress

import pytest

from tenure.engine.audit.queries import pages, requests
from tenure.engine.audit.queries.affected import affected
from tenure.engine.audit.queries.sql import run_sql
from tenure.engine.audit.queries.tenant import reached, report
from tenure.engine.audit.replay import follower, waypoints
from tenure.engine.audit.retention import archiving, expiry, space
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.times.period import Period
from tenure.ops.storage.inquiries import open_inquiry, open_keeper
from tests.support.system import free_port, require, wait_for

ALL_EVENTS = "SELECT * FROM page_events ORDER BY boot, seq, page, kind"


def use_small_segments(monkeypatch, records=400):
    monkeypatch.setattr(waypoints, "SEGMENT_RECORDS", records)
    monkeypatch.setattr(follower, "_BATCH_RECORDS", records // 4)


def archive(settings, before=None):
    with open_keeper(settings, "test") as keeper:
        done = archiving.archive(keeper, before or now_ms() + 1)
        assert space.give_back(keeper.database) is None
    return done


def expire(settings, before=None):
    with open_keeper(settings, "test") as keeper:
        return expiry.expire(keeper, before or now_ms() + 1)


def ask(settings, question, *arguments, **options):
    with open_inquiry(settings, "test") as inquiry:
        return question(inquiry, *arguments, **options)


def problems(settings):
    return ask(settings, lambda inquiry: inquiry.verify())["problems"]


def events(settings):
    return ask(settings, run_sql, ALL_EVENTS)["rows"]


def every_answer(settings, request_ids, tenants):
    ever = Period()
    with open_inquiry(settings, "test") as inquiry:
        answers = [
            affected(inquiry, ever),
            affected(inquiry, ever, rebuild=True),
            requests.find(inquiry, ever),
            *(requests.request(inquiry, request_id) for request_id in request_ids),
            *(pages.page(inquiry, ever, pool, page) for pool in ("prefill", "decode") for page in (0, 3)),
            *(question(inquiry, ever, tenant) for question in (report, reached) for tenant in tenants),
            run_sql(inquiry, ALL_EVENTS),
            run_sql(
                inquiry, f"SELECT * FROM page_events WHERE request_id = '{request_ids[0]}' ORDER BY seq, page, kind"
            ),
            run_sql(
                inquiry, f"SELECT count(*) AS n FROM page_events WHERE request_id = '{request_ids[0]}' OR page = 1"
            ),
            run_sql(inquiry, "SELECT * FROM responses ORDER BY request_id"),
            run_sql(inquiry, "SELECT * FROM exposures ORDER BY request_id, source_request_id"),
        ]
    for answer in answers:
        del answer["evidence"]["as_of"]
    return answers


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """The URI of a folder in an empty bucket, on a MinIO server that contacts nothing else."""
    minio, port = require(shutil.which("minio"), "MinIO's server"), free_port()
    for name, value in {
        "ACCESS_KEY_ID": "tenure",
        "SECRET_ACCESS_KEY": "secret-key",
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    (tmp_path / "minio" / "logs").mkdir(parents=True)
    own = {"ROOT_USER": "tenure", "ROOT_PASSWORD": "secret-key", "UPDATE": "off", "BROWSER": "off", "CI_CD": "on"}
    variables = os.environ | {f"MINIO_{name}": value for name, value in own.items()} | {"HOME": str(tmp_path)}
    command = [minio, "server", tmp_path / "minio", "--address", f"127.0.0.1:{port}", "--quiet"]

    def is_ready():
        with suppress(OSError):
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(health, timeout=5).status == 200

    health = f"http://127.0.0.1:{port}/minio/health/cluster"
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(is_ready)
            yield f"s3://logs/tenure?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
        finally:
            server.kill()
