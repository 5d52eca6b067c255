"""Runs a rank's work in its process, and turns a bad end into a failure with advice."""

import math
import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import psutil

from launcher import terminal
from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import BEYOND_SPLITTING, GRAD_ACCUM, MICRO_BATCH
from launcher.config.resolve import is_the_users
from launcher.config.settings import OFFLOAD, RECOMPUTED_SHARE, STRATEGY, WRAP_POLICY, Settings
from launcher.config.topology import Device
from launcher.diagnostics import Diagnostic, error
from launcher.process import STOP_SIGNALS, follow, usable_cores
from launcher.runs.failure import Failure, leave_report
from launcher.runs.folder import RunFolder

_SECONDS_FOR_RANK_0_TO_REPORT = 20


@dataclass(frozen=True)
class Work:
    """What every rank runs, and what the launcher must know to supervise it."""

    main: Callable[[], int]  # returns the exit status
    settings: Settings
    device: Device
    folder: Callable[[], RunFolder] | None = None  # a script's is known only once it runs
    inherits_imports: bool = False  # whether ranks may be forked
    advice: str | None = None  # for a lack of memory, if the settings alone cannot give it
    backs_off: bool = False

    def log_of(self, rank: int) -> Path | None:
        return self.folder().log(rank) if self.folder else None

    @property
    def out_of_memory_hint(self) -> str:
        return self.advice or leaner_flags(self.settings, self.device)


def run_own_rank(
    work: Work, variables: dict[str, Any], launcher: int, report: Path, warnings: list[Diagnostic]
) -> None:
    """Runs in a process that our launcher has started, after it has shown `warnings`."""
    terminal.unrecorded_warnings[:] = warnings
    os.setsid()  # Ctrl-C reaches the launcher alone, which passes it on once
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.environ.update({name: str(value) for name, value in variables.items()})
    multiprocessing.set_start_method(None, force=True)  # ours is not the script's
    follow(launcher, lambda: os.killpg(0, signal.SIGKILL))
    _share_cores(work)
    try:
        with terminal.tolerating_closed_output():  # a spawned rank does not inherit it
            status = work.main()
    except SystemExit:
        raise
    except BaseException as raised:
        failure = from_exception(raised, variables["RANK"], work)
        try:
            report.write_bytes(pickle.dumps(failure))
        except OSError:  # the disk is full
            report.unlink(missing_ok=True)
            print_failure(failure)
        _exit_now(failure.status)
    sys.exit(status)


def run_as_anothers_rank(work: Work) -> int:
    """Runs in a process that torchrun, accelerate or srun has started."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        follow(os.getppid(), lambda: os._exit(1))
    rank = int(os.environ["RANK"])
    try:
        return work.main()
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as raised:
        failure = from_exception(raised, rank, work)
        report_failure_once(failure)
        _exit_now(failure.status)


def from_exception(raised: BaseException, rank: int, work: Work) -> Failure:
    """Returns the failure of a rank that raised, and moves its traceback to the rank's log."""
    failure, log = Failure.of(raised, rank, work.settings.machine_of(rank)), work.log_of(rank)
    if not failure.stack:
        return failure
    if log and log.exists():
        try:
            with log.open("a", encoding="utf-8") as file:
                file.write(failure.stack)
            failure = replace(failure, stack="")
        except OSError:  # the disk is full, so the stack goes to the screen
            log = None
    hint = work.out_of_memory_hint if failure.code == "out-of-memory" else None
    found = error(failure.code, f"{failure}{see_the_log(log)}", hint=hint)
    return replace(failure, diagnostics=(found,))


