"""Rewrite a conversation into what a chat template can take."""

import contextlib
import copy
import hashlib
import itertools
import json
import re
from dataclasses import replace
from typing import Any

from hfclient.errors import BadRequest, Unsupported
from hfclient.structured.instructions import with_instruction, without_redundant_titles
from hfclient.types.request import PREFIX_KEYS
from local_backend.chat.formats import ToolCallSyntax
from local_backend.chat.template import ChatMessage, Tool

RESULT_TAGS = ("<tool_response", "</tool_response")
CALL_TAGS = ("<tool_call", "</tool_call")
_WHEN_TO_CALL = (
    "Call a tool when the request needs it, and take the arguments from the conversation. "
    "If no tool fits, or a tool has already given you what you need, answer in plain text."
)
# Small models copy examples where they ignore instructions, so these take their arguments from the request.
# An example of a plain answer stops most calls. benchmarks/tool_loop.py measures a change.
_EXAMPLES = [
    ("What is the time in Kyoto?", "local_time", {"place": "Kyoto"}),
    ("Invite Priya for two nights.", "invite", {"name": "Priya", "nights": 2}),
]
_NEWER_ROLES = {"developer": "system", "function": "tool"}
# As LangChain, ShareGPT's data sets, Gemini and Cohere name them.
_FOREIGN_ROLES = {"human": "user"} | dict.fromkeys(("ai", "gpt", "model", "bot", "chatbot"), "assistant")
_TEXT_PART_KEYS = {"type", "text", "cache_control", "annotations"}


def normalise_messages(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Content as a string, arguments as a mapping, and each tool's result with the tool's name."""
    turns = [_normalise_message(message) for message in messages]
    names: dict[str, str] = {}
    for turn in turns:
        names |= {str(call.get("id")): call["function"]["name"] for call in turn.get("tool_calls", ())}
        if turn["role"] == "tool" and (name := names.get(str(turn.get("tool_call_id")))):
            turn.setdefault("name", name)
    return with_results_in_order(turns)


def with_results_in_order(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Each run of results in the order of its calls, which is all that ties them where no id is shown."""
    ordered: list[ChatMessage] = []
    for are_results, group in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        run = list(group)
        if are_results and ordered and isinstance(calls := ordered[-1].get("tool_calls"), list):
            ids = [call.get("id") for call in calls if isinstance(call, dict)]
            if all(turn.get("tool_call_id") in ids for turn in run):
                run.sort(key=lambda turn: ids.index(turn.get("tool_call_id")))
        ordered += run
    return ordered


def _normalise_message(message: ChatMessage) -> ChatMessage:
    turn = {key: value for key, value in message.items() if key not in PREFIX_KEYS}
    turn["role"] = _NEWER_ROLES.get(turn["role"], turn["role"])
    content = turn.get("content") or turn.get("refusal") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(map(_is_text_part, parts)) or turn.get("audio") or turn.get("images"):
        raise Unsupported(
            "The local backend reads only text parts.",
            hint="Pass a picture as Image(...) in the content. "
            "Send audio to a server, and other data as a JSON string.",
        )
    content = "\n".join(part["text"] for part in parts)
    if call := turn.pop("function_call", None):
        turn.setdefault("tool_calls", [{"function": call}])
    if "tool_calls" in turn:
        try:
            turn["tool_calls"] = [_normalise_call(call) for call in turn["tool_calls"]]
        except (TypeError, KeyError, AttributeError):
            raise BadRequest(
                'A message\'s tool_calls must be a list of {"id", "function": {"name", "arguments"}}.',
                hint="Send a result's .message back as it is.",
                status=400,
            ) from None
    return {**turn, "content": content}


def _is_text_part(part: object) -> bool:
    """Whether its text is all that it has to say."""
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        return False
    return all(key in _TEXT_PART_KEYS or value in (None, []) for key, value in part.items())


def _normalise_call(call: dict[str, Any]) -> dict[str, Any]:
    arguments: Any = call["function"].get("arguments") or {}
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)
    function = {"name": str(call["function"]["name"]), "arguments": arguments}
    return {"type": "function", **call, "function": function}


def has_tool_turns(turns: list[ChatMessage]) -> bool:
    return any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)


def count_calls(turns: list[ChatMessage]) -> int:
    return sum(len(turn.get("tool_calls", ())) for turn in turns)


def with_own_ids(turns: list[ChatMessage], syntax: ToolCallSyntax) -> list[ChatMessage]:
    """Where the model writes ids, each call gets back the one that it wrote. Callers have random ones."""
    if syntax.call_id(0, "") is None:
        return turns
    turns, ids = copy.deepcopy(turns), dict[str, str | None]()
    syntax = replace(syntax, num_earlier=0)
    for turn in turns:
        for number, call in enumerate(turn.get("tool_calls", ())):
            given = str(call.get("id"))
            ids[given] = call["id"] = syntax.call_id(number, call["function"]["name"])
        syntax = replace(syntax, num_earlier=syntax.num_earlier + count_calls([turn]))
        if (answered := str(turn.get("tool_call_id"))) in ids and turn["role"] == "tool":
            turn["tool_call_id"] = ids[answered]
    return turns


