"""The commands run and doctor, which start ranks, and slurm and serve, which queue launches."""

import os
import secrets
import signal
import socket
import sys
from argparse import SUPPRESS
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from difflib import get_close_matches
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path

from launcher import terminal
from launcher.cli import train
from launcher.cli.parser import Arguments, KeepUndeclared, Parser
from launcher.config.layers import canonical
from launcher.config.options import local_path
from launcher.config.recipe import OPTIONS_BY_ANY_NAME, RECIPE, Task
from launcher.config.resolve import Request, resolve
from launcher.config.topology import count_gpus_without_torch
from launcher.diagnostics import LauncherError, did_you_mean, error, note, warning
from launcher.launch import sbatch
from launcher.launch.request import (
    adopt_slurm_task,
    find_accelerate_launch,
    gather_request,
    is_main_process,
)
from launcher.libraries import import_extra
from launcher.process import without_garbage_collection
from launcher.runs.files import as_json
from launcher.storage import lease

_COMMANDS = ("train", "pretrain", "run", "doctor")
_USUAL = {  # for the help; any other option of sbatch is taken too
    "nodes": "machines; by default the settings' num_machines",
    "gpus_per_node": "GPUs on each, such as 8 or h100:8",
    "cpus_per_task": "cores on each; by default to suit the GPUs",
    "mem": "memory on each, such as 200G; by default to suit the GPUs",
    "time": "the limit of one allocation, such as 4:00:00",
    "output": "the file for the job's output",
    **dict.fromkeys(["partition", "account", "qos", "job_name"], "as for sbatch"),
    "container_image": "an image with fsdp-launcher, for srun, as pyxis takes it",
    "container_mounts": "SOURCE:TARGET,...; this folder is mounted too",
    "warning_seconds": "seconds before the time limit at which to save and requeue [600]",
    "setup": "a file of shell lines to run first, such as `module load` and NCCL's variables",
}
_LETTERS = {
    "account": "A",
    "array": "a",
    "constraint": "C",
    "cpus_per_task": "c",
    "dependency": "d",
    "error": "e",
    "exclude": "x",
    "gpus": "G",
    "job_name": "J",
    "nodelist": "w",
    "nodes": "N",
    "ntasks": "n",
    "output": "o",
    "partition": "p",
    "qos": "q",
    "time": "t",
}


def run_command(words: list[str]) -> int:
    args = parse_run(words)
    adopt_slurm_task()
    outer, typed = find_accelerate_launch(), args.settings_layer()
    if outer:
        hint = "give it to your script; accelerate passes it to DeepSpeed alone"
        for _, _, flag in outer.training_flags:
            message = f"{flag} would have no effect"
            typed.diagnostics.append(error("unsupported", message, hint=hint))
    own = args.recipe_layer()
    typed.diagnostics += own.diagnostics
    request = gather_request(args.profile, [typed], outer)
    resolve(request)
    if _lacks_its_script(args):
        raise LauncherError.of("no-script", f"there is no script at {args.rest[0]}")

    from launcher.scripts.runner import Script, launch_script

    target, *arguments = args.rest
    resumes, save_minutes = bool(own.get("resume")), own.get("save_minutes") or 0.0
    # A batch script adds one --resume of its own.
    count = words[: -len(args.rest)].count("--resume")
    is_typed = resumes and not (sbatch.IMPLIED_RESUME in os.environ and count == 1)
    script = Script(
        target,
        tuple(arguments),
        is_module=args.module,
        resumes=resumes,
        save_minutes=save_minutes,
        resume_is_typed=is_typed,
        traces=bool(own.get("trace")),
    )
    with terminal.tolerating_closed_output():
        return launch_script(script, request)


def parse_run(words: list[str]) -> Arguments:
    parser = Parser("run", "[SETTINGS] (SCRIPT | -m MODULE) [ARGS...]")
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module")
    options = [RECIPE["resume"], replace(RECIPE["save_minutes"], default=None)]
    parser.add_options("for a script that uses Trainer or launcher.resumable", options)
    parser.add_options("for any script", [RECIPE["trace"]])
    parser.add_settings()
    parser.add_rest(starts_with=lambda word: word.endswith(".py"))
    args = parser.read(words)
    if not args.rest and not args.unknown:
        parser.error("no script is given")
    return args


