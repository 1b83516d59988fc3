"""Declares every setting, with its default, its help and the values that it allows."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from platformdirs import user_data_path
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from tenure.engine.audit.errors import BadQuestion, Mistake
from tenure.engine.audit.records.witnesses import Witness
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.times.parsing import is_age, moment, require_one_reading
from tenure.gateway.tenancy import readings
from tenure.kernels.cpu import instruction_sets
from tenure.ops.settings import model_tables, spellings
from tenure.ops.settings.spellings import Address, Gigabytes, Price, Tokens

STORAGE = "data_dir", "database_url", "checkpoint_dir", "archive_dir"  # the settings that every command takes

Port = Annotated[int, Field(ge=0, le=65535)]
WorkerCount = Annotated[int, Field(ge=1, le=10_000)]
RankCount = Annotated[int, Field(ge=1, le=128)]
AutoOrOff = Annotated[
    Literal["auto", "off"], spellings.word(on="auto", true="auto", yes="auto", false="off", no="off", none="off")
]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class BadSettings(Mistake):
    pass


def _archive_location(text: str) -> str:
    if not re.match(r"[A-Za-z][\w+]+://", text):
        return str(Path(text).expanduser().absolute())
    if urlsplit(text).password is not None:
        raise BadSettings(
            "--archive-dir is recorded in the audit log, so it may not hold a password. Give credentials through "
            "the environment, as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return text


def _age(text: str) -> str:
    if not is_age(text):
        raise ValueError("it should be a span, such as 12h, 30d or 6mo")
    return text


def _instruction_set(text: str) -> str:
    if (name := text.replace("_", "-")) not in instruction_sets.runnable():
        raise ValueError(instruction_sets.in_words())
    return name


Age = Annotated[str, AfterValidator(_age)]
InstructionSet = Annotated[str, AfterValidator(_instruction_set)]


class Settings(BaseSettings):
    """Each field is also a flag, and its description is the flag's help."""

    model_config = SettingsConfigDict(env_prefix="TENURE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False)

    data_dir: AbsolutePath = Field(
        default_factory=lambda: user_data_path("tenure"),
        description="Holds the database and the secrets. Default: your user data folder.",
    )
    database_url: str | None = Field(None, description="sqlite:///... or postgresql://... Default: DATA_DIR/tenure.db.")
    checkpoint_dir: AbsolutePath | None = Field(
        None, description="Holds the signed checkpoints, best on another volume. Default: DATA_DIR/checkpoints."
    )
    archive_dir: Annotated[str, Field(min_length=1), AfterValidator(_archive_location)] | None = Field(
        None,
        description="Holds the log's archive: a folder, or a URI like s3://BUCKET/PATH. Default: DATA_DIR/archive.",
    )

    model: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1, description="A hub name or a folder.")
    revision: str | None = Field(
        None,
        min_length=1,
        description="A branch, tag or commit of a hub model. Default: the newest of its main branch.",
    )
    served_model_name: spellings.Names = Field(
        (), description="What clients call the model, and then any aliases, with commas between them. Default: --model."
    )
    # It has no flag. `each_model` gives the settings that each table leads to.
    models: Annotated[tuple[dict[str, Any], ...], NoDecode, BeforeValidator(model_tables.as_settings)] = ()
    generation_config: AutoOrOff = Field(
        "auto", description="auto uses the checkpoint's sampling defaults for the fields that a request leaves out."
    )
    input_price: Price = Field(None, description="The price of a million prompt tokens, in any currency. Default: 0.")
    cached_input_price: Price = Field(None, description="The same, from the prefix cache. Default: --input-price.")
    output_price: Price = Field(None, description="The price of a million output tokens. Default: 0.")
    host: Address = Field("127.0.0.1", description="Address of the tenant port.")
    port: Port = Field(8000, description="The tenant port. 0 takes a free one.")
    admin_host: Address = Field("127.0.0.1", description="Address of the admin port.")
    admin_port: Port = Field(8001, description="The admin port. 0 takes a free one.")
    tls_cert: AbsolutePath | None = Field(
        None, description="A PEM certificate chain. With it, both ports speak only TLS."
    )
    tls_key: AbsolutePath | None = Field(None, description="Its private key. Default: in the same file.")
    cors_origins: spellings.Origins = Field(
        (), description="The origins whose pages may call the tenant port from a browser, with commas between them."
    )

    context_window: Annotated[Annotated[int, Field(ge=2)] | None, spellings.COUNT_OR_AUTO] = Field(
        None, description="Most tokens in one request, prompt and output together. Default: all that fits."
    )
    prefill_pool_tokens: Tokens = Field(None, description="Size of the prefill pool. Default: from free memory.")
    decode_pool_tokens: Tokens = Field(None, description="Size of the decode pool. Default: from free memory.")
    prefill_pool_states: Annotated[int, Field(ge=1)] | None = Field(
        None, description="A hybrid's states in the prefill pool, most of them snapshots. Default: from its tokens."
    )
    decode_pool_states: Annotated[int, Field(ge=1)] | None = Field(
        None, description="A hybrid's states in the decode pool, one for each running sequence. Default: likewise."
    )
    adapter_pages: Annotated[int, Field(ge=0, le=4096)] | None = Field(
        None,
        description="Each worker's room for loaded adapters. One takes a page for every 16 of its rank. "
        "Default: 32, or as many as free memory allows.",
    )
    page_size: int = Field(32, ge=1, le=4096, description="Tokens in a page.")
    device: Annotated[Literal["auto", "cpu", "cuda"], spellings.word(gpu="cuda")] = Field(
        "auto", description="auto takes a GPU if there is one."
    )
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], spellings.DTYPE] = Field(
        "auto", description="Precision of weights and KV."
    )
    quantize: Annotated[
        Literal["int8", "int4"] | None, spellings.word(none=None, off=None, false=None, q8="int8", q4="int4")
    ] = Field(
        None, description="Round the weights at load, for speed and memory. A quantised checkpoint needs no flag."
    )
    speculate: AutoOrOff = Field(
        "auto", description="auto drafts tokens where that is faster. It never changes an answer."
    )
    draft_model: str | None = Field(
        None, min_length=1, description="A small model with the same tokenizer, to draft with. A hub name or a folder."
    )
    kernels: Annotated[Literal["auto", "native", "reference", "triton"], spellings.word()] = Field(
        "auto", description="Which kernels to use."
    )
    instruction_set: Annotated[InstructionSet | None, spellings.word(auto=None)] = Field(
        None,
        description="Run on the CPU with this one, such as baseline. It never changes an answer. Default: the fastest.",
    )
    threads: Annotated[Annotated[int, Field(ge=1, le=256)] | None, spellings.COUNT_OR_AUTO] = Field(
        None, description="Threads for the kernels of each rank. Default: the usable cores, shared among the ranks."
    )
    tensor_parallel: RankCount = Field(
        1, description="Split the model over this many GPUs, or CPU processes. It never changes an answer."
    )

    max_requests: Annotated[int, Field(gt=0), spellings.COUNT] = Field(
        1024, description="Most requests running or queued. More get 503."
    )
    max_batch: int = Field(256, ge=1, le=4096, description="Most requests in one decode step.")
    min_batch: Annotated[int, Field(ge=1, le=4096)] | None = Field(
        None,
        description="A decode step shrinks to give each tenant its share, but not below this. Default: 16; GPU, 128.",
    )
    chunk_tokens: Annotated[Annotated[int, Field(ge=1, le=8192)] | None, spellings.COUNT_OR_AUTO] = Field(
        None, description="Most prompt tokens in one prefill step. Default: 256; GPU, 2048."
    )
    prefix_cache_seconds: Annotated[int, Field(ge=0), spellings.SECONDS] = Field(
        300, description="How long a cached page is kept after its last use. 0 caches nothing."
    )
    offload_memory: spellings.Size = Field(
        None, description="Host memory for cached pages that leave the prefill pool, such as 4GB. Default: none."
    )
    offload_dir: AbsolutePath | None = Field(
        None, description="Holds offloaded pages, encrypted. Default with --offload-disk: DATA_DIR/offload."
    )
    offload_disk: spellings.Size = Field(
        None,
        description="Disk for offloaded pages, such as 100GB. Default with --offload-dir: a tenth of what is free.",
    )
    client_timeout_seconds: Annotated[float, Field(gt=0), spellings.SECONDS] = Field(
        75, description="How long a client may take to send headers or a body, or read nothing."
    )
    drain_seconds: Annotated[float, Field(ge=0), spellings.SECONDS] = Field(
        20, description="How long running requests get to finish at shutdown."
    )
    recheck_share: Annotated[float, spellings.SHARE] = Field(
        0.01, ge=0, le=1, description="The share of responses that are computed again and compared, from 0 to 1."
    )

    ray: str | None = Field(None, description="Run the workers on Ray: `local`, or its head's HOST:PORT.")
    cell: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")] = Field(
        "default", description="With --ray, the cell that this gateway and its workers form. Each replays its own log."
    )
    prefill_workers: WorkerCount | None = Field(None, description="With --ray. Default: as many as there were, or 1.")
    decode_workers: WorkerCount | None = Field(None, description="Likewise.")
    prefill_tensor_parallel: RankCount | None = Field(
        None, description="With --ray, the ranks of each prefill worker. Default: --tensor-parallel."
    )
    decode_tensor_parallel: RankCount | None = Field(None, description="Likewise.")

    log_format: Annotated[Literal["auto", "json", "text"], spellings.word(plain="text")] = Field(
        "auto", description="auto is text on a terminal, else JSON."
    )
    log_level: Annotated[
        Literal["info", "warning", "error"],
        spellings.word(debug="info", trace="info", warn="warning", critical="error", fatal="error"),
    ] = Field("info", description="info has a line for each request.")
    log_disk_gb: Gigabytes = Field(
        None, description="Room for the database, to forecast when it fills. Default: a SQLite file's own disk."
    )
    archive_after: Age | None = Field(
        None, description="Archive the log once it is this old, as in 7d. Default: never."
    )
    expire_after: Age | None = Field(
        None, description="Delete the archive for good once it is this old, as in 2y. Default: never."
    )
    witness: spellings.Witnesses = Field(
        (),
        repr=False,
        description="VERIFIER_KEY@URL of a witness, which cosigns the log. May be repeated. "
        "A question trusts only these, and needs no URL.",
    )

    @field_validator("*", mode="before")
    @classmethod
    def _is_not_misread(cls, value: object, field: ValidationInfo) -> object:
        name = str(field.field_name)
        if isinstance(value, str) and not value.strip() and cls.model_fields[name].default != ():
            raise ValueError("It is empty. Give it a value, or leave it out")  # an empty path is the working folder
        # A share cannot be in the thousands, and a price such as 1.125 needs its third decimal.
        is_decimal = name == "recheck_share" or (name.endswith("_price") and not str(value).strip().endswith("0"))
        if readings.is_numeric(cls.model_fields[name].annotation) and not (is_decimal and isinstance(value, str)):
            readings.require_plain_number(value)
        return value

    @field_validator("expire_after")
    @classmethod
    def _deletes_only_what_was_meant(cls, span: str | None, others: ValidationInfo) -> str | None:
        try:
            require_one_reading(span, "expire_after")
        except BadQuestion as error:
            raise ValueError(str(error).rstrip(".")) from error
        archive_after, now = others.data.get("archive_after"), now_ms()
        if span and archive_after and moment(span, now) > moment(archive_after, now):
            raise ValueError(
                f"It is shorter than archive_after, which is {archive_after}. A log expires after it is archived"
            )
        return span

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: object, **__: object
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Only `load_settings` reads the environment."""
        return (init_settings,)

    @property
    def shares_cluster(self) -> bool:
        return self.ray not in (None, "local")

    @property
    def witnesses(self) -> list[Witness]:
        return list(map(Witness.parse, self.witness))

    def witnesses_to_serve_with(self) -> list[Witness]:
        if lacking := next((each for each in self.witnesses if not each.url), None):
            raise BadSettings(f"--witness gives no URL for {lacking.name!r}. A server needs VERIFIER_KEY@URL.")
        return self.witnesses

    @property
    def names(self) -> tuple[str, ...]:
        """The model's name, and then its aliases."""
        return self.served_model_name or (self.model,)

    def each_model(self) -> dict[str | None, "Settings"]:
        """By the model's label, which is its name if there are several models, and otherwise None."""
        if not self.models:
            return {None: self}
        if clash := next((name for name in model_tables.IDENTIFYING if name in self.model_fields_set), None):
            raise BadSettings(f"The settings have both [[models]] and {flag(clash)}. Remove the one or the other.")
        shared, each = self.model_dump(exclude={"models"}, exclude_unset=True), []
        for number, table in enumerate(self.models, 1):
            try:
                each.append(Settings(**shared | table))
            except ValidationError as error:
                name = str((first := error.errors()[0])["loc"][0])
                raise bad_value(f"{name} in {model_tables.place(number)}", table[name], first["msg"]) from error
        return {own.names[0] if len(each) > 1 else None: own for own in each}

    def chosen_models(self) -> list["Settings"]:
        """For a command that serves nothing, where --model chooses one of the [[models]], or else replaces them."""
        if not self.models or "model" not in self.model_fields_set:
            return list(self.each_model().values())
        given = self.model_dump(exclude_unset=True, exclude={"models"})
        shared = {name: value for name, value in given.items() if name not in model_tables.IDENTIFYING}
        each = Settings(**shared).model_copy(update={"models": self.models}).each_model().values()
        matches = [own for own in each if self.model in own.names] or [own for own in each if self.model == own.model]
        if not matches:
            return [Settings(**given)]
        return [matches[0].model_copy(update={"revision": self.revision or matches[0].revision})]

    def ranks_of(self, pool: str) -> int:
        own = self.prefill_tensor_parallel if pool == "prefill" else self.decode_tensor_parallel
        return own or self.tensor_parallel


def bad_value(source: str, value: object, problem: str) -> BadSettings:
    return BadSettings(f"{source} is {value!r}. {sentence(problem)}")


def sentence(problem: str) -> str:
    return problem.removeprefix("Value error, ") + "." * (not problem.endswith("?"))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
