"""A proxy on loopback in front of a test PostgreSQL, which loses what a network can lose."""

import contextlib
import itertools
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

from sqlalchemy import make_url

_SYNC = b"S\0\0\0\4"


@dataclass
class _Fault:
    at: int
    delivered: bool
    then_refuse: bool
    struck: threading.Event = field(default_factory=threading.Event)


@dataclass
class _Held:
    is_due: threading.Event = field(default_factory=threading.Event)
    has_ended: threading.Event = field(default_factory=threading.Event)


class Proxy:
    """Runs from entering to leaving. Connect to `url` in place of the server's own.

    A commit here is the COMMIT of a transaction that was not begun READ ONLY.
    """

    def __init__(self, server_url: str) -> None:
        url = make_url(server_url)
        self._server = (url.host or "127.0.0.1", url.port or 5432)
        self._listener = socket.create_server(("127.0.0.1", 0))
        url = url.set(host="127.0.0.1", port=self._listener.getsockname()[1])
        url = url.update_query_dict({"sslmode": "disable", "gssencmode": "disable"})
        self.url = url.render_as_string(hide_password=False)
        self.commits = 0
        """How many commits clients have sent."""
        self.refusing = False
        """While set, new connections are closed at once."""
        self._fault: _Fault | None = None
        self._held: _Held | None = None
        self._open: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._leaving = False

    def cut(self) -> None:
        """Break every open connection."""
        with self._lock:
            _hang_up(*self._open)

    def drop_commit(self, *, skip: int = 0, then_refuse: bool = False) -> threading.Event:
        """After `skip` commits, break a connection before the server gets its commit.

        The event is set once that has happened. `then_refuse` breaks all the others too.
        """
        return self._arm(skip, False, then_refuse)

    def drop_commit_reply(self, *, skip: int = 0, then_refuse: bool = False) -> threading.Event:
        """Like `drop_commit`, but the server commits and only its reply is lost."""
        return self._arm(skip, True, then_refuse)

    def hold_transaction(self) -> Callable[[], None]:
        """Break the connection of the next write before the server has had any of it.

        The function gives the server what the client had sent by then, and waits for its end.
        """
        held = self._held = _Held()

        def deliver() -> None:
            held.is_due.set()
            held.has_ended.wait()

        return deliver

    def _arm(self, skip: int, delivered: bool, then_refuse: bool) -> threading.Event:
        with self._lock:
            self._fault = _Fault(self.commits + skip + 1, delivered, then_refuse)
            return self._fault.struck

    def __enter__(self) -> Self:
        self._acceptor.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving = True
        socket.create_connection(self._listener.getsockname()).close()  # wakes the acceptor
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def _accept(self) -> None:
        while not self._leaving:
            client, _ = self._listener.accept()
            if self.refusing or self._leaving:
                client.close()
            else:
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, socket.create_connection(self._server) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._open |= {client, server}
            muted = threading.Event()
            replies = threading.Thread(target=_reply, args=(server, client, muted), daemon=True)
            replies.start()
            try:
                fault, unsent = self._forward(client, server)
                if isinstance(fault, _Held):
                    muted.set()
                    _hang_up(client)
                    fault.is_due.wait()
                    server.sendall(unsent)
                    replies.join()
                    fault.has_ended.set()
                elif fault:
                    if fault.delivered:
                        muted.set()
                        server.sendall(b"Q\0\0\0\x0bCOMMIT\0")
                        replies.join()
                    if fault.then_refuse:
                        self.refusing = True
                        self.cut()
                    fault.struck.set()
            finally:
                with self._lock:
                    self._open -= {client, server}
                _hang_up(client, server)
                replies.join()

    def _forward(
        self, client: socket.socket, server: socket.socket
    ) -> tuple[_Fault | _Held | None, bytes]:
        """Pass the client's messages on, up to a write or a commit that is to go wrong."""
        read_only, messages = False, _messages(client)
        for message in messages:
            query = _query(message)
            if query.startswith(b"BEGIN"):
                read_only = b"READ ONLY" in query
                if not read_only and (held := self._held):
                    self._held = None
                    rest = itertools.takewhile(lambda one: one != _SYNC, messages)
                    return held, b"".join((message, *rest, _SYNC))
            elif query == b"COMMIT" and not read_only:
                with self._lock:
                    self.commits += 1
                    if self._fault and self._fault.at == self.commits:
                        return self._fault, b""
            server.sendall(message)
        return None, b""


def _query(message: bytes) -> bytes:
    """The text of a statement that is sent whole, or to be parsed under a name."""
    at = {b"Q": 0, b"P": 1}.get(message[:1])
    return b"" if at is None else message[5:].split(b"\0")[at].upper().strip(b"; ")


def _messages(client: socket.socket) -> Iterator[bytes]:
    with client.makefile("rb") as stream:
        size = 4  # only the first message has no type byte before its length
        while len(head := stream.read(size)) == size:
            yield head + stream.read(int.from_bytes(head[-4:]) - 4)
            size = 5


def _reply(server: socket.socket, client: socket.socket, muted: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while (data := server.recv(65536)) and not muted.is_set():
            client.sendall(data)
    if not muted.is_set():
        _hang_up(client)


def _hang_up(*ends: socket.socket) -> None:
    # Unlike closing, this also works while a forked child holds a copy of the descriptor.
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
