"""What to tell a client that sent a field which its route does not take."""

import difflib

# Other servers' names, under those that our routes have for the same thing. The first that fits is advised.
_OTHER_NAMES = {
    ("response_format", "grammar", "format"): "guided_json json_schema schema format response_format",
    ("regex", "grammar"): "guided_regex regex",
    ("choice",): "guided_choice choice choices",
    ("structured_outputs.grammar",): "guided_grammar ebnf",
    ("max_tokens", "max_new_tokens", "max_output_tokens"): (
        "max_tokens max_new_tokens max_completion_tokens max_output_tokens n_predict num_predict max_length"
    ),
    ("stop", "stop_sequences"): "stop stop_sequences stop_strings",
    ("seed",): "random_seed",
    ("n",): "num_return_sequences candidate_count",
    ("repetition_penalty",): "repeat_penalty",
    ("top_logprobs", "top_n_tokens", "logprobs"): "top_logprobs top_n_tokens n_probs",
    ("tools",): "functions",
    ("tool_choice",): "function_call",
    ("reasoning_effort", "effort"): "reasoning reasoning_effort",
    ("enable_thinking",): "think",
    ("messages", "prompt", "inputs", "input"): "messages prompt inputs input",
    ("messages", "instructions"): "system",
    ("documents",): "texts",
}
_WRAPPERS = ("extra_body", "parameters", "options", "sampling_params")


def advise(name: str, paths: list[str]) -> str:
    """`paths` are the fields that the route takes, the inner ones with dots."""
    candidates = [ours for ours, others in _OTHER_NAMES.items() if name in others.split()]
    for wanted in (*(candidates[0] if candidates else ()), name):
        for path in paths:
            if f".{path}".endswith(f".{wanted}"):
                return f"Send it as {path}."
    if name.startswith("guided_") and candidates:
        return "Use /v1/completions, which takes it in structured_outputs."
    if name in _WRAPPERS:
        return "Send the fields that it holds in its place."
    nearest = difflib.get_close_matches(name, paths, n=1, cutoff=0.8)
    return f"Did you mean {nearest[0]!r}?" if nearest else "Drop it."
