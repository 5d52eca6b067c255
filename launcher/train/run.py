"""One rank's part in a run, from an empty process to the saved model.

`run_on_this_rank` joins the process group and takes the run folder. `train_steps` feeds each batch
to the `Trainer`, and `TrainingLoop` evaluates, reports, saves and stops between the steps.
"""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from launcher import terminal
from launcher.config.recipe import StepRanges
from launcher.data.loader import DataLoader, StepBatch
from launcher.diagnostics import RunError
from launcher.distributed.device import peak_memory
from launcher.distributed.profiling import tracing
from launcher.distributed.utils import (
    all_gather_numbers,
    all_gather_object,
    init_distributed,
    is_rank0,
    run_on_rank0,
)
from launcher.model.build import build_model
from launcher.model.spec import ModelStats
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.verify import banner, check_ranks_agree
from launcher.session import RunSession
from launcher.terminal import redirect_output
from launcher.train.evaluation import Evaluation
from launcher.train.metrics import Reporter, flops_of, total_peak_flops
from launcher.train.optimizer import check_state_fits
from launcher.train.resume import RunStart, claim_folder, loader_state_at
from launcher.train.saving import Checkpointer, check_disk_holds, save_model, save_result
from launcher.train.schedule import is_due, learning_rate
from launcher.train.setup import PreparedRun, check_compiler, check_nodes_match
from launcher.train.spikes import SpikeGuard, check_steps_were_taken
from launcher.train.stages import schedule_start
from launcher.train.trainer import StepResult, Trainer


class StopAndSaveFlags(NamedTuple):
    """What one rank may notice alone, and all must act on after the same step."""

    stop_signal: int = 0
    is_time_to_save: bool = False
    save_has_failed: bool = False
    data_has_failed: bool = False  # the next step's rows cannot be read


def run_on_this_rank(run: PreparedRun, *, exits_afterwards: bool = False) -> int:
    """Trains, and returns the exit status: 0, or 128 + N after a checkpoint on signal N.

    If the process `exits_afterwards`, libraries go on writing to the rank's log. Threads that poll
    the ranks' store print C++ stack frames once rank 0 has gone, which may be after we return.
    """
    settings = run.placement.settings
    init_distributed(settings, run.placement.device)
    check_ranks_agree(run.placement.requested, run.recipe)
    check_nodes_match(run)
    check_compiler(run.spec)
    with RunSession(run.folder, run.recipe.save_minutes) as session:
        start = claim_folder(session, run)
        with (
            run.folder.uploading_the_log(torch.distributed.get_rank()),
            redirect_output(session.log, keep_stderr=settings.debug, until_exit=exits_afterwards),
            session.supervising(settings.hang_timeout),
        ):
            return TrainingLoop(run, session, start).run_to_the_end()


