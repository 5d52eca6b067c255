"""Running the jobs one at a time, in order."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from launcher import terminal
from launcher.config.profile import steers_accelerate
from launcher.diagnostics import LauncherError, error
from launcher.runs.failure import REPORT_VARIABLE, Failure, full_disk, take_report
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
        """The running job saves, and keeps its place at the head of the queue."""
        with self._store.changed:
            self._stopping = True
            self._store.changed.notify_all()
        self._thread.join()

    def _work(self) -> None:
        while not self._stopping:
            try:
                if job := self._next():
                    self._attend(job)
            except OSError as failure:  # a full disk must not end the queue for good
                terminal.err.print(f"cannot record a job's state, trying again: {failure}")
                time.sleep(5)

    def _next(self) -> Job | None:
        """A job that is marked as running was left by a server that died."""
        with self._store.changed:
            for status in ("running", "queued"):
                if job := next((each for each in self._store.all() if each.status == status), None):
                    self._store.update(job.job_id, status="running")
                    return job
            if not self._stopping:
                self._store.changed.wait()
            return None

    def _attend(self, job: Job) -> None:
        is_ours, record, report = (
            job.status == "queued",
            RunRecord(),
            self._store.failure_report(job),
        )
        try:
            if process := self._start(job) if is_ours else self._find_launcher(job):
                self._wait(job, process)
            record, told = self._store.run_folder(job).record(), take_report(report)
        except LauncherError as refusal:
            told = Failure(refusal.exit_status, refusal.diagnostics)
        except Exception as failure:  # whatever it is, the next job must get its turn
            if full_disk(failure):
                raise
            told = Failure(1, (error("bad-folder", f"cannot use the job's folder: {failure}"),))
        # Not the record's cause: when its launcher is killed, rank 0 may still note a lost peer.
        cause, code = (str(told), told.code) if told else (None, None)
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
                    cause, code = self._last_words(job), "launcher-ended"
            self._store.update(
                job.job_id, status=status, failure=cause, failure_code=code, cancelling=False
            )

    def _start(self, job: Job) -> psutil.Popen:
        # Admitted again, since files and links may have changed while the job waited.
        words = self._admission.admit(job.task, job.request).words
        take_report(self._store.failure_report(job))  # that of an earlier start
        # -P: a file in the root must not be taken for a module.
        command = [sys.executable, "-P", "-m", "launcher", job.task, self._marker(job), "--resume"]
        variables = {
            name: value
            for name, value in os.environ.items()
            if not (steers_accelerate(name) or name == TOKEN_VARIABLE or name.startswith("SLURM_"))
        }
        with self._store.log(job).open("ab") as log:
            return psutil.Popen(
                [*command, *words],
                cwd=self._admission.root,
                env=variables | {REPORT_VARIABLE: str(self._store.failure_report(job))},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _marker(self, job: Job) -> str:
        return f"--output_dir={self._store.run_folder(job).path}"

    def _find_launcher(self, job: Job) -> psutil.Process | None:
        """By its command line, which its forked ranks share. A recorded pid could be missing."""
        processes = psutil.process_iter(["cmdline", "ppid"])
        matches = {p.pid: p for p in processes if self._marker(job) in (p.info["cmdline"] or ())}
        return next((p for p in matches.values() if p.info["ppid"] not in matches), None)

    def _wait(self, job: Job, process: psutil.Process) -> None:
        asked = False
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if not asked and (self._stopping or self._store.get(job.job_id).cancelling):
                    process.terminate()
                    asked = True
                time.sleep(0.1)
        if isinstance(process, psutil.Popen):
            process.wait()

    def _last_words(self, job: Job) -> str:
        log = self._store.log(job)
        tail = log.read_bytes()[-300:].decode(errors="replace") if log.is_file() else ""
        return f"the launcher was ended: {tail.strip()}"
