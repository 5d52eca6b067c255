"""The `launcher` command. A command's module is imported only when it is asked for."""

import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from launcher import terminal
from launcher.diagnostics import LauncherError, did_you_mean
from launcher.libraries import __version__, hide_from_transformers

COMMANDS = {
    "check": "validate profiles, and say where plain accelerate would differ",
    "explain": "show every setting, its origin, and what it overrode",
    "train": "fine-tune a causal language model",
    "pretrain": "train a causal language model from random weights",
    "run": "run your own script under the settings",
    "migrate": "rewrite a profile for FSDP2",
    "convert": "turn an axolotl or TRL config into a profile and a recipe",
    "schema": "print the JSON Schema of a profile",
    "export": "turn a checkpoint into a model folder",
    "generate": "answer a prompt with a model, an adapter or a run's result",
    "plan": "estimate a job's memory, disk and hours, and recommend a profile",
    "doctor": "test this machine and these settings with a tiny built-in model",
    "compare": "train a few steps under several profiles",
    "list": "show a folder's runs, and the options in which they differ",
    "plot": "draw loss, speed and memory of runs",
    "slurm": "print a batch script that requeues and resumes",
    "serve": "take training jobs over HTTP",
}
# The module here that holds each command, as the function `NAME_command`.
_MODULES = {
    **dict.fromkeys(["check", "explain", "migrate", "convert", "schema"], "profiles"),
    **dict.fromkeys(["train", "pretrain"], "train"),
    **dict.fromkeys(["run", "doctor", "slurm", "serve"], "run"),
    **dict.fromkeys(["list", "plot", "export", "generate"], "results"),
    **dict.fromkeys(["plan", "compare"], "plan"),
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if name in ("-h", "--help", "--version"):
            text = f"fsdp-launcher {__version__}" if name == "--version" else _overview()
            terminal.out.print(text)
            return 0
        if name not in COMMANDS:
            hint = did_you_mean(name, COMMANDS) or "`launcher --help` lists the commands"
            raise LauncherError.of("unknown-command", f"{name} is not a command", hint=hint)
        if name != "run":  # a script's libraries are its own
            hide_from_transformers("torchao")
        module = import_module(f"launcher.cli.{_MODULES[name]}")
        return getattr(module, f"{name}_command")(arguments)
    except LauncherError as refusal:
        _report(refusal)
        return refusal.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `launcher schema | head`
        terminal.discard_output(sys.stdout)
        return 128 + signal.SIGPIPE
    except OSError as failure:
        from launcher.runs.failure import full_disk

        if not (full := full_disk(failure)):
            raise
        _report(full)
        return full.exit_status


def _report(refusal: LauncherError) -> None:
    from launcher.launch.rank import report_failure_once
    from launcher.runs.failure import Failure

    report_failure_once(Failure(refusal.exit_status, refusal.diagnostics))


def _overview() -> str:
    lines = "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items())
    return (
        "usage: launcher COMMAND ...\n\n"
        "Train with accelerate and FSDP. Every setting is applied, or refused by name.\n\n"
        f"{lines}\n\n`launcher COMMAND --help` lists a command's flags."
    )
