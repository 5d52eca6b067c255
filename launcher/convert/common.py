"""The keys that axolotl and TRL have alike, since both build on Trainer."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.config.document import Item, read_document
from launcher.config.foreign import A_KERNEL
from launcher.config.layers import canonical
from launcher.config.settings import FSDP, KEYS_BY_ANY_NAME, RECOMPUTES
from launcher.config.spellings import AUTO_WRAP, read_fsdp_string
from launcher.convert.report import ConversionReport, Key, Section
from launcher.diagnostics import LauncherError, Source

_THE_SAME = """learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm max_steps
    gradient_accumulation_steps seed output_dir logging_steps run_name
    save_total_limit trust_remote_code eval_on_start load_best_model_at_end
    early_stopping_patience torch_compile torch_compile_backend torch_compile_mode"""
_FOR_FSDP1 = "version use_orig_params limit_all_gathers sync_module_states backward_prefetch"
_DEEPSPEED_OPTIONS = {
    "gradient_clipping": "max_grad_norm",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "train_micro_batch_size_per_gpu": "batch_size",
    "train_batch_size": "global_batch_size",
}
_DEEPSPEED_IGNORED = """zero_optimization zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
    activation_checkpointing aio checkpoint compile communication_data_type prescale_gradients
    steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger
    tensorboard wandb csv_monitor"""


def convert_trainer_keys(report: ConversionReport, keys: Section) -> None:
    keys.carry(_THE_SAME)
    _warm_up(report, keys)
    if key := keys.take("deepspeed"):
        _deepspeed(report, key)
    _precision(report, keys)
    _sharding(report, keys)
    for optimizer in keys.take_all("optim optimizer"):
        _optimizer(report, optimizer)
    keys.ignore("attn_implementation", A_KERNEL)
    keys.ignore("ddp_timeout", "data is prepared before ranks wait; see --hang_timeout")
    keys.ignore("overwrite_output_dir", "ours deletes the earlier run, so it is left to a flag")
    if key := keys.take("resume_from_checkpoint"):
        hint = "their checkpoints cannot be resumed; make its weights the model, and start anew"
        if key.is_on:
            report.refuse(key, hint)
        else:
            report.already(key, "it is off")


def check_schedule(report: ConversionReport, keys: Section) -> None:
    """Converts the learning rate's floor. Call it once the schedule's type is known."""
    schedule = report.recipe.entries.get("lr_scheduler_type")
    for key in keys.take_all("lr_scheduler_kwargs cosine_min_lr_ratio"):
        if not (schedule and schedule.value == "cosine"):
            report.refuse(key, "we know it for cosine schedules only; remove it, or set --min_lr")
        elif key.name == "lr_scheduler_kwargs":
            report.carry(key, lr_scheduler_kwargs=key.value)
        else:
            report.judge(key)
    warms_up = report.recipe.get("warmup_ratio") or report.recipe.get("warmup_steps") != 0
    if schedule and schedule.value == "inverse_sqrt" and not warms_up:
        message = "inverse_sqrt without a warm-up falls far sooner here than in Trainer"
        report.recipe.refuse("not-convertible", message, schedule.origin, hint="give it a warm-up")


def convert_source(report: ConversionReport, keys: Section, **also: str) -> dict[str, Any]:
    """Returns one dataset as a source. `also` maps further keys of theirs to ours."""
    names = {"path": "path", "name": "config", "split": "split", "revision": "revision"} | also
    source = {}
    for key in keys.take_all(" ".join(names)):
        source[ours := names[key.own_name]] = key.value
        report.note(key, "carried over", f"the source's {ours}")
    return source


def convert_lora(report: ConversionReport, keys: Section, *, is_on: bool) -> None:
    """Converts the LoRA keys, which both tools read only if an adapter is asked for."""
    names = "lora_r lora_alpha lora_dropout lora_target_modules lora_modules_to_save"
    if not is_on:
        keys.ignore(f"{names} lora_target_linear", "no adapter is asked for")
        return
    keys.carry(names)
    report.assume("only the adapter is trained", lora_modules_to_save="none")


def assume_peft_targets(report: ConversionReport) -> None:
    report.assume("peft's choice for Llama and its like", lora_target_modules="q_proj,v_proj")


def convert_spacing(report: ConversionReport, key: Key, ours: str, per_epoch: float) -> None:
    """Converts a count of evaluations or saves per epoch into a share of the run."""
    if report.recipe.get("max_steps"):
        report.ignore(key, f"max_steps hides an epoch's length; set {ours}")
    elif (times := per_epoch * (report.recipe.get("epochs") or 1)) > 1:
        report.carry(key, "a share of the run", **{ours: 1 / times})
    else:
        report.already(key, "it happens at the end of the run")


def _warm_up(report: ConversionReport, keys: Section) -> None:
    given = list(keys.take_all("warmup_steps warmup_ratio"))
    for key in given:
        if key is next((each for each in given if each.number), given[0]):
            report.carry(key, **{key.name: key.value})
        else:
            report.ignore(key, "the other warm-up key sets it")


def _optimizer(report: ConversionReport, key: Key) -> None:
    name = key.word.removeprefix("paged_").removesuffix("_32bit")
    if name == "muon":
        report.refuse(key, "our Muon takes AdamW's learning rate; choose it and one by hand")
    elif name.startswith("adamw") and name.endswith("8bit"):
        report.carry(key, optim="adamw_8bit")
        message = f"{key.value} becomes adamw_8bit: torchao's, which rounds its moments otherwise"
        report.differs(message, key)
    else:
        report.carry(key, optim=name)


def _deepspeed(report: ConversionReport, key: Key) -> None:
    """Judges each key of DeepSpeed's own config, whose optimizer and schedule beat Trainer's."""
    if not key.is_on:
        report.already(key, "it is off")
        return
    try:
        items = _read_deepspeed_config(report, key)
    except LauncherError as unreadable:
        hint = "it may set the optimizer or the schedule; fix that, or remove the key"
        report.refuse(key, f"{unreadable}, and {hint}")
        return
    report.judge(key)
    # The report's line numbers are those of the config that is converted.
    items = {name: replace(item, origin=key.item.origin) for name, item in items.items()}
    section = Section(report, items, "deepspeed.")
    for inner in filter(None, map(section.take, section.names())):
        name = inner.own_name
        if inner.word == "auto":
            report.already(inner, "auto takes the config's own value")
        elif name in _DEEPSPEED_OPTIONS:
            report.carry(inner, **{_DEEPSPEED_OPTIONS[name]: inner.value})
        elif name in ("bf16", "fp16") and isinstance(inner.value, dict):
            if str(inner.value.get("enabled")).lower() == "true":
                report.carry(inner, mixed_precision=name)
            else:
                report.ignore(inner, "the config's own keys set the precision")
        elif name in _DEEPSPEED_IGNORED.split():
            report.ignore(inner, "it tunes DeepSpeed, and changes no number")
        elif name in ("optimizer", "scheduler"):
            report.refuse(inner, f"set the {name} with the config's own keys, and remove this one")
        else:
            report.refuse(inner, "this key is unknown; remove it if the run can do without")


def _read_deepspeed_config(report: ConversionReport, key: Key) -> dict[str, Item]:
    """Returns the inline config, or that of a file in the working directory or by the config."""
    if isinstance(key.item.value, dict):
        return key.item.value
    for folder in (Path(), Path(report.top.name).parent):
        if os.path.isfile(path := folder / os.path.expanduser(str(key.value))):
            return read_document(path, Source.RECIPE).items
    raise LauncherError.of("no-path", "the file is neither here nor beside the config")


def _precision(report: ConversionReport, keys: Section) -> None:
    """Converts bf16 and fp16. Both tools default to bf16."""
    bf16, fp16 = keys.take("bf16"), keys.take("fp16")
    wants_fp16 = bool(fp16 and fp16.is_on)
    if fp16 and wants_fp16:
        report.carry(fp16, mixed_precision="fp16")
    elif fp16:
        report.already(fp16, "it is off")
    if bf16 and wants_fp16 and bf16.word != "true":
        report.ignore(bf16, "fp16 is on")
    elif bf16:
        report.carry(bf16, bf16="true" if bf16.word in ("auto", "full") else bf16.value)
    else:
        report.assume("their default", mixed_precision="bf16")


def _sharding(report: ConversionReport, keys: Section) -> None:
    """Converts to FSDP2, which computes the same as FSDP1, and has QLoRA and 8-bit moments."""
    if (key := keys.take("fsdp")) and not key.is_on:
        report.ignore(key, "sharding changes no number")
    elif key:
        read_fsdp_string(report.settings, key.value, key.item.origin)
        report.settings.entries.pop(AUTO_WRAP, None)
        report.note(key, "carried over", key.word)
    keys.ignore("fsdp_version", "the profile is FSDP2's")
    for section in keys.inside(keys.take(FSDP)):
        for name in section.names():
            short = canonical(name).removeprefix("fsdp_")
            if f"fsdp_{short}" not in KEYS_BY_ANY_NAME or not (key := section.take(name)):
                continue
            if short in _FOR_FSDP1.split():
                report.ignore(key, "the profile is FSDP2's, with its own way")
            else:
                report.carry(key, **{f"fsdp_{short}": key.value})
        section.judge_the_rest()
    for key in keys.take_all("gradient_checkpointing activation_checkpointing"):
        if RECOMPUTES in report.settings.entries and not key.is_on:
            report.ignore(key, f"{RECOMPUTES} is given")
        else:
            report.settings.entries.pop(RECOMPUTES, None)  # either of their two turns it on
            report.carry(key, **{RECOMPUTES: key.is_on})
