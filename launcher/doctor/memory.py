"""The check of `plan`: its peak against a real step's."""

import gc
from copy import deepcopy
from dataclasses import replace

import torch

from launcher.distributed.utils import all_gather_numbers
from launcher.doctor.findings import Finding, failed, passed, skipped
from launcher.doctor.patient import Patient
from launcher.doctor.specimen import Specimen, divisible
from launcher.doctor.speed import slowest_flops
from launcher.model.build import build_model
from launcher.model.load import random_weights
from launcher.model.spec import ModelSpec
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.planning.estimate import Planner
from launcher.planning.measuring import peak_of_a_step
from launcher.planning.tracing import fake_ranks
from launcher.process import in_a_process_of_its_own
from launcher.terminal import size
from launcher.train.trainer import Trainer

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
_LEAST_FLOPS = 1e12  # for that model's step to take seconds


def plan_the_peaks(specimen: Specimen) -> list[int] | str:
    """Returns the peak of each model that the check may use, or the cause of a failure."""
    try:  # in a process of its own, because it starts fake ranks
        return in_a_process_of_its_own(_plan, _blueprints(specimen))
    except Exception as raised:
        return repr(raised)


def memory(patient: Patient) -> Finding:
    settings, peaks = patient.settings, patient.planned_peaks
    if settings.fsdp_offload_params and patient.device == "cpu":
        return skipped("on CPUs, what is offloaded cannot be told from the rest")
    if isinstance(peaks, str):
        return failed(f"`plan` failed: {peaks}", "please report this")
    gc.collect()
    choice = int(patient.device == "cuda" and _every_gpu_suits(patient, peaks[1]))
    blueprint, planned = _blueprints(patient.specimen)[choice], peaks[choice]
    others = torch.cuda.memory_allocated() if patient.device == "cuda" else 0
    accelerator = ShardingAccelerator(patient.specimen.run.placement)
    learner = Trainer(build_model(blueprint, random_weights), accelerator)
    for _ in range(3):  # on a busy machine, gloo's threads are late to free their buffers
        peak = int(max(all_gather_numbers(peak_of_a_step(learner) - others)[0]))
        if peak <= (1 + _TOLERANCE) * planned:
            break
    counter = "the allocator" if patient.device == "cuda" else "torch's tensor tracker"
    detail = (
        f"planned {size(planned)}, and {counter} counts {size(peak)} ({peak / planned - 1:+.1%})"
    )
    measured = {"planned_bytes": planned, "peak_bytes": peak}
    may_need_less = settings.dynamo_backend != "no"  # `plan` does not compile
    if peak > (1 + _TOLERANCE) * planned or (
        peak < (1 - _TOLERANCE) * planned and not may_need_less
    ):
        return failed(detail, "measure with `launcher compare`, and please report this", **measured)
    return passed(detail, **measured)


def _every_gpu_suits(patient: Patient, peak: int) -> bool:
    """Whether they have the room and the speed for the larger model."""
    (sizes,) = all_gather_numbers(torch.cuda.get_device_properties().total_memory)
    return min(sizes) > 2 * peak and slowest_flops(patient) > _LEAST_FLOPS


def _plan(blueprints: list[ModelSpec]) -> list[int]:
    with fake_ranks(blueprints[0].settings.num_processes):
        return [Planner(each).estimate(each.settings).peak for each in blueprints]


def _blueprints(specimen: Specimen) -> list[ModelSpec]:
    """Returns that of the doctor's own model and, for GPUs, that of a larger one."""
    own = specimen.run.blueprint
    own = replace(own, recipe=replace(own.recipe, gradient_accumulation_steps=1))
    if own.device == "cpu":
        return [own]
    config = deepcopy(own.stored.config)
    config.update(divisible(_ON_A_GPU, own.settings))
    recipe = replace(own.recipe, max_length=1024, batch_size=4)
    return [own, replace(own, stored=replace(own.stored, config=config), recipe=recipe)]
