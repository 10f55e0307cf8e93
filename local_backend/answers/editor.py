"""Turn the engine's outputs into the caller's. It runs on the caller's side, to keep steps short.

A choice may take several of the engine's requests: one for each time that it goes back, and those
that score it. Each request has a number of its own, which its outputs carry in place of the choice's index.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from hfclient.types.evidence import Evidence, Findings
from hfclient.types.results import Token
from hfclient.types.wire import FinishReason, TokenLogprob
from local_backend.answers.closing import Closer, Finish, Resume
from local_backend.answers.confidence import Document, Scoring
from local_backend.answers.nulls import NullJudge, Rewrite
from local_backend.answers.plan import AnswerPlan
from local_backend.answers.respelling import Respeller
from local_backend.chat.parser import ParsedDelta, ToolCallFragment
from local_backend.engine.fairness import ChoiceGroup
from local_backend.engine.outputs import EngineOutput, FinishOutput, RestartOutput, ScoreOutput, TokenOutput
from local_backend.engine.request import EngineRequest, RequestState
from local_backend.engine.scoring import ScoringRequest


class ReplyEditor:
    """Edits all the choices of one call."""

    def __init__(
        self,
        plan: AnswerPlan,
        requests: list[RequestState],
        new_request: Callable[[int], RequestState],
        emit: Callable[[EngineOutput], None],
        room: int,
    ) -> None:
        """`new_request` makes a choice's request afresh. `room` is what the context leaves for a reply."""
        self.plan = plan
        self.new_request = new_request
        self.emit = emit
        self.room = room
        self._numbers = itertools.count(len(requests))
        self._owners = {request.index: _ChoiceEditor(self, request) for request in requests}
        self.edited: list[EngineOutput] = []
        self._submitted: list[EngineRequest] = []

    def edit(self, outputs: Iterable[EngineOutput]) -> tuple[list[EngineOutput], list[EngineRequest]]:
        """The outputs for the caller, and further requests for the engine."""
        for output in outputs:
            if isinstance(output, BaseException):
                self.edited.append(output)
            elif (owner := self._owners.get(output.choice)) is not None:
                owner.take(output)
        edited, submitted, self.edited, self._submitted = self.edited, self._submitted, [], []
        return edited, submitted

    def restarted(self, request: RequestState) -> None:
        """A choice was begun again after a `RestartOutput`."""
        self._owners[request.index] = _ChoiceEditor(self, request)

    def submit(self, request: EngineRequest, owner: "_ChoiceEditor") -> None:
        request.index, request.is_follow_up = next(self._numbers), True
        self._owners[request.index] = owner
        self._submitted.append(request)

    def cancel(self, request: EngineRequest) -> None:
        request.finished = True
        del self._owners[request.index]


