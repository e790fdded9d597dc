"""The shop's effects, agents and jobs, declared on one ledger."""

import functools
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

from outlive import Budget, Ledger, Limit, current_run, generate_key
from outlive.console.demo import script, tools
from outlive.console.demo.agent import ScriptedAgent


def ledger_at(path: Path) -> Ledger:
    # Without keys of its own it would read the user's from the environment.
    return Ledger(path, keys=generate_key())


class Shop:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.closed = threading.Event()
        """Ends the work that lasts as long as the demo."""
        self.voucher_answered = threading.Event()

        effect, job = ledger.effect, ledger.job
        self._refund = effect(
            tools.refund, intent="refund:{order_id}", approval=lambda cents: cents > 5_000
        )
        self._reserve = effect(
            tools.reserve_stock, intent="reserve:{order_id}", undo=tools.release_stock
        )
        self._charge = effect(tools.charge_card, intent="charge:{order_id}", undo=tools.void_charge)
        self._mail = effect(tools.send_mail)
        self._pay = effect(tools.pay_supplier, intent="pay:{supplier}")
        self._issue_voucher = effect(self.issue_voucher, intent="voucher:{customer}")
        self._upload = effect(self.upload_catalogue)
        for_support: list[Any] = [
            tools.look_up_order,
            tools.ask_staff,
            tools.fetch_invoice,
            self._refund,
            effect(tools.send_replacement, intent="replace:{order_id}", approval=True),
            effect(tools.reverse_payment, intent="reverse:{order_id}"),
            effect(tools.book_pickup, intent="pickup:{order_id}", reconcile=tools.find_pickup),
        ]

        self.support = ScriptedAgent(ledger, "support", script.support, for_support)
        self.fraud_check = ScriptedAgent(
            ledger,
            "fraud-check",
            script.going_in_circles,
            [tools.look_up_order],
            budget=Budget(model_calls=3),
        )
        commentary = functools.partial(script.commentary, self.closed)
        self.analyst = ScriptedAgent(
            ledger, "analyst", commentary, live=True, limits=[Limit(running=1)]
        )
        self.fulfil = job(self._fulfil, name="fulfil")
        self.dispatch = job(self._dispatch, name="dispatch")
        self.follow_up = job(self._follow_up, name="follow-up")
        self.recall = job(self._recall, name="recall")
        self.compensate = job(self._compensate, name="compensate")
        self.newsletter = job(lambda subject: self._mail("everyone", subject), name="newsletter")
        self.payout = job(lambda supplier: self._pay(supplier, 48_000), name="payout")
        self.goodwill = job(lambda customer: self._issue_voucher(customer, 1_000), name="goodwill")
        self.publish = job(lambda season: self._upload(season), name="publish")
        self.report = job(lambda: "41 orders, 3 refunds, 1 complaint.", name="report")
        self.served = (
            *(self.support, self.fraud_check, self.analyst, self.fulfil, self.dispatch),
            *(self.follow_up, self.recall, self.compensate, self.newsletter, self.payout),
            *(self.goodwill, self.publish, self.report),
        )
        self.translate = job(lambda language: None, name="translate", version="2")

    def issue_voucher(self, customer: str, cents: tools.Cents) -> dict[str, str]:
        self.voucher_answered.wait()
        return {"code": f"SORRY-{customer.upper()}"}

    def upload_catalogue(self, season: str) -> None:
        self.closed.wait()

    def _fulfil(self, order: dict[str, str]) -> str:
        run, id = current_run(), order["id"]
        run.plan.set(f"Fulfil {id}", ["reserve", "charge", "confirm"])
        run.plan.do("reserve", self._reserve, id, order["item"])
        run.plan.do("charge", self._charge, id, 12_900, order["card"])
        self.ledger.usage.charge("card fee", "0.35")
        run.plan.do("confirm", self._mail, f"{run.user}@example.com", f"We have packed {id}")
        return f"{id} is paid and packed."

    def _dispatch(self, order_id: str) -> str:
        run = current_run()
        # The mistake on show: what picks the path is not a step, so a replay takes another.
        carrier = "parcelways" if run.attempt == 1 else "swiftpost"
        self._mail(f"pickups@{carrier}.example", f"Please collect {order_id}")
        run.wait_for(f"collected:{order_id}")
        return f"{order_id} is on its way."

    def _follow_up(self, order_id: str) -> str:
        run = current_run()
        run.wait_for(f"delivered:{order_id}")
        run.sleep(timedelta(days=3))
        self._mail(f"{run.user}@example.com", f"How do you like {order_id}?")
        return "Asked for a review."

    def _recall(self, orders: dict[str, int]) -> str:
        run = current_run()
        run.plan.set("Recall the glass kettle", ["tell the maker", "refund", "close the case"])
        run.plan.do("tell the maker", self._mail, "quality@kettles.example", "Batch 7 leaks")
        children = [
            run.start(self.compensate, {"id": id, "cents": cents}, run_id=f"compensate-{id}")
            for id, cents in orders.items()
        ]
        for child in children:
            child.wait()
        run.plan.mark("refund", "done")
        run.plan.do("close the case", self._mail, "owner@example.com", "The recall is through")
        return f"Dealt with {len(children)} orders."

    def _compensate(self, order: dict[str, Any]) -> tools.Receipt:
        return self._refund(order["id"], order["cents"], "recalled")
