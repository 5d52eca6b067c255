"""One rank's part in a run, from an empty process to the saved model."""

from functools import partial

import torch
import torch.distributed as dist

from launcher import terminal
from launcher.data.sampler import Position
from launcher.diagnostics import RunError, warning
from launcher.distributed.utils import init_distributed, is_rank0, run_on_rank0
from launcher.distributed.watchdog import Watchdog
from launcher.model.build import build_model
from launcher.model.spec import ModelStats
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.verify import banner, check_ranks_agree
from launcher.process import Interruptions
from launcher.runs.folder import RunFolder
from launcher.session import record
from launcher.terminal import counted, output_to_log
from launcher.train.evaluation import Evaluation
from launcher.train.metrics import Reporter, profiling
from launcher.train.optimizer import check_state_fits
from launcher.train.resume import intent_of, resume_errors, start_of
from launcher.train.saving import Checkpointer, check_disk_holds, save_result
from launcher.train.setup import PreparedRun, check_compiler, check_nodes_match
from launcher.train.start import claim_folder
from launcher.train.trainer import Requests, Trainer, probe_memory, train_steps


def run_on_this_rank(run: PreparedRun) -> int:
    """Returns the exit status: 0, or 128 + N after a checkpoint on signal N."""
    recipe, placement = run.recipe, run.placement
    settings, folder = placement.settings, run.folder
    init_distributed(settings, placement.device)
    check_ranks_agree(placement.requested, recipe)
    check_nodes_match(run)
    check_compiler(run.spec)
    wishes = (
        folder,
        intent_of(recipe, run.spec.stored),
        placement,
        partial(resume_errors, run),
    )
    facts = {"task": run.task, "recipe": recipe, "model_commit": run.identity()["model revision"]}
    facts |= {"best_step": None, "best_eval_loss": None}
    with (
        claim_folder(*wishes, **facts, stopped_early=False) as claim,
        output_to_log(log := folder.log(dist.get_rank()), keep_stderr=settings.debug),
        Interruptions().caught() as interruptions,
        Watchdog(log, settings.hang_timeout) as watchdog,
    ):
        trainer = _load(run)
        checkpoints = Checkpointer(run, trainer, watchdog)
        evaluation = Evaluation(run, trainer, watchdog.beat, interruptions)
        if claim.checkpoint:
            checkpoints.restore(
                claim.checkpoint,
                claim.origin,
                lambda: evaluation.metrics(watchdog.beat)["eval_loss"],
            )
        start = start_of(run, claim.checkpoint)
        claim.begin()
        _introduce(run, trainer, start)
        if run.is_on_trial:
            probe_memory(run, trainer, start)
        reporter = Reporter(run, start.step, run.last_step(start))
        with reporter, checkpoints.store:
            end, signal = _train(run, trainer, start, reporter, checkpoints, evaluation, watchdog)
        watchdog.beat()
        if signal:
            record(folder, status="stopped")
            when = f"after step {end.step}, with a checkpoint" if end.step else "before step 1"
            reporter.say(f"stopped {when}; --resume continues")
            return 128 + signal
        run_on_rank0(partial(_check_steps_were_taken, folder))
        checkpoints.restore_best(end)
        save_result(run, trainer, watchdog)
    return 0


def _load(run: PreparedRun) -> Trainer:
    accelerator = ShardingAccelerator(run.placement)
    build = build_model(run.spec, run.weights)
    if accelerator.device.type == "cuda" and is_rank0():
        memory = torch.cuda.get_device_properties(accelerator.device).total_memory
        own = ModelStats.of(build, accelerator.settings.parallelism_config_tp_size)
        terminal.report(check_state_fits(run.spec, own, memory))
    return Trainer(build, accelerator)


def _introduce(run: PreparedRun, trainer: Trainer, start: Position) -> None:
    accelerator = trainer.accelerator
    verdict = accelerator.verdicts[-1]
    print(banner(run.placement, verdict).plain, flush=True)
    record(
        run.folder,
        observed=verdict.observed.to_json(),
        differences=[difference.to_json() for difference in verdict.differences],
        verification_seconds=verdict.seconds,
        tuned=trainer.build.fast_path,
    )
    if is_rank0():
        terminal.report(check_disk_holds(run, start))


def _train(
    run: PreparedRun,
    trainer: Trainer,
    start: Position,
    reporter: Reporter,
    checkpoints: Checkpointer,
    evaluation: Evaluation,
    watchdog: Watchdog,
) -> tuple[Position, int]:
    """Returns the position that it reached, and the signal that stopped it or 0."""
    last, patience = run.last_step(start), run.recipe.early_stopping_patience
    if not checkpoints.best.has_run_out_of(patience):
        reporter.start()
        _evaluate_the_start(start.step, last, reporter, checkpoints, evaluation)
    if evaluation.stop_signal:
        return start, evaluation.stop_signal
    if checkpoints.best.has_run_out_of(patience):
        reporter.stopped_early(start.step, patience)
        return start, 0
    watchdog.beat()

    def own_requests() -> Requests:
        signal = evaluation.interruptions.signal
        return Requests(signal, checkpoints.is_time, checkpoints.store.has_failed)

    traces = run.recipe.trace and is_rank0()
    with profiling(run.folder.path / "trace.json" if traces else None) as trace_step:
        for step in train_steps(run, trainer, start, own_requests):
            number, signal, metrics = step.position.step, step.requests.stop_signal, step.metrics
            if not evaluation.is_due(number, last):
                signal = signal if number < last else 0  # only the result is left to write
            elif not signal:  # else the resumed run makes up for it
                metrics, signal = metrics | evaluation.after(number), evaluation.stop_signal
            reporter.step(metrics)
            if "eval_loss" in metrics:
                checkpoints.best = checkpoints.best.after(number, metrics["eval_loss"])
            if number < last and checkpoints.best.has_run_out_of(patience):
                reporter.stopped_early(last := number, patience)
            if step.requests.save_has_failed:
                checkpoints.store.wait()
            if signal or step.requests.is_time_to_save or checkpoints.is_due(number, last):
                checkpoints.save(step.position)
            watchdog.beat(metrics["step_seconds"])
            trace_step()
            if signal or number == last:
                return step.position, signal
    return start, 0


def _evaluate_the_start(
    step: int, last: int, reporter: Reporter, checkpoints: Checkpointer, evaluation: Evaluation
) -> None:
    """Evaluates before step 1, or where a stop or other data leaves a checkpoint's step without."""
    if not evaluation.is_due(step, last) or checkpoints.best.evaluated == step:
        return
    reporter.forget_samples(step)
    if metrics := evaluation.after(step):
        reporter.evaluated_the_start(metrics)
        if step:
            checkpoints.best = checkpoints.best.after(step, metrics["eval_loss"])


def _check_steps_were_taken(folder: RunFolder) -> None:
    """Tells of the steps that fp16 has skipped, and raises if they are all that there were."""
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
