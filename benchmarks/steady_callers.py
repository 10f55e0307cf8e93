"""One contender of cold_start.py, in a process of its own: 100 callers, who pause a second after each call.

It prints each call's seconds as JSON, with null for a call that failed.
"""

import asyncio
import json
import logging
import os
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

CALLERS, FALLBACK_AFTER = 100, 2
MESSAGES = [{"role": "user", "content": "Hi"}]
WHOLE = "[123, 123, 123, 0]"

Ask = Callable[[], Awaitable[str]]


def ours(url: str, spare_url: str, *, threads: bool) -> Ask:
    import hfclient

    kind: Any = hfclient.Client if threads else hfclient.AsyncClient
    client = kind("m", base_url=url, fallbacks=[kind("m", base_url=spare_url)], fallback_after=FALLBACK_AFTER)
    pool = ThreadPoolExecutor(CALLERS)

    async def ask() -> str:
        final = client.chat_stream(MESSAGES, max_tokens=5).final
        return str(await (asyncio.wrap_future(pool.submit(final)) if threads else final()))

    return ask


def router(url: str, spare_url: str, **settings: Any) -> Ask:
    os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "DO_NOT_TRACK": "1"}  # or it fetches a price list
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    models = [
        {"model_name": name, "litellm_params": {"model": "openai/m", "api_base": base, "api_key": "none"}}
        for name, base in (("first", url), ("spare", spare_url))
    ]
    client = litellm.Router(model_list=models, fallbacks=[{"first": ["spare"]}], **settings)

    async def ask(model: str = "first") -> str:
        stream = await client.acompletion(model=model, messages=MESSAGES, max_tokens=5, stream=True)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    return ask


CONTENDERS: dict[str, Callable[[str, str], Ask]] = {
    "hfclient, threads": partial(ours, threads=True),
    "hfclient, tasks": partial(ours, threads=False),
    "litellm, default": router,
    "litellm, no retries": partial(router, num_retries=0),
    "litellm, with a cooldown": partial(router, num_retries=0, allowed_fails=1, cooldown_time=5),
}


async def main(name: str, url: str, spare_url: str, seconds: float) -> list[float | None]:
    await CONTENDERS[name](spare_url, spare_url)()  # so that no contender's lazy imports are timed
    ask, end = CONTENDERS[name](url, spare_url), time.monotonic() + seconds
    calls: list[float | None] = []

    async def caller() -> None:
        while (began := time.monotonic()) < end:
            (answer,) = await asyncio.gather(ask(), return_exceptions=True)
            calls.append(time.monotonic() - began if answer == WHOLE else None)
            await asyncio.sleep(1)

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return calls


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    print(json.dumps(asyncio.run(main(*sys.argv[1:4], float(sys.argv[4])))))
