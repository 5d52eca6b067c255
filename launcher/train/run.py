"""One rank's part in a run, from an empty process to the saved model."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from launcher import terminal
from launcher.checkpoint.claiming import claim_folder
from launcher.checkpoint.parts import gathered, load_training_state, trained_weights
from launcher.checkpoint.store import Saver
from launcher.data.steps import Position
from launcher.diagnostics import RunError, spelled
from launcher.fsdp.accelerator import ShardingAccelerator
from launcher.fsdp.banner import banner
from launcher.fsdp.ranks import check_ranks_agree, is_first_rank, join_ranks
from launcher.model.build import load_learner
from launcher.model.export import save_result
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.folder import RunFolder
from launcher.train.interruptions import Interruptions
from launcher.train.learner import Learner
from launcher.train.loop import across_ranks, last_step, train_steps
from launcher.train.preparation import Job, check_state_fits
from launcher.train.reporting import Reporter, evaluation_metrics, output_to_log


def run_job(job: Job) -> int:
    """Returns the exit status: 0, or 128 + N after a checkpoint on signal N."""
    settings, folder = job.placement.settings, RunFolder(Path(job.recipe.output_dir))
    join_ranks(settings, job.placement.device)
    check_ranks_agree(job.placement.asked, job.recipe)
    with (
        claim_folder(job, folder) as checkpoint,
        output_to_log(folder.log(dist.get_rank()), keep_stderr=settings.debug),
        Interruptions(settings.hang_timeout).watching() as interruptions,
    ):
        learner = _load(job, folder)
        start = _restore(learner, checkpoint) if checkpoint else Position()
        with Reporter(learner.accelerator, folder, start.step, last_step(job, start)) as reporter:
            signal = _Run(job, folder, learner, reporter, interruptions).train(start)
        if signal:
            return 128 + signal
        _finish(job, folder, learner)
    return 0


def _load(job: Job, folder: RunFolder) -> Learner:
    trackers = [name.lower() for name in job.recipe.report_to]
    accelerator = ShardingAccelerator(
        job.placement, log_with=trackers or None, project_dir=folder.path / "trackers"
    )
    if accelerator.device.type == "cuda" and is_first_rank():
        memory = torch.cuda.get_device_properties(accelerator.device).total_memory
        terminal.report(check_state_fits(job, memory))
    learner = load_learner(job, accelerator)
    verdict = accelerator.verdicts[-1]
    print(banner(job.placement, verdict).plain, flush=True)
    if is_first_rank():
        folder.update_record(
            observed=verdict.observed.to_json(),
            differences=[difference.to_json() for difference in verdict.differences],
            verification_seconds=verdict.seconds,
            tuned={"packed": learner.tuning.packed, "chunked_loss": learner.tuning.chunked},
        )
    values = job.placement.asked.values() | job.recipe.values()
    accelerator.init_trackers("fsdp-launcher", {k: spelled(v) for k, v in values.items()})
    return learner


def _restore(learner: Learner, checkpoint: Checkpoint) -> Position:
    manifest = checkpoint.manifest()
    load_training_state(learner, checkpoint.path)
    if manifest["loss_scale"]:
        learner.scaler.load_state_dict(manifest["loss_scale"])
    return Position(**manifest["position"])


class _Run:
    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        learner: Learner,
        reporter: Reporter,
        interruptions: Interruptions,
    ) -> None:
        self.job, self.folder, self.learner = job, folder, learner
        self.reporter, self.interruptions = reporter, interruptions
        self.saver = Saver(job, learner, folder.checkpoints)

    def train(self, start: Position) -> int:
        """Returns the signal that stopped it, or 0."""
        try:
            return self._train(start)
        except RunError:  # all ranks raise it together, so a save under way can still finish
            self.saver.wait()
            raise

    def _train(self, start: Position) -> int:
        recipe, last, signal = self.job.recipe, last_step(self.job, start), 0
        self._record(last_step=last)
        if start.step >= last:
            self.reporter.say(f"no steps are left: the run is at step {start.step}")
        if recipe.eval_on_start and start.step == 0:
            self.reporter.evaluation(0, before := self._evaluate())
            self._record(eval_on_start=before)
        self.interruptions.beat()
        with self._tracing() if recipe.trace and is_first_rank() else nullcontext() as trace:
            for step in train_steps(self.job, self.learner, start):
                number = step.position.step
                evaluates = self.job.eval_corpus and (
                    number == last or _every(recipe.eval_steps, number)
                )
                self.reporter.step(step.metrics | (self._evaluate() if evaluates else {}))
                self.saver.raise_if_failed()
                # Signals and clocks differ between ranks, so they decide together.
                signals, overdue = across_ranks(self.interruptions.signal, self.saver.is_overdue())
                signal = int(max(signals)) if number < last else 0
                at_end = number == last and recipe.save_at_end
                if signal or any(overdue) or at_end or _every(recipe.save_steps, number):
                    self._save(step.position)
                self.interruptions.beat()
                if trace:
                    trace.step()
                if signal:
                    break
        self.saver.wait()
        self.interruptions.beat()
        if signal:
            self._record(status="stopped")
            self.reporter.say(f"stopped after step {number}, with a checkpoint; --resume continues")
        return signal

    def _save(self, position: Position) -> None:
        began = time.perf_counter()
        self.saver.save(position)
        self._record(
            last_save={"step": position.step, "pause_seconds": time.perf_counter() - began}
        )

    def _evaluate(self) -> dict[str, float]:
        assert self.job.eval_corpus
        for loss in self.learner.evaluation_losses(self.job.eval_corpus):  # noqa: B007
            self.interruptions.beat()
        return evaluation_metrics(loss)

    def _record(self, **changes: Any) -> None:
        if is_first_rank():
            self.folder.update_record(**changes)

    @contextmanager
    def _tracing(self) -> Iterator[torch.profiler.profile]:
        path = str(self.folder.path / "trace.json")
        with torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
            on_trace_ready=lambda trace: trace.export_chrome_trace(path),
        ) as trace:
            yield trace


def _every(period: int, step: int) -> bool:
    return period > 0 and step % period == 0


def _finish(job: Job, folder: RunFolder, learner: Learner) -> None:
    learner.optimizer.state.clear()  # room for the gathered weights
    weights = gathered(trained_weights(learner), job.save_dtype)
    if is_first_rank():
        save_result(job, learner, weights, folder.model)
        folder.update_record(status="succeeded")
        kind = "adapter" if job.recipe.lora_rank else "model"
        terminal.err.print(f"done: the {kind} is in {folder.model}")
    dist.barrier()
