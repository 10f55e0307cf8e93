"""`count_tokens`: the length of a chat's prompt, as its backend counts it."""

import dataclasses
from collections.abc import Callable

from hfclient.backends.base import Event, read_whole
from hfclient.backends.runtimes import offload
from hfclient.client.defaults import with_defaults
from hfclient.client.handle import ClientHandle
from hfclient.client.keywords import check_keywords
from hfclient.client.parameters import Arguments, split_call
from hfclient.types.request import Params


async def count_tokens(
    handle: ClientHandle, messages: object, response_format: object, params: Params
) -> int:
    check_keywords("count_tokens", params, [*Params.__annotations__, "response_format"])
    if defaults := handle.settings.defaults:
        response_format, params = with_defaults(defaults, "chat", response_format, params)
    return await count_prompt(handle, split_call("chat", messages, response_format, params))


async def count_prompt(handle: ClientHandle, check: Callable[[], Arguments]) -> int:
    usage = (await tokenize(handle, check)).chunk.usage
    assert usage is not None
    return usage.prompt_tokens


async def tokenize(handle: ClientHandle, check: Callable[[], Arguments]) -> Event:
    """No fallback is asked: its tokenizer and template would give another number."""
    context = handle.new_context()
    arguments = await offload(context.runtime, check, context)
    request = dataclasses.replace(arguments.request, task="count", stream=False)
    event, _ = await read_whole(handle.backend, request, context)
    return event
