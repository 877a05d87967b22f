"""An MCP server with state: a till that keeps a running total. Given a port, it serves HTTP."""

import sys
from collections.abc import Iterator
from itertools import product

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

PRICES = {"tea": 37, "cake": 58, "soup": 83}
server = MCPServer("till")
rung_up: list[int] = []


@server.tool()
def ring_up(item: str, count: int) -> str:
    """Adds some of an item to the bill, and gives the bill's total so far."""
    if item not in PRICES:
        raise ToolError(f"The items are {', '.join(PRICES)}.")
    rung_up.append(PRICES[item] * count)
    return f"The total is {sum(rung_up)}."


def tasks() -> Iterator[dict[str, object]]:
    for item, count in product(("tea", "soup"), range(2, 8)):
        question = f"Ring up {count} {item} and 1 cake, and tell me the total."
        yield {"question": question, "answer": count * PRICES[item] + PRICES["cake"]}


if __name__ == "__main__" and sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
elif __name__ == "__main__":
    server.run()
