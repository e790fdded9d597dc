"""The URLs by which a ledger finds PostgreSQL. They need the `postgres` extra.

| Form | Example |
|---|---|
| One host | `postgresql://ann:secret@db/agents` |
| Several | `postgresql://ann@db1:5432,db2:5433,[2001:db8::3]:5432/agents` |
| Several on one port | `postgresql://ann@db1,db2/agents`, or `db1,db2:6432` for 6432 on both |
| SQLAlchemy's | `postgresql://ann@/agents?host=db1:5432&host=db2:5433` |

`postgres://` and `postgresql+asyncpg://` work too. Write `@ / ? #` in a password as `%40 %2F %3F
%23`. No error, `repr` or log line shows the password.

The parameters `pool`, `schema` and `shards` are the ledger's own options, so that `$OUTLIVE_URL`
can carry them. They never reach the server. Others, such as `sslmode`, go to libpq. The database
must exist, and its encoding may be `SQL_ASCII`.
"""

import os
import re
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

from sqlalchemy import URL, Engine, make_url
from sqlalchemy.exc import ArgumentError

from outlive.db import engines
from outlive.db.layout import check_schema, check_shards
from outlive.errors import ConfigurationError

Target: TypeAlias = str | os.PathLike[str] | URL | Engine | None

_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")
_NEAR_URL = re.compile(r"(?i)(jdbc:|outlive\+)?(postgres(ql)?|sqlite3?|mysql|file)(\+\w+)?(:|//)")
_PASSWORD = re.compile(r"(?i)\bpassword\s*=|^[^/]*:.*@")
_KEYWORDS = re.compile(r"(?i)(^|[\s;])(host|dbname)\s*=")
_AUTHORITY = re.compile(r"((?:[^:/]*(?::[^@]*)?@)?)([^/?]*)(.*)", re.DOTALL)
_HOST = re.compile(r"(?:\[([^\[\]@]+)\]|([^\[\]:@]+))(?::([0-9]{1,5}))?")
_OWN = ("schema", "shards", "pool")
"""The parameters of a URL that are the ledger's, and never reach the server."""
_HINT = "Give a file path, sqlite:///path or postgresql://user:password@host/database."


@dataclass(frozen=True)
class SqliteFile:
    path: Path | None
    """None stands for `:memory:`: a database that goes when the ledger is closed."""
    naming: engines.Naming = field(default=engines.Naming(), compare=False)

    def __str__(self) -> str:
        return str(self.path or ":memory:")


@dataclass(frozen=True, repr=False)
class PostgresServer:
    url: URL
    engine: Engine | None = None
    """The user's engine, if it can make the connections: it may know more than its URL."""
    schema: str | None = None
    shards: int | None = None
    """None takes a ledger as it is, and makes a new one without shards."""
    pool: int | None = None
    naming: engines.Naming = field(default=engines.Naming())
    stated: URL | None = None
    """`url` without what an engine's `connect_args` have added."""

    @property
    def implied_schema(self) -> str | None:
        """Unless one was asked for, that of the engine's tables. See `engines.chosen_schema`."""
        return None if self.schema else self.naming.schema

    def __str__(self) -> str:
        # The driver's query parameters can hold secrets too, so none is shown.
        own = {name: str(value) for name in _OWN if (value := getattr(self, name)) is not None}
        url, query = self.url.set(drivername="postgresql", query=own), self.url.query
        if "," not in (hosts := str(query.get("host", ""))):
            return url.render_as_string()
        named = [f"[{host}]" if ":" in host else host for host in hosts.split(",")]
        pairs = zip_longest(named, str(query.get("port", "")).split(","), fillvalue="")
        listed = ",".join(f"{host}:{port}" if port else host for host, port in pairs)
        return url.set(host="\0").render_as_string().replace("\0", listed, 1)

    __repr__ = __str__

    def scrub(self, error: BaseException) -> str:
        """The driver's message on one line, without any password that it may echo."""
        text = " ".join(str(getattr(error, "orig", None) or error).split())
        secrets = [v for name, v in self.url.query.items() if "password" in name.lower()]
        for secret in (self.url.password, *secrets):
            if isinstance(secret, str) and secret:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


Location: TypeAlias = SqliteFile | PostgresServer


