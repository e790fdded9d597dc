"""`ledger.settings`. A run reads its agent's through `run.settings` in `options(run)`."""

from collections.abc import Mapping
from typing import Any

from pydantic import SecretStr
from sqlalchemy import select

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name
from outlive.db import Row, Store, Tx
from outlive.db.records import PAGE_SIZE, Page, ordinal, read_page
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.errors import NotFound, UnreadableValue, UsageError
from outlive.settings.model import AgentSettings, StaleSettings
from outlive.settings.tables import find, settings, settings_key, view
from outlive.values import canonical


class Settings:
    """Each agent's settings, stored for each tenant with every version.

    An edit reaches the next run without a restart, and a run keeps the version that it started
    with. A run reads them as `current_run().settings`, or in the `options` of `durable`:

    ```python
    def options(run):
        crm = Crm(run.settings.secret("crm_token"))
        return {"max_turns": run.settings.get("max_turns", 10), "context": crm}
    ```
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @operation
    def get(self, agent: str, *, version: int | None = None) -> Flow[AgentSettings]:
        """The latest settings, or those of `version`."""
        key = settings_key(self._store.tenant, agent)
        number = None if version is None else ordinal(version, "version")
        row = yield from self._store.read(lambda tx: find(tx, key, number), single=True)
        if row is None and version:
            raise NotFound(f"The settings of {agent!r} have no version {version}.")
        return view(self._store, agent, row)

    @operation
    def update(
        self,
        agent: str,
        values: Mapping[str, Any] | None = None,
        *,
        by: str,
        secrets: Mapping[str, str | SecretStr | None] | None = None,
        if_version: int | None = None,
    ) -> Flow[AgentSettings]:
        """Merge these changes into a new version. A value of None removes its name.

        An update that changes nothing makes no version.

        Args:
            secrets: These are encrypted in any ledger, so they need its `keys=`.
            if_version: The version that you have seen. If there is a later one, the update raises
                `StaleSettings`.
        """
        store, key = self._store, settings_key(self._store.tenant, agent)
        decider = Decider(store, check_name(by, "by"))
        hidden = {
            name: secret.get_secret_value() if isinstance(secret, SecretStr) else secret
            for name, secret in _named(secrets, "secrets").items()
        }
        if not all(isinstance(secret, str | None) for secret in hidden.values()):
            raise UsageError("A secret must be a string.")
        changes = _named(values, "values"), hidden

        def add(tx: Tx) -> Row:
            tx.lock(key)
            last = find(tx, key, None)
            version = last.version if last else 0
            if if_version not in (None, version):
                raise StaleSettings(
                    f"The settings of {agent!r} are at version {version}, not {if_version}. "
                    "Read them again, then repeat the edit."
                )
            was = view(store, agent, last, strict=False)
            if was.damaged and if_version is None:
                raise UnreadableValue(
                    f"Version {version} of the settings of {agent!r} is damaged. To go on without "
                    f"its {' and '.join(was.damaged)}, pass if_version={version}."
                )
            old = [was.values, {name: was.secret(name) for name in was.secrets}]
            new = [
                {name: value for name, value in {**before, **edit}.items() if value is not None}
                for before, edit in zip(old, changes, strict=True)
            ]
            # To Python, True equals 1.
            if new == old and canonical(new) == canonical(old) and not was.damaged:
                return last
            named = {"version": version + 1, "names": sorted({*changes[0], *changes[1]})}
            decider.note(tx, Action.UPDATE_SETTINGS, Subject(agent), named)
            return tx.create(
                settings,
                key=key,
                version=version + 1,
                content=store.pack(new[0], "The settings"),
                secrets=store.pack(new[1], "The secrets") if new[1] else None,
                actor=by,
                created_at=tx.now,
            )

        return view(store, agent, (yield from store.write(add)))

    @operation
    def versions(
        self, agent: str, *, limit: int = PAGE_SIZE, after: str | None = None
    ) -> Flow[Page[AgentSettings]]:
        """Every version, oldest first."""
        store = self._store
        query = select(settings).where(settings.c.key == settings_key(store.tenant, agent))
        order = [settings.c.version]
        return store.read(
            lambda tx: read_page(
                tx,
                query,
                order,
                lambda row: view(store, agent, row, strict=False),
                limit=limit,
                after=after,
            )
        )


def _named(given: Mapping[str, Any] | None, what: str) -> Mapping[str, Any]:
    if given is not None and not (
        isinstance(given, Mapping) and all(isinstance(name, str) for name in given)
    ):
        raise UsageError(f"{what} must be a dict whose keys are strings.")
    return given or {}
