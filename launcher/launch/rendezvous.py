"""The rendezvous of the machines' launchers, and the store through which they stay in touch.

Machine 0 relays what each one sets. Only threads touch a socket, so a signal is always heard.

torch's TCPStore does not serve, even from a daemon thread. As measured with torch 2.13:

- Nothing in it shows that a client was killed. So a launcher that has ended could not be told from
  a silent network, and would be named after `join_timeout` instead of within seconds.
- When its server ends, a client's call prints C++ stack frames to stderr before it raises.
- A call to a frozen server outlasts the store's timeout, so it would need our heartbeats anyway.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

from launcher import terminal
from launcher.config.settings import Settings
from launcher.diagnostics import LauncherError, RunError, error, warning
from launcher.distributed.utils import address_towards, choose_interface
from launcher.launch.request import job_port
from launcher.runs.failure import Failure

SECONDS_TO_SUSPECT = 3.0  # of silence: enough to explain a failure, though not to cause one
_SECONDS_TO_WARN = 8.0
_SECONDS_TO_GREET = 3
_HEARTBEAT_SECONDS = 0.25
_LONGEST_MESSAGE = 2**20
_LOOPBACK, _DEFAULT_PORT = "127.0.0.1", 29500
_SAME_COMMAND = "start the same command on every machine, each with its own --machine_rank"

_sockets: WeakSet[socket.socket] = WeakSet()


class NodeStore:
    """A key-value store of which every launcher holds a copy, and which notices lost machines."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout  # seconds of silence after which a machine is lost
        self._values: dict[str, Any] = {}
        self._peers: dict[int, _Peer] = {}
        self._lock = threading.Lock()

    def attach(self, machine: int, connection: socket.socket) -> None:
        with self._lock:
            self._peers[machine] = peer = _Peer(connection, self._relay)
            for message in self._values.items():
                peer.outbox.put(message)

    def set(self, key: str, value: Any) -> None:
        self._relay(None, key, value)

    def peek(self, key: str) -> Any:
        return self._values.get(key)

    def get(self, key: str) -> Any:
        """Waits for the value, unless a machine refuses to go on or is lost."""
        while True:
            losses = self.losses()  # first: a machine sets its last value, and then goes
            refusal = self.peek("refusal")
            if key in self._values:
                return self._values[key]
            if cause := refusal or next(iter(losses.values()), None):
                raise RunError.of("machine-lost", cause)
            time.sleep(0.02)

    def losses(self, timeout: float | None = None) -> dict[int, str]:
        """Returns what became of each machine that is lost. Only machine 0 sees them all."""
        found = {}
        for machine, peer in list(self._peers.items()):
            name = f"machine {machine} ({self.peek(f'host/{machine}')})"
            if not peer.listener.is_alive():
                found[machine] = f"{name} went away: its launcher has ended"
            elif peer.silence > (timeout or self.timeout):
                found[machine] = f"{name} has not answered for {peer.silence:.0f} s"
        return found

    def close(self) -> None:
        """Ends the connections, and gives the others a moment to read what we set last."""
        peers, deadline = list(self._peers.values()), time.monotonic() + 2
        for peer in peers:
            peer.outbox.put(None)
        for peer in peers:
            peer.listener.join(max(deadline - time.monotonic(), 0))

    def _relay(self, sender: "_Peer | None", key: str, value: Any) -> None:
        with self._lock:
            self._values[key] = value
            for peer in self._peers.values():
                if peer is not sender:
                    peer.outbox.put((key, value))


class _Peer:
    """A connection to another launcher, with a thread that reads and one that writes."""

    def __init__(
        self, connection: socket.socket, on_message: Callable[[Any, str, Any], None]
    ) -> None:
        self._connection, self._on_message = connection, on_message
        self.outbox: SimpleQueue[tuple[str, Any] | None] = SimpleQueue()
        self.silence = 0.0  # counted in our own heartbeats, so a suspended job accuses nobody
        self.listener = threading.Thread(target=self._listen, daemon=True)
        connection.settimeout(None)
        self.listener.start()
        threading.Thread(target=self._write, daemon=True).start()

    def _listen(self) -> None:
        with suppress(OSError, ValueError):
            while True:
                message, self.silence = _receive(self._connection), 0.0
                if message:
                    self._on_message(self, *message)
        self.outbox.put(None)

    def _write(self) -> None:
        with suppress(OSError):
            while (message := self._next_message()) is not None:
                _send(self._connection, message)
            self._connection.shutdown(socket.SHUT_WR)

    def _next_message(self) -> tuple[Any, ...] | None:
        try:
            return self.outbox.get(timeout=_HEARTBEAT_SECONDS)
        except Empty:
            self.silence += _HEARTBEAT_SECONDS
            return ()


