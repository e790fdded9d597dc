"""How far a reader has got. It holds for ever, although live text does not stay."""

import re
from dataclasses import dataclass, field
from typing import Self

from outlive.errors import UsageError

END = 10**9
"""As `part`: past all that an entry says, and past the run's end if that came with it."""

_NUMBER = "[0-9]{1,15}"
_FORM = re.compile(rf"({_NUMBER})-({_NUMBER})((?:_{_NUMBER}\.{_NUMBER}-{_NUMBER})*)")


@dataclass
class Cursor:
    seq: int = 0
    """Of the journal's entry that it is in."""
    part: int = 0
    """How many of that entry's events it has passed."""
    drafts: dict[str, int] = field(default_factory=dict)
    """How many characters it has had of each reply that it has not seen end."""

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if text is None or text == "":
            return cls()
        if not isinstance(text, str) or (match := _FORM.fullmatch(text)) is None:
            raise UsageError(f"after= takes the cursor of an event, not {repr(text)[:80]}.")
        pairs = (one.partition("-") for one in match[3].split("_")[1:])
        return cls(int(match[1]), int(match[2]), {id: int(count) for id, _, count in pairs})

    def __str__(self) -> str:
        return "_".join([f"{self.seq}-{self.part}", *(f"{k}-{n}" for k, n in self.drafts.items())])