def with_short_ids(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(key: object) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", str(key))
        return str(key) if fits else hashlib.sha256(str(key).encode()).hexdigest()[:9]

    turns = copy.deepcopy(turns)
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            call["id"] = short(call.get("id"))
        if turn["role"] == "tool":
            turn["tool_call_id"] = short(turn.get("tool_call_id"))
    return turns


def with_single_calls(turns: list[ChatMessage], *, keep_text: bool) -> list[ChatMessage]:
    """A turn for each call, followed by its result. Without `keep_text`, any text gets a turn before them."""
    written: list[ChatMessage] = []
    waiting: list[ChatMessage] = []
    for turn in turns:
        if turn["role"] != "tool":
            written += waiting
            waiting = []
        elif waiting:
            ids = [one["tool_calls"][0].get("id") for one in waiting]
            count = ids.index(turn.get("tool_call_id")) + 1 if turn.get("tool_call_id") in ids else 1
            written += waiting[:count]
            waiting = waiting[count:]
        if not (calls := turn.get("tool_calls")):
            written.append(turn)
            continue
        waiting = [{"role": turn["role"], "content": "", "tool_calls": [call]} for call in calls]
        if keep_text or not turn["content"].strip():
            waiting[0] = turn | {"tool_calls": calls[:1]}
        else:
            written.append({key: value for key, value in turn.items() if key != "tool_calls"})
    return written + waiting


def with_calls_as_text(
    turns: list[ChatMessage], syntax: ToolCallSyntax, *, keep_results: bool = False
) -> list[ChatMessage]:
    """Write tool calls as assistant text and their results as user text, keeping the roles alternating."""
    written: list[ChatMessage] = []
    after_result = False
    for turn in turns:
        role, content = turn["role"], turn["content"]
        if functions := [call["function"] for call in turn.get("tool_calls", ())]:
            calls = syntax.write([(function["name"], _json(function["arguments"])) for function in functions])
            turn = {"role": role, "content": f"{content}\n{calls}" if content else calls}
        elif role == "tool" and not keep_results:
            # After a result in plain prose, small models call the tool again.
            name = f" name={_json(turn['name'])}" if "name" in turn else ""
            turn = {"role": "user", "content": f"<tool_response{name}>{content}</tool_response>"}
        if written and written[-1]["role"] == turn["role"] == "user" and (after_result or role == "tool"):
            turn = {"role": "user", "content": f"{written.pop()['content']}\n{turn['content']}"}
        written.append(turn)
        after_result = role == "tool"
    return written


def with_tools(turns: list[ChatMessage], tools: list[Tool], syntax: ToolCallSyntax) -> list[ChatMessage]:
    functions = [tool["function"] for tool in tools]
    listed = [_json({**one, "parameters": without_redundant_titles(one["parameters"])}) for one in functions]
    lines = ["You can call these tools:", *listed, "", _WHEN_TO_CALL, "", "Examples, with other tools:"]
    for request, name, arguments in _EXAMPLES:
        lines.append(f"\nUser: {request}\nAssistant: {syntax.write([(name, _json(arguments))])}")
    return with_instruction(turns, "\n".join(lines))


def with_schemas(turns: list[ChatMessage], tools: list[Tool]) -> list[ChatMessage]:
    """For tools that the template lists with only a part of their parameters."""
    lines = [
        f"The JSON schema of {one['name']}'s arguments: {_json(without_redundant_titles(one['parameters']))}"
        for one in (tool["function"] for tool in tools)
    ]
    return with_instruction(turns, "\n".join(lines)) if lines else turns


def with_plain_roles(turns: list[ChatMessage], *, keep_system: bool) -> list[ChatMessage]:
    """Only the roles that most templates know. A system turn is kept at most at the start.

    Any other becomes user text, joined to the user turns beside it so that the roles still alternate.
    """
    written: list[ChatMessage] = []
    after_system = False
    for turn in turns:
        role = _FOREIGN_ROLES.get(turn["role"].lower(), turn["role"].lower())
        is_system = role == "system"
        if is_system and not (keep_system and all(one["role"] == "system" for one in written)):
            role = "user"
        turn = {**turn, "role": role}
        if written and written[-1]["role"] == role and (is_system or after_system):
            earlier = written.pop()
            turn = {**earlier, **turn, "content": f"{earlier['content']}\n\n{turn['content']}"}
        written.append(turn)
        after_system = is_system
    return written


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
