"""Checks of training: sharding, attention, gradients, checkpoints, export, and the memory plan."""

import gc
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM

from launcher.checkpoint.stateful import OptimizerState, gathered
from launcher.config.recipe_rules import check_trainable
from launcher.data.rows import IGNORED_LABEL, TokenRow
from launcher.diagnostics import LauncherError
from launcher.distributed import utils
from launcher.doctor.context import CheckContext, CheckResult, divisible, failed, passed, skipped
from launcher.doctor.machine import slowest_flops
from launcher.model.attention import kernel_serves, try_sdpa, try_the_kernel
from launcher.model.build import build_model
from launcher.model.export import export as export_model
from launcher.model.load import random_weights
from launcher.model.spec import ModelSpec
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.planning.memory_model import Planner
from launcher.planning.tracing import fake_ranks, peak_of_a_step
from launcher.process import in_a_process_of_its_own
from launcher.runs.folder import RunFolder
from launcher.terminal import size
from launcher.train.run import run_on_this_rank
from launcher.train.setup import PreparedRun
from launcher.train.trainer import Trainer

_MOST_OVERFLOWS = 20  # each halves fp16's loss scale
_SAVED_STEP = 2
_REPORT = "try the other --fsdp_state_dict_type or another --output_dir, and please report this"
_MEMORY_TOLERANCE = 0.1
# 130M parameters, beside which a GPU's workspaces and its allocator's rounding are small.
_ON_A_GPU = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "vocab_size": 32768,
}
_LEAST_FLOPS = 1e12  # for that model's step to take seconds


def sharding(context: CheckContext) -> CheckResult:
    run, settings = context.run, context.settings
    if refusals := check_trainable(settings, run.recipe):
        return skipped(refusals[0].message)
    verdict = _trainer(run).accelerator.verdicts[-1]
    observed = verdict.observed.to_json()
    if verdict.differences:  # `--verify warn` lets them get this far
        raise LauncherError.of("differs", "; ".join(each.message for each in verdict.differences))
    kind = f"FSDP{settings.fsdp_version}" if settings.use_fsdp else "plain data parallel"
    share = f"{verdict.observed.parameter_share:.0%} of the parameters a rank"
    detail = f"{kind}, {settings.effective_strategy}, {settings.compute_dtype}: {share}"
    return passed("; ".join([detail, *(each.reason for each in run.placement.adapted)]), **observed)


def attention(context: CheckContext) -> CheckResult:
    return _on_every_device(context, "sdpa", try_sdpa)


def packed_kernel(context: CheckContext) -> CheckResult:
    serves = kernel_serves(context.device, context.dtype, context.head_size)
    if not all(utils.all_gather_object(serves)):
        return skipped("varlen_attn needs bf16 or fp16 on a recent GPU")
    return _on_every_device(context, "varlen_attn", try_the_kernel)


def gradients(context: CheckContext) -> CheckResult:
    fix = "do not train with these settings here: try the other --fsdp_version, and report this"
    splits_rows = context.settings.parallelism_config_cp_size > 1  # which only the tuned path can
    return _against_one_process(context, fix, tuned=splits_rows)


def tuned_path(context: CheckContext) -> CheckResult:
    return _against_one_process(context, "pass --tuned false, and please report this", tuned=True)


def _on_every_device(
    context: CheckContext, name: str, trial: Callable[[str, torch.dtype, int], float]
) -> CheckResult:
    try:
        mine: float | LauncherError = trial(context.device, context.dtype, context.head_size)
    except LauncherError as wrong:
        mine = wrong
    errors = []
    for rank, outcome in enumerate(utils.all_gather_object(mine)):
        if isinstance(outcome, LauncherError):
            (found,) = outcome.diagnostics
            return failed(f"on {context.name_of(rank)}, {found.message}", found.hint or "")
        errors.append(outcome)
    return passed(f"{name} is causal, and within {max(errors):.1e} of the formula", errors=errors)


def _trainer(run: PreparedRun) -> Trainer:
    accelerator = ShardingAccelerator(run.placement)
    return Trainer(build_model(run.spec, run.weights), accelerator)


