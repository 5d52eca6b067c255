"""The line between the machines' launchers: a small store that they share, and a pulse.

Machine 0 relays what each says. torch's own store cannot serve: its calls block for ever, deaf to
signals, once a machine drops off the network. Here only threads touch a socket.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

from launcher.diagnostics import RunError

_PULSE_SECONDS = 0.25
_LONGEST_MESSAGE = 2**20

_sockets: WeakSet[socket.socket] = WeakSet()


def not_for_children(connection: socket.socket) -> socket.socket:
    """A forked rank would hold it open after its launcher's death."""
    _sockets.add(connection)
    return connection


def _close_in_a_child() -> None:
    for connection in list(_sockets):
        with suppress(OSError):
            os.close(connection.detach())


os.register_at_fork(after_in_child=_close_in_a_child)


def send(connection: socket.socket, message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def receive(connection: socket.socket) -> Any:
    """Raises OSError or ValueError if no message comes."""
    with connection.makefile("rb", buffering=0) as file:  # what follows stays in the socket
        return json.loads(file.readline(_LONGEST_MESSAGE))


class _Peer:
    def __init__(self, connection: socket.socket, hear: Callable[[Any, str, Any], None]) -> None:
        self._connection, self._hear = connection, hear
        self.outbox: SimpleQueue[tuple[str, Any] | None] = SimpleQueue()
        self.silence = 0.0  # counted in our own pulses, so a suspended job accuses nobody
        self.listener = threading.Thread(target=self._listen, daemon=True)
        connection.settimeout(None)
        self.listener.start()
        threading.Thread(target=self._speak, daemon=True).start()

    def _listen(self) -> None:
        with suppress(OSError, ValueError):
            while True:
                message, self.silence = receive(self._connection), 0.0
                if message:
                    self._hear(self, *message)
        self.outbox.put(None)

    def _speak(self) -> None:
        with suppress(OSError):
            while (message := self._next_message()) is not None:
                send(self._connection, message)
            self._connection.shutdown(socket.SHUT_WR)

    def _next_message(self) -> tuple[Any, ...] | None:
        try:
            return self.outbox.get(timeout=_PULSE_SECONDS)
        except Empty:
            self.silence += _PULSE_SECONDS
            return ()


class Line:
    """Its `set`, `get`, `multi_set` and `multi_get` are what torch elastic asks of a store."""

    def __init__(self, patience: float) -> None:
        self.patience = patience  # seconds of silence after which a machine is lost
        self._said: dict[str, Any] = {}
        self._peers: dict[int, _Peer] = {}
        self._lock = threading.Lock()

    def attach(self, machine: int, connection: socket.socket) -> None:
        with self._lock:
            self._peers[machine] = peer = _Peer(connection, self._relay)
            for message in self._said.items():
                peer.outbox.put(message)

    def set(self, key: str, value: Any) -> None:
        self._relay(None, key, value.decode() if isinstance(value, bytes) else value)

    def multi_set(self, keys: Iterable[str], values: Iterable[Any]) -> None:
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)

    def peek(self, key: str) -> Any:
        return self._said.get(key)

    def get(self, key: str) -> Any:
        """Waits for it, unless a machine refuses to go on or is lost."""
        while True:
            causes = [self.peek("refusal"), *self.losses().values()]
            if key in self._said:
                return self._said[key]
            if cause := self.peek("refusal") or next(filter(None, causes), None):
                raise RunError.of("machine-lost", cause)
            time.sleep(0.02)

    def multi_get(self, keys: Iterable[str]) -> list[bytes]:
        return [self.get(key).encode() for key in keys]

    def losses(self, patience: float | None = None) -> dict[int, str]:
        """What became of each machine that is lost. Only machine 0 sees them all."""
        found = {}
        for machine, peer in list(self._peers.items()):
            name = f"machine {machine} ({self.peek(f'host/{machine}')})"
            if not peer.listener.is_alive():
                found[machine] = f"{name} went away: its launcher has ended"
            elif peer.silence > (patience or self.patience):
                found[machine] = f"{name} has not answered for {peer.silence:.0f} s"
        return found

    def hang_up(self) -> None:
        """The others get a moment to hear our last words."""
        peers, deadline = list(self._peers.values()), time.monotonic() + 2
        for peer in peers:
            peer.outbox.put(None)
        for peer in peers:
            peer.listener.join(max(deadline - time.monotonic(), 0))

    def _relay(self, speaker: _Peer | None, key: str, value: Any) -> None:
        with self._lock:
            self._said[key] = value
            for peer in self._peers.values():
                if peer is not speaker:
                    peer.outbox.put((key, value))
