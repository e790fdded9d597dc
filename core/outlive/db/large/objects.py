"""What `blobs=` names: a folder, or a bucket that obstore reaches.

- **A path or a `file://` URL.** Every process must see the folder at that path. It is synced to
  disk, and is for its owner alone.
- **`s3://bucket/prefix`, `gs://` or `az://`.** obstore takes credentials and the endpoint from the
  environment: `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY`, `AWS_REGION`, `AWS_ENDPOINT_URL` and
  `AWS_ALLOW_HTTP`. S3 is tested against SeaweedFS, and the other two are not tested.
- **An obstore store,** for other credentials or options.

A ledger keeps its objects under a random prefix of its own, which `outlive doctor` shows. It gets,
puts and deletes them by name and never lists the store, so several ledgers can share a location. On
Amazon S3 allow `s3:ListBucket` too, without which a missing object looks like a refusal. If the
bucket keeps versions, erased objects stay until those expire.

The database remembers the location and the endpoint, and no secret. A process that names another
location gets a `DatabaseError` from every write, so it sends no effect. `prune` moves parts that
are still in the database to the store, such as those from before `blobs=` and the result of a
transactional effect.

When something fails:

- **A process is killed.** An object is written before the row that names it, so at most an orphan
  is left. `prune` removes those older than an hour, or than `older_than` if that is less, and
  `erase` all of the tenant's. A writer that was only slow uploads again.
- **The store is down, or the folder is not mounted.** A call that needs an object is tried for
  `timeout`, and then raises `DatabaseUnavailable`. No run fails for it, and a worker goes on with
  those that need no object. An effect's result does not wait: it stays in the database until
  `prune` moves it.
- **An object is missing or damaged.** Its value raises `UnreadableValue` with the object's name,
  and `outlive doctor` names it too. Only the runs that need it fail, and they can be cancelled and
  erased. Put the object back, or store the same content again, which mends every record that has
  it.
- **An erasure or a deletion is interrupted.** Call it again. When it returns, the objects are gone.
"""

# Every call here blocks.

import contextlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from outlive.base.extras import needs_extra
from outlive.db import files
from outlive.db.large import obstore_calls
from outlive.errors import ConfigurationError, DatabaseError, DatabaseUnavailable

_SCHEMES = {"S3Store": "s3", "GCSStore": "gs", "AzureStore": "az"}
_CLIENT = ("allow_http", "timeout", "proxy_url", "proxy_excludes", "proxy_ca_certificate")


class WrongStore(DatabaseError):
    """This process cannot use the store that holds the ledger's objects. Nothing was changed."""


class StoreUnavailable(DatabaseUnavailable):
    """The object store has failed, for now. The database may be well."""


class Objects(ABC):
    """Making one does no I/O. A failure is raised as `StoreUnavailable`."""

    location: str
    """Without any secret, since the database records it."""
    endpoint: str | None = None

    @abstractmethod
    def prepare(self, prefix: str) -> None:
        """Before a ledger first records this store as its own."""

    @abstractmethod
    def put(self, prefix: str, name: str, data: bytes) -> None:
        """Returns once the object would outlast a power cut."""

    @abstractmethod
    def get(self, prefix: str, name: str) -> bytes | None:
        """None only if the store is there, and the object is not."""

    @abstractmethod
    def delete(self, prefix: str, name: str) -> None:
        """It need not exist."""

    def _unavailable(self, why: object) -> StoreUnavailable:
        return StoreUnavailable(f"The object store {self.location} is not available: {why}")


