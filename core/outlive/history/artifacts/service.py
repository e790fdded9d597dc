"""The operations on one framework's artifacts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, select

from outlive.base.flow import Flow, operation
from outlive.base.names import digest, user_key
from outlive.db import Query, Row, Store, Tx
from outlive.db.damage import readable
from outlive.history.artifacts.tables import artifacts
from outlive.history.threads import ThreadRef


class Folder(NamedTuple):
    """Where artifacts are kept: with a session, or with the user if `session` is None."""

    app: str
    user: str
    session: str | None


class Version(NamedTuple):
    number: int
    details: Any
    content: bytes | None
    """None unless it was asked for."""


_row = artifacts.c
_one_file = (_row.scope == bindparam("scope"), _row.file == bindparam("file"))
_details = select(_row.version, _row.details).where(*_one_file)
_up_to = _details.where(_row.version <= bindparam("most")).order_by(_row.version.desc()).limit(1)

_LATEST = Query(select(func.max(_row.version)).where(*_one_file))
_VERSIONS = Query(_details.order_by(_row.version))
_DESCRIBE = Query(_up_to)
_LOAD = Query(_up_to.add_columns(_row.content))
_NAMES = Query(select(_row.name).where(_row.scope == bindparam("scope"), _row.version == 0))
_NEWEST = 2**62


@dataclass(frozen=True)
class Artifacts:
    store: Store
    framework: str

    def _scope(self, folder: Folder) -> bytes:
        tenant = self.store.tenant
        ref = ThreadRef(tenant, self.framework, folder.session or "", folder.user, folder.app)
        if folder.session is None:
            return digest("user artifacts", tenant, self.framework, folder.app, folder.user)
        return ref.key

    def _file(self, folder: Folder, name: str) -> dict[str, bytes]:
        scope = self._scope(folder)
        return {"scope": scope, "file": digest("artifact", scope.hex(), name)}

    @operation
    def save(self, folder: Folder, name: str, content: bytes, details: Any) -> Flow[int]:
        """Store the next version, and return its number. The first is 0."""
        file, tenant, what = self._file(folder, name), self.store.tenant, f"Artifact {name!r}"
        row: dict[str, Any] = {
            **file,
            "tenant": tenant,
            "user_key": user_key(tenant, folder.user),
            "name": self.store.pack(name, "The artifact's name"),
            "details": self.store.pack(details, what),
            "content": self.store.seal(content, what),
        }

        def op(tx: Tx) -> int:
            tx.lock(file["file"])
            latest = tx.scalar(_LATEST, **file)
            number: int = 0 if latest is None else latest + 1
            tx.insert(artifacts, version=number, created_at=tx.now, **row)
            return number

        return (yield from self.store.write(op))

    @operation
    def get(
        self, folder: Folder, name: str, number: int | None = None, *, content: bool = True
    ) -> Flow[Version | None]:
        """One version, by default the latest."""
        if number is not None and not 0 <= number < _NEWEST:
            return None
        file, most = self._file(folder, name), _NEWEST if number is None else number
        query = _LOAD if content else _DESCRIBE
        row = yield from self.store.read(lambda tx: tx.first(query, most=most, **file), single=True)
        if row is None or number not in (None, row.version):
            return None
        return self._version(row, self.store.unseal(row.content) if content else None)

    @operation
    def versions(self, folder: Folder, name: str) -> Flow[list[Version]]:
        """Every version, oldest first, without content."""
        file = self._file(folder, name)
        rows = yield from self.store.read(lambda tx: tx.all(_VERSIONS, **file), single=True)
        return [self._version(row, None) for row in rows]

    def _version(self, row: Row, content: bytes | None) -> Version:
        return Version(row.version, self.store.unpack(row.details), content)

    @operation
    def names(self, *folders: Folder) -> Flow[list[str]]:
        """The names in these folders, sorted."""
        scopes = [self._scope(folder) for folder in folders]
        rows = yield from self.store.read(
            lambda tx: [row for scope in scopes for row in tx.tuples(_NAMES, scope=scope)]
        )
        names = (name for (name,) in rows if readable(self.store, name, "An artifact's name"))
        return sorted(map(self.store.unpack, names))

    def copy(self, tx: Tx, source: Folder, to: Folder, below: Mapping[str, int]) -> None:
        """For a fork. Of a name in `below`, only the versions under that number."""
        scope = self._scope(source)
        for (packed,) in tx.tuples(_NAMES, scope=scope):
            name = self.store.unpack(packed)
            file = self._file(to, name)
            tx.delete(artifacts, **file)  # a deleted session of that id may have left one
            for row in tx.find(artifacts, scope=scope, file=self._file(source, name)["file"]):
                if row.version < below.get(name, _NEWEST):
                    tx.insert(artifacts, **row._asdict() | file)

    @operation
    def delete(self, folder: Folder, name: str) -> Flow[None]:
        """Remove every version."""
        file = self._file(folder, name)

        def op(tx: Tx) -> None:
            tx.lock(file["file"])
            tx.delete(artifacts, **file)
            tx.purge()

        yield from self.store.write(op)
