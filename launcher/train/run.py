"""One rank's part in a run, from an empty process to the saved model.

`run_on_this_rank` joins the process group and takes the run folder. `train_steps` feeds each batch
to the `Trainer`, and `TrainingLoop` evaluates, reports, saves and stops between the steps.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from launcher import terminal
from launcher.data.loader import DataLoader
from launcher.diagnostics import RunError, warning
from launcher.distributed.device import peak_memory
from launcher.distributed.utils import init_distributed, is_rank0, run_on_rank0
from launcher.model.build import build_model
from launcher.model.spec import ModelStats
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.verify import banner, check_ranks_agree
from launcher.runs.folder import RunFolder
from launcher.session import RunSession
from launcher.terminal import counted, redirect_output
from launcher.train.evaluation import Evaluation
from launcher.train.metrics import Reporter, flops_of, profiling, total_peak_flops
from launcher.train.optimizer import check_state_fits, learning_rate
from launcher.train.resume import RunStart, claim_folder, loader_state_at
from launcher.train.saving import Checkpointer, check_disk_holds, save_result
from launcher.train.setup import PreparedRun, check_compiler, check_nodes_match
from launcher.train.trainer import StepResult, Trainer

_LEAST_LOSS_SCALE = 2**-8  # 24 halvings below the first; there, most gradients round to zero


class StopAndSaveFlags(NamedTuple):
    """What one rank may notice alone, and all must act on after the same step."""

    stop_signal: int = 0
    is_time_to_save: bool = False
    save_has_failed: bool = False


def run_on_this_rank(run: PreparedRun) -> int:
    """Trains, and returns the exit status: 0, or 128 + N after a checkpoint on signal N."""
    settings = run.placement.settings
    init_distributed(settings, run.placement.device)
    check_ranks_agree(run.placement.requested, run.recipe)
    check_nodes_match(run)
    check_compiler(run.spec)
    with RunSession(run.folder, run.recipe.save_minutes) as session:
        start = claim_folder(session, run)
        with (
            redirect_output(session.log, keep_stderr=settings.debug),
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
        self.checkpointer = Checkpointer(run, self.trainer, self.loader, session)
        if checkpoint := start.resume_point.checkpoint:
            self.checkpointer.restore(checkpoint, start.origin, self.evaluation.loss)
            self.loader.load_state_dict(loader_state_at(run, checkpoint))
        self.last_step = run.last_step(self.loader.state_dict())
        self.reporter = Reporter(run, session, self.loader.step, self.last_step)
        start.begin(session, run)

    def run_to_the_end(self) -> int:
        """Trains and saves the model, and returns the exit status."""
        self._report_setup()
        if self.run.probes_memory and self.loader.step < self.last_step:
            self.trainer.probe_memory(self.loader, self.last_step)
        with self.reporter, self.checkpointer.manager:
            signal = self._train()
        self.session.watchdog.beat()
        if signal:
            self.session.record_stop()
            step = self.loader.step
            when = f"after step {step}, with a checkpoint" if step else "before step 1"
            self.reporter.say(f"stopped {when}; --resume continues")
            return 128 + signal
        run_on_rank0(partial(_check_steps_were_taken, self.run.folder))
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

        with profiling(run) as profiler_step:
            for metrics, flags in train_steps(run, self.trainer, self.loader, self._flags):
                signal = self._after_step(metrics, flags)
                watchdog.beat(metrics["step_seconds"])
                profiler_step()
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
        if signal or flags.is_time_to_save or checkpointer.is_due(step, self.last_step):
            checkpointer.save()
        return signal

    def _is_out_of_patience(self) -> bool:
        return self.checkpointer.best.has_run_out_of(self.run.recipe.early_stopping_patience)

    def _flags(self) -> StopAndSaveFlags:
        session, has_failed = self.session, self.checkpointer.manager.has_failed
        return StopAndSaveFlags(session.interruptions.signal, session.is_time_to_save, has_failed)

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
) -> Iterator[tuple[dict[str, Any], StopAndSaveFlags]]:
    """Takes the steps, and yields each one's metrics with what any rank has asked for by then."""
    recipe, dims = run.recipe, trainer.dims
    last_step = run.last_step(loader.state_dict())
    peak_flops = total_peak_flops(run.spec, dims.device)

    def poll() -> tuple[float, ...]:
        return peak_memory(dims.device), *own_flags()

    began = time.perf_counter()
    for batch in loader.steps_until(last_step):
        _seed_dropout(recipe.seed, loader.step, dims.dp_cp_rank)
        lr = learning_rate(recipe, loader.step, last_step)
        result = trainer.train_step(batch.micro_batches, batch.label_count, lr, poll)
        seconds = time.perf_counter() - began
        _check_finite(result, loader.step, trainer.scaler)
        memory, signal, is_time_to_save, save_has_failed = result.polled
        tokens = int(batch.row_lengths.sum())
        metrics = {
            "step": loader.step,
            "epoch": loader.data.epochs_done(loader.state_dict()),
            "loss": result.loss,
            "grad_norm": None if result.is_skipped else result.grad_norm,
            "skipped": result.is_skipped,
            "learning_rate": lr,
            "tokens": tokens,
            "step_seconds": seconds,
            "tokens_per_second": tokens / seconds,
            # The poll came before the update, which may have raised this rank's peak.
            "peak_memory_bytes": max(int(memory), peak_memory(dims.device)),
            **result.extras,
        }
        if peak_flops:
            metrics["mfu"] = flops_of(run.spec, run.stats, batch.row_lengths) / seconds / peak_flops
        yield metrics, StopAndSaveFlags(int(signal), bool(is_time_to_save), bool(save_has_failed))
        began = time.perf_counter()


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


def _check_finite(result: StepResult, step: int, scaler: torch.amp.GradScaler) -> None:
    """Raises for a skipped step, unless it is an overflow that a lower loss scale may cure."""
    if not result.is_skipped:
        return
    name = "grad_norm" if math.isfinite(result.loss) else "loss"
    message = f"the {name} is not finite at step {step}: {getattr(result, name)}"
    hint = "any checkpoints are untouched; try --resume with a lower --learning_rate"
    if scaler.is_enabled():
        hint += ", or with --mixed_precision bf16 or no"
        if name == "grad_norm":
            if scaler.get_scale() >= _LEAST_LOSS_SCALE:
                return
            message += f", even with fp16's loss scale down to {_LEAST_LOSS_SCALE:g}"
    raise RunError.of("not-finite", message, hint=hint)


def _check_steps_were_taken(folder: RunFolder) -> None:
    """Warns of the steps that fp16 has skipped, and raises if it has skipped them all."""
    norms = [row.get("grad_norm") for row in folder.metrics()]
    if not (skipped := norms.count(None)):
        return
    message = f"fp16 overflowed in {skipped:,} of {counted(len(norms), 'step')}"
    if skipped == len(norms):
        hint = "raise --max_steps with --resume, so that the loss scale can settle, or train anew"
        hint += " with --mixed_precision bf16 or no"
        raise RunError.of("not-finite", f"{message}, so no weight has changed", hint=hint)
    hint = "the loss scale needs a few to settle; bf16 needs none"
    terminal.report([warning("steps-skipped", f"{message}, which changed no weight", hint=hint)])
