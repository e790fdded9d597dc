"""What an adapter builds its framework's memory store and memory tools from.

Export `MemoryTools(wrap)` as `memory_tools`:

```python
def wrap(toolkit: Toolkit):
    async def store_memory(text: str, category: str = "", ref: str = "") -> str:
        return await toolkit.store.aio(text, category, ref, None, None)

    async def recall_memories(query: str) -> str:
        return await toolkit.recall.aio(query, None, None)

    store_memory.__doc__, recall_memories.__doc__ = STORE_MEMORY, RECALL_MEMORIES
    return [as_tool(harmless(store_memory)), as_tool(harmless(recall_memories))]
```

`as_tool` stands for the framework's way to make a tool. The two `None`s are its context and the
user that it names, which count only outside a durable run. If `toolkit.forgets`, add
`forget_memory(ref, correction="")` likewise, from `toolkit.forget` and `FORGET_MEMORY`.
"""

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