@dataclass(frozen=True)
class Rendezvous:
    """This machine's place among those that have met. `host` is machine 0's address."""

    host: str
    machine: int  # our machine rank
    machines: int
    store: NodeStore

    def gather(self, topic: str, mine: Any) -> list[Any]:
        """Returns every machine's value, as an all-gather does."""
        self.store.set(f"{topic}/{self.machine}", mine)
        return [self.store.get(f"{topic}/{machine}") for machine in range(self.machines)]


@contextmanager
def rendezvous(settings: Settings) -> Iterator[Rendezvous]:
    """Waits for all machines. An error in the body is passed to those that wait for us."""
    store, deadline = NodeStore(settings.hang_timeout), time.monotonic() + settings.join_timeout
    host, port = _address(settings)
    listener = _listen(host, port, settings) if _may_be_machine_0(host, settings) else None
    try:
        if listener:
            machine = 0
            store.set("host/0", socket.gethostname())
            threading.Thread(target=_accept, args=(listener, store, settings), daemon=True).start()
        else:
            machine = _join(host, port, store, settings, deadline)
        _wait_for_all(store, settings, deadline)
        point = Rendezvous(host, machine, settings.num_machines, store)
        try:
            if point.machines > 1:
                addresses = point.gather("address", address_towards(host))
                choose_interface(addresses[machine], lambda: addresses)
            yield point
        except Exception as failure:
            if not store.peek("refusal"):
                store.set("refusal", f"on machine {machine} ({socket.gethostname()}): {failure}")
            raise
    finally:
        store.close()
        if listener:
            with listener, suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # which ends `accept`


class OtherMachines:
    """Tells an agent how the other machines fare in one attempt, and them how it does."""

    def __init__(self, point: Rendezvous, attempt: int) -> None:
        self._point, self._store, self._prefix = point, point.store, f"attempt/{attempt}"
        self._warned_of: set[int] = set()

    def broadcast(self, name: str, value: str) -> str:
        """Returns the value that machine 0 gives."""
        if self._point.machine == 0:
            self._store.set(f"{self._prefix}/{name}", value)
        return self._store.get(f"{self._prefix}/{name}")

    def exchange(self, name: str, mine: Any) -> list[Any]:
        """Shares this machine's latest value, and returns all that are known, without waiting."""
        keys = [f"{self._prefix}/{name}/{machine}" for machine in range(self._point.machines)]
        if self._store.peek(keys[self._point.machine]) != mine:
            self._store.set(keys[self._point.machine], mine)
        return [value for value in map(self._store.peek, keys) if value is not None]

    def publish(self, failure: Failure) -> None:
        self._store.set(f"{self._prefix}/failure", failure.to_json())

    def failure(self, timeout: float | None = None) -> Failure | None:
        """Returns the failure that a machine has published, or else the loss of one."""
        losses = self._losses(timeout)  # first: a machine publishes its failure, and then goes
        if published := self._store.peek(f"{self._prefix}/failure"):
            return replace(Failure.from_json(published), time=1)
        for machine, cause in losses.items():
            hint = "see its own output; once it is back, --resume continues"
            return Failure(1, (error("machine-lost", cause, hint=hint),), machine=machine, time=1)
        return None

    def warn_of_silence(self) -> None:
        silent = self._losses(_SECONDS_TO_WARN)
        for machine in silent.keys() - self._warned_of:
            hint = f"the job ends after {self._store.timeout:g} s of it"
            terminal.report([warning("machine-silent", silent[machine], hint=hint)])
        self._warned_of = set(silent)

    def finish(self) -> bool:
        """Publishes that our ranks have ended well. Returns whether nothing is left to await."""
        if not self._is_done(self._point.machine):
            self._store.set(f"{self._prefix}/done/{self._point.machine}", True)
        has_no_relay = 0 in self._store.losses() and not self.failure()
        return has_no_relay or all(map(self._is_done, range(self._point.machines)))

    def _losses(self, timeout: float | None) -> dict[int, str]:
        losses = self._store.losses(timeout).items()
        return {machine: cause for machine, cause in losses if not self._is_done(machine)}

    def _is_done(self, machine: int) -> bool:
        return bool(self._store.peek(f"{self._prefix}/done/{machine}"))


def _address(settings: Settings) -> tuple[str, int]:
    if settings.num_machines == 1:
        return _LOOPBACK, settings.main_process_port or 0
    if settings.main_process_ip is None:
        message = f"num_machines: {settings.num_machines} needs main_process_ip"
        hint = "give the address of machine 0, or pass --num_machines 1"
        raise LauncherError.of("missing-key", message, settings.origin("num_machines"), hint=hint)
    return settings.main_process_ip, settings.main_process_port or job_port() or _DEFAULT_PORT


def _may_be_machine_0(host: str, settings: Settings) -> bool:
    if settings.num_machines == 1:
        return True
    return settings.machine_rank == 0 if settings.rdzv_backend == "static" else _is_local(host)


