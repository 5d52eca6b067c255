"""A roll call of the machines, before anything slow, so that a wrong cluster fails fast."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import DistError, TCPStore

from launcher.config.settings import Settings
from launcher.diagnostics import LauncherError, RunError
from launcher.launch.slurm import job_port

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500


@dataclass(frozen=True)
class MeetingPoint:
    host: str
    port: int
    is_host: bool
    store: TCPStore

    @property
    def is_loopback(self) -> bool:
        """As typed: Debian resolves a machine's own name to a loopback address too."""
        return self.host == "localhost" or self.host.startswith("127.")

    @contextmanager
    def preparing(self, settings: Settings) -> Iterator[None]:
        """Leaves when all machines have prepared, or with the cause of one that could not."""
        try:
            yield
        except Exception as failure:
            with suppress(DistError):
                self.store.set("prepare/refusal", f"on {socket.gethostname()}: {failure}")
                time.sleep(0.5 if self.is_host and settings.num_machines > 1 else 0)
            raise
        deadline = time.monotonic() + settings.hang_timeout
        try:
            self.store.add("prepare/ready", 1)
            while self.store.add("prepare/ready", 0) < settings.num_machines:
                if self.store.check(["prepare/refusal"]):
                    raise RunError.of("machine-lost", self.store.get("prepare/refusal").decode())
                if time.monotonic() > deadline:
                    raise RunError.of("machine-lost", "another machine is still not ready")
                time.sleep(0.1)
        except DistError:
            raise RunError.of("machine-lost", "machine 0 went away") from None


def meet(settings: Settings) -> MeetingPoint:
    if settings.num_machines == 1:
        return _open(LOOPBACK, settings.main_process_port or 0, settings)
    host = settings.main_process_ip
    if host is None:
        message = f"num_machines: {settings.num_machines} needs main_process_ip"
        hint = "give the address of machine 0, or pass --num_machines 1"
        raise LauncherError.of("missing-key", message, settings.origin("num_machines"), hint=hint)
    port = settings.main_process_port or job_port() or DEFAULT_PORT
    deadline = time.monotonic() + settings.join_timeout
    if settings.rdzv_backend == "static":
        hosts = settings.machine_rank == 0
        if hosts and not _is_local(host) and _answers(host, port):
            hosts = False  # another machine 0 is there, and the roll call will say so
    else:
        hosts = _is_local(host)
    try:
        point = _open(host, port, settings) if hosts else _join(host, port, settings, deadline)
    except RunError:
        if not hosts or not _answers(host, port) or not _is_a_launcher(host, port):
            raise
        point = _join(host, port, settings, deadline)
    _call_the_roll(point, settings, deadline)
    return point


def _open(host: str, port: int, settings: Settings) -> MeetingPoint:
    try:
        listener = socket.create_server((LOOPBACK if host == LOOPBACK else "", port))
    except OSError as failure:
        message = f"main_process_port: {port} is busy or closed to us: {failure.strerror}"
        hint = "choose another with --main_process_port; on one machine, 0 picks a free one"
        raise RunError.of(
            "port-busy", message, settings.origin("main_process_port"), hint=hint
        ) from None
    port = listener.getsockname()[1]
    store = TCPStore(
        *(LOOPBACK, port),
        is_master=True,
        timeout=timedelta(seconds=settings.hang_timeout),
        wait_for_workers=False,
        multi_tenant=True,  # torch elastic shares it
        master_listen_fd=listener.detach(),
    )
    return MeetingPoint(host, port, True, store)


def _join(host: str, port: int, settings: Settings, deadline: float) -> MeetingPoint:
    while not (_answers(host, port) and _is_a_launcher(host, port)):
        if time.monotonic() > deadline:
            raise RunError.of(
                "machine-missing",
                f"machine 0 did not answer at {host}:{port} within {settings.join_timeout:g} s",
                hint="check that it runs with machine_rank 0, the address, and any firewall",
            )
        time.sleep(0.2)
    return MeetingPoint(host, port, False, TCPStore(host, port, timeout=timedelta(seconds=30)))


def _call_the_roll(point: MeetingPoint, settings: Settings, deadline: float) -> None:
    store, machines = point.store, settings.num_machines
    try:
        number = store.add("roll/arrived", 1) - 1
        number = settings.machine_rank if settings.rdzv_backend == "static" else number
        first = store.compare_set("roll/machines", "", str(machines)).decode()
        if first != str(machines):
            store.set(
                "roll/refusal", f"num_machines is {first} on one machine and {machines} on another"
            )
        elif store.add(f"roll/{number}", 1) > 1:
            store.set("roll/refusal", f"two machines have machine_rank {number}")
        while not store.check(["roll/refusal"]):
            absent = [str(each) for each in range(machines) if not store.check([f"roll/{each}"])]
            if not absent:
                return
            if time.monotonic() > deadline:
                waited = f"within {settings.join_timeout:g} s"
                store.set("roll/refusal", f"machine {', '.join(absent)} did not arrive {waited}")
            time.sleep(0.1)
        cause = store.get("roll/refusal").decode()
        time.sleep(0.5 if point.is_host else 0)  # the others read the cause from our store
    except DistError:
        cause = f"machine 0 at {point.host}:{point.port} went away"
    hint = "start the same command on every machine, each with its own --machine_rank"
    raise RunError.of("machine-missing", cause, hint=hint)


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


def _is_a_launcher(host: str, port: int) -> bool:
    """A store's client would wait for ever on a port that another program holds."""
    answered = threading.Event()

    def ask() -> None:
        with suppress(DistError):
            TCPStore(host, port, timeout=timedelta(seconds=2)).num_keys()
            answered.set()

    threading.Thread(target=ask, daemon=True).start()
    return answered.wait(3)


def _is_local(host: str) -> bool:
    try:
        socket.create_server((host, 0)).close()
    except OSError:
        return False
    return True
