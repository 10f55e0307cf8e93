"""What the model is told of a tool, and that its call can then be made."""

import dataclasses
import functools
import inspect
import json
import random
import threading
from collections.abc import Iterable
from typing import Annotated, NotRequired, Unpack

import pytest
from pydantic import BaseModel, Field, v1
from typing_extensions import Doc, TypedDict

from hfclient import OutputInvalid, UsageError
from hfclient.structured.docstrings import parse_docstring
from hfclient.structured.formats import ConstraintViolation
from hfclient.structured.schema.traversal import walk
from hfclient.structured.tools import ToolSet
from hfclient.types.wire import ToolCall
from tests.support.fake import says

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Look it up."}


def shown(tool):
    return ToolSet([tool], None).params()["tools"][0]["function"]


def descriptions(tool):
    return {name: one.get("description") for name, one in shown(tool)["parameters"]["properties"].items()}


def parsed(tool, arguments):
    function = {"name": shown(tool)["name"], "arguments": json.dumps(arguments)}
    call = ToolCall(id="a", type="function", function=function)
    ToolSet([tool], None).check([call])
    return call.parsed


def calls(name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return says(None, tool_calls=[{"id": "a", "type": "function", "function": function}])


@pytest.mark.parametrize(
    "tool",
    [
        {**WEATHER, "inputSchema": CITY, "outputSchema": {"type": "object"}, "title": "W", "_meta": None},
        {**WEATHER, "type": "custom", "input_schema": CITY, "cache_control": {"type": "ephemeral"}},
        {**WEATHER, "type": "function", "parameters": CITY},
        {**WEATHER, "parametersJsonSchema": CITY},
        {"type": "function", "function": WEATHER, "parameters": CITY},
        {"type": "function", "function": {"name": "weather"}, **WEATHER, "input_schema": CITY},
        {"type": "function", "function": {**WEATHER, "arguments": CITY}},
        {"function": {**WEATHER, "parameters": {"type": "object", "properties": {}}, "inputSchema": CITY}},
        {"function": {**WEATHER, "parameters": CITY}, "parameters": CITY},
    ],
)
def test_a_schema_is_read_wherever_it_is_kept(tool):
    assert shown(tool) == {**WEATHER, "parameters": CITY}
    with pytest.raises(ConstraintViolation, match="city"):
        parsed(tool, {})


def test_a_providers_own_keys_are_sent_in_openais_form():
    function = {**WEATHER, "parameters": CITY, "x-cost": 1}
    assert shown({"function": function, "strict": True}) == {**function, "strict": True}
    assert shown({"name": "ping", "annotations": {"readOnlyHint": True}})["parameters"]["properties"] == {}


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        ({**WEATHER, "paramters": CITY}, "'paramters'"),
        ({**WEATHER, "parameters": {}, "schema": json.dumps(CITY)}, "'schema'"),
        ({"function": WEATHER, "params": [{"name": "city"}]}, "'params'"),
        ({**WEATHER, "properties": CITY["properties"]}, "'properties'"),
        ({**WEATHER, "parameters": CITY, "inputSchema": {"required": ["town"]}}, "different schemas"),
        ({**WEATHER, "inputSchema": {"json": CITY}}, "no JSON Schema keyword"),
        ({**WEATHER, "parameters": {"type": "string"}}, "object"),
        ({**WEATHER, "description": ["a"]}, "description"),
        ({"type": "web_search_20250305", "name": "web_search"}, "A tool is"),
    ],
)
def test_a_schema_is_never_dropped(tool, message):
    with pytest.raises(UsageError, match=message):
        shown(tool)


def search(query: str, index: str = "private", limit: int = 3):
    """Search the documents.

    Args:
        query: What to look for.
        index: Which index.
    """
    return query, index, limit


@pytest.mark.all_modes
def test_the_model_cannot_see_or_replace_what_a_partial_binds(client, server):
    tool = functools.update_wrapper(functools.partial(search, index="public"), search)
    server.script(calls("search", {"query": "a"}), calls("search", {"query": "a", "index": "private"}))
    (call,) = client.chat("Hi", tools=[tool], tool_choice=tool).tool_calls
    assert tool(**call.parsed) == ("a", "public", 3)
    assert "index" not in json.dumps(server.posts[0].body["tools"])
    with pytest.raises(OutputInvalid, match="search.index"):
        client.chat("Hi", tools=[tool])


@pytest.mark.all_modes
def test_a_tool_of_mcps_is_sent_and_checked(client, server):
    server.script(calls("weather", {"city": 5}))
    with pytest.raises(OutputInvalid, match="weather.city"):
        client.chat("Hi", tools=[{**WEATHER, "inputSchema": CITY}])
    assert server.posts[0].body["tools"][0]["function"]["parameters"]["required"] == ["city"]


def passes_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def on_instance(method):
    @functools.wraps(method)
    def wrapper(instance, *args, **kwargs):
        return method(instance, *args, **kwargs)

    return wrapper


@functools.wraps(search)
def narrowed(query):
    return search(query, "public")