class _ChoiceEditor:
    """Takes one choice through the null judge, the closer, scoring and the respeller as needed."""

    def __init__(self, reply: ReplyEditor, request: RequestState) -> None:
        self._reply = reply
        self._plan = plan = reply.plan
        self._index = request.index
        self._request = request
        self._closer = (
            Closer(plan, lambda: self._request.detokenizer.parser.thought) if plan.request.closes else None
        )
        self._judge = NullJudge(plan, []) if plan.judges_nulls else None
        self._outputs: list[TokenOutput] = []
        self._num_sent = 0
        self._num_replayed = 0
        self._respellers: dict[int | None, Respeller | None] = {}
        """By the number of the tool call, and `None` for the content."""
        self._scores: dict[int, list[float]] = {}
        """By the number of each scoring request, which is the order of the branches."""
        self._being_scored: tuple[FinishOutput, Scoring] | None = None

    def take(self, output: TokenOutput | FinishOutput | RestartOutput | ScoreOutput) -> None:
        if isinstance(output, ScoreOutput):
            self._take_score(output)
        elif isinstance(output, RestartOutput):  # which comes only before any other output
            self._reply.edited.append(output)
        elif isinstance(output, FinishOutput):
            self._take_finish(output)
        elif self._num_replayed:
            self._num_replayed -= 1
        elif self._judge is None:
            self._keep([output])
        elif isinstance(judged := self._judge.feed(output), Rewrite):
            self._resume(*judged)
        else:
            self._keep(judged)

    def _take_finish(self, finish: FinishOutput) -> None:
        if self._judge is not None and not self._keep(self._judge.held):
            return
        action = None
        if self._closer is not None and finish.reason == "length":
            action = self._closer.at_limit()
        elif self._closer is not None and finish.hit_stop_string:
            action = self._closer.at_stop_string()
        if action is None:
            self._end(finish)
        else:
            self._act(action)

    def _keep(self, outputs: list[TokenOutput]) -> bool:
        """False if the closer went back, so that this attempt is over."""
        if self._closer is None:
            self._outputs += outputs
            self._send(len(self._outputs))
            return True
        for output in outputs:
            if action := self._closer.add(output):
                self._act(action)
                return False
        self._outputs = self._closer.outputs
        self._send(self._closer.num_safe)
        return True

    def _act(self, action: Resume | Finish) -> None:
        assert self._closer is not None
        self._outputs = self._closer.outputs
        if isinstance(action, Resume):
            self._resume(action.tokens)
            return
        self._reply.cancel(self._request)
        self._outputs = outputs = self._outputs + self._written(action.tokens, action.delta)
        has_calls = any(one.delta.calls for one in outputs)
        is_cut = not (has_calls or self._plan.is_constrained or any(one.delta.content for one in outputs))
        reason: FinishReason = "tool_calls" if has_calls else "length" if is_cut else "stop"
        self._end(
            FinishOutput(
                self._index,
                ParsedDelta() if action.tokens else action.delta,
                reason,
                raw_reason=reason,
                hit_stop_string=False,
                hit_markup=False,
                completion_tokens=len(outputs),
                reasoning_tokens=max(
                    (n for n, one in enumerate(outputs, 1) if one.delta.reasoning), default=0
                ),
                cached_tokens=self._request.num_cached_tokens or 0,
            )
        )

    def _resume(self, tokens: list[int], odds: float | None = None) -> None:
        """Generate again, from the outputs that are kept and then `tokens`."""
        ended, self._request = self._request, self._reply.new_request(self._index)
        self._reply.cancel(ended)
        self._request.replay([*_ids(self._outputs), *tokens])
        self._request.emit, self._request.num_cached_tokens = self._reply.emit, ended.num_cached_tokens
        self._num_replayed = len(self._outputs)
        if self._judge is not None:
            self._judge = NullJudge(self._plan, self._outputs, odds)
        self._reply.submit(self._request, self)

    def _written(self, tokens: list[int], delta: ParsedDelta) -> list[TokenOutput]:
        """Outputs for tokens that the model did not choose. The last delivers all of their text."""
        outputs = []
        for count, token in enumerate(tokens, 1):
            piece, logprob = self._plan.vocabulary.token_bytes[token], None
            if self._plan.request.params.get("logprobs"):
                text = piece.decode(errors="backslashreplace")
                logprob = TokenLogprob(token=text, logprob=0.0, bytes=list(piece), top_logprobs=[])
            own = delta if count == len(tokens) else ParsedDelta()
            outputs.append(TokenOutput(self._index, Token(token, own.content, 0.0, not piece), own, logprob))
        return outputs

    def _end(self, finish: FinishOutput) -> None:
        if not self._plan.request.confidence:
            self._deliver(finish, {})
            return
        deltas = [*(one.delta for one in self._outputs), finish.delta]
        scoring = Scoring(self._plan, _ids(self._outputs), _documents(deltas), self._reply.room)
        self._being_scored = finish, scoring
        group, prompt = ChoiceGroup(len(scoring.branches)), self._plan.prompt
        for tokens, probes in scoring.branches:
            placed = deque(probe._replace(position=len(prompt) + probe.position) for probe in probes)
            request = ScoringRequest(
                [], index=0, emit=self._reply.emit, group=group, text=prompt + tokens, probes=placed
            )
            self._reply.submit(request, self)

    def _take_score(self, output: ScoreOutput) -> None:
        assert self._being_scored is not None
        finish, scoring = self._being_scored
        self._scores[output.choice] = output.logprobs
        if len(self._scores) < len(scoring.branches):
            return
        scores = [self._scores[number] for number in sorted(self._scores)]
        is_whole = finish.reason == "stop" and not finish.hit_stop_string
        if self._plan.picks_likeliest and is_whole and (better := scoring.likelier_root(scores)):
            text, tokens = better
            # Any reasoning stays.
            same = itertools.takewhile(
                lambda pair: pair[0].token.id == pair[1] and not pair[0].delta.content,
                zip(self._outputs, tokens, strict=False),
            )
            kept = [one for one, _ in same]
            self._outputs = kept + self._written(tokens[len(kept) :], ParsedDelta(content=text))
            finish = finish._replace(delta=ParsedDelta(), completion_tokens=len(tokens))
        self._deliver(finish, scoring.evidence(scores))

    def _deliver(self, finish: FinishOutput, evidence: dict[str, Evidence]) -> None:
        self._send(len(self._outputs), is_final=True)
        delta = self._respell(finish.delta)
        for number, respeller in self._respellers.items():
            if respeller is not None and (rest := respeller.flush(is_whole=finish.reason != "length")):
                if number is None:
                    delta.content += rest
                else:
                    delta.calls.append(ToolCallFragment(number, None, rest))
        closed = self._closer.closed if self._closer else ()
        findings = Findings(evidence, closed) if evidence or closed else None
        self._reply.edited.append(finish._replace(choice=self._index, delta=delta, findings=findings))

    def _send(self, end: int, *, is_final: bool = False) -> None:
        for output in self._outputs[self._num_sent : end]:
            if output.delta.content and self._plan.picks_likeliest and not is_final:
                return
            delta = self._respell(output.delta)
            token = (
                output.token
                if delta.content == output.token.text
                else replace(output.token, text=delta.content)
            )
            self._reply.edited.append(TokenOutput(self._index, token, delta, output.logprob))
            self._num_sent += 1

    def _respell(self, delta: ParsedDelta) -> ParsedDelta:
        calls = [call._replace(arguments=self._filter(*call)) for call in delta.calls]
        content = self._filter(None, None, delta.content) if delta.content else ""
        return ParsedDelta(delta.reasoning, content, calls)

    def _filter(self, number: int | None, tool: str | None, text: str) -> str:
        if number not in self._respellers:
            schema = self._plan.schema_of(tool)
            self._respellers[number] = Respeller(schema) if schema is not None and schema.spelled else None
        respeller = self._respellers[number]
        return text if respeller is None else respeller.feed(text)


def _ids(outputs: list[TokenOutput]) -> list[int]:
    return [output.token.id or 0 for output in outputs]


def _documents(deltas: list[ParsedDelta]) -> list[Document]:
    """A reply's tool calls or, if it has none, its content."""
    names: list[str] = []
    texts: dict[int, str] = defaultdict(str)
    written: dict[int, str] = defaultdict(str)
    for delta in deltas:
        for call in delta.calls:
            if call.name is not None:
                names.append(call.name)
            texts[call.number] += call.arguments
        written[len(names) - 1] += delta.written
    documents = [Document(f"/{n}", name, written[n] or texts[n]) for n, name in enumerate(names)]
    return documents or [Document("", None, "".join(delta.content for delta in deltas))]