def placed(location: Location, schema: object, shards: object) -> Location:
    """With the ledger's arguments of those names. None leaves what the URL says."""
    if schema is None and shards is None:
        return location
    if not isinstance(location, PostgresServer):
        raise ConfigurationError(f"schema= and shards= need PostgreSQL, and {location} is a file.")
    given: dict[str, Any] = {} if schema is None else {"schema": check_schema(schema)}
    given |= {} if shards is None else {"shards": check_shards(shards)}
    for name, value in given.items():
        if (in_url := getattr(location, name)) not in (None, value):
            raise ConfigurationError(f"{name}={value!r} was given, and the URL says {in_url!r}.")
    return replace(location, **given)


def sized(location: Location, pool: object) -> Location:
    """With the ledger's `pool`. A file has no server to spare, so there it changes nothing."""
    if pool is None:
        return location
    if isinstance(pool, bool) or not isinstance(pool, int) or not 2 <= pool <= 10_000:
        raise ConfigurationError(
            f"pool must be a whole number from 2 to 10000, not {pool!r}. One connection is kept "
            "for the heartbeat."
        )
    if not isinstance(location, PostgresServer):
        return location
    if location.pool not in (None, pool):
        raise ConfigurationError(f"pool={pool} was given, and the URL says {location.pool}.")
    return replace(location, pool=pool)


def locate(target: Target) -> Location:
    if target is None:
        target = os.environ.get("OUTLIVE_URL", "outlive.db")
    engine: Any = getattr(target, "sync_engine", target)
    if isinstance(engine, Engine):
        return _from_engine(engine)
    if isinstance(target, URL):
        return _from_url(target)
    if isinstance(target, os.PathLike):
        path = os.fsdecode(target)
        if _NEAR_URL.match(path) or _PASSWORD.search(path):
            raise ConfigurationError("A database URL was given as a path. Pass it as a string.")
        return _from_path(path)
    if not isinstance(target, str):
        raise ConfigurationError(f"This {type(target).__name__} does not name a database. {_HINT}")
    return _from_text(target)


def _from_text(text: str) -> Location:
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    if not text:
        raise ConfigurationError(f"The database URL (or $OUTLIVE_URL) is empty. {_HINT}")
    # None of these messages repeats the text: it may hold a password.
    scheme = _SCHEME.match(text)
    if scheme is None:
        if (
            "://" in text
            or _NEAR_URL.match(text)
            or _PASSWORD.search(text)
            or _KEYWORDS.search(text)
        ):
            raise ConfigurationError(f"The database URL is malformed. {_HINT}")
        return _from_path(text)
    name, rest = _database_name(scheme[1]), text[scheme.end() :]
    if name == "sqlite":
        return _from_sqlite_url(rest)
    try:
        url = _parse_postgres(rest)
    except (ArgumentError, ValueError):
        url = None
    # After a bare @ in a password, the rest of it would be taken for the host, and shown.
    if url is None or re.search(r":.*@.*@", rest) or "@" in f"{url.host}{url.database}":
        raise ConfigurationError(
            "The PostgreSQL URL is malformed. Check the port, and write @ / ? # in a password "
            f"as %40 %2F %3F %23. {_HINT}"
        )
    return _from_url(url)


def _parse_postgres(rest: str) -> URL:
    """SQLAlchemy reads only one host and port before the path."""
    user, hosts, tail = _AUTHORITY.findall(rest)[0]
    if "," not in hosts:
        return make_url(f"postgresql://{rest}")
    url = make_url(f"postgresql://{user}{tail}")
    if "host" in url.query or not all(_HOST.fullmatch(host.strip()) for host in hosts.split(",")):
        raise ValueError
    *others, (_, port) = listed = [_host_and_port(unquote(one)) for one in hosts.split(",")]
    if port and not any(port for _, port in others):  # as SQLAlchemy reads `a,b:5433`
        listed = [(host, port) for host, _ in listed]
    return _with_hosts(url, listed)


def _host_and_port(text: str) -> tuple[str, str]:
    found = _HOST.fullmatch(text.strip())
    return (found[1] or found[2], found[3] or "") if found else (text, "")  # a bare IPv6 address


