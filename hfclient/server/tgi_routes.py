"""TGI's routes. They tell of single tokens, so the model is always asked for a stream."""

import importlib.metadata

import anyio.to_thread

from hfclient.backends.base import Event
from hfclient.client import streams
from hfclient.server.config import Config
from hfclient.server.faults import Fault, Json
from hfclient.server.fields import MAX_STOPS, TGI_NEUTRAL, Fields, Sampling, parse
from hfclient.server.model import Generation, Model
from hfclient.server.outlet import Outlet
from hfclient.types.results import Token

# Not a bare number, which clients would compare with TGI's own releases.
_VERSION = f"hfclient {importlib.metadata.version('hfclient')}"
_END = Token(None, "", special=True)


class _Parameters(Sampling):
    neutral = TGI_NEUTRAL

    max_new_tokens: int | None = None
    do_sample: bool = False
    grammar: Json | None = None
    details: bool = False
    return_full_text: bool = False
    top_n_tokens: int = 0

    def params(self) -> Json:
        return self.sampling(self.do_sample) | {
            "max_tokens": self.max_new_tokens,
            "top_logprobs": self.top_n_tokens or None,
        }


class _Request(Fields):
    unheeded = ("model", "options")

    inputs: str
    parameters: _Parameters = _Parameters()
    stream: bool = False


def info(model: Model, config: Config) -> Json:
    name, context = model.name, model.context_length
    return {
        "model_id": name,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": config.max_requests,
        "max_best_of": 1,
        "max_stop_sequences": MAX_STOPS,
        "max_input_tokens": context - 1 if context else 0,
        "max_total_tokens": context or 0,
        "max_client_batch_size": 1,
        "validation_workers": 1,
        "router": "hfclient",
        "version": _VERSION,
    }


async def generate(body: bytes, model: Model, outlet: Outlet, *, stream: bool | None) -> None:
    """`stream=None` is the root route: the body chooses, and a whole answer comes in a list."""
    asked = await anyio.to_thread.run_sync(parse, _Request, body)
    wishes, streamed = asked.parameters, asked.stream if stream is None else stream
    params = wishes.params()
    if model.is_local and wishes.details and wishes.stop:
        params["logprobs"] = True  # only these show the stop string, which is kept out of the text
    async with model.generate("text_generation_stream", asked.inputs, wishes.grammar, params) as generation:
        steps: list[Json] = []
        sent = 0
        async for event in generation:
            _add_step(steps, event, wishes.max_new_tokens)
            # The last token that is allowed waits for the ending, which rides on it.
            if streamed and sent < len(steps) != wishes.max_new_tokens:
                await outlet.event({**steps[sent], "generated_text": None, "details": None})
                sent += 1
    answer, reason = generation.answer, _finish_reason(generation, wishes)
    text = asked.inputs * wishes.return_full_text + answer.text
    generated = answer.usage.completion_tokens if answer.usage else len(steps)
    prompt = answer.usage.prompt_tokens if answer.usage else 0
    seed = wishes.seed if (wishes.seed or 0) >= 0 else params["seed"]
    details: Json = {"finish_reason": reason, "generated_tokens": generated, "seed": seed}
    if streamed:
        last = steps[-1] if sent < len(steps) else {"index": sent + 1, "token": _token(_END)}
        shown = {**details, "input_length": prompt} if wishes.details else None
        await outlet.event({**last, "generated_text": text, "details": shown}, last=True)
        return
    whole: Json = {"generated_text": text}
    if wishes.details:
        whole["details"] = {**details, "prefill": [], "tokens": [step["token"] for step in steps]}
        if wishes.top_n_tokens:
            whole["details"]["top_tokens"] = [step.get("top_tokens", []) for step in steps]
    counts = {"X-Generated-Tokens": str(generated)} | ({"X-Prompt-Tokens": str(prompt)} if prompt else {})
    await outlet.document([whole] if stream is None else whole, headers=counts)


def _add_step(steps: list[Json], event: Event, most: int | None) -> None:
    for token in streams.tokens(event):
        if len(steps) == most:  # text that was held back for a stop string which never came
            steps[-1]["token"]["text"] += token.text
            steps[-1]["token"]["special"] &= not token.text
            continue
        steps.append({"index": len(steps) + 1, "token": _token(token)})
        logprobs = event.chunk.choices[0].logprobs
        if logprobs and logprobs.content and (others := logprobs.content[0].top_logprobs):
            steps[-1]["top_tokens"] = [_token(Token(None, other.token, other.logprob)) for other in others]


def _token(token: Token) -> Json:
    """The format requires an id, and most upstreams give none. Clients skip the text of a special token."""
    special = token.special and not token.text
    return {"id": token.id or 0, "text": token.text, "logprob": token.logprob, "special": special}


def _finish_reason(generation: Generation, wishes: _Parameters) -> str:
    """Raises where the reply would have no way to say that it is not whole."""
    choice = generation.answer.choices[0]
    if choice.finish_reason == "content_filter":
        raise Fault(422, "output_invalid", "The upstream's content filter cut the answer short.")
    if generation.truncated and not wishes.details:
        raise Fault(
            422,
            "output_truncated",
            "The answer ran out of tokens before its grammar was complete. Raise max_new_tokens, "
            "or set details to get the unfinished text with the finish_reason 'length'.",
        )
    if choice.finish_reason == "length":
        return "length"
    entries = (choice.logprobs and choice.logprobs.content) or ()
    spelt = b"".join(bytes(entry.bytes or ()) for entry in entries).decode(errors="replace")
    is_named = generation.answer.meta.raw_finish_reason == "stop_sequence"
    return "stop_sequence" if is_named or any(stop in spelt for stop in wishes.stop) else "eos_token"
