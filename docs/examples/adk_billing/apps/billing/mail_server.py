"""A stand-in for an MCP server that someone else wrote. Its mail goes to ./outbox.txt."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("mail")


@server.tool()
def mail_receipt(invoice: str, text: str) -> str:
    """Mail a receipt to the customer of an invoice."""
    with open("outbox.txt", "a") as outbox:
        print(f"{invoice}: {text}", file=outbox)
    return "Sent."


if __name__ == "__main__":
    server.run()
