"""The check of `plan`: its peak against a real step's."""

import gc
from copy import deepcopy
from dataclasses import replace

import torch

from launcher.doctor.findings import Finding, failed, passed, skipped
from launcher.doctor.patient import Patient
from launcher.doctor.specimen import Specimen, divisible
from launcher.fsdp.accelerator import ShardingAccelerator
from launcher.fsdp.ranks import across_ranks
from launcher.model.blueprint import Blueprint
from launcher.model.build import build_model
from launcher.model.weights import random_weights
from launcher.planning.estimate import Planner
from launcher.planning.measuring import peak_of_a_step
from launcher.planning.tracing import fake_ranks
from launcher.process import in_a_process_of_its_own
from launcher.terminal import size
from launcher.train.learner import Learner

_TOLERANCE = 0.1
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


def plan_the_peak(specimen: Specimen) -> int | str:
    """Or the cause of a failure. In a process of its own, because it starts fake ranks."""
    try:
        return in_a_process_of_its_own(_plan, _blueprint(specimen))
    except Exception as raised:
        return repr(raised)


def memory(patient: Patient) -> Finding:
    settings, planned = patient.settings, patient.planned_peak
    if settings.fsdp_offload_params and patient.device == "cpu":
        return skipped("on CPUs, what is offloaded cannot be told from the rest")
    if isinstance(planned, str):
        return failed(f"`plan` failed: {planned}", "please report this")
    gc.collect()
    others = torch.cuda.memory_allocated() if patient.device == "cuda" else 0
    accelerator = ShardingAccelerator(patient.specimen.run.placement)
    learner = Learner(build_model(_blueprint(patient.specimen), random_weights), accelerator)
    for _ in range(3):  # on a busy machine, gloo's threads are late to free their buffers
        peak = int(max(across_ranks(peak_of_a_step(learner) - others)[0]))
        if peak <= (1 + _TOLERANCE) * planned:
            break
    counter = "the allocator" if patient.device == "cuda" else "torch's tensor tracker"
    detail = (
        f"planned {size(planned)}, and {counter} counts {size(peak)} ({peak / planned - 1:+.1%})"
    )
    measured = {"planned_bytes": planned, "peak_bytes": peak}
    # `plan` does not compile, and counts an fp32 copy of the logits that CUDA spares fp16.
    spares_a_copy = (patient.device, settings.mixed_precision) == ("cuda", "fp16")
    may_need_less = settings.dynamo_backend != "no" or spares_a_copy
    if peak > (1 + _TOLERANCE) * planned or (
        peak < (1 - _TOLERANCE) * planned and not may_need_less
    ):
        return failed(detail, "measure with `launcher compare`, and please report this", **measured)
    return passed(detail, **measured)


def _plan(blueprint: Blueprint) -> int:
    with fake_ranks(blueprint.settings.num_processes):
        return Planner(blueprint).estimate(blueprint.settings).peak


def _blueprint(specimen: Specimen) -> Blueprint:
    blueprint = specimen.run.blueprint
    config, recipe = deepcopy(blueprint.stored.config), blueprint.recipe
    if blueprint.device == "cuda":
        config.update(divisible(_ON_A_GPU, blueprint.settings))
        recipe = replace(recipe, max_length=1024, batch_size=4)
    recipe = replace(recipe, gradient_accumulation_steps=1)
    return replace(blueprint, stored=replace(blueprint.stored, config=config), recipe=recipe)
