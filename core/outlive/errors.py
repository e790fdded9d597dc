"""The root of Outlive's errors, and those that any record can raise."""


class OutliveError(Exception):
    """Every error that Outlive raises descends from this one."""


class UsageError(OutliveError, ValueError):
    """An argument or a declaration is wrong. Nothing was stored or sent.

    An id has at most 1,024 characters and a tenant's name 128, without NUL or lone surrogates. A
    span of time is less than 1e11 seconds, and a list's `limit` less than `sys.maxsize`.
    """


class InvalidInput(UsageError):
    """What a person entered could not be carried out. `fields` says what is wrong with each.

    A nested field is named as in `address.zip` or `items.0`, and the whole value as "".
    """

    def __init__(self, what: str, fields: dict[str, str]) -> None:
        faults = (f"{name} {fault}" if name else fault for name, fault in fields.items())
        super().__init__(f"{what}: {'; '.join(faults)}. Nothing was changed.")
        self.fields = fields


class ConfigurationError(OutliveError):
    """The ledger cannot be opened as it was described."""


class NotFound(OutliveError, LookupError):
    """The tenant has no record with this id."""


class DatabaseError(OutliveError):
    """The database refused or failed an operation. Unless it is `WriteInDoubt`, nothing changed."""


class DatabaseUnavailable(DatabaseError):
    """The database could not be reached, or stayed locked, for the ledger's whole `timeout`.

    A run does not fail for this. It is continued once the database is back.
    """


class WriteInDoubt(DatabaseUnavailable):
    """The connection was lost during a commit, and the database has not come back to tell.

    The write is either stored whole or not at all. It is a kind of `DatabaseUnavailable`.
    """


class SchemaMismatch(DatabaseError):
    """This build of Outlive and the database's schema do not fit together.

    The ledger needs `outlive migrate` or another release, or it has been moved. The message says
    which.
    """


class UnstorableValue(OutliveError, ValueError):
    """A value cannot be encoded, or is larger than 128 MiB.

    In an input, a step's result or an effect's, dict subclasses and arbitrary objects are refused,
    and the message names their place. A model's private attribute that cannot be stored is left
    out.
    """


class UnreadableValue(OutliveError):
    """A stored value is [damaged][outlive.db.damage], or this code cannot rebuild it."""


class LeaseLost(OutliveError):
    """A write came from an attempt that no longer owns its run, and was refused."""