def _listen(host: str, port: int, settings: Settings) -> socket.socket | None:
    """Returns the listening socket, or None if another machine 0 is there already."""
    if not _is_local(host) and _is_a_launcher(host, port):
        return None
    both: dict[str, Any] = {"family": socket.AF_INET6, "dualstack_ipv6": True}
    options = both if host != _LOOPBACK and socket.has_dualstack_ipv6() else {}
    try:
        address = (_LOOPBACK if host == _LOOPBACK else "", port)
        return _closed_on_fork(socket.create_server(address, backlog=4096, **options))
    except OSError as failure:
        if settings.num_machines > 1 and _is_a_launcher(host, port):
            return None
        message = f"main_process_port: {port} is busy or closed to us: {failure.strerror}"
        hint = "choose another with --main_process_port; on one machine, 0 picks a free one"
        origin = settings.origin("main_process_port")
        raise RunError.of("port-busy", message, origin, hint=hint) from None


def _accept(listener: socket.socket, store: NodeStore, settings: Settings) -> None:
    """Accepts the other machines. A latecomer is turned away, and the job does not notice."""
    while listener.fileno() >= 0:
        with suppress(OSError, ValueError, LookupError, TypeError):  # as from a port scan
            connection = _closed_on_fork(listener.accept()[0])
            connection.settimeout(_SECONDS_TO_GREET)
            _send(connection, "fsdp-launcher")
            peer, absent = _receive(connection), _absent(store, settings)
            machine = peer["machine"] if peer["machine"] is not None else min(absent, default=0)
            if refusal := _refusal(peer["machines"], machine, absent, settings):
                _send(connection, {"refusal": refusal})
                if absent:
                    store.set("refusal", refusal)
                continue
            _send(connection, {"machine": machine})
            store.attach(machine, connection)
            store.set(f"host/{machine}", peer["host"])


def _refusal(machines: int, machine: int, absent: list[int], settings: Settings) -> str | None:
    if not absent:
        return "another job is running at that address and port"
    if machines != settings.num_machines:
        return f"num_machines is {settings.num_machines} on one machine and {machines} on another"
    return None if machine in absent else f"two machines have machine_rank {machine}"


def _join(host: str, port: int, store: NodeStore, settings: Settings, deadline: float) -> int:
    """Joins machine 0, and returns our machine rank."""
    number = settings.machine_rank if settings.rdzv_backend == "static" else None
    ours = {"machine": number, "machines": settings.num_machines, "host": socket.gethostname()}
    while True:
        with suppress(OSError, ValueError):
            _send(connection := _connect(host, port), ours)
            answer = _receive(connection)
            break
        if time.monotonic() > deadline:
            message = (
                f"machine 0 did not answer at {host}:{port} within {settings.join_timeout:g} s"
            )
            hint = "check that it runs with machine_rank 0, the address, and any firewall"
            raise RunError.of("machine-missing", message, hint=hint)
        time.sleep(0.2)
    if "refusal" in answer:
        raise RunError.of("machine-missing", answer["refusal"], hint=_SAME_COMMAND)
    store.attach(0, connection)
    return answer["machine"]


def _wait_for_all(store: NodeStore, settings: Settings, deadline: float) -> None:
    while absent := _absent(store, settings):
        losses = store.losses()
        if cause := store.peek("refusal") or next(iter(losses.values()), None):
            store.set("refusal", cause)
            raise RunError.of("machine-missing", cause, hint=_SAME_COMMAND)
        if time.monotonic() > deadline:
            who, waited = ", ".join(map(str, absent)), f"{settings.join_timeout:g} s"
            store.set("refusal", f"machine {who} did not arrive within {waited}")
        time.sleep(0.02)


def _absent(store: NodeStore, settings: Settings) -> list[int]:
    return [each for each in range(settings.num_machines) if store.peek(f"host/{each}") is None]


def _connect(host: str, port: int) -> socket.socket:
    """Connects to a launcher, and sends nothing to a port that another program holds."""
    connection = _closed_on_fork(socket.create_connection((host, port), _SECONDS_TO_GREET))
    if _receive(connection) != "fsdp-launcher":
        raise ValueError("it is no launcher")
    return connection


def _is_a_launcher(host: str, port: int) -> bool:
    with suppress(OSError, ValueError), _connect(host, port):
        return True
    return False


def _is_local(host: str) -> bool:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with suppress(OSError), socket.create_server((host, 0), family=family):
        return True
    return False


def _closed_on_fork(connection: socket.socket) -> socket.socket:
    """Keeps a socket from forked ranks, which would hold it open after their launcher's death."""
    _sockets.add(connection)
    return connection


def _close_in_a_child() -> None:
    for connection in list(_sockets):
        with suppress(OSError):
            os.close(connection.detach())


os.register_at_fork(after_in_child=_close_in_a_child)


def _send(connection: socket.socket, message: Any) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> Any:
    """Returns the next message. Raises OSError or ValueError if no message comes."""
    with connection.makefile("rb", buffering=0) as file:  # what follows stays in the socket
        return json.loads(file.readline(_LONGEST_MESSAGE))
