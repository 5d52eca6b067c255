"""Running a user's script on the ranks as `python script.py` would, with our hooks installed."""

import runpy
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from wrapt import register_post_import_hook

from launcher import terminal
from launcher.checkpoint.manager import latest_valid
from launcher.config.layers import Layer
from launcher.config.profile import export
from launcher.config.resolve import Request, resolve
from launcher.diagnostics import Diagnostic, LauncherError, RunError, error, note, warning
from launcher.distributed.device import Placement, place_request, with_this_machines_gpus
from launcher.distributed.profiling import tracing
from launcher.distributed.utils import broadcast_object, destroy_distributed
from launcher.launch.agent import start_ranks
from launcher.launch.rank import Work, run_as_anothers_rank
from launcher.launch.rendezvous import rendezvous
from launcher.launch.request import is_main_process, ranks_are_running
from launcher.parallel.first_step import is_a_real_step
from launcher.parallel.verify import enforce
from launcher.process import Interruptions
from launcher.runs.files import write_atomically
from launcher.runs.folder import RunFolder
from launcher.scripts.folder import ScriptFolder, script_session
from launcher.scripts.state_folder import (
    PLACEHOLDER,
    find_home,
    has_placeholder,
    saved_in,
    with_checkpoint,
)
from launcher.session import RunSession

# Installed only once the script imports these, so that variables it sets first still count.
_HOOKS = {
    "accelerate": ("accelerate_hooks", "install"),
    "transformers.training_args": ("trainer_hooks", "hook_arguments"),
    "transformers.hf_argparser": ("trainer_hooks", "hook_parser"),
    "trl.scripts._hf_argparser": ("trainer_hooks", "hook_parser"),  # TRL has its own copy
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
    resume_is_typed: bool = False  # and not only implied by `launcher slurm`
    traces: bool = False


@dataclass
class ScriptContext:
    """What a rank knows of the script that it runs: its settings, accelerators and runs."""

    script: Script
    request: Request
    is_first_rank: bool
    resumes: bool = False
    save_minutes: float = 0.0
    pointer: Path | None = None  # a file in which the launcher looks for the run folder's path
    started: float = field(default_factory=time.time)
    # What the script has set through Trainer's arguments, an accelerator or our API, newest last.
    layers: dict[str, Layer] = field(default_factory=dict)
    plugin_objects: dict[str, Any] = field(default_factory=dict)
    accelerators: list[Any] = field(default_factory=list)
    _reported: set[Diagnostic] = field(default_factory=set)
    ending: ExitStack = field(default_factory=ExitStack)  # left when the script ends
    # One for all its training: a signal that comes too late for one stretch stops the next.
    interruptions: Interruptions = field(default_factory=Interruptions)
    _holding: ExitStack = field(default_factory=ExitStack)
    runs: dict[Path, tuple[RunSession, int]] = field(default_factory=dict)
    # These are of a loop that uses accelerate's `save_state`.
    checkpoint: Path | None = None  # what `{checkpoint}` stands for
    has_loaded_a_state: bool = False
    stops_after_a_save: bool = False
    state_sessions: dict[Path, RunSession] = field(default_factory=dict)

    def run_in(self, output_dir: Path) -> tuple[RunSession, int]:
        """Returns the session of that folder, and how often the script has trained in it before."""
        path = output_dir.resolve()
        if path in self.runs:
            session, stage = self.runs[path]
        else:
            session, stage = script_session(path, self.save_minutes, self.interruptions), -1
            self.ending.enter_context(session)
        self.runs[path] = session, stage + 1
        if self.pointer:
            write_atomically(self.pointer, str(session.folder.path))
        return self.runs[path]

    def hold_signals(self, is_unsaved: bool) -> None:
        """Makes stop signals wait for as long as the script has not saved what it has trained.

        Call it while the training still catches them, or one could kill the rank in between.
        """
        self._holding.close()
        if is_unsaved:
            self.ending.enter_context(self._holding).enter_context(self.interruptions.caught())

    def set_layer(self, source: str, layer: Layer) -> None:
        self.layers.pop(source, None)
        self.layers[source] = layer

    def placement(self, *more: Layer) -> Placement:
        return place_request(self.request.with_script(*self.layers.values(), *more))

    def report(self, diagnostics: tuple[Diagnostic, ...]) -> None:
        """Shows each diagnostic once, on the first rank."""
        if self.is_first_rank:
            terminal.report(found for found in diagnostics if found not in self._reported)
        self._reported.update(diagnostics)


# Set in the ranks of `launcher run`, and nowhere else.
current: ScriptContext | None = None


def run_script(script: Script, request: Request, pointer: Path, *, is_first_rank: bool) -> int:
    resumes = script.resumes or resolve(request).max_restarts > 0
    global current
    current = context = ScriptContext(
        script, request, is_first_rank, resumes, script.save_minutes, pointer
    )
    export({})
    for library, hook in _HOOKS.items():
        register_post_import_hook(partial(_install, context, *hook), library)
    if resumes and has_placeholder(script.arguments):
        context.checkpoint = _newest_state(context)
    sys.argv = [script.target, *with_checkpoint(script.arguments, context.checkpoint)]
    sys.path[0] = str(Path.cwd() if script.is_module else Path(script.target).resolve().parent)
    with context.ending:
        before_update = partial(_before_an_update, context)
        context.ending.enter_context(register_optimizer_step_pre_hook(before_update))
        if script.traces:
            step = context.ending.enter_context(tracing(partial(_folder_for_traces, context)))
            context.ending.enter_context(register_optimizer_step_post_hook(_once_a_step(step)))
        _run(script)
        if context.accelerators:
            context.accelerators[-1].finish()
        _require_a_verified_model(script, context)
    if unmet := _unmet_wish(context):  # it has made no update, so nothing is lost
        context.report((warning("no-effect", unmet.message),))
    return 0


def _folder_for_traces(context: ScriptContext) -> RunFolder:
    """Returns the script's latest run folder, or a new folder if it has none yet."""
    sessions = [*context.state_sessions.values(), *(each for each, _ in context.runs.values())]
    if sessions:
        return sessions[-1].folder
    return RunFolder(Path(broadcast_object(f"trace-{secrets.token_hex(3)}")))


def _once_a_step(action: Callable[[], None]) -> Callable[..., None]:
    """Returns a hook that acts after the first optimizer only, since a step may take several."""
    first = None

    def after_an_update(optimizer: Any, *_: Any) -> None:
        nonlocal first
        if is_a_real_step(optimizer):
            first = first or optimizer
            if optimizer is first:
                action()

    return after_an_update


def _newest_state(context: ScriptContext) -> Path | None:
    """Returns the newest sound folder of `save_state`.

    Each rank checks it alone, since the script may want to make the process group itself.
    """
    home = find_home(context.script.target, context.script.arguments)
    choice = latest_valid(saved_in(home) if home else [], lambda _: ())
    context.report(choice.remarks)
    if choice.checkpoint:
        context.report((note("resume", f"{PLACEHOLDER} is {choice.checkpoint.path}"),))
    return choice.checkpoint.path if choice.checkpoint else None


def _before_an_update(context: ScriptContext, *_: Any) -> None:
    """Refuses a typed flag that nothing has taken up by now, and prepares for SLURM's warning."""
    if context.runs:
        return
    if any(each.verdicts for each in context.accelerators) and (unmet := _unmet_wish(context)):
        raise LauncherError(unmet)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, partial(_at_a_warning, context))


