"""The world outside the killed process: a bank and a model on loopback, which count every request.

A request is a line of JSON, and so is its reply. Children also report their commits here, so that
all crash points pass through one place and have one order.
"""

import asyncio
import contextlib
import json
import socket
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import IO, Any

from outlive_conformance.points import MOVES_EFFECT, Event
from outlive_conformance.protocol import Call, Message
from outlive_conformance.script import Model

NO_ANSWER = 0
"""The status of a `ServiceError` that reaches the caller as a `TimeoutError`."""


class ServiceError(Exception):
    """Raised by a hook, it is the reply: the caller gets it too, with the same status."""

    def __init__(self, status: int, text: str = "") -> None:
        super().__init__(status, text)
        self.status, self.text = status, text


class _Dropped(Exception):
    """The sender is dead, and its request dies with it."""


@dataclass(frozen=True)
class Refund:
    process: int
    order_id: str
    cents: int
    note: str
    key: str | None
    receipt: str


class Bank:
    def __init__(self) -> None:
        self.enforces_keys = False
        self.requests: list[Refund] = []
        self.refunds: list[Refund] = []
        """The requests that moved money: all of them, unless keys are enforced."""

    def refund(self, process: int, order_id: str, cents: int, note: str, key: str | None) -> Any:
        first = self._made(key) if self.enforces_keys else None
        receipt = first.receipt if first else f"receipt-{len(self.refunds) + 1:04}"
        request = Refund(process, order_id, cents, note, key, receipt)
        self.requests.append(request)
        if first is None:
            self.refunds.append(request)
        elif (first.order_id, first.cents, first.note) != (order_id, cents, note):
            raise ServiceError(422, "This key was used with other parameters.")
        return {"receipt": receipt}

    def find(self, key: str) -> Any:
        made = self._made(key)
        return made and {"receipt": made.receipt}

    def _made(self, key: str | None) -> Refund | None:
        return next((made for made in self.refunds if key and made.key == key), None)


class Service:
    def __init__(self, observe: Callable[[Event], None]) -> None:
        """`observe` sees each event as it is logged, under the lock."""
        self.bank, self.model = Bank(), Model()
        self.events: list[Event] = []
        self.hooks: list[Callable[[Event], None]] = []
        """Called before an event is logged. One may block, kill, or raise `ServiceError`."""
        self.seen: list[Any] = []
        """What the agents' code says that it has seen. Saying so is no crash point."""
        self.dead: set[int] = set()
        self.changed = threading.Condition()
        """Guards all of the above, and is notified of each event and death."""
        self._observe = observe
        self._unrecorded: Counter[int] = Counter()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port: int = self._listener.getsockname()[1]
        self._closing = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._closing = True
        # This wakes the listener, unless a last caller has done that, and it is gone already.
        with contextlib.suppress(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", self.port)).close()

    def _accept(self) -> None:
        with self._listener:
            while not self._closing:
                link, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(link,), daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        with contextlib.suppress(OSError, _Dropped), link, link.makefile("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n"):
                    return
                try:
                    reply = {"value": self._handle(**json.loads(line))}
                except ServiceError as error:
                    reply = {"error": error.args}
                except LookupError as error:
                    reply = {"error": (400, str(error))}
                link.sendall(_line(reply))

    def _handle(self, op: str, process: int, body: dict[str, Any]) -> Any:
        if op == "find":
            with self.changed:
                return self.bank.find(body["key"])
        if op == "saw":
            with self.changed:
                return self.seen.append(body["what"])
        if op == "commit":
            writes = tuple(body["writes"])
            ours = any(" outlive_" in write for write in writes)
            record = self._unrecorded[process] > 0 and (MOVES_EFFECT in writes or not ours)
            return self._pass(Event(process, body["when"], "commit", writes, record=record))
        if op == "refund":
            before = Event(process, "before", "effect", about=body["order_id"])
            return self._around(before, lambda: self.bank.refund(process, **body))
        shown = [_message(fields) for fields in body["shown"]]
        about, record = shown[self.model.latest(shown)].text, self._unrecorded[process] > 0
        before = Event(process, "before", "model", about=about, record=record)
        return self._around(before, lambda: asdict(self.model.answer(process, shown)))

    def _around(self, before: Event, act: Callable[[], Any]) -> Any:
        self._pass(before)
        with self.changed:
            self._check_alive(before.process)
            result = act()
        self._pass(Event(before.process, "after", before.what, about=before.about))
        return result

    def _pass(self, event: Event) -> None:
        for hook in tuple(self.hooks):
            hook(event)
        with self.changed:
            self._check_alive(event.process)
            self.events.append(event)
            if event.is_at("after", "effect"):
                self._unrecorded[event.process] += 1
            elif event.is_at("after", "record"):
                self._unrecorded[event.process] -= event.writes.count(MOVES_EFFECT) or 1
            self._observe(event)
            self.changed.notify_all()
            self._check_alive(event.process)

    def _check_alive(self, process: int) -> None:
        if process in self.dead:
            raise _Dropped


class Client:
    """A child's way to the service. Any thread may use it."""

    def __init__(self, port: int, process: int) -> None:
        self._address, self._process = ("127.0.0.1", port), process
        self._idle: list[IO[bytes]] = []

    def request(self, op: str, **body: Any) -> Any:
        try:
            link = self._idle.pop()
        except IndexError:
            with socket.create_connection(self._address) as connection:
                link = connection.makefile("rwb")  # type: ignore[assignment]
        link.write(_line({"op": op, "process": self._process, "body": body}))
        link.flush()
        line = link.readline()
        self._idle.append(link)
        return _value(line)

    async def ask_model(self, shown: Sequence[Message]) -> Message:
        body = {"shown": [asdict(message) for message in shown]}
        reader, writer = await asyncio.open_connection(*self._address)
        try:
            writer.write(_line({"op": "model", "process": self._process, "body": body}))
            return _message(_value(await reader.readline()))
        finally:
            writer.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _value(line: bytes) -> Any:
    if not line:
        raise ConnectionError("The service hung up.")
    reply = json.loads(line)
    if "error" in reply:
        if reply["error"][0] == NO_ANSWER:
            raise TimeoutError("The service did not answer in time.")
        raise ServiceError(*reply["error"])
    return reply["value"]


def _message(fields: dict[str, Any]) -> Message:
    calls = tuple(Call(**call) for call in fields["calls"])
    return Message(fields["role"], fields["text"], calls, fields["answers"])
