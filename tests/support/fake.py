"""`FakeEndpoint` with raw bytes for its script, for faults that no well-behaved dialect would write."""

import dataclasses
from email.message import Message

from hfclient.testing import FakeEndpoint
from hfclient.testing.fake.raw import DONE as DONE
from hfclient.testing.fake.raw import NetworkFault, document, events
from hfclient.testing.fake.raw import RawResponse as Answer
from hfclient.testing.fake.servers import create_server

CUT, HOLD = NetworkFault.DISCONNECT, NetworkFault.STALL
USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}


def chunk(text=None, reason=None, *, index=0, **delta):
    choice = {"index": index, "delta": {"content": text, **delta}, "finish_reason": reason}
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


def completion(text, reason="stop", **message):
    message = {"role": "assistant", "content": text, "refusal": None, **message}
    choice = {"index": 0, "message": message, "finish_reason": reason, "logprobs": None}
    return {
        "id": "c",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [choice],
        "usage": USAGE,
    }


def says(text, reason="stop", **message):
    return document(completion(text, reason, **message))


def streams(*pieces, reason="stop"):
    return events(*map(chunk, pieces), chunk(reason=reason), DONE)


def native(text, reason="eos_token"):
    details = {"finish_reason": reason, "generated_tokens": 2, "prefill": [], "tokens": []}
    return document({"generated_text": text, "details": details}, x_prompt_tokens="3")


def native_stream(*pieces):
    tokens = [
        {"id": 10 + at, "text": text, "logprob": -0.5, "special": False} for at, text in enumerate(pieces)
    ]
    details = {"finish_reason": "eos_token", "generated_tokens": len(pieces) + 1, "input_length": 3}
    end = {"id": 2, "text": "</s>", "logprob": -0.1, "special": True}
    return events(
        *({"index": 0, "token": token, "generated_text": None, "details": None} for token in tokens),
        {"index": 0, "token": end, "generated_text": "".join(pieces), "details": details},
    )


ASLEEP = document({"error": "503 Service Unavailable", "code": "SERVICE_UNAVAILABLE"}, 503)


class FakeServer(FakeEndpoint):
    """An unknown server, unless `play` makes it a known one. Its script answers every POST, on any path."""

    def __init__(self):
        super().__init__()
        self.pages = {}
        self.seen = []
        """GETs too. A header that was not sent reads as `None`."""
        self._sleeping_posts = 0
        self.script(Answer([], 500))

    def script(self, *answers):
        """The last one repeats."""
        return super().script(*answers, repeat=True)

    def play_tgi(self, version="3.3.6"):
        self._server = create_server("tgi", "org/m", version)
        self.pages |= {path: document(page) for path, page in self._server.get_routes().items()}
        return self

    def play(self, owner, pages):
        """A server that names itself in its model list, and has these further JSON pages."""
        self.pages["/v1/models"] = document({"data": [{"id": "org/m", "owned_by": owner}]})
        self.pages |= {path: document(value) for path, value in pages.items()}
        return self

    def scale_to_zero(self, posts):
        """Answer 503 on every route until `posts` real requests have come. A GET wakes nothing."""
        self._sleeping_posts = posts
        return self

    @property
    def posts(self):
        return [seen for seen in self.seen if seen.method == "POST"]

    @property
    def left(self):
        """Released when a client disconnects from an unfinished response."""
        return self._loopback.client_disconnects

    def shutdown(self):
        self.close()

    def _answer(self, request):
        headers = Message()
        for name, value in request.headers.items():
            headers[name] = value
        seen = dataclasses.replace(request, headers=headers)
        with self._lock:
            self.seen.append(seen)
            if self._sleeping_posts:
                self._sleeping_posts -= seen.method == "POST"
                return ASLEEP
        if seen.method == "GET":
            page = self.pages.get(seen.path.partition("?")[0], Answer([], 404))
            return page(seen) if callable(page) else page
        answer = self._script.next(seen)
        return answer if isinstance(answer, Answer) else self._server.handle(seen, lambda _: answer)
