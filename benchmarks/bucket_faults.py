"""The faults of a run in a bucket, and races of two jobs for one run."""

import os
import shutil
import signal
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.fault_trial import Trial
from benchmarks.s3_server import DROPPED, TIMEOUT, Bucket
from launcher.storage.bucket import local_copy, local_root


@dataclass
class BucketTrial(Trial):
    """Every start is on a machine with an empty disk."""

    bucket: Bucket = field(kw_only=True)

    @property
    def saved_weights(self) -> Path:
        return Path(local_copy(str(self.run.model)), "model.safetensors")

    def command(self) -> list[object]:
        return [*super().command(), "--save_total_limit", 1]  # so that no save may be lost

    def start(self, output: Path | None = None, largest_file: int | None = None) -> None:
        shutil.rmtree(local_root())
        super().start(output, largest_file)


def kill_in_mid_upload(trial: BucketTrial) -> None:
    """Kills all its processes while the server handles a write or a deletion of a checkpoint."""
    countdown = [trial.rng.randrange(1, 30)]

    def kill(method: str, path: str) -> bool:
        if method not in ("PUT", "DELETE") or "/checkpoints/" not in path:
            return False
        countdown[0] -= 1
        for process in trial.family if countdown[0] == 0 else ():
            os.kill(process.pid, signal.SIGKILL)
        return countdown[0] == 0

    trial.start()
    trial.wait_for_its_ranks()
    with trial.bucket.failing(when=kill, statuses=(500, DROPPED)):
        trial.ends_with(-signal.SIGKILL)


def _errors(trial: BucketTrial, share: float, *statuses: int) -> None:
    """It must train on through them, and save when it is stopped."""
    trial.start()
    trial.wait_for_a_moment(in_training=True)
    before = trial.bucket.faults
    with trial.bucket.failing(share, statuses=statuses):
        while trial.bucket.faults == before:
            time.sleep(0.02)
        trial.family[0].terminate()
        trial.process.join(600)
    trial.stops_and_saves(signal.SIGTERM)


def errors_500(trial: BucketTrial) -> None:
    _errors(trial, 0.2, 500)


def errors_503(trial: BucketTrial) -> None:
    _errors(trial, 0.2, 503)


def timeouts(trial: BucketTrial) -> None:
    _errors(trial, 0.05, TIMEOUT, DROPPED, DROPPED)


FAULTS = [kill_in_mid_upload, kill_in_mid_upload, errors_500, errors_503, timeouts]


def race(trial: Trial) -> None:
    """Starts two jobs on one run at once. One must be refused, and the other train."""
    rivals = [replace(trial, log_name=f"rival-{number}.log", steps=10**6) for number in range(2)]
    for rival in rivals:
        rival.start()
    deadline = time.monotonic() + 90
    while all(each.process.is_alive() for each in rivals):
        rivals[0].require(time.monotonic() < deadline, "one of two jobs gives way")
        time.sleep(0.02)
    loser, winner = sorted(rivals, key=lambda each: each.process.is_alive())
    loser.ends_with(2)
    loser.require("folder-in-use" in loser.log.read_text(), "the loser is told why")
    winner.wait_for_a_moment(in_training=True)
    winner.family[0].terminate()
    winner.stops_and_saves(signal.SIGTERM)
