"""Checked by mypy and pyright, and never run."""
# pyright: reportUnnecessaryTypeIgnoreComment=error

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Literal, assert_type

import PIL.Image
import polars
from pydantic import BaseModel

from hfclient import (
    AsyncClient,
    BatchItem,
    ChatCompletion,
    ChatCompletionChunk,
    Choice,
    Client,
    Generate,
    Image,
    Quoted,
    Regex,
    Token,
    Write,
)


class Animals(BaseModel):
    names: list[str]


@dataclass
class Point:
    x: int


class Matched:
    def get_next_instruction(self, state: int) -> Write | Generate:
        return Write([1, 2])

    def get_next_state(self, state: int, token_id: int) -> int:
        return state + 1

    def is_final_state(self, state: int) -> bool:
        return state > 0


def blocking(client: Client, schema: dict[str, Any]) -> None:
    result = client.chat("hi", response_format=Animals)
    assert_type(result, ChatCompletion[Animals])
    assert_type(result.parsed, Animals)
    assert_type(client.chat("hi", response_format=list[Point]).parsed, list[Point])
    assert_type(client.chat("hi", response_format=Literal["a", "b"]).parsed, Literal["a", "b"])
    assert_type(client.chat("hi", response_format=Animals | Point).parsed, Animals | Point)
    assert_type(client.chat("hi", response_format=Regex("a+")).parsed, str)
    assert_type(client.chat("hi", response_format=Choice(["a"])).parsed, str)
    assert_type(client.chat("hi", response_format=schema).parsed, Any)
    assert_type(client.chat("hi", response_format={"type": "object"}).parsed, Any)
    assert_type(client.chat("hi", response_format=Matched()).text, str)
    assert_type(client.chat([{"role": "user", "content": "hi"}, result.message], max_tokens=5).text, str)
    assert_type(client.text_generation("hi", response_format=Animals).parsed, Animals)
    assert_type(client.text_generation("hi", grammar=Animals).parsed, Any)
    assert_type(client.with_options(timeout=5), Client)
    with client.chat_stream("hi", response_format=Animals) as stream:
        assert_type(next(stream), ChatCompletionChunk)
        assert_type(stream.final().parsed, Animals)
    for token in client.text_generation_stream("hi").tokens():
        assert_type(token, Token)

    # Both checkers fail on an ignore that is not needed, so these must be errors.
    client.chat("hi", max_token=5)  # type: ignore[call-overload]
    client.chat("hi", temperature="hot")  # type: ignore[call-overload]


async def awaiting(client: AsyncClient) -> None:
    assert_type((await client.chat("hi", response_format=Animals)).parsed, Animals)
    async with client.text_generation_stream("hi", response_format=list[Point]) as stream:
        async for piece in stream:
            assert_type(piece, str)
        assert_type((await stream.final()).parsed, list[Point])


def tools(client: Client) -> None:
    def weather(city: str) -> str:
        return city

    assert_type(client.chat("hi", tools=[weather, Animals, {"name": "f"}], tool_choice=weather).text, str)
    assert_type(Client("m", fallbacks=[client], resume=True), Client)


async def batches(client: Client, other: AsyncClient) -> None:
    for item in client.batch(["hi"], response_format=Animals, checkpoint="answers.jsonl", max_tokens=5):
        assert_type(item, BatchItem[Animals])
        if item.result is not None:
            assert_type(item.result.parsed, Animals)
    assert_type(next(client.batch(["hi"], response_format=Choice(["a"]))), BatchItem[str])
    assert_type(next(client.batch([[{"role": "user", "content": "hi"}]])), BatchItem[Any])
    async for point in other.batch(["hi"], response_format=list[Point], concurrency=2):
        assert_type(point, BatchItem[list[Point]])
    client.batch(["hi"], concurrency="many")  # type: ignore[call-overload]


async def tables(client: Client, other: AsyncClient, frame: polars.DataFrame) -> None:
    items = client.batch(frame, template="{text}", system="Be brief.", response_format=Animals)
    assert_type(next(items), BatchItem[Animals])
    assert_type(next(client.batch([{"text": 1}], template="{text}")), BatchItem[Any])
    async for item in other.batch(frame.lazy(), template="{text}", response_format=Point):
        assert_type(item, BatchItem[Point])
    client.batch(frame, template=["{text}"])  # type: ignore[call-overload]


class Invoice(BaseModel):
    issued: Quoted[date]
    order: Quoted[str] | None


def quotes(client: Client) -> None:
    result = client.chat(
        "hi", response_format=Invoice, examples=[("a", {})], confidence=True, on_limit="close"
    )
    assert_type(result.parsed.issued, date)
    assert_type(result.parsed.order, str | None)
    assert_type(result.evidence["/issued"].span, tuple[int, int] | None)
    client.chat("hi", on_limit="stop")  # type: ignore[call-overload]


def production() -> None:
    client = Client.from_env(base_url=["http://a", "http://b"], fallback_after=2, defaults={"max_tokens": 5})
    assert_type(client.with_options(model="other", defaults={"temperature": 0}), Client)
    assert_type(AsyncClient.from_env(endpoint="acme/llama", resume_paused=True), AsyncClient)
    Client("m", requests_per_minute="many")  # type: ignore[arg-type]


def pictures(client: Client) -> None:
    parts = ["Which?", Image("a.png"), Image(Path("a.png")), Image(b""), Image(PIL.Image.new("RGB", (1, 1)))]
    client.chat(
        [{"role": "user", "content": parts}], examples=[(Image("b.png"), "b"), (["Hi", Image("c.png")], "c")]
    )
    Image(1)  # type: ignore[arg-type]
