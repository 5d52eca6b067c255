"""Commands and groups of ranks, forked from a server that has done the slow imports once."""

import faulthandler
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

from pytest import approx

from launcher.cli import main

ROOT = Path(__file__).parents[2]
PATIENCE = 240

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preloaded"])


def _start(target, *arguments):
    # Python 3.11 does not give its sys.path to the fork server.
    path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path)):
        process = _context.Process(target=target, args=arguments)
        process.start()
    return process


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def record(folder):
    return json.loads((Path(folder) / "run.json").read_text())


def metrics(folder, key=None):
    path = Path(folder) / "metrics.jsonl"
    rows = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return [row[key] for row in rows if key in row] if key else rows


@dataclass
class Result:
    status: int
    output: str

    def ok(self):
        assert self.status == 0, self.output
        return self


def _command(words, env, log, before):
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    if before:
        before()
    sys.exit(main(words))


class Command:
    """`launcher WORDS` in a process of its own. `before` runs there first, to plant a fault."""

    def __init__(self, *words, env=None, before=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = _start(_command, list(map(str, words)), env or {}, self._log.name, before)

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait(self, seconds=PATIENCE):
        self.process.join(seconds)
        self.process.kill()
        return Result(self.process.exitcode, self.output)


def launcher(*words, **options):
    return Command(*words, **options).wait()


def python(*words, env=None, cwd=None):
    """A fresh interpreter, as users start one."""
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        env=os.environ | (env or {}),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
    )
    return Result(done.returncode, done.stdout)


def accelerate_launch(*words, **options):
    port = ("--main_process_port", free_port())
    return python("-m", "accelerate.commands.accelerate_cli", "launch", *port, *words, **options)


def torchrun(ranks, *words, **options):
    address = ("--master_addr", "127.0.0.1", "--master_port", free_port())
    return python(
        "-m", "torch.distributed.run", "--nproc_per_node", ranks, *address, *words, **options
    )


def _serve_cases(variables, pipe):
    import torch

    faulthandler.enable()
    os.environ.update(variables)
    torch.set_num_threads(1)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    """One group of ranks that runs many cases. After a failure it starts anew."""

    def __init__(self, size, device):
        self.size, self.device = size, device
        self._members = []

    def run(self, function, *arguments):
        """The function's result on each rank."""
        self._members = self._members or self._start()
        pipes = [pipe for _, pipe in self._members]
        results = {}
        try:
            for pipe in pipes:
                pipe.send((function, arguments))
            while len(results) < self.size:
                ready = wait([pipe for pipe in pipes if pipe not in results], PATIENCE)
                assert ready, "a rank hangs"
                succeeded, results[ready[0]] = ready[0].recv()
                assert succeeded, results[ready[0]]
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in pipes]

    def repeated(self, values, rounding=1e-5):
        """To compare a repetition with. CUDA's attention backward adds in no fixed order."""
        return values if self.device == "cpu" else approx(values, abs=rounding)

    def _start(self):
        size = str(self.size)
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "OMP_NUM_THREADS": "1",
        }
        shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        members = []
        for rank in map(str, range(self.size)):
            ours, theirs = _context.Pipe()
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank}
            members.append((_start(_serve_cases, variables, theirs), ours))
        return members

    def close(self):
        for process, _ in self._members:
            process.kill()
            process.join()
        self._members = []