def _lacks_its_script(args: Arguments) -> bool:
    return bool(args.rest) and not args.module and not os.path.exists(args.rest[0])


def _parse_doctor(words: list[str]) -> Arguments:
    parser = Parser("doctor", "[SETTINGS] [--json]")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    help = "where to write, and then delete, a few MB; several machines must share it"
    parser.add_argument("--output_dir", type=local_path, metavar="FOLDER", help=help)
    parser.add_settings()
    return parser.read(words)


def doctor_command(words: list[str]) -> int:
    try:
        args = _parse_doctor(words)
        adopt_slurm_task()
        request = gather_request(args.profile, [args.settings_layer()], find_accelerate_launch())
        resolve(request)  # torch is imported only after it, so that bad input is refused at once
        with without_garbage_collection():
            from launcher.doctor.runner import doctor
        report = doctor(request, args.output_dir, shows_findings=not args.json)
    except LauncherError as refusal:
        if "--json" in words and is_main_process():
            diagnostics = [each.to_json() for each in refusal.diagnostics]
            print(as_json({"checks": [], "diagnostics": diagnostics}))
        raise
    settings = report.placement.requested
    if args.json and is_main_process():
        result = {
            "checks": [{"name": name, **asdict(each)} for name, each in report.findings.items()],
            "diagnostics": [each.to_json() for each in settings.diagnostics],
            "device": report.placement.device,
            "settings": settings.values(),
        }
        print(as_json(result, indent=2))
    elif is_main_process():
        counts = Counter(each.status for each in report.findings.values())
        terminal.out.print(", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "skipped")))
    return report.status


def slurm_command(words: list[str]) -> int:
    options, (name, *rest) = _parse_slurm(words)
    setup, seconds = options.pop("setup", None), options.pop("warning-seconds", None) or "600"
    if not (seconds.isdecimal() and 0 < int(seconds) < 65536):
        raise LauncherError.of("usage", "--warning_seconds must be from 1 to 65535")
    if name != "doctor":
        # It goes before a script, but after DATA, whose first word would look like its value.
        data = [] if name == "run" else list(takewhile(lambda word: word[:1] != "-", rest))
        rest.insert(len(data), "--resume")
    allocation = sbatch.allocate(options, _request_of(name, rest, options), int(seconds))
    if allocation.gpus:
        rest = ["--device=cuda", *rest]
    script = sbatch.batch_script([name, *rest], allocation.directives, int(seconds), setup)
    terminal.report(allocation.remarks)
    sys.stdout.write(script)
    return 0


def _parse_slurm(words: list[str]) -> tuple[dict[str, str | None], list[str]]:
    """Returns the options before the command, spelled as sbatch spells them, and the command."""
    parser = Parser("slurm", f"[ANY SBATCH OPTIONS] ({' | '.join(_COMMANDS)}) ...")
    # A reservation may be named like a command, so it must be known to take a value.
    for name in dict.fromkeys([*_USUAL, *_LETTERS, "reservation"]):
        help = _USUAL.get(name, SUPPRESS)
        letter = [f"-{_LETTERS[name]}"] if name in _LETTERS else []
        parser.add_argument(f"--{name}", *letter, action=KeepUndeclared, metavar="X", help=help)
    parser.add_rest(starts_with=lambda word: word in _COMMANDS)
    if left_over := parser.read_leniently(words, args := Arguments()):
        message = f"{left_over[0]} is not a flag"
        raise LauncherError.of("unknown-flag", message, hint="use its long name")
    options: dict[str, str | None] = {}
    for flag, value in args.undeclared:
        name = _sbatch_name(flag)
        if options.get(name, value) != value:
            message = f"{flag} is given twice: {options[name]} and {value}"
            raise LauncherError.of("conflict", message, hint="give it once")
        if value != "" or name == "nodes":  # an empty one is from a variable that is not set
            options[name] = value
    if not args.rest or args.rest[0] not in _COMMANDS:
        parser.error(f"the command must be one of {', '.join(_COMMANDS)}")
    return options, args.rest


def _sbatch_name(flag: str) -> str:
    """Returns sbatch's spelling of it, and refuses one of the launcher's flags or a typo."""
    name = canonical(flag[2:])
    if name in (*OPTIONS_BY_ANY_NAME, "profile", "config_file", "recipe"):
        message = f"{flag} is the launcher's, and not sbatch's"
        raise LauncherError.of("misplaced-key", message, hint="put it after the command")
    is_real = name in _USUAL or name.replace("_", "-") in sbatch.RESERVED
    if not is_real and get_close_matches(name, _USUAL, cutoff=0.88):
        hint = did_you_mean(name, _USUAL)
        raise LauncherError.of("unknown-flag", f"{flag} is not a flag", hint=hint)
    return name.replace("_", "-")


def _request_of(command: str, words: list[str], options: sbatch.Directives) -> Request:
    """Reads the job's own command, to refuse bad input before the wait in the queue."""
    if command in ("run", "doctor"):
        inner = parse_run(words) if command == "run" else _parse_doctor(words)
        if _lacks_its_script(inner):
            message = f"there is no script at {inner.rest[0]} on this machine"
            terminal.report([warning("no-script", message, hint="the job will need it there")])
        own = [part for word in inner.rest for part in word.split("=", 1)]
        for flag, value in pairwise(own):
            if flag in ("--output_dir", "--output-dir"):
                sbatch.check_the_run_is_mounted(value, options)
        return gather_request(inner.profile, [inner.settings_layer()])
    task: Task = "train" if command == "train" else "pretrain"
    request, recipe = train.read_job(train.parse(words, task), task)
    if not recipe.resume:
        raise LauncherError.of("conflict", "a job that requeues itself must resume")
    if not (recipe.given("output_dir") or recipe.run_name):
        message = f"this job would resume whatever run is in {recipe.output_dir} when it starts"
        raise LauncherError.of("default-folder", message, hint="pass --output_dir or --run_name")
    sbatch.check_the_run_is_mounted(recipe.output_dir, options)
    return request


def serve_command(words: list[str]) -> int:
    parser = Parser("serve", "--root DIR [--port N] [--model MODEL]")
    help = "requests may name paths in here only, and jobs are kept in its jobs/"
    parser.add_argument("--root", type=local_path, required=True, metavar="DIR", help=help)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on [127.0.0.1]")
    help = "the port to listen on; 0 picks a free one [8000]"
    parser.add_argument("--port", type=int, default=8000, metavar="N", help=help)
    parser.add_argument("--model", help="the model for requests that name none")
    help = "the most jobs that may wait [64]"
    parser.add_argument("--max_queued", type=int, default=64, metavar="N", help=help)
    help = "the most ranks that one job may ask for [8]"
    parser.add_argument("--max_processes", type=int, default=8, metavar="N", help=help)
    args = parser.read(words)
    if not args.root.is_dir():
        parser.error(f"--root {args.root} is not a folder")

    uvicorn = import_extra("uvicorn", extra="server")
    import_extra("fastapi", extra="server")
    from launcher.server.admission import Admission
    from launcher.server.app import build_app
    from launcher.server.jobs import TOKEN_VARIABLE, JobStore

    root = args.root.resolve()
    if (model := args.model) and Path(model).exists():
        model = str(Path(model).resolve())
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    with _lock(root), _listen(args.host, args.port) as listener:
        admission = Admission(root, model, args.max_processes, count_gpus_without_torch())
        made = secrets.token_urlsafe(24)
        app = build_app(JobStore(root, args.max_queued), admission, token or made)
        terminal.out.print(f"serving {root} at http://{args.host}:{listener.getsockname()[1]}/docs")
        terminal.out.print(f"token: from {TOKEN_VARIABLE}" if token else f"token: {made}")
        # uvicorn raises the signal again once it has stopped, which would skip the lease's release.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
    return 0


@contextmanager
def _lock(root: Path) -> Iterator[None]:
    try:
        show = cache(lambda text: terminal.report([note("lease", f"waiting: {text}")]))
        with lease.holding(root, show, name=f"{lease.NAME}-server"):
            yield
    except lease.Taken as holder:
        raise LauncherError.of("root-in-use", f"another server is using {root}: {holder}") from None


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as failure:
        message = f"cannot listen on {host}:{port}: {failure}"
        raise LauncherError.of("port-busy", message, hint="choose another --port") from None
