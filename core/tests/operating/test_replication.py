"""What doctor says of standbys. Each is a real replication connection to a real server."""

import contextlib
import time

import psycopg
import pytest

from outlive import Ledger
from outlive.operating.doctor import examine
from outlive.operating.replication import replication
from outlive_conformance import postgres

pytestmark = pytest.mark.slow


class Primary:
    """The ledger's role is an ordinary one, from which most of pg_stat_replication is hidden."""

    def __init__(self, server, stack):
        self.url, self._stack = server.url, stack
        self.ledger_url = server.url.replace("outlive@", "app@")
        self.admin = stack.enter_context(psycopg.connect(server.url, autocommit=True))
        self.admin.execute("SET synchronous_commit = local")

    def connect(self, name, **options):
        connection = psycopg.connect(self.url, application_name=name, autocommit=True, **options)
        self._stack.enter_context(connection)

    def standbys(self, *names):
        for name in names:
            self.connect(name, replication="true")

    def keep_slot(self, name, temporary=False):
        make = "SELECT pg_create_physical_replication_slot(%s, true, %s)"
        self.admin.execute(make, [name, temporary])

    def wait_for(self, names):
        literal = psycopg.sql.Literal(names).as_string()
        self.admin.execute(f"ALTER SYSTEM SET synchronous_standby_names = {literal}")
        self.admin.execute("SELECT pg_reload_conf()")
        self.until("current_setting('synchronous_standby_names') = %s", names)

    def until(self, condition, *params):
        while not self.admin.execute(f"SELECT {condition}", params).fetchone()[0]:
            time.sleep(0.01)

    def said(self, level):
        with Ledger(self.ledger_url) as ledger:
            return " ".join(text for found, text in replication(ledger) if found == level)


@pytest.fixture(scope="module")
def server():
    if not (binaries := postgres.find_binaries()):
        pytest.skip("It changes the server's settings, so it needs the server's binaries.")
    with postgres.Server(binaries) as server:
        with psycopg.connect(server.url) as admin:
            admin.execute("CREATE ROLE app LOGIN; GRANT ALL ON SCHEMA public TO app")
        with Ledger(server.url.replace("outlive@", "app@")) as ledger:
            ledger.runs.list()
        yield server


@pytest.fixture
def primary(server):
    with contextlib.ExitStack() as stack:
        primary = Primary(server, stack)
        others = "backend_type IN ('walsender', 'client backend') AND pid <> pg_backend_pid()"
        primary.until(f"NOT EXISTS (SELECT FROM pg_stat_activity WHERE {others})")
        primary.admin.execute(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots"
        )
        primary.admin.execute("ALTER ROLE app RESET synchronous_commit")
        primary.wait_for("")
        yield primary


def test_a_lone_server_gets_no_warning_even_under_patroni(primary):
    primary.connect("Patroni heartbeat")
    assert primary.said("warning") == ""
    assert "No standby" in primary.said("ok")


def test_backups_archivers_and_logical_subscribers_are_no_standbys(primary):
    primary.standbys("pg_basebackup", "pg_receivewal")
    primary.keep_slot("pg_basebackup_1", temporary=True)
    primary.connect("warehouse", replication="database")
    assert primary.said("warning") == ""


def test_doctor_names_an_asynchronous_standby_with_the_harm_and_the_setting(primary):
    primary.standbys("east")
    with Ledger(primary.ledger_url) as ledger:
        [found] = [one for one in examine(ledger) if one.check == "replication"]
    assert found.level == "warning"
    assert all(part in found.text for part in ("east", "sent twice", "synchronous_standby_names"))


def test_a_standby_that_is_away_is_known_by_its_slot(primary):
    primary.keep_slot("west")
    assert "idle slot west" in primary.said("warning")
    primary.standbys("east")
    primary.wait_for("east")
    assert "only 1 of these standbys" in primary.said("warning")


@pytest.mark.parametrize(
    ("names", "standbys", "warning"),
    [
        ("east", ["east"], None),
        ("*", ["walreceiver"], None),
        ('FIRST 2 (EAST, "we,""st")', ["east", 'we,"st'], None),
        ("any 2(east,west)", ["east", "west"], None),
        ("east", ["east", "west"], "leaves out west"),
        ("east, west", ["east", "west"], "only 1 of"),
        ("*", ["walreceiver", "walreceiver"], "only 1 of"),
        ("ANY 1 (east, west)", ["east", "west"], "only 1 of"),
        ("*", ["east", "pg_receivewal"], "pg_receivewal can acknowledge"),
        ("2 (east, west)", ["east"], "Every write waits"),
    ],
)
def test_it_warns_unless_a_commit_waits_for_every_standby(primary, names, standbys, warning):
    primary.standbys(*standbys)
    primary.wait_for(names)
    said = primary.said("warning")
    assert warning in said if warning else said == ""


def test_a_logical_subscriber_must_not_acknowledge_for_a_standby(primary):
    primary.standbys("east")
    primary.connect("warehouse", replication="database")
    primary.wait_for("*")
    assert "warehouse can acknowledge" in primary.said("warning")


@pytest.mark.parametrize("names", ["east", "ANY 1 (east,west)"])
def test_patroni_is_trusted_to_promote_a_standby_that_it_has_named(primary, names):
    primary.standbys("east", "west")
    primary.connect("Patroni heartbeat")
    assert "Turn on Patroni's synchronous_mode" in primary.said("warning")
    primary.wait_for(names)
    assert primary.said("warning") == ""
    assert "synchronous_mode_strict" in primary.said("ok")
    primary.wait_for("*")
    assert "only 1 of" in primary.said("warning")


@pytest.mark.parametrize("level", ["local", "remote_write"])
def test_a_role_whose_commits_do_not_wait_for_the_standbys_disk_is_warned_of(primary, level):
    primary.admin.execute(f"ALTER ROLE app SET synchronous_commit = {level}")
    assert primary.said("warning") == ""
    primary.standbys("east")
    primary.wait_for("east")
    assert f"synchronous_commit is {level}" in primary.said("warning")


def test_a_role_that_may_not_look_is_told_the_grant(primary):
    primary.admin.execute("REVOKE SELECT ON pg_stat_replication FROM PUBLIC")
    try:
        assert primary.said("warning").endswith("Grant this role SELECT on pg_stat_replication.")
    finally:
        primary.admin.execute("GRANT SELECT ON pg_stat_replication TO PUBLIC")
