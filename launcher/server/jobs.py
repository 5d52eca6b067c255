"""The queue: jobs on disk, and the worker that runs them one at a time, in order.

Each job has a `job.json`, its output and a run folder.
"""

import os
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import Any

import psutil
from pydantic import ValidationError

from launcher import terminal
from launcher.config.layers import canonical
from launcher.config.recipe import Task
from launcher.diagnostics import LauncherError, error
from launcher.launch.subprocess import start_launcher
from launcher.runs.failure import NO_ROOM, Failure, full_disk, take_report
from launcher.runs.files import read_versioned, row_of, rows_in, sync, write_json
from launcher.runs.folder import RunFolder
from launcher.runs.record import RunRecord
from launcher.server.admission import Admission
from launcher.server.models import JobView, Progress, Status

FORMAT_VERSION = 1
TOKEN_VARIABLE = "LAUNCHER_TOKEN"

_LINES_READ = 8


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
                raise LauncherError.of("no-job", f"there is no job {job_id}")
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
                raise LauncherError.of("wrong-state", f"job {job_id} has already {job.status}")
            return self.update(job_id, status="cancelled")

    def resume(self, job_id: str) -> Job:
        with self.changed:
            if (status := self.get(job_id).status) not in ("cancelled", "failed"):
                message = f"job {job_id} is {status}; only a cancelled or failed one resumes"
                raise LauncherError.of("wrong-state", message)
            turn = self._next_turn()
            return self.update(job_id, status="queued", failure=None, failure_code=None, turn=turn)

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
            raise LauncherError.of("queue-full", message, hint="try again later")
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


class Worker:
    def __init__(self, store: JobStore, admission: Admission) -> None:
        self._store, self._admission = store, admission
        self._stopping = False
        self._thread = threading.Thread(target=self._work, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stops the running job, which saves and keeps its place at the head of the queue."""
        with self._store.changed:
            self._stopping = True
            self._store.changed.notify_all()
        self._thread.join()

    def _work(self) -> None:
        while not self._stopping:
            try:
                if job := self._next():
                    self._run(job)
            except OSError as failure:  # a full disk must not end the queue for good
                terminal.err.print(f"cannot record a job's state, trying again: {failure}")
                time.sleep(5)

    def _next(self) -> Job | None:
        """Takes the next job, or waits. One marked as running was left by a server that died."""
        with self._store.changed:
            for status in ("running", "queued"):
                if job := next((each for each in self._store.all() if each.status == status), None):
                    self._store.update(job.job_id, status="running")
                    return job
            if not self._stopping:
                self._store.changed.wait()
            return None

    def _run(self, job: Job) -> None:
        """Starts the job, or finds it running, and records how it has ended."""
        is_ours, record = job.status == "queued", RunRecord()
        try:
            if is_ours:
                with self._start(job) as child:
                    self._wait(job, child.pid)
            elif pid := self._find_launcher(job):
                self._wait(job, pid)
            record = self._store.run_folder(job).record()
            failure = take_report(self._store.failure_report(job))
        except LauncherError as refusal:
            failure = Failure(refusal.exit_status, refusal.diagnostics)
        except Exception as raised:  # whatever it is, the next job must get its turn
            if full_disk(raised):
                raise
            failure = Failure(1, (error("bad-folder", f"cannot use the job's folder: {raised}"),))
        # Not the record's cause: when its launcher is killed, rank 0 may still note a lost peer.
        cause, code = (str(failure), failure.code) if failure else (None, None)
        with self._store.changed:
            if record.status == "succeeded":
                status, cause, code = "succeeded", None, None
            elif self._store.get(job.job_id).cancelling:
                status, cause, code = "cancelled", None, None
            elif not cause and (self._stopping or not is_ours):
                status = "queued"
            else:
                status = "failed"
                if not cause:
                    cause, code = self._end_of_log(job), "launcher-ended"
            self._store.update(
                job.job_id, status=status, failure=cause, failure_code=code, cancelling=False
            )

    def _start(self, job: Job) -> Popen[str]:
        # Admitted again, since files and links may have changed while the job waited.
        words = self._admission.admit(job.task, job.request).words
        take_report(report := self._store.failure_report(job))  # that of an earlier start
        hidden = [TOKEN_VARIABLE, *(name for name in os.environ if name.startswith("SLURM_"))]
        with self._store.log(job).open("ab") as log:
            return start_launcher(
                [job.task, self._marker(job), "--resume", *words],
                report,
                dict.fromkeys(hidden),
                cwd=self._admission.root,
                stdin=DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _marker(self, job: Job) -> str:
        return f"--output_dir={self._store.run_folder(job).path}"

    def _find_launcher(self, job: Job) -> int | None:
        """Finds it by its command line, which forked ranks share. A stored pid could be missing."""
        processes = psutil.process_iter(["cmdline", "ppid"])
        matches = {p.pid: p for p in processes if self._marker(job) in (p.info["cmdline"] or ())}
        return next((p.pid for p in matches.values() if p.info["ppid"] not in matches), None)

    def _wait(self, job: Job, pid: int) -> None:
        asked = False
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if not asked and (self._stopping or self._store.get(job.job_id).cancelling):
                    process.terminate()
                    asked = True
                time.sleep(0.1)

    def _end_of_log(self, job: Job) -> str:
        log = self._store.log(job)
        tail = log.read_bytes()[-300:].decode(errors="replace") if log.is_file() else ""
        return f"the launcher was ended: {tail.strip()}"