def _unmet_wish(context: ScriptContext) -> Diagnostic | None:
    script = context.script
    if context.runs:
        return None
    if script.save_minutes:
        message = f"--save_minutes cannot make {script.target} save: it saves in its own code"
        hint = "leave the flag out, or train with Trainer or inside launcher.resumable"
    elif context.has_loaded_a_state:
        return None
    elif context.checkpoint:
        message = f"{script.target} was given {context.checkpoint}, and has not loaded it"
        hint = f"put {PLACEHOLDER} after the flag that it passes to accelerator.load_state"
    elif script.resume_is_typed and not has_placeholder(script.arguments):
        message = f"--resume cannot make {script.target} resume: it has loaded no checkpoint"
        hint = (
            f"give its own resume flag {PLACEHOLDER}, or train inside launcher.resumable; "
            "if the script finds its checkpoint by itself, leave out --resume"
        )
    else:
        return None
    return error("no-resume", message, hint=hint)


def _at_a_warning(context: ScriptContext, number: int, _: Any) -> None:
    """Fails a job that has shown no way to resume, so that it is not requeued."""
    if context.resumes and not (context.runs or context.stops_after_a_save):
        message = f"{context.script.target} was stopped, and would start from its beginning"
        hint = "save with Trainer, save_state or launcher.resumable, or give the job more time"
        raise RunError.of("no-resume", message, hint=hint)
    context.interruptions.signal = context.interruptions.signal or number  # it may yet save


def _run(script: Script) -> None:
    try:
        if script.is_module:
            runpy.run_module(script.target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script.target, run_name="__main__")
    except SystemExit as exit_:
        if exit_.code not in (None, 0) or {"-h", "--help"} & set(script.arguments):
            raise


def _install(context: ScriptContext, module: str, function: str, library: Any) -> None:
    import_module("accelerate")  # first, or its hook would run inside a half-imported one of ours
    getattr(import_module(f"launcher.scripts.{module}"), function)(context, library)


def _require_a_verified_model(script: Script, context: ScriptContext) -> None:
    verdicts = [verdict for accelerator in context.accelerators for verdict in accelerator.verdicts]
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
    context.report(enforce(context.placement().requested, found))


def launch_script(script: Script, request: Request) -> int:
    request = with_this_machines_gpus(request)
    placement = place_request(request)
    with tempfile.TemporaryDirectory() as scratch:
        pointer = Path(scratch, "run")  # only the script knows its output_dir
        main = partial(_run_rank, script, request, pointer)
        work = Work(main, placement.requested, placement.device, partial(_folder, pointer))
        if ranks_are_running():
            return run_as_anothers_rank(work)
        with rendezvous(placement.requested) as point:
            return start_ranks(work, point).status


def _folder(pointer: Path) -> RunFolder:
    return ScriptFolder(Path(pointer.read_text(encoding="utf-8")) if pointer.exists() else pointer)


def _run_rank(script: Script, request: Request, pointer: Path) -> int:
    status = run_script(script, request, pointer, is_first_rank=is_main_process())
    destroy_distributed()
    return status
