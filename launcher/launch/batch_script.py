"""A SLURM batch script that survives its time limit."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.diagnostics import LauncherError
from launcher.launch.allocation import Directives
from launcher.redaction import redact_assignments, redact_words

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
_BODY = """
{enter}# srun does not inherit it from SLURM 22.05 on.
[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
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


def batch_script(
    command: Sequence[str], directives: Directives, warning_seconds: int, setup: Path | None
) -> str:
    """`command` is what follows `launcher`. SIGUSR1 reaches it before the time limit."""
    _refuse_secrets([*(f"--{name}={value or ''}" for name, value in directives.items()), *command])
    ours = {"ntasks-per-node": "1", "signal": f"B:USR1@{warning_seconds}", "requeue": None}
    lines = [_directive(*each) for each in {"open-mode": "append", **directives, **ours}.items()]
    launch = shlex.join([sys.executable, "-m", "launcher", *command])
    enter = _ENTER.format(folder=shlex.quote(str(Path.cwd())))
    start = enter + _set_up(setup) if setup else ""
    return "\n".join(["#!/bin/bash", *lines, start]) + _BODY.format(enter=enter, launch=launch)


def _refuse_secrets(words: Sequence[str]) -> None:
    """SLURM keeps a job's script, and `ps` shows its command to every user of a machine."""
    for index, hidden in enumerate(redact_words(words)):
        if hidden != words[index]:
            follows_its_flag = words[index - 1].startswith("-") and "=" not in words[index - 1]
            if follows_its_flag and not hidden.startswith("-"):
                hidden = f"{words[index - 1]} {hidden}"
            message = f"{hidden} would put a secret in the batch script"
            raise LauncherError.of("secret", message, hint=_USE_A_VARIABLE)


def _directive(name: str, value: str | None) -> str:
    """sbatch reads these lines itself, and has no sure way to escape a quote."""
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
    """Copied in, so that a later edit cannot change a job between two of its requeues."""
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
    """A secret that the shell fills in, as in `--token "$HF_TOKEN"`, is not in the text."""
    words = re.findall(r"""[^\s"']+""", line)
    hidden = list(redact_words(words))
    return redact_assignments(line if hidden == words else " ".join(hidden))
