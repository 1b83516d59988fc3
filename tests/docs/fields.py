"""Which of a request's fields each route honours, ignores and refuses."""

OPTION_OBJECTS = {"stream_options", "text", "reasoning", "thinking", "output_config", "metadata"}

# The server ignores any field that it does not know. These are the ones that an SDK or vLLM can send, and that are safe
# to ignore. A test fails when an SDK gains a field that is not listed, so that someone decides about it.
IGNORED_EVERYWHERE = """
    service_tier store prompt_cache_key prompt_cache_retention priority request_id session_id stream_interval
    stream_options.include_obfuscation stream_options.continuous_usage_stats length_penalty truncation_side
    spaces_between_special_tokens routed_experts_prompt_start media_io_kwargs mm_processor_kwargs mm_payload
    return_mm_kwargs
"""
IGNORED = {
    "/v1/completions": "",
    "/v1/chat/completions": "metadata prediction prompt_cache_options verbosity",
    "/v1/responses": """
        metadata stream_options max_tool_calls access_programs background_options image storage_routing
        text.verbosity reasoning.summary reasoning.generate_summary reasoning.context reasoning.mode
        reasoning.experimental
    """,
    "/v1/messages": """
        cache_control context_management diagnostics inference_geo speed betas billing_policy fallbacks
        fallback_credit_token server_timeout_minutes user_profile_id workspace_id
        output_config.task_budget thinking.budget_tokens thinking.display thinking.block_binding
    """,
}


def read_by(body):
    names = set()
    for name, field in body.model_fields.items():
        names |= set(getattr(field.validation_alias, "choices", [name]))
        names |= {f"{name}.{inner}" for inner in field.annotation.model_fields} if name in OPTION_OBJECTS else set()
    return names


def treatment(route):
    return {
        "Honoured": read_by(route.wire),
        "Ignored": {*IGNORED_EVERYWHERE.split(), *IGNORED[route.path].split()},
        "Refused": set(route.wire.REFUSED),
    }
