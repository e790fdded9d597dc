"""What the page shows, which ChatKit keeps apart from what the model is told."""

import sqlite3

from chatkit.store import NotFoundError, Store
from chatkit.types import Page, ThreadItem, ThreadMetadata
from pydantic import TypeAdapter

ITEM = TypeAdapter(ThreadItem)


class SqliteStore(Store[str]):
    """A request's context is its user's name. A thread's own record is filed under "threads"."""

    def __init__(self, path):
        self.db = sqlite3.connect(path, isolation_level=None)
        self.db.execute(
            "CREATE TABLE IF NOT EXISTS shown (user, folder, id, json, UNIQUE (user, folder, id))"
        )

    def _all(self, user, folder, parse):
        query = "SELECT id, json FROM shown WHERE user = ? AND folder = ? ORDER BY rowid"
        return {id: parse(json) for id, json in self.db.execute(query, (user, folder))}

    def _one(self, user, folder, parse, id):
        if (found := self._all(user, folder, parse).get(id)) is None:
            raise NotFoundError(id)
        return found

    def _page(self, user, folder, parse, after, limit, order):
        found = self._all(user, folder, parse)
        ids = list(reversed(found) if order == "desc" else found)
        ids = ids[ids.index(after) + 1 :] if after else ids
        data, more = [found[id] for id in ids[:limit]], len(ids) > limit
        return Page(data=data, has_more=more, after=data[-1].id if more else None)

    def _put(self, user, folder, record):
        self.db.execute(
            "INSERT INTO shown VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET json = excluded.json",
            (user, folder, record.id, record.model_dump_json()),
        )

    async def load_thread(self, thread_id, context):
        return self._one(context, "threads", ThreadMetadata.model_validate_json, thread_id)

    async def load_threads(self, limit, after, order, context):
        parse = ThreadMetadata.model_validate_json
        return self._page(context, "threads", parse, after, limit, order)

    async def save_thread(self, thread, context):
        self._put(context, "threads", thread)

    async def delete_thread(self, thread_id, context):
        query = "DELETE FROM shown WHERE user = ? AND ? IN (folder, id)"
        self.db.execute(query, (context, thread_id))

    async def load_item(self, thread_id, item_id, context):
        return self._one(context, thread_id, ITEM.validate_json, item_id)

    async def load_thread_items(self, thread_id, after, limit, order, context):
        return self._page(context, thread_id, ITEM.validate_json, after, limit, order)

    async def save_item(self, thread_id, item, context):
        self._put(context, thread_id, item)

    add_thread_item = save_item

    async def delete_thread_item(self, thread_id, item_id, context):
        query = "DELETE FROM shown WHERE user = ? AND folder = ? AND id = ?"
        self.db.execute(query, (context, thread_id, item_id))

    async def save_attachment(self, *_, **__):
        raise NotImplementedError("This chat takes no attachments.")

    load_attachment = delete_attachment = save_attachment
