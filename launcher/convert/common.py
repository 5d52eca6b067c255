"""The keys that axolotl and TRL have alike, since both build on Trainer."""

from typing import Any

from launcher.config.foreign import A_KERNEL
from launcher.config.layers import canonical
from launcher.config.recipe import OPTIONS_BY_ANY_NAME
from launcher.config.settings import FSDP, KEYS_BY_ANY_NAME, RECOMPUTES
from launcher.config.spellings import AUTO_WRAP, read_fsdp_string
from launcher.convert.report import ConversionReport, Key, Section

_THE_SAME = """learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm max_steps
    gradient_accumulation_steps seed output_dir logging_steps run_name
    save_total_limit trust_remote_code eval_on_start load_best_model_at_end
    early_stopping_patience torch_compile torch_compile_backend torch_compile_mode"""
_FOR_FSDP1 = "version use_orig_params limit_all_gathers sync_module_states backward_prefetch"


def carry_the_same(ledger: ConversionReport, keys: Section, names: str = _THE_SAME) -> None:
    for key in keys.take_all(names):
        ledger.carry(key, **{OPTIONS_BY_ANY_NAME[key.name].name: key.value})


def convert_common(ledger: ConversionReport, keys: Section) -> None:
    carry_the_same(ledger, keys)
    _warm_up(ledger, keys)
    _precision(ledger, keys)
    _sharding(ledger, keys)
    for optimizer in keys.take_all("optim optimizer"):
        _optimizer(ledger, optimizer)
    if key := keys.take("attn_implementation"):
        ledger.note(key, "no bearing", A_KERNEL)
    if key := keys.take("ddp_timeout"):
        ledger.note(key, "no bearing", "data is prepared before ranks wait; see --hang_timeout")
    if key := keys.take("overwrite_output_dir"):
        ledger.note(key, "no bearing", "ours deletes the earlier run, so it is left to a flag")
    if key := keys.take("resume_from_checkpoint"):
        hint = "their checkpoints cannot be resumed; make its weights the model, and start anew"
        ledger.refuse(key, hint) if key.is_on else ledger.note(key, "so already", "it is off")
    if key := keys.take("deepspeed"):
        ledger.judge(key)
        ledger.differs(
            "DeepSpeed's file is not read, so an optimizer or schedule in it is lost", key
        )


def check_schedule(ledger: ConversionReport, keys: Section) -> None:
    """Call it once the schedule's type is known."""
    said = ledger.recipe.entries.get("lr_scheduler_type")
    for key in keys.take_all("lr_scheduler_kwargs cosine_min_lr_ratio"):
        if not (said and said.value == "cosine"):
            ledger.refuse(key, "we know it for cosine schedules only; remove it, or set --min_lr")
        elif key.name == "lr_scheduler_kwargs":
            ledger.carry(key, lr_scheduler_kwargs=key.value)
        else:
            ledger.judge(key)
    warms_up = ledger.recipe.get("warmup_ratio") or ledger.recipe.get("warmup_steps") != 0
    if said and said.value == "inverse_sqrt" and not warms_up:
        message = "inverse_sqrt without a warm-up falls far sooner here than in Trainer"
        ledger.recipe.refuse("not-convertible", message, said.origin, hint="give it a warm-up")


def convert_source(ledger: ConversionReport, keys: Section, **also: str) -> dict[str, Any]:
    """Where a dataset is. `also` gives our name for each further key that says so."""
    names = {"path": "path", "name": "config", "split": "split", "revision": "revision"} | also
    source = {}
    for key in keys.take_all(" ".join(names)):
        source[ours := names[key.own_name]] = key.value
        ledger.note(key, "carried over", f"the source's {ours}")
    return source


def convert_lora(ledger: ConversionReport, keys: Section, *, is_on: bool) -> None:
    """Both read these keys only if a switch is on."""
    names = "lora_r lora_alpha lora_dropout lora_target_modules lora_modules_to_save"
    if not is_on:
        for key in keys.take_all(f"{names} lora_target_linear"):
            ledger.note(key, "no bearing", "no adapter is asked for")
        return
    carry_the_same(ledger, keys, names)
    ledger.assume("only the adapter is trained", lora_modules_to_save="none")


