"""Two machines on this one: a network, a host name and Debian's hosts file for each."""

import ctypes
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

_MOUNTS, _HOST_NAME, _NETWORK = 0x20000, 0x4000000, 0x40000000
NAMES, ADDRESSES = ("node-a", "node-b"), ("10.77.0.1", "10.77.0.2")


def _run(*words):
    subprocess.run(list(map(str, words)), check=True, capture_output=True)


@dataclass
class Machine:
    """Calling it moves this process there."""

    namespace: str
    number: int
    hosts: Path
    own_files: dict = field(default_factory=dict)  # a path, and what lies there on this machine
    then: object = None

    def __call__(self):
        libc = ctypes.CDLL(None, use_errno=True)
        with Path("/run/netns", self.namespace).open() as handle:
            failed = libc.setns(handle.fileno(), _NETWORK) or libc.unshare(_MOUNTS | _HOST_NAME)
        if failed:
            raise OSError(ctypes.get_errno(), "cannot enter the namespaces")
        socket.sethostname(NAMES[self.number])
        _run("mount", "--make-rprivate", "/")
        for path, own in {"/etc/hosts": self.hosts, **self.own_files}.items():
            _run("mount", "--bind", own, path)
        if self.then:
            self.then()

    def within(self, action):
        """Calls `action` in a thread on this machine's network, where its sockets then stay."""

        def enter_and_act():
            with Path("/run/netns", self.namespace).open() as handle:
                assert not ctypes.CDLL(None).setns(handle.fileno(), _NETWORK)
            return action()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_act).result()

    def ip(self, words):
        _run("ip", "-n", self.namespace, *words.split())


@contextmanager
def two_machines(folder):
    """Each also has a first interface that leads nowhere."""
    machines = [Machine(f"fsdp-{os.getpid()}-{n}", n, folder / f"hosts-{n}") for n in (0, 1)]
    try:
        for machine in machines:
            _run("ip", "netns", "add", machine.namespace)
            machine.ip("link add docker0 type veth peer name stub")
        machines[0].ip(f"link add wire type veth peer name wire netns {machines[1].namespace}")
        for own, machine in enumerate(machines):
            machine.ip("address add 172.17.0.1/16 dev docker0")
            machine.ip(f"address add {ADDRESSES[own]}/24 dev wire")
            for interface in ("lo", "docker0", "stub", "wire"):
                machine.ip(f"link set {interface} up")
            other = f"{ADDRESSES[1 - own]} {NAMES[1 - own]}"
            machine.hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {NAMES[own]}\n{other}\n")
        _run("unshare", "--uts", "--mount", "mount", "--bind", machines[0].hosts, "/etc/hosts")
        yield machines
    finally:
        for machine in machines:
            subprocess.run(["ip", "netns", "delete", machine.namespace], capture_output=True)
