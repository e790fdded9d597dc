"""The root of Outlive's errors, and those that any record can raise."""


class OutliveError(Exception):
    """Every error that Outlive raises descends from this one."""


class UsageError(OutliveError, ValueError):
    """An argument or a declaration is wrong. Nothing was stored or sent."""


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
    """The database refused or failed an operation, which had no effect."""


class DatabaseUnavailable(DatabaseError):
    """The database could not be reached, or stayed locked, for as long as the ledger waits."""


class WriteInDoubt(DatabaseUnavailable):
    """The connection was lost during a commit, and the database has not come back to tell."""


class SchemaMismatch(DatabaseError):
    """This build of Outlive and the database's schema do not fit together."""


class UnstorableValue(OutliveError, ValueError):
    """A value cannot be encoded, or is too large."""


class UnreadableValue(OutliveError):
    """A stored value cannot be turned back into what it was."""


class LeaseLost(OutliveError):
    """This process no longer owns the run, so it may not write for it."""
