"""Agent state that outlives the process."""

from outlive.errors import OutliveError
from outlive.keys import generate_key
from outlive.ledger import Ledger

__all__ = ["Ledger", "OutliveError", "generate_key"]
