"""Answer a question with the tools of an MCP server. It needs the `mcp` package, version 2."""

import argparse
import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import mcp

from hfclient import AsyncClient, HFClientError, ToolCall

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAREHOUSE = mcp.StdioServerParameters(
    command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))]
)


def worked_example(product: str, count: int) -> list[dict[str, Any]]:
    """A model as small as the default one must be shown what to do with a result. Larger ones need none."""
    function = {"name": "count_stock", "arguments": json.dumps({"product": product})}
    return [
        {"role": "user", "content": f"How many {product}s are in stock?"},
        {"role": "assistant", "tool_calls": [{"id": product, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": product, "content": f"{product}: {count}"},
        {"role": "assistant", "content": f"We have {count} {product}s."},
    ]


async def list_tools(server: mcp.Client) -> list[dict[str, Any]]:
    page = await server.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await server.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return [tool.model_dump() for tool in tools]


async def run_tool(server: mcp.Client, call: ToolCall) -> str:
    """A failure is a result too: the model reads it, and may try something else."""
    try:
        result = await server.call_tool(call.function.name, call.parsed, read_timeout_seconds=60)
    except mcp.MCPError as error:
        return f"Error: {error}"
    text = "\n".join(part.text if part.type == "text" else f"[{part.type}]" for part in result.content)
    return f"Error: {text}" if result.is_error else text


async def answer(client: AsyncClient, server: mcp.Client, question: str, max_turns: int) -> str:
    tools = await list_tools(server)
    messages: list[Any] = [*worked_example("mixer", 3), *worked_example("fan", 25)]
    messages.append({"role": "user", "content": question})
    for turn in range(max_turns):
        choice = "auto" if turn < max_turns - 1 else "none"  # in the last turn it must answer
        result = await client.chat(
            messages, tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=200
        )
        if not result.tool_calls:
            break
        messages.append(result.message)
        for call in result.tool_calls:
            output = await run_tool(server, call)
            print(f"{call.function.name}({call.function.arguments}) -> {output}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
    return result.text


async def main() -> str | None:
    """Returns an error's message, if there is one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="How many kettles are in stock?")
    parser.add_argument("--model", help=f"a Hub id, a folder, or the server's model (default: {MODEL})")
    parser.add_argument("--base-url", help="a server to ask, in place of a local model")
    parser.add_argument("--max-turns", type=int, default=4, help="the most times that the model is asked")
    arguments = parser.parse_args()
    if arguments.max_turns < 1:
        parser.error("--max-turns must be 1 or more.")
    if arguments.base_url:
        client = AsyncClient(arguments.model, base_url=arguments.base_url)
    else:
        client = AsyncClient(arguments.model or MODEL, backend="local")
    async with client, mcp.Client(WAREHOUSE) as server:
        try:
            print(await answer(client, server, arguments.question, arguments.max_turns))
        except HFClientError as error:  # outside this block, mcp would wrap it in an ExceptionGroup
            return f"{type(error).__name__}: {error}"
    return None


if (failure := asyncio.run(main())) is not None:
    sys.exit(failure)
