"""The tools of a request."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from hfclient.structured.schema.closing import arguments_schema
from hfclient.types.constraints import JsonSchema
from local_backend.chat.template import Tool


class ToolOptions(NamedTuple):
    """What a request's `tools`, `tool_choice` and `parallel_tool_calls` ask of the model."""

    tools: list[Tool]
    choice: str
    """One of "auto", "none", "required", or "named", where `tools` holds only that one."""
    is_parallel: bool = True

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Self:
        tools, choice = params.get("tools", []), params.get("tool_choice", "auto")
        if isinstance(choice, str):
            return cls(tools, choice, params.get("parallel_tool_calls", True))
        name = choice["function"]["name"]
        return cls([tool for tool in tools if tool["function"]["name"] == name], "named")

    @property
    def allowed(self) -> list[Tool]:
        return [] if self.choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        return self.choice in ("required", "named")

    def schemas(self) -> dict[str, JsonSchema]:
        parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in self.allowed}
        return {name: JsonSchema(arguments_schema(schema), name) for name, schema in parameters.items()}
