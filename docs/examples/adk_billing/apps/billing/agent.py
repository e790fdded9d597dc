"""A billing clerk that charges a customer's open invoices and mails the receipts."""

import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import httpx
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm
from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
from google.adk.tools.tool_context import ToolContext
from mcp import StdioServerParameters

from outlive import EffectPolicy, Ledger, current_effect
from outlive_adk import OutlivePlugin, durable

from .scripted import Scripted

MODEL: str | BaseLlm = Scripted()  # For a real model, put its name here and set GOOGLE_API_KEY.

ledger = Ledger()  # $OUTLIVE_URL


class Accounts:
    def __init__(self, bank_url: str) -> None:
        self.bank = httpx.Client(base_url=bank_url, timeout=30)

    def open_invoices(self, tool_context: ToolContext) -> Any:
        """List the customer's unpaid invoices."""
        reply = self.bank.get("/invoices", params={"customer": tool_context.user_id})
        return reply.raise_for_status().json()

    # The bank honours a key for a day, so a charge whose reply was lost is simply sent again.
    @ledger.effect(
        intent="charge:{run.user}:{invoice}",
        idempotent_for=timedelta(hours=24),
        retry_on=httpx.ConnectError,
    )
    def charge(self, invoice: str, tool_context: ToolContext) -> Any:
        """Charge the customer's card for an invoice."""
        reply = self.bank.post(
            "/charges",
            json={"customer": tool_context.user_id, "invoice": invoice},
            headers={"Idempotency-Key": current_effect().key},
        )
        receipt = reply.raise_for_status().json()
        tool_context.state["user:last_paid"] = invoice
        return receipt


accounts = Accounts(os.environ.get("BANK_URL", "http://127.0.0.1:8900"))
mail_server = StdioServerParameters(
    command=sys.executable, args=[str(Path(__file__).with_name("mail_server.py"))]
)
mail = McpToolset(connection_params=StdioConnectionParams(server_params=mail_server, timeout=60))

clerk = LlmAgent(
    name="clerk",
    model=MODEL,
    instruction="Charge each open invoice, and mail a receipt for it.",
    tools=[accounts.open_invoices, accounts.charge, mail],
)
one_receipt = EffectPolicy("receipt:{run.user}:{invoice}", may_differ=["text"])
plugin = OutlivePlugin(ledger, effects={"mail_receipt": one_receipt})

app = App(name="billing", root_agent=clerk, plugins=[plugin])  # for `adk api_server`
billing = durable(app, ledger)  # for the worker
