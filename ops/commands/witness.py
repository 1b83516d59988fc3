"""tenure witness: a witness of one's own, for a customer or an auditor."""

import asyncio
import re
from typing import Annotated

import typer
from platformdirs import user_data_path

from tenure.ops.commands.flags import AsJson, Config
from tenure.ops.commands.printing import print_result
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.settings.sources import load_settings
from tenure.ops.witness.cosigner import Cosigner
from tenure.ops.witness.folder import WitnessFolder
from tenure.verify.errors import Refused
from tenure.verify.notes import Algorithm, VerifierKey

witness = typer.Typer(help="Run a witness, which cosigns a log only while that has one history.", no_args_is_help=True)

_PORT = 8003

DataDir = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="Holds the witness's key and state. Default: tenure-witness, in your user data."),
]


@witness.command("key")
def show_key(
    data_dir: DataDir = None,
    name: Annotated[str | None, typer.Option(help="For a new key, such as example.com/witness.")] = None,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Print the witness's verifier key, which logs and tenants pin. The first call makes the key."""
    if name is not None and not (re.fullmatch(r"[^\s+,;]{1,200}", name) and name.isprintable()):
        raise BadSettings(f"--name is {name!r}. It may have up to 200 characters, and no space, +, comma or semicolon.")
    key = str(_folder(load_settings({"data_dir": data_dir}, config)).key(name).verifier)
    print_result({"verifier_key": key}, as_json, key)


@witness.command()
def serve(
    logs: Annotated[
        list[str], typer.Option("--log", metavar="VERIFIER_KEY", help="From `tenure audit log-key`. May be repeated.")
    ],
    data_dir: DataDir = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[str | None, typer.Option(metavar="PORT", help=f"0 takes a free one. Default: {_PORT}.")] = None,
    config: Config = None,
) -> None:
    """Cosign these logs' checkpoints, as c2sp.org/tlog-witness says, and refuse any fork or rollback."""
    from tenure.ops.process.ports import listen  # these are slow to import
    from tenure.ops.witness.port import witness_until_signalled

    settings = load_settings({"data_dir": data_dir, "host": host, "port": port}, config)
    known, folder = list(map(_log_key, logs)), _folder(settings)
    key, number = folder.key(), settings.port if "port" in settings.model_fields_set else _PORT
    with folder.locked():
        cosigner = Cosigner(folder, key, known)
        with listen(settings.host, number, "--host or --port") as listener:
            asyncio.run(witness_until_signalled(cosigner, listener, str(key.verifier)))


def _folder(settings: Settings) -> WitnessFolder:
    is_given = "data_dir" in settings.model_fields_set
    return WitnessFolder(settings.data_dir if is_given else user_data_path("tenure-witness"))


def _log_key(text: str) -> VerifierKey:
    try:
        key = VerifierKey.parse(text)
    except Refused as error:
        raise BadSettings(f"--log is wrong. {error} `tenure audit log-key` prints a log's key.") from error
    if key.algorithm is not Algorithm.ED25519:
        raise BadSettings(f"--log is the key of the witness {key.name!r}. `tenure audit log-key` prints a log's key.")
    return key
