"""`outlive doctor`'s check that encryption, once it is on, covers everything."""

from outlive.base import flow
from outlive.db import Tx, marking
from outlive.db.cipher import Coverage
from outlive.ledger import Ledger
from outlive.operating.findings import Findings, Level

_ROTATE = "Once every process runs this build, run `outlive keys rotate`."


def encryption(ledger: Ledger) -> Findings:
    from outlive.memory import key_rotation

    def marks(tx: Tx) -> tuple[bool, Coverage | None]:
        return marking.keys_in_use(tx) is not None, marking.coverage(tx)

    shards = flow.run(ledger._store.shards())
    found = {flow.run(shard.read(marks)) for shard in shards}
    if found == {(False, None)}:
        return
    if any(coverage and not is_on for is_on, coverage in found):
        yield Level.FAILED, "Encryption was on, and someone has removed its record of the keys."
    elif found != {(True, Coverage.ALL)}:
        yield Level.WARNING, f"Plain payloads are still accepted. {_ROTATE}"
    else:
        yield Level.OK, "A plain payload is refused."
    if plain := sum(flow.run(key_rotation.usage(shard))[None] for shard in shards):
        yield Level.WARNING, f"{plain} of memory's lists of words and vectors are plain. {_ROTATE}"
