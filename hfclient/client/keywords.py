"""Refuse an unknown keyword, with advice for those that other SDKs have."""

import difflib
from collections.abc import Collection

from hfclient.types.request import Params
from hfclient.types.settings import Options

_ON_THE_CLIENT = "It is a setting of the client: use client.with_options({}=...)."
_IN_EXTRA_BODY = 'For a server that reads it, pass extra_body={{"{}": ...}}.'
_IN_THE_URL = "Put query parameters, such as ?api-version=..., in base_url."
_OWN_CLIENT = "Set it on an httpx client, and pass that to the constructor as http_client=."
_CONSTRAINTS = {"json": "schema", "regex": "Regex(...)", "choice": "Choice(...)", "grammar": "Grammar(...)"}

# Other SDKs' names for a keyword that we have, on a call or on the client.
_RENAMED = {
    name: ours
    for ours, names in {
        "headers": "extra_headers default_headers",
        "base_url": "api_base base_path host url endpoint_url azure_endpoint",
        "requests_per_minute": "rpm",
        "tokens_per_minute": "tpm",
        "api_key": "token hf_token use_auth_token auth_token",
        "model": "model_id model_name repo_id engine deployment_id adapter_id",
        "max_retries": "num_retries retries",
        "timeout": "request_timeout",
        "max_tokens": "max_output_tokens num_predict max_length",
        "stop": "stop_sequences stop_strings",
        "n": "num_return_sequences candidate_count",
        "seed": "random_seed",
        "top_logprobs": "top_n_tokens",
        "repetition_penalty": "repeat_penalty",
        "tools": "functions",
        "tool_choice": "function_call",
        "response_format": "response_model text_format output_type format schema json_schema response_schema",
        "concurrency": "max_workers max_concurrency",
    }.items()
    for name in names.split()
}
_SERVER_FIELDS = """
    reasoning thinking verbosity user metadata store service_tier
    prediction modalities audio web_search_options prompt_cache_key prompt_cache_retention safety_identifier
    best_of echo suffix typical_p truncate watermark min_tokens ignore_eos stop_token_ids length_penalty
    skip_special_tokens keep_alive
"""
_CONSTRUCTOR_ONLY = {
    *("base_url", "endpoint", "resume_paused", "backend", "dialect", "local", "fallbacks", "http_client"),
    *("requests_per_minute", "tokens_per_minute", "instrument"),
}
_CALL_ADVICE = {
    "stream_options": "Drop it: a stream's usage is always asked for, and is in .final().usage.",
    "details": "Drop it: every result has .finish_reason and .usage. For tokens, pass logprobs=True.",
    "do_sample": "Use temperature: 0 is greedy, and more samples.",
    "return_full_text": "Drop it: .text never includes the prompt.",
    "system": 'Make it the first message: {"role": "system", "content": ...}.',
    "enable_thinking": 'Pass reasoning_effort="none", or chat_template_kwargs={"enable_thinking": ...}.',
    "think": 'Pass reasoning_effort: "none", "low", "medium" or "high".',
    "disable_parallel_tool_use": "Pass parallel_tool_calls=False.",
    "continue_final_message": 'Give the last assistant message "prefix": True.',
    "add_generation_prompt": 'To continue the last assistant message, give it "prefix": True.',
    "structured_outputs": "Pass a schema, Regex(...), Choice(...) or Grammar(...) as response_format.",
    "options": "Pass each setting by its own keyword, such as temperature=.",
    **{f"guided_{kind}": f"Pass response_format={form}." for kind, form in _CONSTRAINTS.items()},
    **{name: _IN_EXTRA_BODY.format(name) for name in _SERVER_FIELDS.split()},
}
_ADVICE = {
    "provider": 'Name the provider after the model, as in Client("org/model:together").',
    "bill_to": 'Give the client headers={"X-HF-Bill-To": ...}.',
    "organization": 'Give the client headers={"OpenAI-Organization": ...}.',
    "project": 'Give the client headers={"OpenAI-Project": ...}.',
    "drop_params": "Drop it: a setting that the server would ignore raises Unsupported, or warns.",
    **dict.fromkeys(("extra_query", "default_query", "api_version"), _IN_THE_URL),
    **dict.fromkeys(("proxy", "proxies", "cookies", "verify", "ssl_verify"), _OWN_CLIENT),
}


def check_keywords(method: str, given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            hint = _advice(method, name, known)
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}. {hint}")


def _advice(method: str, name: str, known: Collection[str]) -> str:
    ours = _RENAMED.get(name, name)
    if ours in known:
        return f"Did you mean {ours!r}?"
    if ours in Options.__annotations__:
        return _ON_THE_CLIENT.format(ours)
    if ours in _CONSTRUCTOR_ONLY:
        return f"It is a setting of the client: pass {ours}= to its constructor."
    if name == "stream":
        return _streaming_advice(method)
    if name in _ADVICE:
        return _ADVICE[name]
    is_call = "temperature" in known
    if is_call and name in _CALL_ADVICE:
        return _CALL_ADVICE[name]
    if not is_call and ours in Params.__annotations__.keys() | {"response_format"}:
        return f"It is a setting of each call: pass {ours}= to chat() or text_generation(), or in defaults=."
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"It takes: {', '.join(known)}."


def _streaming_advice(method: str) -> str:
    if method.endswith("_stream"):
        return f"Drop it: {method}() always streams, and {method.removesuffix('_stream')}() never does."
    streaming = "text_generation_stream" if method == "text_generation" else "chat_stream"
    return f"Drop it. To stream, call {streaming}()."
