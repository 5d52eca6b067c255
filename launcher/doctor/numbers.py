"""Checks of what is computed: the sharding, attention, and gradients against one plain process."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from launcher.checkpoint.stateful import OptimizerState, gathered
from launcher.config.recipe_rules import check_trainable
from launcher.data.corpus import IGNORED_LABEL, TokenRow
from launcher.data.sampler import Position
from launcher.diagnostics import LauncherError
from launcher.distributed.utils import all_gather_numbers, all_gather_object, is_rank0
from launcher.doctor.findings import Finding, failed, passed, skipped
from launcher.doctor.patient import Patient
from launcher.doctor.specimen import HEAD_SIZE
from launcher.model.attention import kernel_serves, try_sdpa, try_the_kernel
from launcher.model.build import build_model
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.train.setup import PreparedRun
from launcher.train.trainer import Trainer

_MOST_OVERFLOWS = 20  # each halves fp16's loss scale


def sharding(patient: Patient) -> Finding:
    run, settings = patient.specimen.run, patient.settings
    if refusals := check_trainable(settings, run.recipe):
        return skipped(refusals[0].message)
    verdict = _learner(run).accelerator.verdicts[-1]
    observed = verdict.observed.to_json()
    if verdict.differences:  # `--verify warn` lets them get this far
        raise LauncherError.of("differs", "; ".join(each.message for each in verdict.differences))
    kind = f"FSDP{settings.fsdp_version}" if settings.use_fsdp else "plain data parallel"
    share = f"{verdict.observed.parameter_share:.0%} of the parameters a rank"
    detail = f"{kind}, {settings.effective_strategy}, {settings.compute_dtype}: {share}"
    return passed("; ".join([detail, *(each.reason for each in run.placement.adapted)]), **observed)


def attention(patient: Patient) -> Finding:
    return _on_every_device(patient, "sdpa", try_sdpa)


def packed_kernel(patient: Patient) -> Finding:
    if not all(all_gather_object(kernel_serves(patient.device, patient.dtype, HEAD_SIZE))):
        return skipped("varlen_attn needs 16 bits on a recent GPU, so rows are attended one by one")
    return _on_every_device(patient, "varlen_attn", try_the_kernel)


def gradients(patient: Patient) -> Finding:
    fix = "do not train with these settings here: try the other --fsdp_version, and report this"
    splits_rows = patient.settings.parallelism_config_cp_size > 1  # which only the tuned path can
    return _against_one_process(patient, fix, tuned=splits_rows)


def tuned_path(patient: Patient) -> Finding:
    return _against_one_process(patient, "pass --tuned false, and please report this", tuned=True)


def _on_every_device(
    patient: Patient, name: str, trial: Callable[[str, torch.dtype, int], float]
) -> Finding:
    try:
        mine: float | LauncherError = trial(patient.device, patient.dtype, HEAD_SIZE)
    except LauncherError as wrong:
        mine = wrong
    errors = []
    for rank, outcome in enumerate(all_gather_object(mine)):
        if isinstance(outcome, LauncherError):
            (found,) = outcome.diagnostics
            return failed(f"on {patient.name_of(rank)}, {found.message}", found.hint or "")
        errors.append(outcome)
    return passed(f"{name} is causal, and within {max(errors):.1e} of the formula", errors=errors)


def _learner(run: PreparedRun) -> Trainer:
    accelerator = ShardingAccelerator(run.placement)
    return Trainer(build_model(run.blueprint, run.weights), accelerator)


def _against_one_process(patient: Patient, fix: str, *, tuned: bool) -> Finding:
    # With these, AdamW's first moment is the gradient, and is named and gathered as in a save.
    run = patient.specimen.run_with(tuned=tuned, adam_beta1=0.0, max_grad_norm=0.0)
    learner, (items, _) = _learner(run), next(run.data.order.steps_from(Position()))
    portion = learner.feed.portion(run.data.train, items)
    for _ in range(_MOST_OVERFLOWS if learner.scaler.is_enabled() else 1):
        result = learner.step(portion.batches, portion.labels, rate=0.0)
        if not result.is_skipped:
            break
    (norms,) = all_gather_numbers(result.grad_norm)
    state = gathered(OptimizerState(learner.model, learner.optimizer).state_dict(), lambda: None)
    if not is_rank0():
        return skipped("the first rank judges")
    rows = [row for item in items for row in run.data.train.read(item)]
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
    measured = {"loss": expected.item(), "error": errors[worst], "tolerance": patient.tolerance}
    if errors[worst] > patient.tolerance:
        return failed(f"{worst} is {errors[worst]:.2%} off one plain process's", fix, **measured)
    path = ", ".join(name for name, is_on in learner.draft.fast_path.items() if is_on) or "untuned"
    detail = f"{path}: loss and gradients within {errors[worst]:.1e} of one plain process"
    return passed(detail, **measured)


def plain_model(folder: Path) -> torch.nn.Module:
    """In fp32 on the CPU, with no fused kernel."""
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").float()


def mean_loss(model: torch.nn.Module, rows: list[TokenRow]) -> torch.Tensor:
    """Row by row, so that nothing is padded or packed."""
    pairs = [[torch.tensor(part, dtype=torch.long) for part in row] for row in rows]
    logits = torch.cat([model(input_ids=ids[None]).logits[0, :-1] for ids, _ in pairs])
    targets = torch.cat([labels[1:] for _, labels in pairs])
    return F.cross_entropy(logits, targets, ignore_index=IGNORED_LABEL)


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).nan_to_num(nan=math.inf).item()
