"""Runs the server's jobs one at a time, in order."""

import os
import threading
import time
from contextlib import suppress
from subprocess import DEVNULL, Popen

import psutil

from launcher import terminal
from launcher.diagnostics import LauncherError, error
from launcher.launch.subprocess import start_launcher
from launcher.runs.failure import Failure, full_disk, take_report
from launcher.runs.record import RunRecord
from launcher.server.admission import Admission
from launcher.server.jobs import Job, JobStore

TOKEN_VARIABLE = "LAUNCHER_TOKEN"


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
