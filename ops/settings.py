"""Settings, from flags, then TENURE_* variables, then a TOML file."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_data_path
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

Port = Annotated[int, Field(ge=0, le=65535)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class BadSettings(Exception):
    pass


class Settings(BaseSettings):
    """Each field is also a flag, and its description is the flag's help."""

    model_config = SettingsConfigDict(env_prefix="TENURE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    data_dir: Folder = Field(
        default_factory=lambda: user_data_path("tenure"),
        description="Holds the database and the secrets. Default: your user data folder.",
    )
    database_url: str | None = Field(None, description="sqlite:///... or postgresql://... Default: DATA_DIR/tenure.db.")
    checkpoint_dir: Folder | None = Field(
        None, description="Holds the signed checkpoints, best on another volume. Default: DATA_DIR/checkpoints."
    )

    model: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1, description="A hub name or a folder.")
    host: str = Field("127.0.0.1", min_length=1, description="Address of the tenant port.")
    port: Port = Field(8000, description="The tenant port. 0 takes a free one.")
    admin_host: str = Field("127.0.0.1", min_length=1, description="Address of the admin port.")
    admin_port: Port = Field(8001, description="The admin port. 0 takes a free one.")

    context_window: Annotated[int, Field(ge=2)] | None = Field(
        None, description="Most tokens in one request, prompt and output together. Default: all that fits."
    )
    prefill_pool_tokens: PositiveInt | None = Field(
        None, description="Size of the prefill pool. Default: from free memory."
    )
    decode_pool_tokens: PositiveInt | None = Field(
        None, description="Size of the decode pool. Default: from free memory."
    )
    page_size: int = Field(32, ge=1, le=4096, description="Tokens in a page.")
    device: Literal["auto", "cpu"] = Field("auto", description="Where the model runs.")
    dtype: Literal["auto", "bfloat16", "float32"] = Field("auto", description="Precision of weights and KV.")
    kernels: Literal["auto", "native", "reference"] = Field("auto", description="Which kernels to use.")
    threads: Annotated[int, Field(ge=1, le=256)] | None = Field(
        None, description="Threads for the kernels. Default: one for each usable core."
    )

    max_requests: PositiveInt = Field(1024, description="Most requests running or queued. More get 503.")
    max_batch: int = Field(256, ge=1, le=4096, description="Most requests in one decode step.")
    chunk_tokens: int = Field(
        256, ge=1, le=8192, description="Most prompt tokens in one prefill step; fewer late in a prompt."
    )
    prefix_cache_seconds: NonNegativeInt = Field(
        300, description="How long a cached page is kept after its last use. 0 caches nothing."
    )
    client_timeout_seconds: PositiveFloat = Field(
        75, description="How long a client may take to send headers or a body, or read nothing."
    )
    drain_seconds: NonNegativeFloat = Field(20, description="How long running requests get to finish at shutdown.")


def load_settings(flags: dict[str, Any], config: Path | None) -> Settings:
    given = {name: value for name, value in flags.items() if value is not None}
    environment = EnvSettingsSource(Settings)()
    from_file = _read_toml(config) if config else {}
    try:
        return Settings(**from_file | environment | given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if name in given:
            source = flag(name)
        else:
            source = f"TENURE_{name.upper()}" if name in environment else f"{name} in {config}"
        raise BadSettings(f"{source} is {first['input']!r}. {first['msg']}.") from error


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        raw = path.expanduser().read_bytes()
        document = tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BadSettings(f"Cannot read the settings in {path}: {error}") from error
    settings = {name.replace("-", "_"): value for name, value in document.items()}
    for name in settings.keys() - Settings.model_fields.keys():
        close = difflib.get_close_matches(name, Settings.model_fields, n=1)
        hint = f"Did you mean {close[0]}?" if close else "Settings are named like their flags, outside any table."
        raise BadSettings(f"{path} sets {name}, which is not a setting. {hint}")
    return settings