def assume_pefts_targets(ledger: ConversionReport) -> None:
    ledger.assume("peft's choice for Llama and its like", lora_target_modules="q_proj,v_proj")


def convert_spacing(ledger: ConversionReport, key: Key, ours: str, per_epoch: float) -> None:
    """So many times an epoch, as a share of the run."""
    if ledger.recipe.get("max_steps"):
        ledger.note(key, "no bearing", f"max_steps hides an epoch's length; set {ours}")
    elif (times := per_epoch * (ledger.recipe.get("epochs") or 1)) > 1:
        ledger.carry(key, "a share of the run", **{ours: 1 / times})
    else:
        ledger.note(key, "so already", "it is done at the end")


def _warm_up(ledger: ConversionReport, keys: Section) -> None:
    given = list(keys.take_all("warmup_steps warmup_ratio"))
    for key in given:
        if key is next((each for each in given if each.number), given[0]):
            ledger.carry(key, **{key.name: key.value})
        else:
            ledger.note(key, "no bearing", "the other of the two says the warm-up")


def _optimizer(ledger: ConversionReport, key: Key) -> None:
    name = key.word.removeprefix("paged_").removesuffix("_32bit")
    if name == "muon":
        ledger.refuse(key, "our Muon takes AdamW's learning rate; choose it and one by hand")
    elif name.startswith("adamw") and name.endswith("8bit"):
        ledger.carry(key, optim="adamw_8bit")
        message = f"{key.value} becomes adamw_8bit: torchao's, which rounds its moments otherwise"
        ledger.differs(message, key)
    else:
        ledger.carry(key, optim=name)


def _precision(ledger: ConversionReport, keys: Section) -> None:
    """Both default to bf16."""
    bf16, fp16 = keys.take("bf16"), keys.take("fp16")
    wants_fp16 = bool(fp16 and fp16.is_on)
    if fp16 and wants_fp16:
        ledger.carry(fp16, mixed_precision="fp16")
    elif fp16:
        ledger.note(fp16, "so already", "it is off")
    if bf16 and wants_fp16 and bf16.word != "true":
        ledger.note(bf16, "no bearing", "fp16 is on")
    elif bf16:
        ledger.carry(bf16, bf16="true" if bf16.word in ("auto", "full") else bf16.value)
    else:
        ledger.assume("their default", mixed_precision="bf16")


def _sharding(ledger: ConversionReport, keys: Section) -> None:
    """The profile is FSDP2's, which computes the same, and has QLoRA and 8-bit moments."""
    if (key := keys.take("fsdp")) and not key.is_on:
        ledger.note(key, "no bearing", "sharding changes no number")
    elif key:
        read_fsdp_string(ledger.settings, key.value, key.item.origin)
        ledger.settings.entries.pop(AUTO_WRAP, None)
        ledger.note(key, "carried over", key.word)
    if key := keys.take("fsdp_version"):
        ledger.note(key, "no bearing", "the profile is FSDP2's")
    for section in keys.inside(keys.take(FSDP)):
        for name in section.names():
            short = canonical(name).removeprefix("fsdp_")
            if f"fsdp_{short}" not in KEYS_BY_ANY_NAME or not (key := section.take(name)):
                continue
            if short in _FOR_FSDP1.split():
                ledger.note(key, "no bearing", "the profile is FSDP2's, with its own way")
            else:
                ledger.carry(key, **{f"fsdp_{short}": key.value})
        section.judge_the_rest()
    for key in keys.take_all("gradient_checkpointing activation_checkpointing"):
        if RECOMPUTES in ledger.settings.entries and not key.is_on:
            ledger.note(key, "no bearing", f"{RECOMPUTES} is given")
        else:
            ledger.settings.entries.pop(RECOMPUTES, None)  # either of their two turns it on
            ledger.carry(key, **{RECOMPUTES: key.is_on})
