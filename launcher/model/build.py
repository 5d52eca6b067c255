"""Loading a job's model on every rank, and sharding it."""

from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from launcher.config.recipe import Recipe
from launcher.config.settings import Settings
from launcher.fsdp.accelerator import ShardingAccelerator
from launcher.model.adapter import add_adapter, initialize_adapter
from launcher.model.fast_path import tune
from launcher.model.stored import StoredModel
from launcher.model.stored_weights import StoredWeights
from launcher.train.learner import Learner
from launcher.train.preparation import Job


def load_learner(job: Job, accelerator: ShardingAccelerator) -> Learner:
    recipe, settings = job.recipe, accelerator.settings
    base, stored = _base_model(job, accelerator, loading_dtype(job.source, recipe, settings))
    model = base
    if recipe.lora_rank:
        model = add_adapter(base, recipe)
        initialize_adapter(model, recipe.seed)
    tuning = tune(base, recipe, settings, job.max_length, accelerator.device.type)
    model.train()
    aliases = tied_names(model)
    prepared = accelerator.prepare(model) if stored is None else _read(model, stored, accelerator)
    return Learner(accelerator, prepared, tuning, recipe, aliases)


def loading_dtype(source: StoredModel, recipe: Recipe, settings: Settings) -> torch.dtype:
    """Frozen weights need no fp32 master copy."""
    stays_frozen = recipe.lora_rank and settings.mixed_precision != "no"
    return source.stored_dtype if stays_frozen else torch.float32


def tied_names(model: nn.Module) -> dict[str, str]:
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[id(parameter)] for name, parameter in every if name != first[id(parameter)]}


def _read(model: nn.Module, stored: StoredWeights, accelerator: ShardingAccelerator) -> nn.Module:
    every = model.named_parameters(remove_duplicate=False)
    keys = {name: stored.key_of(parameter) for name, parameter in every if parameter.is_meta}
    return accelerator.prepare_empty_model(model, lambda name, rows: stored.read(keys[name], rows))


def _base_model(
    job: Job, accelerator: ShardingAccelerator, dtype: torch.dtype
) -> tuple[Any, StoredWeights | None]:
    """RAM-efficient loading reads shard by shard where it can, and else loads on rank 0 alone."""
    options = {"attn_implementation": job.recipe.attn_implementation}
    settings = accelerator.settings
    if settings.fsdp_cpu_ram_efficient_loading:
        empty = job.source.empty_model(dtype, **options)
        is_safetensors = {path.suffix for path in job.weight_files} == {".safetensors"}
        if is_safetensors and not settings.fsdp_ignored_modules:
            stored = StoredWeights(job.weight_files, empty)
            if stored.match_the_model():
                stored.load_buffers()
                return empty, stored
        if not accelerator.is_main_process:
            return empty, None
    torch.manual_seed(job.recipe.seed)
    if job.task == "pretrain":
        return job.source.random_model(dtype, **options), None
    with patch.dict("os.environ", FSDP_CPU_RAM_EFFICIENT_LOADING="false"):  # decided above
        safetensors = job.recipe.safetensors_only or None
        return job.source.pretrained_model(dtype, use_safetensors=safetensors, **options), None
