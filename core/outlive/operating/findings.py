"""What a check of `outlive doctor` reports."""

from collections.abc import Iterator
from enum import StrEnum
from typing import TypeAlias

from outlive.db.records import Record


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"


class Finding(Record):
    check: str
    level: Level
    text: str


Findings: TypeAlias = Iterator[tuple[Level, str]]
