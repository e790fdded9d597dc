from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    func,
    literal_column,
    true,
)

from outlive.db import Payload, metadata
from outlive.db.query import Hex
from outlive.db.schema import hash_index, one_of, partial_index, spelled
from outlive.effects.model import EffectState

effects = Table(
    "outlive_effects",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("intent_key", LargeBinary, unique=True),  # NULL once `repeat_after` has freed the intent
    Column("name", Text, nullable=False),
    Column("call", Payload),  # the intent's text and the arguments; NULL in a tombstone
    Column("service_key", Text, nullable=False),
    Column("run", LargeBinary),
    Column("run_id", Text),
    Column("thread", Text),
    Column("turn", LargeBinary),  # the thread's key, if the effect has no declared intent
    Column("user_id", Text),
    Column("user_key", LargeBinary),
    Column("state", Text, nullable=False),
    Column("doubt", Boolean, nullable=False),  # an attempt may have been applied
    Column("attempt", Integer, nullable=False),
    Column("tries", Integer, nullable=False),  # attempts that count against the policy's limit
    Column("cleared", Integer, nullable=False),  # the last attempt that a verdict found not applied
    Column("retried", Boolean, nullable=False),  # the one retry on `reconcile`'s word is spent
    Column("flagged", Boolean, nullable=False),
    Column("owner", Text),
    # By state: the lease's end, the next attempt, the event's deadline, or the next `reconcile`.
    Column("due_at", Double),
    Column("event", Text),
    Column("signal_floor", BigInteger, nullable=False),
    Column("result", Payload),
    Column("error", Payload),
    Column("first_at", Double, nullable=False),  # when the service first saw this key
    Column("began_at", Double, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("last_seq", Integer, nullable=False),
    Column("reconciler", LargeBinary),  # digest of the `reconcile` that its caller had
    Column("undoer", LargeBinary),  # likewise of its `undo`
    Column("undoes", LargeBinary),  # the effect that this one takes back
    Column("undoing", Text),  # an `Undoing`: how far the effect that takes this one back has got
    Column("undo", LargeBinary),  # the latest run that is to take it back
    Column("within", LargeBinary),  # the effect whose undo has sent this one from its body
    # The `folded_key` of its intent, or else the `intent_key` that it had before that was freed.
    Column("folded", LargeBinary),
    Column("folded_user", LargeBinary),  # only outside a run, whose thread has it otherwise
    Column("expected", Payload),  # an `Expected`; NULL once the call has given its own result
    Column("instant", LargeBinary),  # if its intent tells the local time: digest of that in UTC
    Column("spent_for", Double),  # its `repeat_after`, which another effect's cannot shorten
    one_of("state", EffectState),
    CheckConstraint("(state = 'started') = (owner IS NOT NULL)", name="owner"),
    CheckConstraint("state = 'started' OR doubt = (state = 'unknown')", name="doubt"),
    Index(None, "tenant", "state", "created_at"),
)
for _columns in (("run",), ("turn", "state"), ("due_at",), ("user_key",)):
    partial_index(*effects.c[_columns], where=effects.c[_columns[0]].is_not(None))
hash_index(effects.c.thread, where=effects.c.run.is_(None) & effects.c.thread.is_not(None))
partial_index(effects.c.tenant, where=effects.c.flagged == true())
SETTLED = (EffectState.COMPLETED, EffectState.FAILED)
# Of what was removed, only what still needs settling is listed.
IS_LISTED = effects.c.call.is_not(None) | literal_column("doubt")
# With IN, SQLite would search by each of the two states, and then have to sort.
_is_settled = effects.c.state.not_in(spelled({*EffectState} - {*SETTLED}))
IS_KEPT_AND_SETTLED = effects.c.call.is_not(None) & _is_settled
partial_index(*effects.c["tenant", "created_at"], where=IS_LISTED)
partial_index(*effects.c["tenant", "state", "created_at", "service_key"], where=IS_KEPT_AND_SETTLED)
partial_index(*effects.c["folded", "created_at"], where=effects.c.folded.is_not(None))
partial_index(*effects.c["folded_user", "user_key"], where=effects.c.folded_user.is_not(None))

KEY_PREFIX = "outlive-"
# An effect's first key for the service is made from its id, so only other keys need an index.
HAS_OTHER_KEY = func.substr(effects.c.service_key, literal_column("9")) != Hex(effects.c.key)
partial_index(effects.c.service_key, where=HAS_OTHER_KEY)

trail = Table(
    "outlive_effect_trail",
    metadata,
    Column("effect", LargeBinary, primary_key=True),
    Column("seq", Integer, primary_key=True),
    Column("state", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("at", Double, nullable=False),
    Column("actor", Text, nullable=False),
    Column("why", Text, nullable=False),
    Column("detail", Payload),
)

# See `inner.py`. It holds digests, and no content.
inner_sends = Table(
    "outlive_inner_sends",
    metadata,
    Column("effect", LargeBinary, primary_key=True),
    Column("key", LargeBinary, primary_key=True),  # of its place in one call's body
    Column("caller", LargeBinary, nullable=False),  # that call
    Column("kind", Text, nullable=False),
    Column("name", LargeBinary, nullable=False),
    Column("likeness", Text, nullable=False),
    Column("target", LargeBinary, nullable=False),
    Column("met", LargeBinary),
    Column("binds", Boolean, nullable=False),  # no other send is new until this one has been met
    Column("run_id", Text),  # only one that Outlive has made
    Column("at", Double, nullable=False),
)

ONLY_WAITS = "waits"
"""As a call's `place`: it is no call, but has its run woken."""

# Which call met which effect. Several calls, of several runs, can meet one.
calls = Table(
    "outlive_effect_calls",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("effect", LargeBinary, nullable=False),
    Column("run", LargeBinary),
    Column("place", Text, nullable=False),
    Column("request", LargeBinary),  # without an intent: digest of what was asked, and by what code
    Column("tool_call", LargeBinary),  # digest of the thread and the model's id for the call
    Column("blocked", Boolean, nullable=False),  # its run is parked until the effect is settled
    Column("trace", Text),  # as in a run's journal
    Column("pending", Boolean),  # it has only waited for another's effect, and had no result
    Index(None, "effect"),
    Index(None, "run"),
    Index(None, "tool_call"),
    info={"run": "run"},
)