def _with_hosts(url: URL, listed: list[tuple[str, str]]) -> URL:
    """Several hosts in the one form that SQLAlchemy and libpq both read, whatever they are."""
    given = ",".join(url.normalized_query.get("port", [str(url.port or "")])).split(",")
    if len(given) not in (1, len(listed)):
        raise ConfigurationError(f"The URL has {len(listed)} hosts and {len(given)} ports.")
    ports = [port or given[n % len(given)] for n, (_, port) in enumerate(listed)]
    if not all(port.isdecimal() and 0 < int(port[:6]) < 65536 for port in filter(None, ports)):
        raise ConfigurationError(f"The PostgreSQL URL is malformed. Check the ports. {_HINT}")
    query = {name: value for name, value in url.query.items() if name != "port"}
    query["host"] = ",".join(host for host, _ in listed)
    query |= {"port": ",".join(ports)} if any(ports) else {}
    return URL.create(url.drivername, url.username, url.password, None, None, url.database, query)


def _database_name(scheme: str) -> str:
    name, _, driver = scheme.lower().removeprefix("outlive+").partition("+")
    if name in ("sqlite", "sqlite3"):
        engines.require_plain_sqlite(driver)
        return "sqlite"
    if name in ("postgres", "postgresql"):
        return "postgresql"
    raise ConfigurationError(f"Outlive stores in SQLite or PostgreSQL, not {name}. {_HINT}")


def _from_sqlite_url(rest: str) -> SqliteFile:
    if rest and not rest.startswith("/"):
        raise ConfigurationError(
            "A SQLite URL has three slashes before a relative path and four before an absolute one."
        )
    path, _, options = rest[1:].partition("?")
    if options:
        raise ConfigurationError("A SQLite URL takes no options: Outlive sets its own.")
    return _from_path(unquote(path) or ":memory:")


def _from_engine(engine: Engine) -> Location:
    is_usable = engine.dialect.driver == "psycopg" and not engine.dialect.is_async
    if is_usable or _database_name(engine.url.drivername) == "sqlite":
        return replace(_from_url(engine.url, engine), naming=engines.naming(engine))
    url, naming = engines.carried_over(engine)
    server, stated = _from_url(url), _from_url(engine.url)
    assert isinstance(server, PostgresServer)
    assert isinstance(stated, PostgresServer)
    return replace(server, naming=naming, stated=stated.url if stated != server else None)


def _from_url(url: URL, engine: Engine | None = None) -> Location:
    if _database_name(url.drivername) == "sqlite":
        if "uri" in url.query:
            raise ConfigurationError("Outlive does not open SQLite URIs. Give the file's path.")
        named = _from_path(url.database or ":memory:")
        if engine is None or (file := engines.sqlite_file(engine)) is None:
            return named
        opened = _from_path(file or ":memory:")
        if named.path is not None and named != opened:
            raise ConfigurationError(
                f"This engine's URL names {named}, but it connects to {opened}. Give the ledger "
                "the path of the one that holds its records."
            )
        return opened
    hosts = ",".join(url.normalized_query.get("host", [url.host or ""])).split(",")
    if len(hosts) > 1:
        url = _with_hosts(url, [_host_and_port(host) for host in hosts])
    query = dict(url.query)
    query.pop("prepared_statement_cache_size", None)  # this and `ssl` are asyncpg's
    if ssl := query.pop("ssl", None):
        query["sslmode"] = {"true": "require", "false": "disable"}.get(str(ssl).lower(), ssl)
    schema, shards, pool = (query.pop(name, None) for name in _OWN)
    server = PostgresServer(url.set(drivername="postgresql+psycopg", query=query), engine)
    return sized(placed(server, schema, _number(shards)), _number(pool))


def _number(text: object) -> object:
    return int(text) if isinstance(text, str) and text.isdecimal() and len(text) < 10 else text


def _from_path(text: str) -> SqliteFile:
    if text == ":memory:":
        return SqliteFile(None)
    if "\0" in text:
        raise ConfigurationError("The database path contains NUL.")
    try:
        path = Path(os.path.expanduser(text)).resolve()
        is_folder = path.is_dir()
    except (OSError, RuntimeError) as error:
        raise ConfigurationError(f"The database path cannot be used: {error}.") from None
    if is_folder or text.endswith("/"):
        raise ConfigurationError(f"{path} is a folder. Name a file, such as {path / 'outlive.db'}.")
    if not path.parent.is_dir():
        raise ConfigurationError(f"The folder {path.parent} does not exist. Create it first.")
    return SqliteFile(path)
