"""Writes a SLURM batch script that survives its time limit, and checks what it asks for."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.config.layers import Layer
from launcher.config.resolve import Request, resolve
from launcher.config.settings import KEYS_BY_ANY_NAME, Settings
from launcher.diagnostics import Diagnostic, LauncherError, Source, error, has_errors, note, warning
from launcher.redaction import redact_assignments, redact_words
from launcher.storage.bucket import is_in_a_bucket
from launcher.terminal import counted

Directives = Mapping[str, str | None]  # sbatch's long options; None for one without a value

_CORES_A_GPU, _GIGABYTES_A_GPU = 4, 48  # most GPU nodes have that much; offload takes twice
_ONE_TASK = "the script starts one launcher on each machine, which starts the ranks"
RESERVED = {
    **{f"ntasks{per}": _ONE_TASK for per in ("", "-per-node", "-per-gpu", "-per-core")},
    "ntasks-per-socket": _ONE_TASK,
    **dict.fromkeys(["gpus-per-task", "gpus-per-socket", "tres-per-task"], "pass --gpus_per_node"),
    "signal": "pass --warning_seconds",
    "no-requeue": "the job requeues itself at its time limit",
    "chdir": "the job runs where this command is typed",
    "wrap": "the script is the job",
    "array": "its jobs would share one run folder",
}
_READ = ("nodes", "time", "time-min", "gpus", "gpus-per-node", "gres", "exclusive")
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)

_SETUP = """
# The text of {name}. A command that fails in it ends the job.
trap 'echo "the set-up failed at: $BASH_COMMAND" >&2; exit 1' ERR
trap 'echo "the set-up has ended the job" >&2; exit 1' EXIT
eval {text}
trap - ERR EXIT
set +eu
"""

_USE_A_VARIABLE = (
    "the job inherits the environment of sbatch: export HF_TOKEN there, or the service's own "
    "variable, such as WANDB_API_KEY"
)
_ENTER = "cd {folder} || exit 1\n"
IMPLIED_RESUME = "LAUNCHER_IMPLIES_RESUME"  # tells our --resume from one that the user has typed
_BODY = """
{enter}# Since SLURM 22.05, srun does not inherit --cpus-per-task.
[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
export LAUNCHER_IMPLIES_RESUME=1
trap 'warned=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
srun --export=ALL --kill-on-bad-exit=0 {launch} &
step=$!
# A signal interrupts `wait`, so wait again until the step has saved and ended.
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done
if [ -n "$warned" ] && [ "$status" -gt 128 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


@dataclass(frozen=True)
class Allocation:
    directives: Directives
    gpus: int  # on each machine
    remarks: list[Diagnostic]


def allocate(given: Directives, request: Request, warning_seconds: int) -> Allocation:
    """Completes the directives. Refuses now what would fail or idle after the queue."""
    for name in given:
        _check_name(name)
    nodes = _count("nodes", given["nodes"]) if "nodes" in given else resolve(request).num_machines
    gpus = _gpus_per_node(given, nodes)
    running = Layer.of(Source.ENVIRONMENT, KEYS_BY_ANY_NAME, [("num_machines", nodes, "--nodes")])
    settings = resolve(replace(request, running=running, gpus=gpus or None))
    found = [*_check_ranks(settings, gpus), *_check_time(given, warning_seconds)]
    if has_errors(found):
        raise LauncherError(*found)
    if extra := _cores_and_memory(given, settings, gpus):
        asked = " and ".join(f"--{name}={value}" for name, value in extra.items())
        found.append(note("resources", f"asking for {asked} on each machine"))
    return Allocation({"job-name": "launcher", "nodes": str(nodes), **given, **extra}, gpus, found)


def batch_script(
    command: Sequence[str], directives: Directives, warning_seconds: int, setup: str | None
) -> str:
    """Returns a script that runs `launcher COMMAND`, and sends it SIGUSR1 before the time limit."""
    _refuse_secrets([*(f"--{name}={value or ''}" for name, value in directives.items()), *command])
    ours = {"ntasks-per-node": "1", "signal": f"B:USR1@{warning_seconds}", "requeue": None}
    container = container_options(directives)
    for_sbatch = {name: value for name, value in directives.items() if name not in container}
    lines = [_directive(*each) for each in {"open-mode": "append", **for_sbatch, **ours}.items()]
    flags = [f"--{name}={value}" if value else f"--{name}" for name, value in container.items()]
    python = "python3" if container else sys.executable  # ours is not in the container
    launch = shlex.join([*flags, python, "-m", "launcher", *command])
    enter = _ENTER.format(folder=shlex.quote(str(Path.cwd())))
    start = enter + _set_up(Path(setup)) if setup else ""
    return "\n".join(["#!/bin/bash", *lines, start]) + _BODY.format(enter=enter, launch=launch)


def container_options(directives: Directives) -> dict[str, str | None]:
    """Returns the options for srun. On an #SBATCH line they would contain the batch script itself.

    The job's folder is mounted too, since what a container writes elsewhere goes with it.
    """
    options = {name: value for name, value in directives.items() if name.startswith("container")}
    if options and not options.keys() & {"container", "container-image", "container-name"}:
        message = f"--{min(options)} has no effect without --container_image"
        raise LauncherError.of("no-effect", message, hint="name the image")
    if not options or "container" in options:  # an OCI bundle has its mounts in its own config
        return options
    if not is_mounted(here := Path.cwd(), options):
        mounts = filter(None, [options.get("container-mounts"), f"{here}:{here}"])
        options["container-mounts"] = ",".join(mounts)
    return {"container-workdir": str(here)} | options


def is_mounted(path: Path, container: Directives) -> bool:
    mounts = (each.split(":")[:2] for each in (container.get("container-mounts") or "").split(","))
    return any(parts[-1] and path.is_relative_to(parts[-1]) for parts in mounts)


def check_the_run_is_mounted(output_dir: str, directives: Directives) -> None:
    container = container_options(directives)
    if "container-workdir" not in container or is_in_a_bucket(output_dir):
        return
    named = Path(os.path.normpath(Path(container["container-workdir"] or "", output_dir)))
    # A link's target must be mounted too.
    for path in (each for each in (named, named.resolve()) if not is_mounted(each, container)):
        message = f"{path} is not mounted in the container, so the run would be lost with it"
        hint = f"pass --container_mounts {path.parent}:{path.parent}"
        raise LauncherError.of("not-mounted", message, hint=hint)


def _check_name(name: str) -> None:
    if name in RESERVED:
        raise LauncherError.of("cannot-work", f"--{name} cannot be given", hint=RESERVED[name])
    meant = [each for each in (*RESERVED, *_READ) if each.startswith(name)]
    if meant and name not in _READ:  # sbatch would take the abbreviation, behind our back
        raise LauncherError.of(
            "unknown-flag", f"--{name} is abbreviated", hint=f"write --{meant[0]}"
        )


def _count(name: str, text: str | None) -> int:
    if not re.fullmatch(r"0*[1-9]\d{0,5}", text or "", re.ASCII):
        message = f"--{name} cannot be {text or 'empty'}: it takes one whole number, 1 or more"
        raise LauncherError.of("bad-value", message)
    return int(text or "")


def _gpus_per_node(given: Directives, nodes: int) -> int:
    """Counts the GPUs. Each of the three options may name kinds, as in `gpu:a100:2,nvme:1`."""
    counts = {}
    for name in given.keys() & {"gpus", "gpus-per-node", "gres"}:
        kinds = [each.split(":") for each in (given[name] or "").split(",")]
        if name == "gres":
            kinds = [kind for kind in kinds if kind[0] in ("gpu", "gres/gpu")]
            kinds = [kind if kind[-1].isdigit() else ["1"] for kind in kinds]
        if count := sum(_count(name, kind[-1]) for kind in kinds if kind[-1] != "0"):
            counts[name] = count
    if len(counts) > 1:
        message = f"--{' and --'.join(sorted(counts))} both ask for GPUs"
        raise LauncherError.of("conflict", message, hint="pass --gpus_per_node alone")
    if "gpus" in counts and nodes > 1:
        message = "--gpus lets SLURM give the machines unequal numbers of them"
        raise LauncherError.of("cannot-work", message, hint="pass --gpus_per_node")
    return sum(counts.values())


def _check_ranks(settings: Settings, gpus: int) -> Iterator[Diagnostic]:
    nodes, ranks = settings.num_machines, settings.ranks_per_machine
    for key in ("machine_rank", "main_process_ip"):
        if settings.origin(key).source is Source.COMMAND_LINE:
            yield error("cannot-work", f"{key} is for SLURM to choose", hint="leave it out")
    if not gpus and settings.device != "cpu":
        hint = "pass --gpus_per_node, or --device cpu if you mean it"
        yield warning("no-gpus", "the job asks for no GPUs, and may get none", hint=hint)
    if gpus and settings.device == "cpu":
        message = "the job asks for GPUs, and device: cpu would leave them idle"
        yield error("allocation-differs", message, settings.origin("device"))
    elif gpus and (ranks != gpus or max(settings.gpu_ids, default=0) >= gpus):
        key = "gpu_ids" if settings.gpu_ids else "num_processes"
        message = (
            f"the job asks for {counted(nodes, 'machine')} with {counted(gpus, 'GPU')}, "
            f"and {key} gives each {counted(ranks, 'rank')}"
        )
        fix = "--gpu_ids all" if settings.gpu_ids else f"--num_processes {nodes * gpus}"
        hint = f"pass {fix} after the command, or ask for what it uses"
        yield error("allocation-differs", message, settings.origin(key), hint=hint)


def _check_time(given: Directives, warning_seconds: int) -> Iterator[Diagnostic]:
    for name in sorted(given.keys() & {"time", "time-min"}):
        limit = _seconds(name, given[name] or "")
        asked = f"--{name} {given[name]}"
        message = f"{asked} is {limit:,} s, and the job stops {warning_seconds} s early"
        hint = "SLURM reads 5:00 as minutes; give more time, or lower --warning_seconds"
        if 0 < limit <= warning_seconds:
            yield error("no-time", f"{message}, so it would never train", hint=hint)
        elif 0 < limit <= warning_seconds + 60:
            yield warning("little-time", f"{message}, or a minute before that", hint=hint)


def _seconds(name: str, text: str) -> int:
    """Returns a time limit in seconds, or 0 for no limit."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return 0
    if not (match := _TIME.fullmatch(text)):
        message = f"--{name} cannot be {text or 'empty'}"
        hint = "write MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS"
        raise LauncherError.of("bad-value", message, hint=hint)
    days, *parts = match.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    return int(days or 0) * 86400 + sum(int(n or 0) * u for n, u in zip(parts, units, strict=True))


def _cores_and_memory(given: Directives, settings: Settings, gpus: int) -> dict[str, str]:
    """Returns directives to suit the GPUs, since SLURM's default is one core and its memory."""
    whole = "exclusive" in given and not given["exclusive"]
    share = 2 * gpus if settings.fsdp_offload_params else gpus
    extra = {}
    if gpus and not (whole or given.keys() & {"cpus-per-task", "cpus-per-gpu"}):
        extra["cpus-per-task"] = str(_CORES_A_GPU * share)
    if gpus and not given.keys() & {"mem", "mem-per-gpu", "mem-per-cpu"}:
        extra["mem"] = "0" if whole else f"{_GIGABYTES_A_GPU * share}G"  # 0 is all of it
    return extra


def _refuse_secrets(words: Sequence[str]) -> None:
    """Refuses a secret, since SLURM keeps the script and `ps` shows its command to everyone."""
    for index, hidden in enumerate(redact_words(words)):
        if hidden != words[index]:
            follows_its_flag = words[index - 1].startswith("-") and "=" not in words[index - 1]
            if follows_its_flag and not hidden.startswith("-"):
                hidden = f"{words[index - 1]} {hidden}"
            message = f"{hidden} would put a secret in the batch script"
            raise LauncherError.of("secret", message, hint=_USE_A_VARIABLE)


def _directive(name: str, value: str | None) -> str:
    """Returns an #SBATCH line. sbatch reads it itself, and has no sure way to escape a quote."""
    if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
        raise LauncherError.of("unknown-flag", f"{name!r} is no option of sbatch")
    if value is None:
        return f"#SBATCH --{name}"
    if not value or not value.isprintable() or set(value) & set("\"'\\"):
        message = f"--{name} cannot be {value!r}: it takes one line, without quotes or backslashes"
        raise LauncherError.of("bad-value", message)
    is_plain = re.fullmatch(r"[\w.,:%@/+=-]+", value, re.ASCII)
    return f"#SBATCH --{name}={value}" if is_plain else f'#SBATCH --{name}="{value}"'


def _set_up(path: Path) -> str:
    """Returns the file as lines of the script, so that no edit changes a job between requeues."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as failure:
        cause = getattr(failure, "strerror", "it is not UTF-8")
        raise LauncherError.of("bad-value", f"--setup: cannot read {path}: {cause}") from None
    if re.search(r"^#SBATCH", text, re.MULTILINE):
        message = f"--setup: sbatch would not read the #SBATCH lines of {path}"
        raise LauncherError.of("bad-value", message, hint="give those options before the command")
    for number, line in enumerate(text.splitlines(), 1):
        if (hidden := _without_secrets(line)) != line:
            message = f"--setup: {path}:{number} would put a secret in the batch script: {hidden}"
            hint = f"{_USE_A_VARIABLE}; or keep it in another file, which the set-up sources"
            raise LauncherError.of("secret", message, hint=hint)
    checked = subprocess.run(["bash", "-n"], input=text.encode(), capture_output=True, check=False)
    if checked.returncode:
        cause = checked.stderr.decode(errors="replace").strip()
        raise LauncherError.of("bad-value", f"--setup: {path} does not parse: {cause}")
    # The last `:` is for a file that ends in a test, such as `[ -f x ] && . x`.
    return _SETUP.format(name=ascii(str(path)), text=shlex.quote(f"\n{text.rstrip()}\n\n:"))


def _without_secrets(line: str) -> str:
    """Redacts a line. A secret that the shell fills in, as in `--token "$HF_TOKEN"`, stays."""
    words = re.findall(r"""[^\s"']+""", line)
    hidden = list(redact_words(words))
    return redact_assignments(line if hidden == words else " ".join(hidden))
