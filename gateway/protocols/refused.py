"""The fields of other servers that would change an answer, and that Tenure does not implement.

Each is refused by name, unless it is null or has one of the harmless values that are listed with it.
"""

from typing import Any, NamedTuple


class Refusal(NamedTuple):
    harmless: list[Any]
    reason: str


def refusing(names: str, reason: str, *harmless: Any) -> dict[str, Refusal]:
    return dict.fromkeys(names.split(), Refusal(list(harmless), reason))


def allowing(names: str, refused: dict[str, Refusal]) -> dict[str, Refusal]:
    """For a route that implements some of what the others refuse."""
    return {name: refusal for name, refusal in refused.items() if name not in names.split()}


_WOULD_DIFFER = "it would be ignored, and the answer would not be the one asked for"
_EMPTY: tuple[Any, ...] = False, "", [], {}
STATELESS = "Tenure stores no content, so send the whole conversation each time"

EVERYWHERE = {
    **refusing(
        "guided_json guided_choice guided_regex guided_grammar grammar json_schema regex ebnf",
        "use `structured_outputs`, or this protocol's own field for a schema, such as `response_format`",
        "",
    ),
    **refusing(
        "min_tokens stop_token_ids bad_words allowed_token_ids use_beam_search continue_final_message mirostat "
        "include_stop_str_in_output repetition_detection logits_processors watermarking vllm_xargs documents",
        _WOULD_DIFFER,
        *_EMPTY,
    ),
    **refusing("skip_special_tokens include_reasoning add_generation_prompt typical_p", _WOULD_DIFFER, True),
    **refusing("thinking_token_budget", _WOULD_DIFFER, -1),
    **refusing("prompt_logprobs logprob_token_ids", "use `echo` with `logprobs` on /v1/completions", []),
    **refusing(
        "return_token_ids return_tokens_as_token_ids return_token_offsets return_prompt_text return_weight_versions",
        "the response would lack what it asks for",
        False,
    ),
    **refusing("kv_transfer_params ec_transfer_params prompt_embeds", "only Tenure writes into its KV cache", *_EMPTY),
    **refusing("images image_data audio_data video_data multi_modal_data", "this server reads only text", *_EMPTY),
    **refusing("truncate_prompt_tokens", "a prompt is never shortened"),
    **refusing("chat_template", "only the model's own template is run", ""),
    **refusing("moderation", "this server moderates nothing"),
}
