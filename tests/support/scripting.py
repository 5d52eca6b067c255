"""Scripts under `launcher run`, with faults. Ranks are forked, to spare each one its imports."""

import json
import os
import random
import signal
from functools import partial

import accelerate
import tiny
import torch
from planting import Send
from processes import launcher, metrics, record, until
from pytest import approx
from transformers import Trainer, trainer

from launcher.launch import agent
from launcher.scripts import runner


class At:
    """On one rank, as Trainer's `method` is called with `done` steps behind it."""

    def __init__(self, done, action, method="training_step", rank=1):
        self.done, self.action, self.method, self.rank = done, action, method, rank

    def __call__(self):
        original, acted = getattr(Trainer, self.method), []

        def planted(trainer, *args, **kwargs):
            is_here = (trainer.state.global_step, int(os.environ["RANK"])) == (self.done, self.rank)
            if is_here and not acted and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                acted.append(True)
                self.action()
            return original(trainer, *args, **kwargs)

        setattr(Trainer, self.method, planted)


def stop_in(step, number=signal.SIGUSR1):
    return At(step - 1, partial(stop_now, number), rank=0)


def stop_now(number=signal.SIGUSR1):
    """Signals the launcher, and waits until that has passed it on."""
    os.kill(os.getppid(), number)
    until(lambda: runner.current.interruptions.signal)


def kill_while_saving(step):
    """The weights and the optimizer are on the disk by then."""
    return At(step, Send(signal.SIGKILL, to_launcher=False), "_save_rng_state", rank=0)


class Forked:
    def __init__(self, fault=None):
        self.fault = fault

    def __call__(self):
        torch.set_num_threads(1)
        agent._can_fork = lambda _: True
        trainer.Accelerator = lambda **given: accelerate.Accelerator(**given)  # imported too early
        if self.fault:
            self.fault()


def run(*words, ranks=2, fault=None):
    return launcher("run", "--device=cpu", "--num_processes", ranks, *words, before=Forked(fault))


def losses(folder, shards=2):
    observed = record(folder)["observed"]
    assert observed["parameter_share"] == approx(1 / shards, abs=0.03), "it is not sharded"
    return metrics(folder, "loss")


def write_dataset(folder, *columns, rows=40):
    """Of unequal rows. A column named `label` is true and false by turns."""
    rng = random.Random(0)

    def value(column, index):
        return bool(index % 2) if column == "label" else f" {tiny.sentence(rng, rng.randint(1, 6))}"

    folder.mkdir()
    for split, count in {"train": rows, "test": 8}.items():
        lines = (json.dumps({key: value(key, i) for key in columns}) for i in range(count))
        (folder / f"{split}.jsonl").write_text("\n".join(lines))
    return folder