@functools.wraps(search)
def widened(*args, tenant, **kwargs):
    return tenant, *search(*args, **kwargs)


@functools.wraps(search)
def declared(*args, **kwargs):
    return search(*args, index="public", **kwargs)


declared.__signature__ = inspect.signature(lambda query, **more: None)


class Named:
    __name__ = "named"

    def __call__(self, numbers: "Iterable[int]"):
        return sum(numbers)


@dataclasses.dataclass
class Index:
    name: str

    def __call__(self, query: str):
        """Ask this index."""
        return self.name, query

    @on_instance
    def find(self, query: str):
        return self.name, query

    @classmethod
    def make(cls, name: str):
        return cls(name)

    find_a = functools.partialmethod(find, "a")


class Options(TypedDict):
    page: int
    size: NotRequired[int]


UNSET = object()


def variadic(a: int, *rest: int, b: int = 2, **more: str):
    return a, rest, b, more


def unpacked(a: int, **options: Unpack[Options]):
    return a, options


def reserved(self: int, _x: int, model_config: int, copy: int, __y__: int = 5):
    return self, _x, model_config, copy, __y__


def defaults(a: int = Field(1, ge=1), b: list[int] = Field(default_factory=list), c: int = UNSET):  # noqa: B008
    return a, b, c


def aliased(from_: Annotated[int, Field(alias="from")], to_: int = Field(alias="to")):
    return from_, to_


def hidden(lock: "NotImported", /, query: str):  # noqa: F821
    return lock, query


def total(numbers: Iterable[int], code: Annotated[str, Field(pattern=r"^(?!0)\d+$")] = "1"):
    return sum(numbers), code


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("tool", "names", "arguments", "result"),
    [
        (functools.partial(search, index="i"), "query limit", {"query": "a"}, ("a", "i", 3)),
        (functools.partial(search, "a"), "index limit", {"limit": 1}, ("a", "private", 1)),
        (passes_on(functools.partial(search, "a", "i")), "limit", {}, ("a", "i", 3)),
        (functools.partial(passes_on(search), "a", limit=1), "index", {}, ("a", "private", 1)),
        (functools.partial(hidden, None), "query", {"query": "a"}, (None, "a")),
        (functools.cache(search), "query index limit", {"query": "a"}, ("a", "private", 3)),
        (narrowed, "query", {"query": "a"}, ("a", "public", 3)),
        (widened, "query index limit tenant", {"query": "a", "tenant": 1}, (1, "a", "private", 3)),
        (declared, "query", {"query": "a"}, ("a", "public", 3)),
        (Named(), "numbers", {"numbers": [1, 2]}, 3),
        (Index("i"), "query", {"query": "a"}, ("i", "a")),
        (Index("i").find, "query", {"query": "a"}, ("i", "a")),
        (Index("i").find_a, "", {}, ("i", "a")),
        (Index.make, "name", {"name": "i"}, Index("i")),
        (functools.partial(Index), "name", {"name": "i"}, Index("i")),
        (variadic, "a b", {"a": 1}, (1, (), 2, {})),
        (unpacked, "a page size", {"a": 1, "page": 2}, (1, {"page": 2})),
        (functools.partial(unpacked, page=2), "a size", {"a": 1}, (1, {"page": 2})),
        (defaults, "a b c", {}, (1, [], UNSET)),
        (aliased, "from to", {"from": 1, "to": 2}, (1, 2)),
        (aliased, "from to", {"from_": 1, "to_": 2}, (1, 2)),
        (total, "numbers code", {"numbers": [1, 2], "code": "10"}, (3, "10")),
        (
            reserved,
            "self _x model_config copy __y__",
            {"self": 1, "_x": 2, "model_config": 3, "copy": 4},
            (1, 2, 3, 4, 5),
        ),
    ],
)
def test_whatever_is_accepted_can_be_called(tool, names, arguments, result):
    assert list(shown(tool)["parameters"]["properties"]) == names.split()
    assert tool(**parsed(tool, arguments)) == result


@pytest.mark.parametrize(
    ("tool", "arguments", "place"),
    [
        (defaults, {"a": 0}, "defaults.a"),
        (unpacked, {"a": 1}, "unpacked.page"),
        (total, {"numbers": ["x"]}, "total.numbers.0"),
        (total, {"numbers": [], "code": "01"}, "total.code"),
    ],
)
def test_arguments_are_validated(tool, arguments, place):
    with pytest.raises(ConstraintViolation, match=place):
        parsed(tool, arguments)


class Forwards:
    def __call__(self, *args, **kwargs): ...


@functools.wraps(search)
def by_position(*args): ...


@functools.wraps(search)
def renamed(first, **kwargs): ...


@functools.singledispatch
def dispatched(value: int): ...


