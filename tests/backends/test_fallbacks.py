import pytest

import hfclient as hf
from hfclient.testing import Failure, Reply
from tests.support.fake import ASLEEP, CUT, HOLD, Answer, chunk, document, events, says
from tests.support.parts import Person
from tests.support.servers import reserved_port


@pytest.fixture
def chain(connect, server, spare):
    def make(*others, url=server.url, **options):
        clients = [connect(**other) for other in others or [{"model": "b", "base_url": spare.url}]]
        fallbacks = [vars(other).get("target", other) for other in clients]
        return connect("a", base_url=url, fallbacks=fallbacks, cold_start_timeout=0.05, **options)

    return make


@pytest.mark.parametrize(
    "failure",
    [
        ASLEEP,
        document({"error": "later"}, 429),
        document({"error": "oops"}, 500),
        document({"error": "The endpoint is paused"}, 400),
        events(chunk(role="assistant"), CUT),
    ],
)
def test_the_next_client_answers(chain, server, spare, failure):
    server.script(failure)
    statuses = []
    client = chain(on_status=statuses.append)
    for result in (client.chat("Hi"), client.chat_stream("Hi").final()):
        assert (result.text, result.meta.answered_by) == ("spare", f"b at {spare.url}")
    assert statuses[-1].kind == "fallback"


@pytest.mark.all_modes
def test_the_next_client_answers_for_a_silent_one_with_its_own_timeout_and_key(chain, server, spare):
    server.script(Answer([HOLD], None))
    client = chain(timeout=0.1, api_key="only-for-a")
    assert client.chat("Hi").text == client.chat_stream("Hi").final().text == "spare"
    assert "Authorization" not in spare.requests[0].headers


def test_a_healthy_client_answers_itself(chain, server, spare):
    server.script(says("own"))
    assert chain().chat("Hi").meta.answered_by == f"a at {server.url}"
    assert spare.requests == []


def test_only_while_nothing_has_been_delivered(chain, server):
    server.script(events(chunk("own"), CUT))
    with pytest.raises(hf.StreamInterrupted) as caught:
        chain().chat_stream("Hi").final()
    assert caught.value.partial_text == "own"
    server.script(says("own", "abort"))
    assert chain().chat("Hi").text == "spare"


@pytest.mark.parametrize(("status", "kind"), [(400, hf.BadRequest), (401, hf.AuthError)])
def test_the_callers_own_mistake_is_not_hidden(chain, server, spare, status, kind):
    server.script(document({"error": "no"}, status))
    with pytest.raises(kind):
        chain().chat("Hi")
    assert spare.requests == []


def test_the_last_error_tells_of_the_earlier_ones(chain, server, spare):
    server.script(ASLEEP)
    spare.script(Failure(500), repeat=True)
    with pytest.raises(hf.ServerError) as caught:
        chain().chat("Hi")
    assert "ColdStartTimeout" in caught.value.__notes__[0]


@pytest.mark.all_modes
def test_the_deadline_covers_the_fallbacks(chain, server, spare, clock):
    def use_up_the_time(status):
        if status.kind == "fallback":
            clock.skip(999.5)

    server.script(ASLEEP)
    spare.script(Reply(stall_after=0))
    with pytest.raises(hf.RequestTimeout, match="deadline") as caught:
        chain(deadline=1000, on_status=use_up_the_time).chat("Hi")
    assert "ColdStartTimeout" in caught.value.__notes__[0]


def test_a_local_model_stands_in_for_an_unreachable_server(chain, small_folder):
    with reserved_port() as port:
        client = chain({"model": small_folder, "backend": "local"}, url=f"http://127.0.0.1:{port}")
        result = client.chat("Hi", response_format=Person)
    assert isinstance(result.parsed, Person)
    assert result.meta.answered_by.endswith("in this process")


def test_sync_and_async_do_not_mix():
    with pytest.raises(hf.UsageError, match="fallbacks"):
        hf.Client("org/m", fallbacks=[hf.AsyncClient("org/m")])