def from_exit(code: int, rank: int, work: Work, *, is_starved: bool) -> Failure:
    """Returns the failure of a rank that left no report. `is_starved` is after an OOM kill."""
    settings, log = work.settings, work.log_of(rank)
    machine = settings.machine_of(rank)
    if code > 0:
        found = error("rank-failed", f"rank {rank} exited with status {code}{see_the_log(log)}")
        return Failure(code, (found,), rank, machine)
    name = signal.Signals(-code).name
    message = f"rank {rank} was killed by {name}{see_the_log(log)}"
    found = error("rank-crashed", message)
    if -code == signal.SIGKILL and is_starved:
        message = f"the system killed rank {rank} for a lack of memory{see_the_log(log)}"
        found = error("out-of-memory", message, hint=work.out_of_memory_hint)
    elif -code == signal.SIGKILL:
        hint = f"if the system ran out of memory, {work.out_of_memory_hint}"
        found = error("rank-killed", message, hint=hint)
    return Failure(1, (found,), rank, machine, time=0)  # before the errors that it gives the others


def see_the_log(log: Path | None) -> str:
    return f"\n  log: {log}" if log and log.exists() else ""


def print_failure(failure: Failure) -> None:
    if failure.stack:
        terminal.err.print(failure.stack, end="")
    terminal.report(failure.diagnostics)


def report_failure_once(failure: Failure) -> None:
    """Reports a refusal, which all ranks raise, from the first. Its launcher then ends the rest.

    A rank that is still there afterwards was alone with its error, and reports it after all.
    """
    if failure.rank is None and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_SECONDS_FOR_RANK_0_TO_REPORT)
    print_failure(failure)
    leave_report(failure)


def leaner_flags(
    settings: Settings, device: Device, recipe: Recipe | None = None, *, is_auto: bool = False
) -> str:
    """Returns a hint with flags that need less memory. Without a recipe, it is for a script."""
    flags = _leaner_settings(settings, device)
    if recipe is None:
        others = "a smaller batch with more accumulation, LoRA, or more ranks"
        return f"try {flags}, or {others}" if flags else f"try {others}"
    tries = [each for each in (flags, _smaller_micro_batch(recipe, settings.data_ranks)) if each]
    if not tries:
        return f"try {BEYOND_SPLITTING}"
    hint = f"try {', or '.join(tries)}"
    return hint if is_auto else f"{hint}; --profile auto finds what fits by itself"


def _leaner_settings(settings: Settings, device: Device) -> str | None:
    gathers_less = settings.mesh.replicas > 1 or not settings.fsdp_sharding_strategy.reshards
    if gathers_less and settings.data_ranks > 1:
        if not settings.use_fsdp and settings.given("use_fsdp"):
            return f"--use_fsdp true --{STRATEGY} FULL_SHARD"
        return f"--{STRATEGY} FULL_SHARD"
    if not settings.fsdp_activation_checkpointing:
        if settings.fsdp_auto_wrap_policy == "NO_WRAP":
            return f"--{WRAP_POLICY} TRANSFORMER_BASED_WRAP --gradient_checkpointing true"
        return "--gradient_checkpointing true"
    if settings.fsdp_activation_checkpointing_fraction < 1:
        return f"--{RECOMPUTED_SHARE} 1"
    return f"--{OFFLOAD} true" if device == "cuda" and not settings.fsdp_offload_params else None


def _smaller_micro_batch(recipe: Recipe, data_ranks: int) -> str | None:
    rows, accumulation = recipe.batch_size, recipe.gradient_accumulation_steps
    if rows == 1:
        return None
    if recipe.global_batch_size and not is_the_users(recipe, GRAD_ACCUM):
        return f"--{MICRO_BATCH} {rows // 2}"
    if recipe.global_batch_size and not is_the_users(recipe, MICRO_BATCH):
        own_rows = math.ceil(recipe.global_batch_size / data_ranks)
        return f"--{GRAD_ACCUM} {math.ceil(own_rows / (rows // 2))}"
    times = next(each for each in range(2, rows + 1) if rows % each == 0)
    return f"--{MICRO_BATCH} {rows // times} --{GRAD_ACCUM} {times * accumulation}"


def _share_cores(work: Work) -> None:
    import torch

    cores = min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())
    share = max(cores // work.settings.ranks_per_machine, 1)
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", str(share))))


def _exit_now(status: int) -> NoReturn:
    """Exits without cleanup, as threads and process groups would wait for ranks that are gone."""
    terminal.flush_streams()
    os._exit(status)
