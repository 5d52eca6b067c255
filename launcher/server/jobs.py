"""Jobs on disk, each with `job.json`, its output and a run folder, and how a client sees them."""

import threading
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher import terminal
from launcher.config.layers import canonical
from launcher.config.recipe import Task
from launcher.diagnostics import LauncherError
from launcher.runs.failure import NO_ROOM
from launcher.runs.files import read_versioned, sync, write_json
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import row_of, rows_in
from launcher.runs.record import RunRecord
from launcher.server.models import JobView, Progress, Status

FORMAT_VERSION = 1

_LINES_READ = 8


class NoSuchJob(LauncherError):
    pass


class WrongState(LauncherError):
    pass


class QueueFull(LauncherError):
    pass


@dataclass(frozen=True)
class Job:
    job_id: str
    task: Task
    request: dict[str, Any]
    settings: dict[str, Any]  # as resolved on arrival
    turn: int  # the queue's order
    status: Status = "queued"
    failure: str | None = None
    failure_code: str | None = None
    cancelling: bool = False

    @property
    def name(self) -> str:
        fields = {canonical(key): value for key, value in self.request.items()}
        return str(fields.get("run_name") or self.job_id)


class JobStore:
    """The jobs under a root. Each change is on disk before a waiting thread is told of it."""

    def __init__(self, root: Path, max_queued: int) -> None:
        self.folder, self._max_queued = root / "jobs", max_queued
        self.folder.mkdir(exist_ok=True)
        self.changed = threading.Condition()
        self._jobs: dict[str, Job] = {}
        for path in self.folder.glob("*/job.json"):
            try:
                fields = read_versioned(path, FORMAT_VERSION)
                del fields["format_version"]
                self._jobs[path.parent.name] = Job(**fields)
            except (ValueError, TypeError) as damage:
                message = f"cannot read {path}: {damage}"
                hint = "move that job's folder out of the root"
                raise LauncherError.of("bad-job", message, hint=hint) from None

    def run_folder(self, job: Job) -> RunFolder:
        return RunFolder(self.folder / job.job_id / "run")

    def log(self, job: Job) -> Path:
        return self.folder / job.job_id / "output.log"

    def failure_report(self, job: Job) -> Path:
        return self.folder / job.job_id / "failure.json"

    def all(self) -> list[Job]:
        with self.changed:
            self._forget_the_deleted(*self._jobs)
            return sorted(self._jobs.values(), key=lambda job: job.turn)

    def get(self, job_id: str) -> Job:
        with self.changed:
            self._forget_the_deleted(*{job_id} & self._jobs.keys())
            if job_id not in self._jobs:
                raise NoSuchJob.of("no-job", f"there is no job {job_id}")
            return self._jobs[job_id]

    def add(self, task: Task, request: dict[str, Any], settings: dict[str, Any]) -> Job:
        with self.changed:
            job = Job(uuid.uuid4().hex[:12], task, request, settings, self._next_turn())
            (self.folder / job.job_id).mkdir(parents=True)
            sync(self.folder)
            return self._write(job)

    def cancel(self, job_id: str) -> Job:
        with self.changed:
            job = self.get(job_id)
            if job.status == "running":
                return self.update(job_id, cancelling=True)
            if job.status not in ("queued", "cancelled"):
                raise WrongState.of("wrong-state", f"job {job_id} has already {job.status}")
            return self.update(job_id, status="cancelled")

    def resume(self, job_id: str) -> Job:
        with self.changed:
            if (status := self.get(job_id).status) not in ("cancelled", "failed"):
                message = f"job {job_id} is {status}; only a cancelled or failed one resumes"
                raise WrongState.of("wrong-state", message)
            return self.update(
                job_id, status="queued", failure=None, failure_code=None, turn=self._next_turn()
            )

    def update(self, job_id: str, **changes: Any) -> Job:
        with self.changed:
            job = replace(self._jobs[job_id], **changes)
            try:
                return self._write(job)
            except OSError as failure:
                if failure.errno in NO_ROOM:
                    raise
                # Its folder is gone or closed to us, which must not hold up the others.
                terminal.err.print(f"cannot record the state of job {job_id}: {failure}")
                return self._keep(job)

    def view(self, job: Job) -> JobView:
        """Returns the job as a client sees it. Damage to its run folder is given as `fault`."""
        folder = self.run_folder(job)
        known: dict[str, Any] = vars(job) | {
            "name": job.name,
            "output_dir": str(folder.path.relative_to(self.folder.parent)),
            "progress": {"step": 0, "last_step": None, "loss": None, "eval_loss": None},
            "observed": None,
            "warnings": [],
        }
        try:
            lines = folder.latest_lines()
            latest = known["progress"] | next(rows_in(reversed(lines)), {})
            known["progress"] = Progress(**latest).model_dump()  # it stays if run.json is damaged
            return JobView(**known | _run_fields(folder.record(), lines, known))
        except LauncherError as damage:
            fault = damage.diagnostics[0].message
        except OSError as damage:
            fault = f"cannot read run.json or metrics.jsonl: {damage}"
        except (ValidationError, LookupError, TypeError):
            fault = "run.json or metrics.jsonl does not hold what a run writes there"
        known |= {"failure": job.failure or fault, "failure_code": job.failure_code or "bad-run"}
        return JobView(**known, fault=fault)

    def _forget_the_deleted(self, *job_ids: str) -> None:
        """Drops the jobs whose folder is gone. A running one stays until its launcher ends."""
        for job_id in job_ids:
            if self._jobs[job_id].status != "running" and not (self.folder / job_id).exists():
                del self._jobs[job_id]

    def _next_turn(self) -> int:
        if sum(job.status == "queued" for job in self.all()) >= self._max_queued:
            message = f"the queue is full: {self._max_queued} jobs are waiting"
            raise QueueFull.of("queue-full", message, hint="try again later")
        return max((job.turn for job in self._jobs.values()), default=0) + 1

    def _write(self, job: Job) -> Job:
        folder = self.folder / job.job_id
        write_json(folder / "job.json", {"format_version": FORMAT_VERSION, **asdict(job)})
        sync(folder)
        return self._keep(job)

    def _keep(self, job: Job) -> Job:
        self._jobs[job.job_id] = job
        self.changed.notify_all()
        return job


def _run_fields(record: RunRecord, lines: list[bytes], known: dict[str, Any]) -> dict[str, Any]:
    if not record.exists and known["status"] == "succeeded":
        raise LauncherError.of("no-run", "its run folder is gone, or has no run.json")
    progress = known["progress"] | {"last_step": record.last_step}
    evaluated = rows_in(line for line in reversed(lines) if b'"eval_loss"' in line)
    evaluation = next(evaluated, record.last_evaluation)
    if evaluation and evaluation["step"] <= progress["step"]:
        progress["eval_loss"] = evaluation["eval_loss"]
    is_broken = any(line.endswith(b"\n") and not row_of(line) for line in lines[-_LINES_READ:])
    return {
        "progress": progress,
        "observed": record.observed,
        "warnings": record.warnings,
        "settings": record.settings or known["settings"],
        "fault": "metrics.jsonl has a line that cannot be read" if is_broken else None,
    }
