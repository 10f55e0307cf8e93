"""The real openai, anthropic, pydantic-ai and LangChain packages, on their defaults."""

import json

import pytest

from hfclient import serve
from hfclient.testing import Failure, FakeEndpoint, Reply
from tests.server.helpers import HI, PET, Pet

CAT = Pet(kind="cat", tame=True)
CALLS = [("weather", {"city": "Paris"}), ("weather", {"city": "Rome"})]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
BROKEN = Reply("One two three four", cut_after=2)


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Sunny in {city}"


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")


def keywords(server):
    return {"base_url": server.base_url, "api_key": server.api_key}


@pytest.fixture(scope="module")
def oai(embedded):
    import openai

    with openai.OpenAI(**keywords(embedded)) as sdk:
        yield sdk


@pytest.fixture(scope="module")
def claude(embedded):
    import anthropic

    with anthropic.Anthropic(**keywords(embedded)) as sdk:
        yield sdk


def check_loop(fake):
    """The model was shown its two calls as one turn, and then their results."""
    *_, turn, first, second = fake.requests[-1].body["messages"]
    assert [json.loads(call["function"]["arguments"]) for call in turn["tool_calls"]] == [c[1] for c in CALLS]
    assert [call["id"] for call in turn["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert (first["content"], second["content"]) == ("Sunny in Paris", "Sunny in Rome")
    return turn


def respond(oai, streams, **fields):
    if not streams:
        return oai.responses.parse(model="any", **fields)
    with oai.responses.stream(model="any", **fields) as stream:
        return stream.get_final_response()


def create(claude, streams, **fields):
    fields = {"model": "any", "max_tokens": 100, "messages": HI} | fields
    if not streams:
        return claude.messages.parse(**fields)
    with claude.messages.stream(**fields) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("streams", [False, True])
class TestSDKs:
    def test_openai(self, oai, fake, streams):
        fake.script(Reply("Let me see.", reasoning="Two cities.", tool_calls=CALLS), CAT)
        tools = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
        first = respond(oai, streams, input="Hi", instructions="Be brief.", tools=tools)
        assert [item.type for item in first.output] == ["reasoning", "message", *["function_call"] * 2]
        assert (first.output[0].content[0].text, first.output_text) == ("Two cities.", "Let me see.")
        results = [
            {
                "type": "function_call_output",
                "call_id": c.call_id,
                "output": weather(**json.loads(c.arguments)),
            }
            for c in first.output[2:]
        ]
        last = respond(oai, streams, input=[*HI, *first.output, *results], tools=tools, text_format=Pet)
        assert (last.status, last.output_parsed, last.model) == ("completed", CAT, "org/m")
        assert last.usage.total_tokens == last.usage.input_tokens + last.usage.output_tokens > 0
        assert check_loop(fake)["content"] == "Let me see."

    def test_anthropic(self, claude, fake, streams):
        fake.script(Reply("Let me see.", reasoning="Two cities.", tool_calls=CALLS), CAT)
        tools = [{"name": "weather", "input_schema": CITY}]
        first = create(claude, streams, system="Be brief.", tools=tools)
        assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
        assert (first.content[0].thinking, first.stop_reason) == ("Two cities.", "tool_use")
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
            for call in first.content[2:]
        ]
        turns = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        last = create(claude, streams, messages=turns, tools=tools, output_format=Pet)
        assert (last.stop_reason, last.parsed_output, last.model) == ("end_turn", CAT, "org/m")
        assert min(last.usage.input_tokens, last.usage.output_tokens) > 0
        assert check_loop(fake)["content"] == "Let me see."

    def test_a_cut_answer_is_marked(self, oai, claude, fake, streams):
        fake.script("One two three four", repeat=True)
        cut = oai.responses.create(model="any", input="Hi", max_output_tokens=2, stream=streams)
        cut = list(cut)[-1].response if streams else cut
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        message = create(claude, streams, max_tokens=2)
        assert (message.stop_reason, message.content[0].text) == ("max_tokens", cut.output_text)


@pytest.mark.parametrize("streams", [False, True])
def test_anthropics_tool_runner(claude, fake, streams):
    from anthropic import beta_tool

    fake.script(Reply(tool_calls=CALLS), "Sunny.")
    fields = {"model": "any", "max_tokens": 100, "messages": HI, "stream": streams}
    last = claude.beta.messages.tool_runner(tools=[beta_tool(weather)], **fields).until_done()
    assert last.content[0].text == "Sunny."
    check_loop(fake)


def test_validation_retries_mend_wrong_arguments():
    import openai

    fake = FakeEndpoint().script(Reply(tool_calls=[("weather", {"city": 1})]), Reply(tool_calls=CALLS))
    tools = [{"type": "function", "name": "weather", "parameters": CITY}]
    with (
        serve(fake.client(defaults={"validation_retries": 2})) as server,
        openai.OpenAI(**keywords(server)) as sdk,
    ):
        assert len(sdk.responses.create(model="any", input="Hi", tools=tools).output) == 2


def test_openai_raises_its_own_errors(oai, fake):
    import openai

    with pytest.raises(openai.BadRequestError, match="previous_response_id.*whole conversation"):
        oai.responses.create(model="any", input="Hi", previous_response_id="resp_1")
    fake.script(BROKEN)
    with pytest.raises(openai.APIError, match="StreamInterrupted"):
        list(oai.responses.create(model="any", input="Hi", stream=True))
    assert oai.models.retrieve("org/m").id == "org/m"
    with pytest.raises(openai.NotFoundError, match="org/m"):
        oai.models.retrieve("org/other")


def test_anthropic_raises_its_own_errors(claude, fake):
    import anthropic

    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create(claude, False, system="word " * 3000)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        create(claude.with_options(api_key="wrong"), False)
    fake.script(BROKEN, Failure(429, "Busy", retry_after=1))
    with pytest.raises(anthropic.APIStatusError, match="StreamInterrupted"):
        create(claude, True)
    with pytest.raises(anthropic.RateLimitError):
        create(claude.with_options(max_retries=0), True)


def test_anthropic_takes_the_url_with_or_without_v1(claude, embedded, fake):
    for url in (embedded.base_url, embedded.base_url.removesuffix("/v1")):
        sdk = claude.with_options(base_url=url)
        fake.script("Yes.")
        assert sdk.beta.messages.create(model="a", max_tokens=9, messages=HI).content[0].text == "Yes."
        assert [model.display_name for model in sdk.models.list()] == [sdk.models.retrieve("org/m").id]


@pytest.fixture(params=["openai", "openai-chat", "anthropic"])
def agent_model(request, embedded, monkeypatch):
    for api in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{api}_BASE_URL", embedded.base_url)
        monkeypatch.setenv(f"{api}_API_KEY", embedded.api_key)
    return f"{request.param}:any"


@pytest.mark.parametrize("streams", [False, True])
def test_pydantic_ai(agent_model, fake, streams):
    import asyncio

    from pydantic_ai import Agent, NativeOutput

    async def run(**settings):
        async with Agent(agent_model, instructions="Be brief.", **settings) as agent:
            if not streams:
                return (await agent.run("Hi")).output
            async with agent.run_stream("Hi") as result:
                return await result.get_output()

    final = Reply(tool_calls=[("final_result", CAT.model_dump())])
    fake.script("Hello.", Reply(reasoning="Two cities.", tool_calls=CALLS), final, CAT)
    assert asyncio.run(run()) == "Hello."
    assert asyncio.run(run(tools=[weather], output_type=Pet)) == CAT
    assert not check_loop(fake).get("content")
    if agent_model.startswith("openai"):  # it knows which of Anthropic's models take a schema
        assert asyncio.run(run(output_type=NativeOutput(Pet))) == CAT


@pytest.fixture(params=["chat", "responses", "anthropic"])
def chat_model(request, embedded):
    if request.param == "anthropic":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(model="any", max_tokens=100, **keywords(embedded))
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="any", use_responses_api=request.param == "responses", **keywords(embedded))


