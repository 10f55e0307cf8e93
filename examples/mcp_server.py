"""A tiny MCP server on standard input and output. mcp_tools.py starts it."""

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

STOCK = {"kettle": 12, "toaster": 0, "blender": 7, "mixer": 3, "fan": 25}

server = MCPServer("warehouse", log_level="ERROR")


@server.tool()
def count_stock(product: str) -> str:
    """Say how many of a product are in stock."""
    name = product.lower().removesuffix("s")
    if name not in STOCK:
        raise ToolError(f"There is no product {product!r}. There are: {', '.join(STOCK)}.")
    return f"{name}: {STOCK[name]}"


server.run()
