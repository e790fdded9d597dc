"""For `outlive worker worker:billing`. Declaring an unchanged schedule again changes nothing."""

from apps.billing.agent import billing

for customer in ("ann", "bob"):
    billing.schedule_sync(
        "Settle my account.",
        name=f"nightly:{customer}",
        cron="0 3 * * *",
        timezone="Europe/Berlin",
        user=customer,
    )