def locked(lock: threading.Event): ...
def unknown(a: "NotImported"): ...  # noqa: F821
def unparsable(a: "list["): ...  # noqa: F722
def bad_pattern(a: Annotated[str, Field(pattern="(")]): ...
def old_field(a: int = v1.Field(1)): ...


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (len, "obj cannot be passed by name"),
        (by_position, "by name"),
        (dispatched, "by name"),
        (renamed, "decorator needs first"),
        (Index.find, "without its instance"),
        (Forwards(), "only \\*args"),
        (functools.partial(search, indx="i"), "given indx"),
        (functools.partial(search, 1, 2, 3, 4), "more positional"),
        (locked, r"locked\(\) cannot be a tool: .*Event"),
        (unknown, "NotImported"),
        (unparsable, "unparsable"),
        (bad_pattern, "unterminated"),
        (old_field, "pydantic.v1"),
    ],
)
def test_what_could_not_be_called_is_refused(tool, message):
    with pytest.raises(UsageError, match=message):
        shown(tool)


def test_a_partial_and_an_object_have_a_name_and_a_description():
    tools = [shown(tool) for tool in (functools.partial(search, "a"), Index("i"))]
    assert [(tool["name"], tool["description"]) for tool in tools] == [
        ("search", "Search the documents."),
        ("Index", "Ask this index."),
    ]


def test_the_nearest_description_wins():
    def wait(
        a: Annotated[int, "in milliseconds"],
        b: Annotated[int, Doc("documented")] | None,
        c: Annotated[int, "no", Field(description="own")],
        d: int = Field(1, description="default"),
        e: Annotated[int, Field(alias="E")] = 1,
        f=None,
    ):
        """Args:
        a, b, c, d, e: From the docstring.
        """

    expected = ["in milliseconds", "documented", "own", "default", "From the docstring.", None]
    assert descriptions(wait) == dict(zip("abcdEf", expected, strict=True))


def test_a_models_docstring_describes_its_fields():
    class Weather(BaseModel):
        """Look it up.

        Attributes:
            city: Its English name.
        """

        city: str

    assert descriptions(Weather) == {"city": "Its English name."}


GOOGLE = """Search.

Args:
    query (dict(str, int), optional): What to
        find: words.

    *rest: Others.
Keyword Args:
    limit:
        How many.

Returns:
    hits: The best.
"""
NUMPY = """Search.

Parameters
----------
query : dict, default: {}
    What to
    find: words.
*rest
    Others.

Other Parameters
----------------
limit : int
    How many.

Returns
-------
hits : list
    The best.
"""
SPHINX = """Search.

:param dict[str, int] query: What to
    find: words.
:param \\*rest: Others.
:keyword limit: How many.
:type limit: int
:returns: The best.
"""


@pytest.mark.parametrize(
    ("text", "ending"), [(GOOGLE, "Returns:"), (NUMPY, "Returns\n---"), (SPHINX, ":returns:")]
)
def test_docstring_styles(text, ending):
    prose, parameters = parse_docstring(text)
    assert parameters == {"query": "What to find: words.", "rest": "Others.", "limit": "How many."}
    assert prose == "Search.\n\n" + text[text.index(ending) :].strip()


@pytest.mark.parametrize("text", ["Args:\n    none at all", "Args:\nReturns:\n    a: b", "Parameters\n---"])
def test_a_section_that_is_not_understood_stays_in_the_prose(text):
    assert parse_docstring("Do.\n" + text + "\nEnd it.") == ("Do.\n" + text + "\nEnd it.", {})


def test_the_prose_of_any_docstring_is_its_own_lines_in_order():
    rng, lines = random.Random(0), (GOOGLE + NUMPY + SPHINX).splitlines()
    for _ in range(500):
        chosen = rng.choices(lines, k=rng.randrange(12))
        prose, parameters = parse_docstring("\n".join(chosen))
        remaining = (line.strip() for line in chosen)
        assert all(line.strip() in remaining for line in prose.splitlines() if line)
        assert all(name in "".join(chosen) and text for name, text in parameters.items())


@pytest.mark.parametrize(
    ("tool", "description", "names"),
    [
        (functools.update_wrapper(functools.partial(search, "a"), search), "Args:", "index limit query"),
        (narrowed, "Args:", "index limit query"),
        (aliased, None, "from_ to"),
        (unpacked, None, "a"),
        ({**WEATHER, "inputSchema": CITY}, "Look it up.", ""),
        ({"function": {"name": "weather"}, **WEATHER, "parameters": CITY}, None, ""),
        (functools.partial(search, "a"), "Search the documents.", "index limit"),
    ],
)
def test_checkpoints_know_a_tool_as_the_first_release_did(tool, description, names):
    (function,) = ToolSet([tool], None).released_functions()
    found = {name for _, node in walk(function["parameters"]) for name in node.get("properties", ())}
    assert sorted(found) == names.split()
    assert description in function["description"] if description else not function.get("description")


@pytest.mark.parametrize("parameters", ['{"type": "object"}', ["query"]])
def test_parameters_of_the_wrong_kind_are_not_blamed_on_response_format(parameters):
    with pytest.raises(UsageError, match="parameters must be a JSON schema"):
        ToolSet([{"name": "search", "parameters": parameters}], None)
