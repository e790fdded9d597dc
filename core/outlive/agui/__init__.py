"""An [AG-UI](https://docs.ag-ui.com) 1.0 endpoint for a durable agent or job, as an ASGI app.

It needs the `agui` extra.

```python
chat = create_app(support, who=lambda request: request.session.get("user"))
app.mount("/agent", chat)  # in Starlette or FastAPI
```

```js
const agent = new HttpAgent({ url: "/agent/", threadId: "t1" }); // from @ag-ui/client
await agent.runAgent(); // with no new message: the thread, and the rest of its open run
agent.addMessage({ id: crypto.randomUUID(), role: "user", content: "Refund order 17" });
await agent.runAgent();
```

The run is committed before the response starts, and goes on if the client leaves. Any process can
serve any request. To stop a run, give `Thread.run_id` to `ledger.runs.cancel`.

Without a worker, a run that is freed by a timer, by staff or by the death of its process goes on
only while a client is connected to its thread. Idle connections share one poll. Each also looks for
itself when something is due, and once a lease, which is how it finds a dead owner.
"""

from outlive.base.extras import needs_extra

with needs_extra("agui"):
    from outlive.agui.app import create_app

__all__ = ["create_app"]