class TrainingLoop:
    """Takes the steps, and between them evaluates, reports, saves and stops."""

    def __init__(self, run: PreparedRun, session: RunSession, start: RunStart) -> None:
        """Loads the model and any checkpoint. Only then does a resumed run's folder change."""
        self.run, self.session = run, session
        self.trainer = _build_trainer(run)
        self.loader = self.trainer.data_loader(run.data)
        self.evaluation = Evaluation(run, self.trainer, self.loader, session)
        self.guard = SpikeGuard(run.task, run.recipe)
        self.checkpointer = Checkpointer(run, self.trainer, self.loader, self.guard, session)
        if checkpoint := start.resume_point.checkpoint:
            self.checkpointer.restore(checkpoint, start.origin, self.evaluation.loss)
            self.loader.load_state_dict(loader_state_at(run, checkpoint))
            self.checkpointer.schedule_start = schedule_start(
                run, checkpoint, self.loader.state_dict()
            )
        self.last_step = run.last_step(self.loader.state_dict())
        self.reporter = Reporter(run, session, self.loader.step, self.last_step)
        start.begin(session, run)

    def run_to_the_end(self) -> int:
        """Trains and saves the model, and returns the exit status."""
        self._report_setup()
        if self.run.probes_memory and self.loader.step < self.last_step:
            self.trainer.probe_memory(self.loader, self.last_step)
        with self.reporter:
            with self.checkpointer.manager:
                signal = self._train()
            self.reporter.end_the_bar()
            return self._finish(signal)

    def _finish(self, signal: int) -> int:
        self.session.watchdog.beat()
        if signal:
            self.reporter.is_stopped = True
            self.session.record_stop()
            step = self.loader.step
            when = f"after step {step}, with a checkpoint" if step else "before step 1"
            self.reporter.say(f"stopped {when}; --resume continues")
            return 128 + signal
        is_fp16 = self.trainer.scaler.is_enabled()
        run_on_rank0(partial(check_steps_were_taken, self.run.folder, is_fp16=is_fp16))
        self.checkpointer.restore_best()
        save_result(self.run, self.trainer, self.session.watchdog)
        return 0

    def _train(self) -> int:
        """Takes the steps that are left. Returns the stop signal that has ended them, or 0."""
        run, watchdog = self.run, self.session.watchdog
        if not self._is_out_of_patience():
            if self.loader.step >= self.last_step:
                self.reporter.say(f"no steps are left: the run is at step {self.loader.step}")
            self._evaluate_the_start()
        if self.evaluation.stop_signal:
            return self.evaluation.stop_signal
        if self._is_out_of_patience():
            self.reporter.stopped_early(self.loader.step)
            return 0
        watchdog.beat()

        start = self.checkpointer.schedule_start
        steps = train_steps(run, self.trainer, self.loader, self._flags, self.guard, start)
        traced = tracing(lambda: run.folder) if run.recipe.trace else nullcontext(lambda: None)
        with traced as profiler_step, closing(steps):
            for metrics, flags in steps:
                profiler_step()  # first, so that the last evaluation and save are not traced
                if run.recipe.max_tokens:
                    self.last_step = self.reporter.ends_at(run.last_step(self.loader.state_dict()))
                signal = self._after_step(metrics, flags)
                watchdog.beat(metrics["step_seconds"])
                if signal or self.loader.step == self.last_step:
                    return signal
        return 0

    def _after_step(self, metrics: dict[str, Any], flags: StopAndSaveFlags) -> int:
        """Evaluates, reports and saves, as each is due. Returns the signal to stop for, or 0."""
        step, signal, checkpointer = self.loader.step, flags.stop_signal, self.checkpointer
        if self.evaluation.is_due(step, self.last_step):
            if not signal:  # a stop must not wait, and the resumed run makes up for it
                metrics = metrics | self.evaluation.after(step)
                signal = self.evaluation.stop_signal
        elif step == self.last_step:
            signal = 0  # only the result is left to write
        self.reporter.step(metrics)

        if "eval_loss" in metrics:
            checkpointer.best = checkpointer.best.after(step, metrics["eval_loss"])
        if step < self.last_step and self._is_out_of_patience():
            self.last_step = step
            self.reporter.stopped_early(step)

        if flags.save_has_failed:
            checkpointer.manager.wait()  # which raises the cause on every rank
        if is_due(step, self.last_step, every=self.run.recipe.save_model_steps):
            checkpointer.manager.wait()  # its thread uses the same process group
            save_model(
                self.run, self.trainer, self.session.watchdog, self.run.folder.model_at(step)
            )
        must_stop = signal or flags.data_has_failed
        if must_stop or flags.is_time_to_save or checkpointer.is_due(step, self.last_step):
            checkpointer.save(metrics["learning_rate"])
        if flags.data_has_failed and not signal and step < self.last_step:
            raise self._data_failure()
        return signal

    def _data_failure(self) -> RunError:
        first, *others = next(filter(None, all_gather_object(self.loader.failure))).diagnostics
        step = self.loader.step
        hint = f"step {step} has a checkpoint, so --resume goes on from there once that is fixed"
        if first.code == "other-tokenizer":
            hint += f", or with --skip_steps {step + 1}"
        return RunError(replace(first, hint="; ".join(filter(None, [first.hint, hint]))), *others)

    def _is_out_of_patience(self) -> bool:
        return self.checkpointer.best.has_run_out_of(self.run.recipe.early_stopping_patience)

    def _flags(self) -> StopAndSaveFlags:
        session, has_failed = self.session, self.checkpointer.manager.has_failed
        signal, lacks_data = session.interruptions.signal, bool(self.loader.failure)
        return StopAndSaveFlags(signal, session.is_time_to_save, has_failed, lacks_data)

    def _evaluate_the_start(self) -> None:
        """Evaluates before step 1, or a resumed step that has none on the current eval sets."""
        step, best = self.loader.step, self.checkpointer.best
        if not self.evaluation.is_due(step, self.last_step) or best.evaluated == step:
            return
        if is_rank0() and self.run.recipe.eval_samples:
            self.run.folder.drop_samples(step)  # they are about to be written again
        if metrics := self.evaluation.after(step):
            self.reporter.evaluated_the_start(metrics)
            if step:
                self.checkpointer.best = best.after(step, metrics["eval_loss"])

    def _report_setup(self) -> None:
        """Logs and records what was verified of the live model, and warns of a small disk."""
        verdict = self.trainer.accelerator.verdicts[-1]
        print(banner(self.run.placement, verdict).plain, flush=True)
        self.session.record(
            observed=verdict.observed.to_json(),
            differences=[difference.to_json() for difference in verdict.differences],
            verification_seconds=verdict.seconds,
            tuned=self.trainer.build.fast_path,
        )
        if is_rank0():
            terminal.report(check_disk_holds(self.run, range(self.loader.step, self.last_step)))


