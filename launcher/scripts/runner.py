"""Running a script as `python script.py` would, with our hooks."""

import runpy
import sys
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook

from launcher.config.profile import export
from launcher.config.resolve import Request, resolve
from launcher.diagnostics import error, warning
from launcher.parallel.verify import enforce
from launcher.scripts import session as sessions
from launcher.scripts.session import Session

# Installed only once the script imports these, so that variables it sets first still count.
_HOOKS = {
    "accelerate": ("accelerate_hooks", "install"),
    "transformers.training_args": ("trainer_hooks", "hook_arguments"),
    "transformers.hf_argparser": ("trainer_hooks", "hook_parser"),
    "transformers.trainer": ("trainer_hooks", "hook_trainer"),
    "trl.models.utils": ("accelerate_hooks", "hook_trl"),
}


@dataclass(frozen=True)
class Script:
    target: str
    arguments: tuple[str, ...]
    is_module: bool
    resumes: bool = False
    save_minutes: float = 0.0


def run_script(script: Script, request: Request, pointer: Path, *, is_first_rank: bool) -> int:
    resumes = script.resumes or resolve(request).max_restarts > 0
    session = Session(request, is_first_rank, resumes, script.save_minutes, pointer)
    sessions.current = session
    export({})
    for library, hook in _HOOKS.items():
        register_post_import_hook(partial(_install, session, *hook), library)
    sys.argv = [script.target, *script.arguments]
    sys.path[0] = str(Path.cwd() if script.is_module else Path(script.target).resolve().parent)
    with session.ending:
        _run(script)
        _require_a_verified_model(script, session)
    if (script.resumes or script.save_minutes) and not session.runs:
        message = "--resume and --save_minutes act only through Trainer or launcher.resumable"
        session.tell((warning("no-effect", message),))
    return 0


def _run(script: Script) -> None:
    try:
        if script.is_module:
            runpy.run_module(script.target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script.target, run_name="__main__")
    except SystemExit as exit_:
        if exit_.code not in (None, 0) or {"-h", "--help"} & set(script.arguments):
            raise


def _install(session: Session, module: str, function: str, library: Any) -> None:
    getattr(import_module(f"launcher.scripts.{module}"), function)(session, library)


def _require_a_verified_model(script: Script, session: Session) -> None:
    verdicts = [verdict for accelerator in session.accelerators for verdict in accelerator.verdicts]
    if not verdicts:
        missed = "preparing a model, so the settings"
        hint = "they apply in Trainer.train() and Accelerator.prepare()"
    elif all(verdict.pending for verdict in verdicts):
        missed = f"a training pass, so {', '.join(verdicts[0].pending)}"
        hint = "it acts while the model trains"
    else:
        return
    message = f"{script.target} ended without {missed} applied to nothing"
    found = error("nothing-prepared", message, hint=f"{hint}; --verify warn lets it pass")
    session.tell(enforce(session.placement().asked, found))
