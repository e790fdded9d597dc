"""What an adapter builds its framework's memory store and memory tools from."""

from outlive.memory import erasing, namespaces, owning, reindexing
from outlive.memory.conversations import Conversation, Turn
from outlive.memory.drafts import Draft, check_importance
from outlive.memory.embedding import Embedder
from outlive.memory.library import Change, Library
from outlive.memory.model import DEFAULT_SPACE, MAX_SPACE, Found, Shelf, Shelves, check_limit
from outlive.memory.threads import RECALLED, line_of, turn_name
from outlive.memory.tools import FORGET_MEMORY, RECALL_MEMORIES, STORE_MEMORY, MemoryTools, Toolkit

__all__ = [
    "DEFAULT_SPACE",
    "FORGET_MEMORY",
    "MAX_SPACE",
    "RECALLED",
    "RECALL_MEMORIES",
    "STORE_MEMORY",
    "Change",
    "Conversation",
    "Draft",
    "Embedder",
    "Found",
    "Library",
    "MemoryTools",
    "Shelf",
    "Shelves",
    "Toolkit",
    "Turn",
    "check_importance",
    "check_limit",
    "erasing",
    "line_of",
    "namespaces",
    "owning",
    "reindexing",
    "turn_name",
]
