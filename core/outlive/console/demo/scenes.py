"""What has happened at the shop, played through the ledger."""

import contextlib
import time
from collections.abc import Callable
from datetime import timedelta

from outlive import Applied, EffectFailed, NotApplied, OutliveError, ReplayDiverged, Run
from outlive.console.demo import past
from outlive.console.demo.shop import Shop
from outlive.console.demo.tools import Receipt


def _chat(shop: Shop, id: str, user: str, text: str, tenant: str = "default") -> Run:
    with contextlib.suppress(RuntimeError):  # it fails the run, and is raised here too
        shop.support.run_sync(text, run_id=id, thread=f"chat-{user}", user=user, tenant=tenant)
    return shop.ledger.scoped(tenant).runs.get(id)


def _order(shop: Shop, id: str, user: str, item: str = "teapot", card: str = "visa") -> Run:
    order, run_id = {"id": id, "item": item, "card": card}, f"fulfil-{id}"
    with contextlib.suppress(EffectFailed):
        shop.fulfil.run_sync(order, run_id=run_id, user=user)
    return shop.ledger.runs.get(run_id)


def everyday(shop: Shop) -> list[Run]:
    """Plain runs, of which the week has had many more."""
    ask = shop.support.run_sync
    done = [
        ask("Where is order-1003?", run_id="where-order-1003", user="noor"),
        ask("Has order-1008 left yet?", run_id="where-order-1008", user="oli"),
        ask("I have a question about a delivery.", run_id="question-pia", user="pia"),
        ask("When does order-2201 come?", run_id="where-order-2201", user="yan", tenant="acme"),
    ]
    failed = shop.fraud_check.run_sync("Has this card been used before?", run_id="fraud-order-1009")
    dropped = shop.support.enqueue_sync("Sorry, wrong shop.", run_id="question-raj", user="raj")
    return [*done * 7, failed, shop.ledger.runs.cancel(dropped.id, by="tom")]


def ended(shop: Shop) -> None:
    """Runs that are over, many after an operator's decision."""
    ledger, support = shop.ledger, shop.support
    _chat(shop, "where-order-1042", "ann", "Hello, where is order-1042?")
    _chat(shop, "refund-order-1031", "cho", "My order-1031 came late.")

    run = _chat(shop, "refund-order-1017", "dev", "The lid of order-1017 is cracked.")
    ledger.waits.approve(run.waits[0], by="maria", args={"cents": 6_450, "note": "The lid only."})
    support.resume_sync(run.id)

    run = _chat(shop, "refund-order-1019", "eli", "Mine is cracked too: order-1019.")
    ledger.waits.reject(run.waits[0], by="tom", reason="The photo shows another maker's teapot.")
    support.resume_sync(run.id)

    run = _chat(shop, "reverse-order-1023", "fay", "I paid twice for order-1023.")
    (unknown,) = ledger.effects.list(run_id=run.id)
    ledger.effects.resolve(unknown, Applied(Receipt(reference="rv-5521", cents=12_900)), by="priya")
    support.resume_sync(run.id)

    run = _chat(shop, "invoice-order-1025", "gus", "May I have the invoice for order-1025?")
    ledger.runs.retry(run.id, by="tom")
    support.resume_sync(run.id)

    run = _chat(shop, "replace-order-1028", "hana", "My order-1028 never came. Oh, here it is!")
    ledger.runs.cancel(run.id, by="maria")

    _chat(shop, "invoice-order-1047", "ivo", "I need an invoice for order-1047, please.")
    _chat(shop, "invoice-order-2210", "uma", "Please send the invoice for order-2210.", "acme")

    _order(shop, "order-1050", "ann")
    _order(shop, "order-1052", "jon", card="prepaid")
    ledger.runs.undo(_order(shop, "order-1036", "cho").id, by="priya")

    shop.dispatch.run_sync("order-1044", run_id="dispatch-order-1044", user="dev")
    ledger.signal("collected:order-1044", by="tom")
    with contextlib.suppress(ReplayDiverged):
        shop.dispatch.resume_sync("dispatch-order-1044")