@pytest.mark.parametrize("streams", [False, True])
def test_langchain(chat_model, fake, streams):
    from langchain_core.tools import tool

    def ask(model, messages, **settings):
        if not streams:
            return model.invoke(messages, **settings)
        first, *others = model.stream(messages, **settings)
        return first + others

    fake.script(Reply(reasoning="Two cities.", tool_calls=CALLS), "Sunny.", "One two three four")
    with_tools, turns = chat_model.bind_tools([weather]), [("system", "Be brief."), ("user", "Hi")]
    first = ask(with_tools, turns)
    last = ask(with_tools, [*turns, first, *map(tool(weather).invoke, first.tool_calls)])
    assert last.text == "Sunny."
    check_loop(fake)
    about = ask(chat_model, "Hi", max_tokens=2).response_metadata
    assert {about.get(name) for name in ("finish_reason", "status", "stop_reason")} & {
        "length",
        "incomplete",
        "max_tokens",
    }


def test_langchain_structured_output_and_a_broken_stream(chat_model, fake):
    assert isinstance(chat_model.with_structured_output(Pet).invoke("Hi"), Pet)
    fake.script(BROKEN)
    with pytest.raises(Exception, match="StreamInterrupted"):
        list(chat_model.stream("Hi"))


def test_on_a_real_model(smol):
    import anthropic
    import openai

    count = [{"role": "user", "content": "Count from 1 to 9."}]
    with (
        serve(smol) as server,
        openai.OpenAI(**keywords(server)) as oai,
        anthropic.Anthropic(**keywords(server)) as claude,
    ):
        assert isinstance(respond(oai, True, input="A pet?", text_format=Pet).output_parsed, Pet)
        tools = {"tools": [{"name": "adopt", "input_schema": PET}], "tool_choice": {"type": "any"}}
        call = create(claude, True, max_tokens=4096, **tools)
        assert Pet(**call.content[-1].input)
        counted = claude.messages.count_tokens(model="any", messages=HI, **tools)
        assert counted.input_tokens == call.usage.input_tokens
        begun = [*count, {"role": "assistant", "content": "1, 2, 3,"}]
        stopped = create(claude, False, messages=begun, stop_sequences=["never", "6"])
    assert (stopped.content[0].text, stopped.stop_reason) == (" 4, 5, ", "stop_sequence")
    assert stopped.stop_sequence == "6"
