"""The run folder, and the lease that keeps two runs out of it. `docs/formats.md` describes it."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from launcher import terminal
from launcher.diagnostics import LauncherError
from launcher.runs import files
from launcher.runs.checkpoints import storage_in
from launcher.runs.record import FORMAT_VERSION, RunRecord, upgrade
from launcher.runs.uploads import Uploader
from launcher.storage import lease
from launcher.storage.bucket import (
    copy_file,
    copy_tree,
    finish_upload,
    is_in_a_bucket,
    local_place,
    move_tree,
    remove_tree,
)

HIDDEN_RUN = Path(".launcher", "run")  # where a loop that calls `save_state` has its run folder
_LONGEST_TWO_LINES = 2**18  # a line has a loss for each source
_MOST_WARNINGS = 200
_TRACKERS = "trackers/fsdp-launcher"
_OUR_FOLDERS = ("checkpoints", "model", ".model.partial", _TRACKERS)
_OUR_FILES = ("metrics.jsonl", "trace.json", "run.json")
# What a run in a bucket writes on rank 0's machine first. The record tells of the rest, so is last.
_UPLOADED = (_TRACKERS, "samples.jsonl", "metrics.jsonl", "run.json")

_uploaders: dict[Path, Uploader] = {}  # of the runs in buckets that this process holds


@dataclass(unsafe_hash=True)
class RunFolder:
    """The paths of a run's files, and the reads and writes that keep them consistent."""

    path: Path

    def __post_init__(self) -> None:
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"
        self.storage = storage_in(self.checkpoints)

    @property
    def live(self) -> Path:
        """The folder of the files that change. For a bucket's holder it is on its own machine."""
        return _uploaders[self.path].local if self.path in _uploaders else self.path

    @property
    def samples_path(self) -> Path:
        return self.live / "samples.jsonl"

    @property
    def trackers(self) -> Path:
        return self.live / _TRACKERS

    @property
    def record_path(self) -> Path:
        return self.live / "run.json"

    @property
    def metrics_path(self) -> Path:
        return self.live / "metrics.jsonl"

    @property
    def has_samples(self) -> bool:
        """Whether samples.jsonl is the run's. Otherwise a file of that name is the user's."""
        return self.record().has_samples

    def model_at(self, step: int) -> Path:
        return self.path / "models" / f"step-{step}"

    def models(self) -> dict[int, Path]:
        """Returns the models that `save_model_steps` has left, by their steps."""
        marks = (
            self.path.glob("models/step-*/fsdp_launcher.json") if self.record_path.exists() else ()
        )
        steps = {mark.parent.name.removeprefix("step-"): mark.parent for mark in marks}
        return {int(step): path for step, path in steps.items() if step.isdecimal()}

    def log(self, rank: int) -> Path:
        """Returns the file that the rank writes to, which is on its machine if this is a bucket."""
        home = local_place(self.path) if is_in_a_bucket(self.path) else self.path
        return home / _log_name(rank)

    def record(self) -> RunRecord:
        return RunRecord.from_json(self.record_json() or {})

    def record_json(self) -> dict[str, Any] | None:
        """Returns the content of run.json, or None if no run has started here."""
        if not self.record_path.is_file():
            return None
        try:
            return upgrade(files.read_versioned(self.record_path, FORMAT_VERSION))
        except (OSError, ValueError) as damage:
            message = f"{self.record_path} is not the record of a run: {damage}"
            hint = "use another folder; or delete it, and repeat the whole command with --resume"
            raise LauncherError.of("bad-run", message, hint=hint) from None

    def update_record(self, **changes: Any) -> None:
        """Writes these keys, and adds the warnings that this process has shown since."""
        record = self.record_json() or {"format_version": FORMAT_VERSION}
        warnings = replace(RunRecord.from_json(record), **changes).warnings  # a wrong key raises
        for shown in terminal.take_warnings():
            if shown.to_json() not in warnings:  # a resume repeats those of the first start
                warnings.append(shown.to_json())
        record |= changes | {"warnings": warnings[:_MOST_WARNINGS]}
        files.write_json(self.record_path, record)

    def metrics(self) -> list[dict[str, Any]]:
        return files.read_lines(self.metrics_path)

    def latest_metrics(self) -> dict[str, Any]:
        """Returns the last complete line of metrics.jsonl, without reading the others."""
        return next(files.rows_in(reversed(self.latest_lines())), {})

    def latest_lines(self) -> list[bytes]:
        return files.last_lines(self.metrics_path, _LONGEST_TWO_LINES)

    def keep_history(self, step: int, of: "RunFolder") -> None:
        """Replaces this folder's metrics and samples by those of the run `of` up to `step`."""
        histories = {self.metrics_path: of.metrics_path}
        if self.has_samples:
            histories[self.samples_path] = of.samples_path
        for ours, theirs in histories.items():
            _write_lines(
                ours, (row for row in files.read_lines(theirs) if step and row["step"] <= step)
            )

    def replace_evaluation(self, step: int, evaluation: dict[str, Any]) -> None:
        """Puts these metrics into that step's line, in the place of any earlier evaluation."""

        def amended(row: dict[str, Any]) -> dict[str, Any]:
            return {key: row[key] for key in row if not key.startswith("eval_")} | evaluation

        rows = (amended(row) if row["step"] == step else row for row in self.metrics())
        _write_lines(self.metrics_path, rows)

    def drop_samples(self, step: int) -> None:
        kept = (row for row in files.read_lines(self.samples_path) if row["step"] != step)
        _write_lines(self.samples_path, kept)

    def set_aside_after(self, step: int) -> Path:
        """Moves what came after `step` into a run folder of its own, which it returns."""
        taken = {path.name for path in self.path.glob("branches/*")}
        number = next(name for name in map(str, count(1)) if name not in taken)
        aside = RunFolder(self.path / "branches" / number)
        lease.confirm(self.path)
        aside.checkpoints.mkdir(parents=True)
        for path in filter(Path.exists, (self.record_path, self.metrics_path, self.samples_path)):
            copy_file(path, aside.path / path.name)
        if self.trackers.is_dir():
            copy_tree(self.trackers, aside.trackers)
        if self.model.exists():
            move_tree(self.model, aside.model)
        for newer in (each for each in self.storage.list() if each.step > step):
            move_tree(newer.path, aside.checkpoints / newer.path.name)
        for later, path in self.models().items():
            if later > step:
                move_tree(path, aside.model_at(later))
        if not is_in_a_bucket(self.path):
            files.sync_tree(aside.path)
        return aside.path

    def owns(self, name: str) -> bool:
        """Whether this is a run's folder, and `name` an entry that runs write."""
        folders = [*(each.partition("/")[0] for each in _OUR_FOLDERS), "logs", "branches"]
        folders += ["models"] if name == "models" and self.models() else []
        try:
            is_ours = name in (*_OUR_FILES, *folders) or name.startswith(lease.NAME)
            is_the_samples = name == self.samples_path.name and self.has_samples
            return (is_ours or is_the_samples) and bool(self.record().recipe)
        except LauncherError:  # a run.json of the user's own
            return False

    def holds_results(self) -> bool:
        """Whether starting afresh would lose anything. A run that failed to start has nothing."""
        has_steps = self.metrics_path.exists() and self.metrics_path.stat().st_size > 0
        folders = (self.checkpoints, self.model)
        return has_steps or any(folder.is_dir() and any(folder.iterdir()) for folder in folders)

    def clear(self) -> None:
        """Removes what a run writes, and nothing else."""
        lease.confirm(self.path)
        homes = dict.fromkeys([self.path, self.live])
        for model in self.models().values():
            remove_tree(model)
        for path in (home / name for home in homes for name in _OUR_FOLDERS):
            if path.is_symlink():  # the link is the user's, and stays
                for checkpoint in storage_in(path).list():
                    checkpoint.remove()
            elif path.exists() and self.record_path.exists():
                remove_tree(path)
        if self.record().exists:
            for branch in list(self.path.glob("branches/*/run.json")):
                remove_tree(branch.parent)
        names = [self.samples_path.name] * self.has_samples + [*_OUR_FILES]
        for home in homes:
            for path in [*home.glob("logs/rank-*"), *(home / name for name in names)]:
                path.unlink(missing_ok=True)

    @contextmanager
    def locked(self, waiting: Callable[[str], object] = str) -> Iterator[lease.Lease]:
        """Holds the folder's lease. It calls `waiting` while that of a silent holder runs out."""
        with ExitStack() as stack:
            try:
                held = stack.enter_context(lease.holding(self.path, waiting))
            except lease.Taken as holder:
                message = f"another run is writing to {self.path}: {holder} holds its lease"
                hint = "stop it, or choose another --output_dir"
                raise LauncherError.of("folder-in-use", message, hint=hint) from None
            except OSError as failure:
                raise files.cannot_write_to(self.path, failure) from None
            if is_in_a_bucket(self.path):
                for upload in [*self.path.glob(".*.partial"), *self.path.glob("models/.*.partial")]:
                    finish_upload(upload.with_name(upload.name[1:].removesuffix(".partial")))
                stack.enter_context(self._uploading(held))
            yield held

    def is_locked(self) -> bool:
        """Whether a run holds the lease. This writes nothing, so it works on others' runs too."""
        return lease.is_held(self.path)

    def upload(self) -> None:
        """Returns once the record and the metrics are in the bucket, if the run lies in one."""
        if self.path in _uploaders:
            _uploaders[self.path].flush()

    def uploading_the_log(self, rank: int) -> AbstractContextManager[object]:
        if not is_in_a_bucket(self.path):
            return nullcontext()
        return Uploader(local_place(self.path), self.path, [_log_name(rank)])

    def upload_the_logs_end(self, rank: int) -> None:
        """Uploads what a failed rank could not, unless another job has written there since."""
        local, uploaded = self.log(rank), self.path / _log_name(rank)
        if local != uploaded and local.is_file():
            content, earlier = local.read_bytes(), uploaded.is_file() and uploaded.read_bytes()
            if content != earlier and content.startswith(earlier or b""):
                uploaded.write_bytes(content)

    @contextmanager
    def _uploading(self, held: lease.Lease) -> Iterator[None]:
        for left_by_a_kill in local_place(self.path).glob(".live-*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        (local := local_place(self.path) / f".live-{held.holder.token}").mkdir(parents=True)
        try:
            with Uploader(local, self.path, _UPLOADED) as _uploaders[self.path]:
                yield
        finally:
            _uploaders.pop(self.path, None)
            shutil.rmtree(local, ignore_errors=True)


def _log_name(rank: int) -> str:
    return f"logs/rank-{rank}.log"


def _write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    files.write_atomically(path, "".join(files.as_json(row) + "\n" for row in rows))
