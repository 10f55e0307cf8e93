import pytest

import hfclient as hf
from hfclient.testing import Failure, FakeEndpoint, Reply
from tests.support.fake import ASLEEP, CUT, HOLD, Answer, chunk, document, events, says
from tests.support.parts import Person
from tests.support.servers import reserved_port


@pytest.fixture
def spare():
    with FakeEndpoint() as fake:
        yield fake.script("spare", repeat=True)


@pytest.fixture
def chain(connect, server, spare):
    def make(*others, url=server.url, **options):
        clients = [connect(**other) for other in others or [{"model": "b", "base_url": spare.url}]]
        fallbacks = [vars(other).get("target", other) for other in clients]
        return connect(
            "a", base_url=url, fallbacks=fallbacks, **{"cold_start_timeout": 0.05, "timeout": 0.5} | options
        )

    return make


@pytest.mark.parametrize(
    "trouble",
    [
        ASLEEP,
        document({"error": "later"}, 429),
        document({"error": "oops"}, 500),
        document({"error": "The endpoint is paused"}, 400),
        Answer([HOLD], None),
        events(chunk(role="assistant"), CUT),
    ],
)
def test_the_next_client_answers(chain, server, spare, trouble):
    server.script(trouble)
    statuses = []
    client = chain(on_status=statuses.append)
    for result in (client.chat("Hi"), client.chat_stream("Hi").final()):
        assert (result.text, result.meta.answered_by) == ("spare", f"b at {spare.url}")
    assert statuses[-1].kind == "fallback"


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


def test_the_deadline_covers_the_fallbacks_and_the_key_does_not(chain, server, spare):
    server.script(ASLEEP)
    spare.script(Reply(stall_after=0))
    with pytest.raises(hf.RequestTimeout, match="deadline"):
        chain(deadline=1, api_key="only-for-a").chat("Hi")
    assert "Authorization" not in spare.requests[0].headers


def test_a_local_model_stands_in_for_an_unreachable_server(chain, tiny_folder):
    with reserved_port() as port:
        client = chain({"model": tiny_folder, "backend": "local"}, url=f"http://127.0.0.1:{port}")
        result = client.chat("Hi", response_format=Person)
    assert isinstance(result.parsed, Person)
    assert result.meta.answered_by.endswith("in this process")


def test_sync_and_async_do_not_mix():
    with pytest.raises(hf.UsageError, match="fallbacks"):
        hf.Client("org/m", fallbacks=[hf.AsyncClient("org/m")])
