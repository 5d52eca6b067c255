"""A job as a client sees it. What is wrong with its files is that job's alone."""

from typing import Any

from pydantic import ValidationError

from launcher.diagnostics import LauncherError
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import row_of, rows_in
from launcher.server.jobs import Job, JobStore
from launcher.server.models import JobView

_LINES_READ = 8


def view(store: JobStore, job: Job) -> JobView:
    folder = store.run_folder(job)
    known: dict[str, Any] = vars(job) | {
        "name": job.name,
        "output_dir": str(folder.path.relative_to(store.folder.parent)),
        "progress": {"step": 0, "last_step": None, "loss": None, "eval_loss": None},
        "observed": None,
    }
    try:
        return JobView(**known | _of_its_run(folder, known))
    except LauncherError as damage:
        fault = damage.diagnostics[0].message
    except (OSError, ValidationError, LookupError, TypeError) as damage:
        fault = f"cannot read run.json or metrics.jsonl: {damage}"
    known |= {"failure": job.failure or fault, "failure_code": job.failure_code or "bad-run"}
    return JobView(**known, fault=fault)


def _of_its_run(folder: RunFolder, known: dict[str, Any]) -> dict[str, Any]:
    record, lines = folder.record() or {}, folder.latest_lines()
    latest = next(rows_in(reversed(lines)), {})
    progress = known["progress"] | {"last_step": record.get("last_step")}
    evaluated = rows_in(line for line in reversed(lines) if b'"eval_loss"' in line)
    evaluation = next(evaluated, record.get("last_evaluation"))
    if evaluation and evaluation["step"] <= latest.get("step", 0):
        progress["eval_loss"] = evaluation["eval_loss"]
    is_broken = any(line.endswith(b"\n") and not row_of(line) for line in lines[-_LINES_READ:])
    return {
        "progress": progress | latest,
        "observed": record.get("observed"),
        "settings": record.get("settings", known["settings"]),
        "fault": "metrics.jsonl has a line that cannot be read" if is_broken else None,
    }
