"""A Trainer's job, and the hyperparameters that a resume gives new values."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from launcher.diagnostics import LauncherError
from launcher.scripts.job import Job, describe, describe_data, plain
from launcher.scripts.trainer_checkpoints import TrainerCheckpoint

# Trainer's and TRL's arguments that leave the trained weights as they are. The batch is compared as
# a whole, since other ranks split it otherwise.
_IDLE = re.compile(
    r"(dataloader|ddp|do|eval|fsdp|hub|log|logging|push_to_hub|save|torch|trackio|vllm|wandb)(_.*)?"
    r"|(activation|gradient)_(checkpointing|offloading).*|.*_(dir|full_eval|num_proc)"
    r"|per_device_.*|gradient_accumulation_steps|auto_find_batch_size|accelerator_config"
    r"|parallelism_config|deepspeed|local_rank|use_cpu|use_cache|debug|disable_tqdm|report_to"
    r"|run_name|project|include_.*|batch_eval_metrics|prediction_loss_only|skip_memory_metrics"
    r"|enable_jit_checkpoint|.*resume_from_checkpoint|restore_callback_states_from_checkpoint"
    r"|ignore_data_skip|label_names|steps_per_generation|trust_remote_code"
)
_SHAPES_THE_SCHEDULE = {
    *("max_steps", "num_train_epochs", "warmup_steps", "lr_scheduler_type", "lr_scheduler_kwargs")
}
_GROUP_KEYS = {
    "weight_decay": "weight_decay",
    "adam_beta1": "betas",
    "adam_beta2": "betas",
    "adam_epsilon": "eps",
}


def job_of(trainer: Any, output_dir: Path) -> Job:
    names = [each.name for each in fields(trainer.args)]
    job = describe(trainer.model, output_dir, [*names, *(f"no_{name}" for name in names)])
    return job | {
        "data": describe_data(trainer.train_dataset),
        "arguments": _arguments(trainer.args),
    }


def saved_job(checkpoint: TrainerCheckpoint) -> Job:
    """Stock Trainer and earlier releases kept only the arguments, or only the learning rate."""
    manifest = checkpoint.facts()
    if "job" in manifest:
        return manifest["job"]
    with suppress(Exception):  # the file, or its class, may be gone
        args = torch.load(checkpoint.path / "training_args.bin", weights_only=False)
        return {"arguments": _arguments(args)}
    return {"arguments": {key: manifest[key] for key in manifest.keys() & {"learning_rate"}}}


def load_with_new_values(
    trainer: Any, then: Job, now: Job, load: Callable[[Any], None], checkpoint: Any
) -> None:
    """Trainer's `load` takes the hyperparameters from the checkpoint, whatever the script says."""
    before, after = then["arguments"], now["arguments"]
    changed = {key for key in before.keys() & after.keys() if before[key] != after[key]}
    if "optim" in changed:
        message = f"{checkpoint} has the state of {before['optim']}, and not of {after['optim']}"
        raise LauncherError.of("other-job", message, hint=f"keep optim at {before['optim']}")
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    rates = list(getattr(scheduler, "base_lrs", ()))
    asked = [dict(group) for group in trainer.optimizer.param_groups]
    load(checkpoint)
    groups = trainer.optimizer.param_groups
    keys = {_GROUP_KEYS[name] for name in changed & _GROUP_KEYS.keys()}
    for group, wanted in zip(groups, asked, strict=True):
        group |= {key: wanted[key] for key in keys & wanted.keys()}
    # With more steps, the first would still have the rate of the old schedule's end, often 0.
    has_a_new_shape = bool(changed & _SHAPES_THE_SCHEDULE) and isinstance(scheduler, LambdaLR)
    if rates and (has_a_new_shape or scheduler.base_lrs != rates):
        _set_learning_rates(scheduler, groups, rates)
    elif not rates and "learning_rate" in changed:
        raise _cannot_change(scheduler, before["learning_rate"], after["learning_rate"])


def _set_learning_rates(scheduler: Any, groups: list[Any], rates: list[float]) -> None:
    """Only a schedule that is a function of the step can be scaled. Most of Trainer's are."""
    if not isinstance(scheduler, LambdaLR):
        raise _cannot_change(scheduler, scheduler.base_lrs[0], rates[0])
    scheduler.base_lrs = list(rates)
    for group, rate, factor in zip(groups, rates, scheduler.lr_lambdas, strict=True):
        group |= {"initial_lr": rate, "lr": rate * factor(scheduler.last_epoch)}
    scheduler._last_lr = [group["lr"] for group in groups]  # Trainer logs this one


def _cannot_change(scheduler: Any, then: float, now: float) -> LauncherError:
    message = f"learning_rate: {type(scheduler).__name__} began at {then:g}, and cannot use {now:g}"
    hint = "keep the earlier value, or train the checkpoint's model in another output_dir"
    return LauncherError.of("other-job", message, hint=hint)


def _arguments(args: Any) -> dict[str, Any]:
    names = (each.name for each in fields(args) if each.init and not _IDLE.fullmatch(each.name))
    values = plain({name: getattr(args, name) for name in names if hasattr(args, name)})
    # Whether AdamW is fused follows from the hardware, and leaves its state as it is.
    return values | {"optim": values["optim"].removesuffix("_fused")}
