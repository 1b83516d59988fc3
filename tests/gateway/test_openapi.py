import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from tenure.gateway.tenant_port import tenant_app


@pytest.mark.parametrize("examples", ["4", pytest.param("25", marks=pytest.mark.long)])
async def test_the_description_has_every_route_and_schemathesis_finds_no_fault(serve, tiny_model, tmp_path, examples):
    server = await serve(model=str(tiny_model), prefill_pool_tokens=128, max_requests=8)
    described = (await server.call("GET", "/openapi.json")).json["paths"]
    paths = {route.resource.canonical for route in tenant_app(server.service).router.routes()}
    assert set(described) == {path for path in paths if "{base}" not in path}  # the others are aliases

    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", checks]
    command += [
        "--header",
        f"x-api-key: {server.key}",
        "--seed",
        "1",
        "--max-examples",
        examples,
        "--phases",
        "fuzzing",
    ]
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout[-6000:]
    assert server.sql("SELECT count(*) > 0 FROM responses WHERE outcome = 'completed'") == [(True,)]