def _against_one_process(context: CheckContext, fix: str, *, tuned: bool) -> CheckResult:
    """Compares one step's loss and gradients with those of one plain PyTorch process."""
    # With these, AdamW's first moment is the gradient, and is named and gathered as in a save.
    run = context.run_with(tuned=tuned, adam_beta1=0.0, max_grad_norm=0.0)
    trainer = _trainer(run)
    batch = next(trainer.data_loader(run.data).steps_until(1))
    for _ in range(_MOST_OVERFLOWS if trainer.scaler.is_enabled() else 1):
        result = trainer.train_step(batch.micro_batches, batch.label_count, lr=0.0)
        if not result.is_skipped:
            break
    (norms,) = utils.all_gather_numbers(result.grad_norm)
    state = gathered(OptimizerState(trainer.model, trainer.optimizer).state_dict(), lambda: None)
    if not utils.is_rank0():
        return skipped("rank 0 judges")
    rows = run.data.first_step_rows()
    model = plain_model(Path(run.recipe.model))
    (expected := mean_loss(model, rows)).backward()
    plain: dict[str, Any] = {name: weight.grad for name, weight in model.named_parameters()}
    plain_norm = torch.nn.utils.get_total_norm(plain.values())
    errors = {
        "the loss": relative_error(torch.tensor(result.loss), expected),
        "the gradients' norm": relative_error(torch.tensor(norms), plain_norm.expand(len(norms))),
        **{f"the gradient of {k}": relative_error(state[k]["exp_avg"], plain[k]) for k in plain},
    }
    worst = max(errors, key=errors.__getitem__)
    measured = {"loss": expected.item(), "error": errors[worst], "tolerance": context.tolerance}
    if errors[worst] > context.tolerance:
        return failed(f"{worst} is {errors[worst]:.2%} off one plain process's", fix, **measured)
    path = ", ".join(name for name, is_on in trainer.build.fast_path.items() if is_on) or "plain"
    detail = f"{path}: loss and gradients within {errors[worst]:.1e} of one plain process"
    return passed(detail, **measured)


def plain_model(folder: Path) -> torch.nn.Module:
    """Loads a model in fp32 on the CPU, with no fused kernel."""
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").float()


def mean_loss(model: torch.nn.Module, rows: list[TokenRow]) -> torch.Tensor:
    """Returns the mean loss over the labels, row by row so that nothing is padded or packed."""
    pairs = [[torch.tensor(part, dtype=torch.long) for part in row] for row in rows]
    logits = torch.cat([model(input_ids=ids[None]).logits[0, :-1] for ids, _ in pairs])
    targets = torch.cat([labels[1:] for _, labels in pairs])
    return F.cross_entropy(logits, targets, ignore_index=IGNORED_LABEL)


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).nan_to_num(nan=math.inf).item()


def checkpoint(context: CheckContext) -> CheckResult:
    """Trains twice, once through and once from a checkpoint, and compares the weights."""
    unbroken = _train(context, "unbroken", save_steps=_SAVED_STEP)
    saved = unbroken.storage.at(_SAVED_STEP).path
    resumed = _train(context, "resumed", resume=True, resume_from_checkpoint=str(saved))
    if not utils.is_rank0():
        return skipped("rank 0 judges")
    if resumed.metrics()[:_SAVED_STEP] != unbroken.metrics()[:_SAVED_STEP]:  # timings and all
        return failed("the resumed run trained its first steps again", _REPORT)
    start = _weights(Path(context.run.recipe.model))
    error = relative_error(_weights(resumed.model) - start, _weights(unbroken.model) - start)
    outcome = f"is {error:.1e} off the update of" if error else "matches"
    detail = f"a resume from step {_SAVED_STEP} {outcome} an uninterrupted run"
    if error > max(context.tolerance, 0.01):  # AdamW magnifies a GPU's rounding
        return failed(detail, _REPORT, error=error)
    return passed(detail, error=error)