class Folder(Objects):
    def __init__(self, path: str) -> None:
        self._root = Path(path).expanduser().resolve()
        self.location = str(self._root)

    @contextlib.contextmanager
    def _inside(self, prefix: str) -> Iterator[Path]:
        """It is not made again: without it, the disk is likely not mounted."""
        try:
            descriptor = os.open(self._root / prefix, os.O_RDONLY | os.O_DIRECTORY)
            os.close(descriptor)
            yield self._root / prefix
        except OSError as error:
            raise self._unavailable(f"{error.strerror}: {error.filename or prefix}.") from None

    def prepare(self, prefix: str) -> None:
        own = self._root / prefix
        try:
            for folder in reversed([one for one in (own, *own.parents) if not one.is_dir()]):
                folder.mkdir(0o700, exist_ok=True)
                files.sync(folder.parent)
        except OSError as error:
            raise WrongStore(f"Cannot make a folder in {self._root}: {error.strerror}.") from None

    def put(self, prefix: str, name: str, data: bytes) -> None:
        # No row names it until this has returned, so a partial file needs no other name.
        with self._inside(prefix) as folder:
            with open(folder / name, "wb", opener=lambda at, how: os.open(at, how, 0o600)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            files.sync(folder)

    def get(self, prefix: str, name: str) -> bytes | None:
        with self._inside(prefix) as folder:
            try:
                return (folder / name).read_bytes()
            except FileNotFoundError:
                return None

    def delete(self, prefix: str, name: str) -> None:
        with self._inside(prefix) as folder:
            (folder / name).unlink(missing_ok=True)
            files.sync(folder)


class Bucket(Objects):
    def __init__(self, location: str, store: Any) -> None:
        self.location, self._store = location, store
        if endpoint := urlsplit(store.config.get("endpoint") or _endpoint_of_environment()):
            host = endpoint.netloc.rpartition("@")[2]
            self.endpoint = f"{endpoint.scheme}://{host}{endpoint.path}" if host else None

    def _ask(self, verb: str, prefix: str, name: str, data: bytes | None = None) -> bytes | None:
        content, error, not_found = obstore_calls.ask(self._store, verb, f"{prefix}/{name}", data)
        if error is None:
            return content
        if "NoSuchBucket" in error or "ContainerNotFound" in error:
            raise self._unavailable("there is no such bucket.")
        if not_found and verb != "put":
            return None
        raise self._unavailable(" ".join(error.partition("\n\nDebug source")[0].split()))

    def prepare(self, prefix: str) -> None:
        """So that a mistyped bucket is not remembered."""
        self.get(prefix, "none")

    def put(self, prefix: str, name: str, data: bytes) -> None:
        self._ask("put", prefix, name, data)

    def get(self, prefix: str, name: str) -> bytes | None:
        return self._ask("get", prefix, name)

    def delete(self, prefix: str, name: str) -> None:
        self._ask("delete", prefix, name)


def _endpoint_of_environment() -> str:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    return next(filter(None, map(os.environ.get, names)), "")


def locate(given: object, timeout: float, endpoint: str | None = None) -> Objects:
    """`endpoint` is the recorded one. Without it, a bucket of that name at Amazon would be used."""
    if isinstance(given, os.PathLike):
        given = os.fspath(given)
    if not isinstance(given, str):
        return _ready(given)
    if not given or "\0" in given:
        raise ConfigurationError("blobs= must name a folder or a bucket.")
    if "://" not in given:
        return Folder(given)
    try:
        url = urlsplit(given)
    except ValueError:
        raise ConfigurationError("blobs= is not a URL like s3://bucket/prefix.") from None
    if "@" in url.netloc or url.query or url.fragment:
        raise ConfigurationError(
            "The URL in blobs= is recorded, so it takes no credentials or options. "
            "Put them in the environment, or pass an obstore store."
        )
    if url.scheme == "file" and url.netloc in ("", "localhost") and url.path:
        return Folder(unquote(url.path))
    if url.scheme not in _SCHEMES.values() or not url.netloc:
        raise ConfigurationError(
            f"blobs= takes a folder, or a URL like s3://bucket/prefix (or gs://, az://): {given!r}."
        )
    return _bucket(f"{url.scheme}://{url.netloc}{url.path}".rstrip("/"), timeout, endpoint)


def _bucket(location: str, timeout: float, endpoint: str | None) -> Bucket:
    with needs_extra("s3"):
        from obstore.exceptions import BaseError
        from obstore.store import from_url

    client: dict[str, Any] = {"timeout": f"{math.ceil(max(timeout, 5))}s"}
    # The ledger retries, for as long as its timeout.
    options: dict[str, Any] = {"retry_config": {"max_retries": 0}, "client_options": client}
    if endpoint and location.startswith("s3:") and not _endpoint_of_environment():
        options["endpoint"], client["allow_http"] = endpoint, endpoint.startswith("http:")
    # Given any of these, obstore takes none from the environment.
    client |= {name: value for name in _CLIENT if (value := os.environ.get(f"AWS_{name.upper()}"))}
    try:
        return Bucket(location, from_url(location, **options))
    except (BaseError, ValueError) as error:
        raise ConfigurationError(f"blobs={location!r}: {str(error).splitlines()[0]}") from None


def _ready(store: Any) -> Objects:
    kind = type(store).__name__ if type(store).__module__.startswith("obstore") else ""
    if kind == "LocalStore" and store.prefix:
        return Folder(store.prefix)
    if kind not in _SCHEMES:
        raise ConfigurationError(
            "blobs= takes a folder, a URL, or an obstore store that other processes can reach too, "
            f"not a {type(store).__name__}."
        )
    bucket = store.config.get("bucket") or store.config.get("container_name")
    return Bucket(f"{_SCHEMES[kind]}://{bucket}/{store.prefix or ''}".rstrip("/"), store)