def waiting(shop: Shop) -> None:
    """Runs that wait for a person, an event or a time, and those that are queued."""
    _chat(shop, "refund-order-1042", "ann", "It is here, but the teapot in order-1042 is cracked.")
    _chat(shop, "replace-order-1038", "ben", "Two weeks now, and order-1038 never arrived.")
    _chat(shop, "reverse-order-1045", "kim", "You charged me twice for order-1045!")
    _chat(shop, "pickup-order-1033", "lou", "I would like to send back order-1033.")
    _chat(shop, "engrave-order-1053", "max", "Could you engrave order-1053 for a wedding?")
    _chat(shop, "refund-order-2207", "wes", "The whole set in order-2207 is cracked.", "acme")
    _chat(shop, "reverse-order-2204", "zoe", "We were billed twice for order-2204.", "acme")

    _order(shop, "order-1054", "eli", item="blue-mug")
    orders = {"order-0981": 3_900, "order-0987": 3_900, "order-0994": 7_800}
    shop.recall.run_sync(orders, run_id="recall-glass-kettle")
    shop.follow_up.run_sync("order-1050", run_id="follow-up-order-1050", user="ann")
    shop.follow_up.run_sync("order-1031", run_id="follow-up-order-1031", user="cho")
    shop.ledger.signal("delivered:order-1031", {"signed_by": "a neighbour"})
    shop.follow_up.resume_sync("follow-up-order-1031")

    shop.support.enqueue_sync("Any news?", run_id="news-for-ben", thread="chat-ben", user="ben")
    shop.report.enqueue_sync(run_id="report-year-end", delay=timedelta(days=2))
    shop.translate.enqueue_sync("fr", run_id="translate-catalogue-fr")


def standing(shop: Shop) -> None:
    """Schedules and memories."""
    report, memory = shop.report, shop.ledger.memory
    report.schedule_sync(name="nightly-report", cron="0 3 * * *", timezone="Europe/Berlin")
    report.schedule_sync(name="hourly-report", every=timedelta(hours=1), tenant="acme")
    shop.newsletter.schedule_sync("New this week", name="weekly-newsletter", cron="0 9 * * 1")
    shop.ledger.schedules.pause("weekly-newsletter", by="maria")

    memory.remember("Prefers mail to phone calls", user="ann", ref="contact", category="preference")
    memory.remember("Collects stoneware, mostly in green", user="ann", importance=0.8)
    memory.remember("Leave parcels with the neighbour at number 14", user="ann", space="delivery")
    memory.remember("Wants the company's name on invoices", user="ann", space="billing")
    memory.remember("Is away until the end of the month", user="ben", ttl=timedelta(days=20))
    shop.ledger.scoped("acme").memory.remember("Buys for three cafés", user="wes")


def under_way(shop: Shop) -> None:
    """What needs the worker."""
    runs, effects = shop.ledger.runs, shop.ledger.effects
    shop.analyst.enqueue_sync("How are our parcels doing?", run_id="parcel-review", user="maria")
    shop.publish.enqueue_sync("spring", run_id="publish-spring")
    shop.newsletter.enqueue_sync("The winter sale", run_id="newsletter-winter-sale")
    shop.goodwill.enqueue_sync("gus", run_id="goodwill-gus", user="gus")
    _until(lambda: any(e.kind == "text" for e in runs.events("parcel-review", until="now")))
    shop.analyst.enqueue_sync("Why do people return mugs?", run_id="returns-review", user="tom")

    # An operator finds the voucher not issued, and then its answer comes after all.
    _until(lambda: effects.list(run_id="goodwill-gus"))
    _until(lambda: past.disown(shop.ledger, "issue_voucher"))
    effects.resolve(effects.list(run_id="goodwill-gus")[0], NotApplied(), by="tom")
    shop.voucher_answered.set()

    _until(lambda: runs.get("goodwill-gus").status == "completed")
    _until(lambda: runs.get("payout-kiln-and-co").reason == "unknown")
    _until(lambda: runs.get("returns-review").reason == "limited")
    _until(lambda: effects.list(run_id="newsletter-winter-sale", state="retryable"))
    _until(lambda: effects.list(run_id="publish-spring"))


def _until(is_so: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not is_so():
        if time.monotonic() > deadline:
            raise OutliveError("The demo's worker has not got on for a minute.")
        time.sleep(0.02)
