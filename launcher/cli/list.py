import json
from pathlib import Path
from typing import Any

from launcher import terminal
from launcher.cli.parser import Parser
from launcher.diagnostics import LauncherError, spelled
from launcher.runs.listing import Run, differences, find_runs

_LONGEST_VALUE = 40


def main(words: list[str]) -> int:
    parser = Parser("list", "[DIR] [--json]")
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR", help="of runs [runs]")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.read(words)
    if args.folder and not args.folder.is_dir():
        raise LauncherError.of("no-path", f"there is no folder at {args.folder}")
    folder = args.folder or Path("runs")
    rows = {run: _row(run) for run in find_runs(folder)}
    for run, differing in differences([run for run in rows if not rows[run]["fault"]]).items():
        rows[run]["options"] = differing
    if args.json:
        print(json.dumps({"runs": list(rows.values())}, indent=2))
    elif rows:
        headers = ("run", "folder", "status", "step", "best eval loss", "warnings", "differs in")
        terminal.print_table(headers, map(_cells, rows.values()))
    else:
        terminal.out.print(f"there are no runs in {folder}")
    return 0


def _row(run: Run) -> dict[str, Any]:
    row: dict[str, Any] = {"name": run.folder.name, "folder": str(run.folder), "status": "damaged"}
    row |= dict.fromkeys(["step", "last_step", "best_eval_loss", "failure_code", "fault"])
    row["warnings"] = []
    try:
        row |= {"name": run.name, "status": run.status, "step": run.step}
        row |= {key: run.record.get(key) for key in ("last_step", "failure_code")}
        row |= {"best_eval_loss": run.best_eval_loss, "warnings": run.warnings}
    except (LauncherError, OSError) as fault:
        row["fault"] = str(fault)
        if isinstance(fault, LauncherError) and fault.diagnostics[0].code == "newer-format":
            row["status"] = "unknown"
    return row | {"options": {}}


def _cells(row: dict[str, Any]) -> list[str]:
    steps = [str(row[key]) for key in ("step", "last_step") if row[key] is not None]
    options = " ".join(f"{key}={_short(spelled(value))}" for key, value in row["options"].items())
    return [
        row["name"],
        row["folder"],
        row["status"] + (f" ({row['failure_code']})" if row["failure_code"] else ""),
        "/".join(steps),
        "" if row["best_eval_loss"] is None else f"{row['best_eval_loss']:.4f}",
        ",".join(dict.fromkeys(each["code"] for each in row["warnings"])),
        row["fault"] or options,
    ]


def _short(text: str) -> str:
    """Paths differ at their end."""
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"