def export(context: CheckContext) -> CheckResult:
    if not utils.is_rank0():
        return skipped("rank 0 judges")
    run, out = RunFolder(context.folder / "unbroken"), context.folder / "exported"
    export_model(run.path, out, merge=False, dtype_name=None, trust_remote_code=False)
    if not torch.equal(_weights(out), _weights(run.model)):
        return failed("the last checkpoint's export is not the run's model", _REPORT)
    with torch.no_grad():
        loss = mean_loss(plain_model(out), context.run.data.eval_rows()).item()
    reported = run.latest_metrics()["eval_loss"]
    detail = f"plain transformers gives it a loss of {loss:.4f}, and the run {reported:.4f}"
    if not abs(loss - reported) <= context.tolerance / 10 * reported:
        return failed(detail, _REPORT, loss=loss, eval_loss=reported)
    return passed(detail, loss=loss, eval_loss=reported)


def _train(context: CheckContext, name: str, **options: Any) -> RunFolder:
    recipe = context.run.recipe
    same_paths = utils.broadcast_object({"model": recipe.model, "data": recipe.data})
    run = context.run_with(output_dir=str(context.folder / name), **same_paths, **options)
    if status := run_on_this_rank(run):
        raise SystemExit(status)  # it took a stop signal
    return run.folder


def _weights(folder: Path) -> torch.Tensor:
    return parameters_to_vector(plain_model(folder).parameters()).detach()


def plan_the_peaks(run: PreparedRun) -> list[int] | str:
    """Returns the peak of each model that the check may use, or the cause of a failure."""
    try:  # in a process of its own, because it starts fake ranks
        return in_a_process_of_its_own(_plan, _specs(run))
    except Exception as raised:
        return repr(raised)


def memory(context: CheckContext) -> CheckResult:
    settings, peaks = context.settings, context.planned_peaks
    if settings.fsdp_offload_params and context.device == "cpu":
        return skipped("on CPUs, what is offloaded cannot be told from the rest")
    if isinstance(peaks, str):
        return failed(f"`plan` failed: {peaks}", "please report this")
    gc.collect()
    choice = int(context.device == "cuda" and _every_gpu_suits(context, peaks[1]))
    spec, planned = _specs(context.run)[choice], peaks[choice]
    others = torch.cuda.memory_allocated() if context.device == "cuda" else 0
    trainer = _trainer(replace(context.run, spec=spec, weights=random_weights))
    most, least = (1 + _MEMORY_TOLERANCE) * planned, (1 - _MEMORY_TOLERANCE) * planned
    for _ in range(3):  # on a busy machine, gloo's threads are late to free their buffers
        peak = int(max(utils.all_gather_numbers(peak_of_a_step(trainer) - others)[0]))
        if peak <= most:
            break
    counter = "the allocator" if context.device == "cuda" else "torch's tensor tracker"
    excess = peak / planned - 1
    detail = f"planned {size(planned)}, and {counter} counts {size(peak)} ({excess:+.1%})"
    measured = {"planned_bytes": planned, "peak_bytes": peak}
    # `plan` does not compile, and its trace keeps the gradients that offload moves away early.
    may_need_less = settings.dynamo_backend != "no" or settings.fsdp_offload_params
    if peak > most or (peak < least and not may_need_less):
        return failed(detail, "measure with `launcher compare`, and please report this", **measured)
    return passed(detail, **measured)


def _every_gpu_suits(context: CheckContext, peak: int) -> bool:
    """Whether every GPU has the room and the speed for the larger model."""
    (sizes,) = utils.all_gather_numbers(torch.cuda.get_device_properties().total_memory)
    return min(sizes) > 2 * peak and slowest_flops(context) > _LEAST_FLOPS


def _plan(specs: list[ModelSpec]) -> list[int]:
    with fake_ranks(specs[0].settings.num_processes):
        return [Planner(each).estimate(each.settings).peak for each in specs]


def _specs(run: PreparedRun) -> list[ModelSpec]:
    """Returns the spec of the doctor's own model and, for GPUs, that of a larger one."""
    own = replace(run.spec, recipe=replace(run.recipe, gradient_accumulation_steps=1))
    if own.device == "cpu":
        return [own]
    config = deepcopy(own.stored.config)
    config.update(divisible(_ON_A_GPU, own.settings))
    recipe = replace(own.recipe, max_length=1024, batch_size=4)
    return [own, replace(own, stored=replace(own.stored, config=config), recipe=recipe)]
