"""Starts or joins Ray, with token authentication on and without contacting anything outside the cluster.

Ray reads its environment variables when it is imported, so this module imports it only after setting them.
"""

import importlib.util
import logging
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from site import getuserbase
from unittest.mock import patch

from tenure.engine.audit.files import write_file
from tenure.ops.settings import BadSettings, Settings

REAL_HOME = "RAY_TENURE_HOME"
_HEADLESS_SECONDS = 14 * 86_400  # how long processes outlive Ray's head node, which serving does not need
_NAMESPACE = "tenure"
_OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum. No KV, prompt or output goes through the object store.


def require_installed(needed_by: str) -> None:
    if not importlib.util.find_spec("ray"):
        raise BadSettings(f"{needed_by} needs Ray: install Tenure with the `cluster` extra.")


def environment(settings: Settings, *, new_token: bool) -> dict[str, str]:
    variables = {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_IMPORT_WARNING": "1"}
    if settings.ray != "local":  # by default every process exits a minute after losing Ray's head node
        variables["RAY_gcs_rpc_server_reconnect_timeout_s"] = str(_HEADLESS_SECONDS)
    own = settings.data_dir / "secrets" / "ray.token"
    if not (os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")):
        usual = Path.home() / ".ray" / "auth_token"
        if new_token and not own.exists():
            write_file(own, secrets.token_hex(32).encode())
        if not (found := next(filter(Path.exists, (own, usual)), None)):
            raise BadSettings(
                f"There is no token for Ray. Copy the head's secrets/ray.token to {own}, or set RAY_AUTH_TOKEN."
            )
        variables["RAY_AUTH_TOKEN_PATH"] = str(found)
    return variables


def node_environment(settings: Settings) -> dict[str, str]:
    """Even with usage reports off, Ray's head node queries three clouds' metadata services to learn where it runs.

    Only a config file in $HOME prevents that. So Ray gets its own $HOME, and each worker restores the real one.
    """
    home = settings.data_dir / "ray"
    home.mkdir(0o700, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {"HOME": str(home), REAL_HOME: str(Path.home()), "PYTHONUSERBASE": getuserbase()}


def node_options() -> list[str]:
    return ["--disable-usage-stats", f"--object-store-memory={_OBJECT_STORE_BYTES}"]


@contextmanager
def connected(settings: Settings, local_cpus: int) -> Iterator[None]:
    local = settings.ray == "local"
    # With cluster mode off, Ray uses the address that it is given, instead of probing for a route to a public address.
    os.environ |= environment(settings, new_token=local) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray

    common = {"namespace": _NAMESPACE, "logging_level": logging.ERROR, "log_to_driver": False}
    if local:
        with patch.dict(os.environ, node_environment(settings)):
            ray.init(
                "local",
                num_cpus=local_cpus,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _node_ip_address="127.0.0.1",
                _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
                **common,
            )
    else:
        here = _own_address(str(settings.ray))
        try:
            ray.init(settings.ray, _node_ip_address=here, **common)
        except Exception as error:  # Ray's errors have no common base class
            advice = "This host must be one of its nodes (`tenure node`), and have its token."
            first_line = str(error).partition("\n")[0]
            raise BadSettings(f"Cannot join Ray at {settings.ray}: {first_line} {advice}") from error
    try:
        yield
    finally:
        leaving = threading.Thread(target=ray.shutdown, daemon=True)  # shutdown blocks if the head node is gone
        leaving.start()
        leaving.join(30 if local else 5)


def _own_address(head: str) -> str:
    """Returns this host's IP address on the route to the head node."""
    host, _, port = head.rpartition(":")
    if not port.isdigit() or "/" in host or int(port) > 65535:
        raise BadSettings(f"--ray is {head!r}. Use `local`, or the head's HOST:PORT.")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as probe:
            return str(probe.getsockname()[0])
    except OSError as error:
        raise OSError(f"Cannot reach Ray's head at {head}: {error}. `tenure node --head` starts one.") from error