def train_steps(
    run: PreparedRun,
    trainer: Trainer,
    loader: DataLoader,
    own_flags: Callable[[], StopAndSaveFlags] = StopAndSaveFlags,
    guard: SpikeGuard | None = None,
    schedule_start: int = 0,
) -> Generator[tuple[dict[str, Any], StopAndSaveFlags], None, None]:
    """Takes the steps, and yields each one's metrics with what any rank has asked for by then."""
    recipe, dims, guard = run.recipe, trainer.dims, guard or SpikeGuard(run.task, run.recipe)
    last_step = run.last_step(loader.state_dict())
    peak_flops = total_peak_flops(run.spec, dims.device)

    def poll() -> tuple[float, ...]:
        return peak_memory(dims.device), arrived - began, *own_flags()

    began = time.perf_counter()
    # Under max_tokens, the last step moves with the tokens that the steps turn out to have.
    limit = sys.maxsize if recipe.max_tokens and last_step > loader.step else last_step
    for batch in loader.steps_until(limit, StepRanges.of(recipe.skip_steps)):
        arrived, state = time.perf_counter(), loader.state_dict()
        lr = learning_rate(recipe, loader.step, last_step, schedule_start)
        metrics: dict[str, Any] = {"step": loader.step, "epoch": loader.data.epochs_done(state)}
        if batch.label_count:
            _seed_dropout(recipe.seed, loader.step, dims.dp_cp_rank)
            limits = guard.limits()
            result = trainer.train_step(batch.micro_batches, batch.label_count, lr, poll, limits)
            cause, polled = guard.note(result, loader.step, trainer.scaler), result.polled
            metrics |= _losses(result, batch, loader.data.source_names)
        else:
            cause = "its tokens are all masked" if batch.micro_batches else "--skip_steps"
            polled = list(map(max, all_gather_numbers(*poll())))
            metrics |= {"loss": None, "grad_norm": None}
        seconds, tokens = time.perf_counter() - began, int(batch.row_lengths.sum())
        memory, waited, signal, *requests = polled
        metrics |= {
            "skipped": bool(cause),
            **({"skipped_for": cause} if cause else {}),
            "learning_rate": lr,
            "tokens": tokens,
            "tokens_seen": state["tokens"],
            "step_seconds": seconds,
            "data_seconds": waited,
            "tokens_per_second": tokens / seconds,
            # The poll came before the update, which may have raised this rank's peak.
            "peak_memory_bytes": max(int(memory), peak_memory(dims.device)),
        }
        if peak_flops:
            metrics["mfu"] = flops_of(run.spec, run.stats, batch.row_lengths) / seconds / peak_flops
        yield metrics, StopAndSaveFlags(int(signal), *map(bool, requests))
        if recipe.max_tokens and (last_step := run.last_step(state)) == loader.step:
            return
        began = time.perf_counter()


def _losses(result: StepResult, batch: StepBatch, source_names: list[str]) -> dict[str, Any]:
    metrics = {"loss": result.loss, "grad_norm": result.grad_norm if result.is_finite else None}
    if batch.labels_by_source is not None:
        sources = zip(source_names, result.losses_by_source, batch.labels_by_source, strict=True)
        metrics |= {f"loss_{name}": float(total / count) for name, total, count in sources if count}
    return metrics | result.extras


def _build_trainer(run: PreparedRun) -> Trainer:
    accelerator = ShardingAccelerator(run.placement)
    build = build_model(run.spec, run.weights)
    if accelerator.device.type == "cuda" and is_rank0():
        memory = torch.cuda.get_device_properties(accelerator.device).total_memory
        stats = ModelStats.of(build, accelerator.dims.tp_size)
        terminal.report(check_state_fits(run.spec, stats, memory))
    return Trainer(build, accelerator)


def _seed_dropout(*numbers: int) -> None:
    """Seeds torch anew at each step, so that a resumed run draws the same."""
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))
