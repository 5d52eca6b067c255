"""A job as a client sees it. What is wrong with its files is that job's alone."""

from typing import Any

from pydantic import ValidationError

from launcher.diagnostics import LauncherError
from launcher.runs.metrics import row_of, rows_in
from launcher.server.jobs import Job, JobStore
from launcher.server.models import JobView, Progress

_LINES_READ = 8


def view(store: JobStore, job: Job) -> JobView:
    folder = store.run_folder(job)
    known: dict[str, Any] = vars(job) | {
        "name": job.name,
        "output_dir": str(folder.path.relative_to(store.folder.parent)),
        "progress": {"step": 0, "last_step": None, "loss": None, "eval_loss": None},
        "observed": None,
        "warnings": [],
    }
    try:
        lines = folder.latest_lines()
        latest = known["progress"] | next(rows_in(reversed(lines)), {})
        known["progress"] = Progress(**latest).model_dump()  # it stays if run.json is damaged
        return JobView(**known | _of_its_run(folder.record(), lines, known))
    except LauncherError as damage:
        fault = damage.diagnostics[0].message
    except OSError as damage:
        fault = f"cannot read run.json or metrics.jsonl: {damage}"
    except (ValidationError, LookupError, TypeError):
        fault = "run.json or metrics.jsonl does not hold what a run writes there"
    known |= {"failure": job.failure or fault, "failure_code": job.failure_code or "bad-run"}
    return JobView(**known, fault=fault)


def _of_its_run(
    record: dict[str, Any] | None, lines: list[bytes], known: dict[str, Any]
) -> dict[str, Any]:
    if record is None and known["status"] == "succeeded":
        raise LauncherError.of("no-run", "its run folder is gone, or has no run.json")
    record = record or {}
    progress = known["progress"] | {"last_step": record.get("last_step")}
    evaluated = rows_in(line for line in reversed(lines) if b'"eval_loss"' in line)
    evaluation = next(evaluated, record.get("last_evaluation"))
    if evaluation and evaluation["step"] <= progress["step"]:
        progress["eval_loss"] = evaluation["eval_loss"]
    is_broken = any(line.endswith(b"\n") and not row_of(line) for line in lines[-_LINES_READ:])
    return {
        "progress": progress,
        "observed": record.get("observed"),
        "warnings": record.get("warnings", []),
        "settings": record.get("settings", known["settings"]),
        "fault": "metrics.jsonl has a line that cannot be read" if is_broken else None,
    }
