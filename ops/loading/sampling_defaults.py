"""Reads the sampling defaults in a checkpoint's generation_config.json."""

import logging
from typing import Any

from pydantic import ValidationError

from tenure.engine.audit.receipts.bindings import SamplingDefaults
from tenure.engine.models.files import ModelFiles
from tenure.gateway.protocols.fields import Generating
from tenure.ops.settings import Settings

log = logging.getLogger(__name__)


def read_sampling_defaults(settings: Settings, files: ModelFiles) -> SamplingDefaults:
    """As in vLLM, `do_sample` plays no part. A value that no request could send is left out, with a warning."""
    if settings.generation_config == "off":
        return SamplingDefaults()
    given = files.read_json("generation_config.json", required=False)
    usable: dict[str, Any] = {}
    for name in SamplingDefaults.__struct_fields__:
        if (value := given.get(name)) is None:
            continue
        try:
            usable[name] = as_in_a_request(name, value)
        except ValueError as error:
            log.warning(
                "In generation_config.json of %s, %s is %r, and is ignored. %s.", files.name, name, value, error
            )
    return SamplingDefaults(**usable)


def as_in_a_request(name: str, value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("It should be a number")
    try:
        return getattr(Generating.model_validate({name: value}).sampling(), name)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from error
