"""A roll call of the machines, before anything slow, so that a wrong cluster fails fast."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from launcher.config.settings import Settings
from launcher.diagnostics import LauncherError, RunError
from launcher.distributed.utils import address_towards, choose_interface
from launcher.launch.line import Line, not_for_children, receive, send
from launcher.launch.slurm import job_port

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500
_SECONDS_TO_GREET = 3
_SAME_COMMAND = "start the same command on every machine, each with its own --machine_rank"


@dataclass(frozen=True)
class MeetingPoint:
    host: str
    port: int
    machine: int  # our number
    machines: int
    line: Line

    def gather(self, topic: str, mine: Any) -> list[Any]:
        self.line.set(f"{topic}/{self.machine}", mine)
        return [self.line.get(f"{topic}/{machine}") for machine in range(self.machines)]


@contextmanager
def meeting(settings: Settings) -> Iterator[MeetingPoint]:
    """An error inside it is told to the machines that wait for us."""
    line, deadline = Line(settings.hang_timeout), time.monotonic() + settings.join_timeout
    host, port = _address(settings)
    listener = _listen(host, port, settings) if _may_be_machine_0(host, settings) else None
    try:
        if listener:
            machine, port = 0, listener.getsockname()[1]
            line.set("host/0", socket.gethostname())
            threading.Thread(target=_admit, args=(listener, line, settings), daemon=True).start()
        else:
            machine = _join(host, port, line, settings, deadline)
        _call_the_roll(line, settings, deadline)
        point = MeetingPoint(host, port, machine, settings.num_machines, line)
        try:
            if point.machines > 1:
                addresses = point.gather("address", address_towards(host))
                choose_interface(addresses[machine], lambda: addresses)
            yield point
        except Exception as failure:
            if not line.peek("refusal"):
                line.set("refusal", f"on machine {machine} ({socket.gethostname()}): {failure}")
            raise
    finally:
        line.hang_up()
        if listener:
            with listener, suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # which ends `accept`


def _address(settings: Settings) -> tuple[str, int]:
    if settings.num_machines == 1:
        return LOOPBACK, settings.main_process_port or 0
    if settings.main_process_ip is None:
        message = f"num_machines: {settings.num_machines} needs main_process_ip"
        hint = "give the address of machine 0, or pass --num_machines 1"
        raise LauncherError.of("missing-key", message, settings.origin("num_machines"), hint=hint)
    return settings.main_process_ip, settings.main_process_port or job_port() or DEFAULT_PORT


def _may_be_machine_0(host: str, settings: Settings) -> bool:
    if settings.num_machines == 1:
        return True
    return settings.machine_rank == 0 if settings.rdzv_backend == "static" else _is_local(host)


def _listen(host: str, port: int, settings: Settings) -> socket.socket | None:
    """None if another machine 0 is there already."""
    if not _is_local(host) and _is_a_launcher(host, port):
        return None
    both: dict[str, Any] = {"family": socket.AF_INET6, "dualstack_ipv6": True}
    options = both if host != LOOPBACK and socket.has_dualstack_ipv6() else {}
    try:
        address = (LOOPBACK if host == LOOPBACK else "", port)
        return not_for_children(socket.create_server(address, backlog=4096, **options))
    except OSError as failure:
        if settings.num_machines > 1 and _is_a_launcher(host, port):
            return None
        message = f"main_process_port: {port} is busy or closed to us: {failure.strerror}"
        hint = "choose another with --main_process_port; on one machine, 0 picks a free one"
        origin = settings.origin("main_process_port")
        raise RunError.of("port-busy", message, origin, hint=hint) from None


def _admit(listener: socket.socket, line: Line, settings: Settings) -> None:
    """Machine 0's door. A latecomer is turned away, and the job does not notice."""
    while listener.fileno() >= 0:
        with suppress(OSError, ValueError, LookupError, TypeError):  # as from a port scan
            connection = not_for_children(listener.accept()[0])
            connection.settimeout(_SECONDS_TO_GREET)
            send(connection, "fsdp-launcher")
            guest, absent = receive(connection), _absent(line, settings)
            machine = guest["machine"] if guest["machine"] is not None else min(absent, default=0)
            if refusal := _objection(guest["machines"], machine, absent, settings):
                send(connection, {"refusal": refusal})
                if absent:
                    line.set("refusal", refusal)
                continue
            send(connection, {"machine": machine})
            line.attach(machine, connection)
            line.set(f"host/{machine}", guest["host"])


def _objection(machines: int, machine: int, absent: list[int], settings: Settings) -> str | None:
    if not absent:
        return "another job is running at that address and port"
    if machines != settings.num_machines:
        return f"num_machines is {settings.num_machines} on one machine and {machines} on another"
    return None if machine in absent else f"two machines have machine_rank {machine}"


def _join(host: str, port: int, line: Line, settings: Settings, deadline: float) -> int:
    """Returns our number."""
    number = settings.machine_rank if settings.rdzv_backend == "static" else None
    ours = {"machine": number, "machines": settings.num_machines, "host": socket.gethostname()}
    while True:
        with suppress(OSError, ValueError):
            send(connection := _greeted(host, port), ours)
            answer = receive(connection)
            break
        if time.monotonic() > deadline:
            raise RunError.of(
                "machine-missing",
                f"machine 0 did not answer at {host}:{port} within {settings.join_timeout:g} s",
                hint="check that it runs with machine_rank 0, the address, and any firewall",
            )
        time.sleep(0.2)
    if "refusal" in answer:
        raise RunError.of("machine-missing", answer["refusal"], hint=_SAME_COMMAND)
    line.attach(0, connection)
    return answer["machine"]


def _call_the_roll(line: Line, settings: Settings, deadline: float) -> None:
    while absent := _absent(line, settings):
        losses = line.losses()
        if cause := line.peek("refusal") or next(iter(losses.values()), None):
            line.set("refusal", cause)
            raise RunError.of("machine-missing", cause, hint=_SAME_COMMAND)
        if time.monotonic() > deadline:
            who, waited = ", ".join(map(str, absent)), f"{settings.join_timeout:g} s"
            line.set("refusal", f"machine {who} did not arrive within {waited}")
        time.sleep(0.02)


def _absent(line: Line, settings: Settings) -> list[int]:
    return [each for each in range(settings.num_machines) if line.peek(f"host/{each}") is None]


def _greeted(host: str, port: int) -> socket.socket:
    """We send nothing to a port that another program holds."""
    connection = not_for_children(socket.create_connection((host, port), _SECONDS_TO_GREET))
    if receive(connection) != "fsdp-launcher":
        raise ValueError("it is no launcher")
    return connection


def _is_a_launcher(host: str, port: int) -> bool:
    with suppress(OSError, ValueError), _greeted(host, port):
        return True
    return False


def _is_local(host: str) -> bool:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with suppress(OSError), socket.create_server((host, 0), family=family):
        return True
    return False
