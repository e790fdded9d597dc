"""An MCP server on stdio, which notes each call in the file that it is given."""

import sys
from typing import Annotated

from mcp.server import MCPServer
from mcp.types import ToolAnnotations
from pydantic import Field

server = MCPServer("mail")


def note(event):
    with open(sys.argv[1], "a") as file:
        file.write(f"{event}\n")


@server.tool()
def send(
    to: str, subject: str = "Hello", *, cc: Annotated[list[str], Field(default_factory=list)]
) -> str:
    note(f"send {to}")
    if to == "nobody":
        raise OSError("The relay hung up.")
    return "Sent."


@server.tool(annotations=ToolAnnotations(readOnlyHint=True))
def inbox() -> str:
    note("inbox")
    return "Empty."


if __name__ == "__main__":
    server.run()
