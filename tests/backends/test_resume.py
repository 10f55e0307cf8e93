import contextlib

import pytest

from hfclient import Regex, StreamInterrupted
from tests.support.fake import CUT, DONE, USAGE, Answer, chunk, document, events, native_stream, streams
from tests.support.servers import free_port, llama_server, wait_for

CUT_OFF = events(chunk("One", role="assistant"), chunk(" two "), CUT)


@pytest.fixture
def resuming(client):
    return client.with_options(resume=True)


@pytest.mark.parametrize(
    ("owner", "flags"),
    [
        ("vllm", {"continue_final_message": True, "add_generation_prompt": False}),
        ("sglang", {"continue_final_message": True}),
        ("tgi", {}),
    ],
)
def test_a_cut_chat_goes_on(resuming, server, owner, flags):
    server.play_tgi() if owner == "tgi" else server.play(owner, {})
    rest = events({**chunk(" three", "stop", role="assistant"), "id": "other", "usage": USAGE}, DONE)
    server.script(CUT_OFF, rest)
    stream = resuming.chat_stream("Count", max_tokens=10)
    assert {item.id for item in stream} == {"c"}
    assert (stream.final().text, stream.final().usage.completion_tokens) == ("One two three", 4)
    sent = server.posts[1].body
    assert (sent["messages"][-1], sent["max_tokens"]) == ({"role": "assistant", "content": "One two"}, 8)
    assert {key: value for key, value in sent.items() if key.startswith(("continue", "add_"))} == flags


@pytest.mark.all_modes
def test_a_prompt_goes_on_anywhere(resuming, server):
    server.play_tgi("2.0.4").script(events(native_stream(" a").parts[0], CUT), native_stream(" b"))
    assert "".join(token.text for token in resuming.text_generation_stream("Go").tokens()) == " a b"
    assert server.posts[1].body["inputs"] == "Go a"


def test_an_echoed_prefix_is_not_repeated(resuming, server):
    begun = "It was a dark and stormy night "
    server.play("llamacpp", {}).script(
        events(chunk(begun), CUT), streams(begun[:9], begun[9:] + "and", " it rained")
    )
    assert resuming.chat_stream("Hi").final().text == "It was a dark and stormy night and it rained"


@pytest.mark.all_modes
@pytest.mark.parametrize(("limit", "resumes"), [(600, True), (100, False)])
def test_a_restart_may_take_as_long_as_a_cold_start(connect, server, clock, limit, resumes):
    """The server hangs up on each request, as a proxy does, and 40 s pass with each wait."""
    server.play("vllm", {}).script(CUT_OFF, *[Answer([CUT], None)] * 6, streams(" three"))
    options = {"cold_start_timeout": limit, "max_retries": 0, "on_status": lambda status: clock.skip(40)}
    stream = connect("m", base_url=server.url, resume=True, timeout=None, **options).chat_stream("Count")
    if resumes:
        assert stream.final().text == "One two three"
    else:
        with pytest.raises(StreamInterrupted, match="cold_start_timeout") as caught:
            stream.final()
        assert caught.value.partial_text == "One two "


def test_a_cut_at_the_token_limit_is_the_end(resuming, server):
    server.play("vllm", {}).script(CUT_OFF)
    assert resuming.chat_stream("Hi", max_tokens=2).final().finish_reason == "length"
    assert len(server.posts) == 1


@pytest.mark.parametrize(
    ("owner", "options", "later"),
    [
        ("someone", {}, []),
        ("library", {}, []),
        ("vllm", {"response_format": Regex(".*")}, []),
        ("vllm", {}, [document({"error": "no"}, 400)]),
        ("vllm", {}, [events(chunk(" "), CUT)] * 4),
    ],
    ids=["unknown server", "ollama", "constraint", "refused", "no progress"],
)
def test_where_it_cannot_be_done_the_text_is_kept(resuming, server, owner, options, later):
    server.play(owner, {}).script(CUT_OFF, *later)
    with pytest.raises(StreamInterrupted) as caught:
        resuming.chat_stream("Hi", **options).final()
    assert (caught.value.partial_text, len(server.posts)) == ("One two ", 1 + len(later))


@pytest.mark.all_modes
@pytest.mark.servers
@pytest.mark.parametrize(
    ("method", "prompt"),
    [("chat_stream", "Tell me a story about a cat."), ("text_generation_stream", "1, 2, 3, 4,")],
)
def test_killing_and_restarting_a_real_llama_server(connect, tmp_path, method, prompt):
    port, log, statuses = free_port(), tmp_path / "server.log", []
    with contextlib.ExitStack() as running:
        url = wait_for(running.enter_context(llama_server(log, port=port)))
        ask = getattr(connect(url, resume=True, on_status=statuses.append), method)
        whole = ask(prompt, temperature=0, max_tokens=50).final()
        with ask(prompt, temperature=0, max_tokens=50) as stream:
            pieces = stream.iter_text()
            begun = [next(pieces) for _ in range(7)]
            statuses.clear()  # the request may have been retried, on a connection that the server had closed
            running.close()
            running.enter_context(llama_server(log, port=port))
            assert "".join([*begun, *pieces]) == stream.final().text
    # A trimmed blank is generated twice, and may cost the last token.
    assert whole.text.startswith(stream.final().text)
    assert len(whole.text) - len(stream.final().text) <= 1
    assert "Resuming" in statuses[0].message


@pytest.mark.servers
@pytest.mark.all_modes
def test_a_server_that_stays_dead(connect, tmp_path):
    with llama_server(tmp_path / "server.log") as url:
        client = connect(wait_for(url), resume=True, max_retries=0, cold_start_timeout=0.2)
        stream = client.text_generation_stream("1, 2,", temperature=0)
        assert next(stream) == " "
    with pytest.raises(StreamInterrupted, match="could not be resumed") as caught:
        stream.final()
    assert caught.value.partial_text.startswith(" ")


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        (
            events(chunk("The end is near, they called: "), CUT),
            events(chunk("The end"), DONE),
            "The end is near, they called: The end",
        ),
        (events(chunk("0" * 30), CUT), streams("0" * 40), "0" * 70),
        (events(chunk("Use the tag"), CUT), streams(" <think> to start."), "Use the tag <think> to start."),
        (events(chunk("Hello"), chunk(reason="abort")), streams(" world"), "Hello world"),
    ],
    ids=["begins alike", "periodic", "think tag", "aborted"],
)
def test_nothing_is_lost_where_the_replies_join(resuming, server, first, second, text):
    server.play("vllm", {}).script(first, second)
    assert resuming.chat_stream("Hi").final().text == text
