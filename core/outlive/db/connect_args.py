"""Another driver's `connect_args` as libpq's parameters, for the ledger's own connections."""

import math
import os
import re
import ssl
from collections.abc import Iterator, Mapping
from typing import Any

_DRIVERS_OWN = frozenset(
    {
        *("autocommit", "client_encoding", "command_timeout", "connection_class"),
        *("connection_factory", "context", "cursor_factory", "loop", "prepare_threshold"),
        *("max_cacheable_statement_size", "max_cached_statement_lifetime", "record_class"),
        *("prepared_statement_cache_size", "prepared_statement_name_func", "row_factory"),
        *("statement_cache_size", "tcp_keepalive"),
    }
)
"""They say how that driver's objects behave, and nothing about the server or the way to it."""
_SPELLED_ALIKE = frozenset(
    {"application_name", "gsslib", "krbsrvname", "passfile", "password", "target_session_attrs"}
)
_ANOTHER_ROLE = ("role", "session_authorization")
"""With the role, the search path's "$user" changes, and with that the ledger's place."""
_WORD = re.compile(r"(?:\\.|[^\s\\])+", re.DOTALL)


class NoEquivalent(Exception):
    """Its argument names the setting."""


def for_libpq(driver: str, given: Mapping[str, Any]) -> tuple[dict[str, str], str | None]:
    """The parameters, and apart from them the search path."""
    found: dict[str, str] = {}
    settings: dict[str, Any] = {}
    for name, value in given.items():
        if name in _DRIVERS_OWN or value is None:
            continue
        if name in ("server_settings", "startup_params"):
            settings |= {key.lower(): setting for key, setting in value.items()}
        elif not isinstance(value, str | int | float | os.PathLike):
            raise NoEquivalent(f"{name} (a {type(value).__name__})")
        elif name == "options":
            settings |= _settings_in(str(value))
        elif driver.startswith("psycopg") or name in _SPELLED_ALIKE:
            found[name] = str(int(value) if isinstance(value, bool) else value)
        else:
            found |= _respelled(name, value)
    for name in _ANOTHER_ROLE:
        if name in settings:
            raise NoEquivalent(f"the setting {name}")
    path = settings.pop("search_path", None)
    if "application_name" in settings:
        found["application_name"] = str(settings.pop("application_name"))
    if settings:
        words = (re.sub(r"[\s\\]", r"\\\g<0>", f"{name}={to}") for name, to in settings.items())
        found["options"] = " ".join(f"-c{word}" for word in words)
    return found, path


def _respelled(name: str, value: Any) -> dict[str, str]:
    if name == "ssl" and value is True:
        # To asyncpg that means Python's default context, which checks the certificate and the name.
        authorities = ssl.get_default_verify_paths().cafile or "system"
        return {"sslmode": "verify-full", "sslrootcert": authorities}
    if name == "ssl":
        mode = getattr(value, "name", value) or "disable"
        return {"sslmode": str(mode).replace("_", "-")}
    if name == "direct_tls":
        return {"sslnegotiation": "direct"} if value else {}
    if name == "timeout":
        return {"connect_timeout": str(math.ceil(min(float(value), 86400)))}
    raise NoEquivalent(name)


def _settings_in(options: str) -> dict[str, str]:
    def pairs() -> Iterator[tuple[str, str]]:
        for word in _WORD.findall(options):
            if word != "-c":
                name, is_setting, to = re.sub(r"\\(.)", r"\1", word).partition("=")
                if not is_setting:
                    raise NoEquivalent("options other than -c name=value")
                yield re.sub(r"^-[c-]", "", name).replace("-", "_").lower(), to

    return dict(pairs())
