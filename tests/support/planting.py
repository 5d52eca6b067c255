"""Faults to plant in a launcher before it forks its ranks."""

import os
import time

from launcher.doctor import runner
from launcher.train.trainer import Trainer


class Fault:
    """Planted in the launcher before it forks: at a rank's step number `step`, do `action`."""

    def __init__(self, action, step=3, rank=1):
        self.action, self.step, self.rank = action, step, rank

    def __call__(self):
        original, calls = Trainer.train_step, []

        def step(*arguments):
            calls.append(None)
            first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
            if (len(calls), int(os.environ["RANK"])) == (self.step, self.rank) and first_attempt:
                self.action()
            return original(*arguments)

        Trainer.train_step = step


class Send:
    def __init__(self, number, to_launcher=True):
        self.number, self.to_launcher = number, to_launcher

    def __call__(self):
        os.kill(os.getppid() if self.to_launcher else os.getpid(), self.number)
        time.sleep(0.3)


class Only:
    """The doctor runs these checks alone, after planting `fault`."""

    def __init__(self, *names, fault=None):
        self.names, self.fault = names, fault

    def __call__(self):
        for name in runner.CHECKS.keys() - set(self.names):
            del runner.CHECKS[name]
        if self.fault:
            self.fault()


PROOFS = {"sharding", "attention", "gradients", "tuned_path", "checkpoint", "export"}


def with_status(checks, status):
    return {name for name, check in checks.items() if check["status"] == status}
