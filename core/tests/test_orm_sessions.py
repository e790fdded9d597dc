"""An ORM session on a transactional effect's connection."""

import contextlib

import pytest
from sqlalchemy import ForeignKey, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from outlive import UsageError, current_effect
from outlive.base import flow

pytestmark = pytest.mark.slow


class Base(DeclarativeBase):
    pass


class Credit(Base):
    __tablename__ = "credits"
    id: Mapped[int] = mapped_column(primary_key=True)
    after: Mapped[int | None] = mapped_column(ForeignKey("credits.id"))
    later: Mapped[int | None] = mapped_column(
        ForeignKey("credits.id", initially="DEFERRED", deferrable=True)
    )


def insert(on, id):
    on.execute(Credit.__table__.insert().values(id=id))


def commits(connection):
    with Session(connection) as session:
        session.add(Credit(id=1))
        session.commit()
        with contextlib.suppress(IntegrityError):
            session.add(Credit(id=3, after=99))
            session.commit()
        session.rollback()
        session.add(Credit(id=2))
        session.commit()
        assert session.get(Credit, 2).after is None


def rolls_back(connection):
    insert(connection, 1)
    with Session(connection) as session:
        insert(session, 3)
        session.rollback()
        session.add(Credit(id=2))
        session.commit()


def nests(connection):
    with Session(connection) as session, session.begin():
        session.add(Credit(id=1))
        with contextlib.suppress(IntegrityError), session.begin_nested():
            insert(session, 3)
            insert(session, 1)
        with session.begin_nested():
            session.add(Credit(id=2))


def only_flushes(connection):
    insert(connection, 1)
    with Session(connection) as session:
        session.add(Credit(id=2))
        session.flush()


def is_left_open(connection):
    insert(Session(connection), 1)
    insert(connection, 2)


def is_left_by_an_error(connection):
    insert(connection, 1)
    with contextlib.suppress(KeyError), Session(connection) as session:
        insert(session, 3)
        raise KeyError
    with Session(connection) as session, contextlib.suppress(IntegrityError):
        insert(session, 1)
    insert(connection, 2)


def overlaps(connection):
    reader, writer = Session(connection), Session(connection)
    reader.get(Credit, 1)
    insert(writer, 1)
    reader.close()
    writer.commit()
    insert(connection, 2)


def asks_for_a_savepoint(connection):
    insert(connection, 1)
    with Session(connection, join_transaction_mode="create_savepoint") as session:
        insert(session, 3)
    insert(connection, 2)


def has_no_session(connection):
    with connection.begin():
        insert(connection, 1)
    with contextlib.suppress(IntegrityError), connection.begin():
        insert(connection, 3)
        insert(connection, 1)
    insert(connection, 2)


@pytest.fixture
def take_ids(ledger):
    def write(op):
        return flow.run(ledger._store.write(op))

    write(lambda tx: Base.metadata.create_all(tx.sqlalchemy()))
    taking = text("DELETE FROM credits RETURNING id")
    return lambda: sorted(id for (id,) in write(lambda tx: tx.tuples(taking)))


def perform(ledger, name, body):
    effect = ledger.effect(name=name, intent=name, transactional=True)
    return effect(lambda: body(current_effect().connection))


def test_what_a_session_keeps_is_stored_with_the_effect_and_only_with_it(ledger, take_ids):
    bodies = [commits, rolls_back, nests, only_flushes, is_left_open, is_left_by_an_error]
    for body in [*bodies, overlaps, asks_for_a_savepoint, has_no_session]:
        name = body.__name__
        with pytest.raises(ZeroDivisionError):
            perform(ledger, name, lambda connection, body=body: (body(connection), 1 / 0))()
        assert (name, take_ids()) == (name, [])
        perform(ledger, name, body)()
        assert (name, take_ids()) == (name, [1, 2])
        perform(ledger, name, body)()
        assert (name, take_ids()) == (name, [])


@pytest.mark.parametrize("column", ["after", "later"])
def test_a_broken_foreign_key_fails_the_run_and_stores_nothing(ledger, take_ids, column):
    orphan = Credit.__table__.insert().values({"id": 1, column: 99})
    credit = perform(ledger, "credit", lambda connection: connection.execute(orphan).rowcount)
    with pytest.raises(IntegrityError):
        ledger.job(lambda: credit(), name="work").run_sync(run_id="r")
    assert (ledger.runs.get("r").status, take_ids(), len(ledger.effects.list())) == (
        "failed",
        [],
        0,
    )


@pytest.mark.parametrize("ending", ["commit", "rollback", "close"])
def test_the_connection_itself_cannot_be_ended(ledger, take_ids, ending):
    with pytest.raises(UsageError, match="neither commits nor rolls back"):
        perform(ledger, "credit", lambda on: (insert(on, 1), getattr(on, ending)()))()
    assert (take_ids(), len(ledger.effects.list())) == ([], 0)
