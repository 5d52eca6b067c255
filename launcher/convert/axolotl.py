"""axolotl's configs."""

import re

from launcher.config.foreign import A_KERNEL
from launcher.convert.axolotl_data import convert_data, convert_template
from launcher.convert.common import (
    assume_pefts_targets,
    carry_the_same,
    check_schedule,
    convert_common,
    convert_lora,
    convert_spacing,
)
from launcher.convert.ledger import Ledger, Section
from launcher.diagnostics import spelled

_KERNEL_PLUGINS = re.compile(r".*\.(LigerPlugin|CutCrossEntropyPlugin)")
_TEXT_PART = re.compile(r"\^?(model\.)?(language_model|lm_head)\.?\*?")


def convert_axolotl(ledger: Ledger, keys: Section) -> None:
    convert_common(ledger, keys)
    _model(ledger, keys)
    for renamed in keys.take_all("sequence_len micro_batch_size num_epochs lr_scheduler"):
        ledger.judge(renamed)
    ledger.assume("axolotl's default", max_length=512, batch_size=1, lr_scheduler_type="cosine")
    check_schedule(ledger, keys)
    if not (ledger.has("warmup_steps") or ledger.has("warmup_ratio")):
        ledger.differs("the warm-up is 3% of the run here, and axolotl ends it after 100 steps")
    if key := keys.take("batch_size"):
        passes = key.number / (ledger.recipe.get("batch_size") or 1)
        ledger.carry(key, "theirs is of a rank's step", gradient_accumulation_steps=passes)
    if key := keys.take("sample_packing"):
        ledger.carry(key, "batch_size then counts packs" * key.is_on, packing=key.value)
    if "excess_length_strategy" not in keys.names():
        hint = "--dry_run counts them"
        ledger.differs("rows past max_length are cut here, and axolotl drops them", hint=hint)
    _adapter(ledger, keys)
    convert_template(ledger, keys)
    _tokens(ledger, keys)
    _spacings(ledger, keys, evaluates=convert_data(ledger, keys))
    _extras(ledger, keys)


def _model(ledger: Ledger, keys: Section) -> None:
    base, earlier = keys.take("base_model"), keys.take("lora_model_dir")
    if earlier:
        ledger.carry(earlier, model=earlier.value)
    if base:
        ledger.note(base, "so already", "the adapter names it") if earlier else ledger.judge(base)


def _adapter(ledger: Ledger, keys: Section) -> None:
    adapter, every = keys.take("adapter"), None
    if adapter and adapter.word not in ("lora", "qlora"):
        ledger.refuse(adapter, "only lora and qlora are built in; see `launcher run`")
    elif adapter and "lora_r" not in keys.names():
        ledger.refuse(adapter, "it needs lora_r")
    elif adapter:
        ledger.note(adapter, "carried over", "lora_rank")
        every = keys.take("lora_target_linear")
    if every and every.is_on:
        ledger.judge(every)
        if named := keys.take("lora_target_modules"):
            if re.search("embed|lm_head", named.word):
                ledger.refuse(named, "list the linear layers too, in place of lora_target_linear")
            else:
                ledger.note(named, "so already", "every linear layer is adapted")
    elif adapter and "lora_target_modules" not in keys.names():
        assume_pefts_targets(ledger)
    if every and not every.is_on:
        ledger.note(every, "so already", "only the named modules are adapted")
    convert_lora(ledger, keys, is_on=bool(adapter))
    carry_the_same(ledger, keys, "load_in_4bit")


def _tokens(ledger: Ledger, keys: Section) -> None:
    for section in keys.inside(keys.take("special_tokens")):
        if key := section.take("eos_token"):
            ledger.carry(key, eos_token=key.value)
        for key in section.take_all("bos_token unk_token additional_special_tokens"):
            ledger.refuse(key, "the tokenizer keeps its own; remove it if that is the same")
        section.judge_the_rest()


def _spacings(ledger: Ledger, keys: Section, *, evaluates: bool) -> None:
    for key in () if evaluates else keys.take_all("evals_per_epoch eval_steps eval_strategy"):
        ledger.note(key, "no bearing", "nothing is held out")
    carry_the_same(ledger, keys, "eval_steps save_steps")
    for theirs, ours in {"evals_per_epoch": "eval_steps", "saves_per_epoch": "save_steps"}.items():
        if found := keys.take(theirs):
            convert_spacing(ledger, found, ours, found.number)
    evals, saves = map(ledger.recipe.get, ("eval_steps", "save_steps"))
    if evals and saves and saves % evals == 0:
        ledger.assume(
            "axolotl's default when saves fall on evaluations", load_best_model_at_end=True
        )
    for key in keys.take_all("eval_strategy save_strategy"):
        if key.word == "epoch":
            convert_spacing(ledger, key, key.name.replace("strategy", "steps"), per_epoch=1)
        elif key.word == "steps":
            ledger.note(key, "so already", "the steps that are given space it")
        elif (key.name, key.is_on) == ("save_strategy", False):
            ledger.carry(key, save_minutes=0, save_at_end=False)
        elif not (key.is_on or evals):
            ledger.note(key, "no bearing", "what is held out is evaluated once, at the end")
        else:
            ledger.refuse(key, "remove it, and space evaluations and saves by their steps")


def _extras(ledger: Ledger, keys: Section) -> None:
    if key := keys.take("plugins"):
        if all(map(_KERNEL_PLUGINS.fullmatch, spelled(key.value).split(","))):
            ledger.note(key, "no bearing", A_KERNEL)
        else:
            ledger.refuse(key, "axolotl's plugins do not run here")
    if key := keys.take("unfrozen_parameters"):
        patterns = key.word.split(",")
        if "language_model" in key.word and all(map(_TEXT_PART.fullmatch, patterns)):
            ledger.note(key, "so already", "only a model's text part is trained")
        else:
            ledger.judge(key)
    wanted = {"wandb": "wandb_project" in keys.names()}
    for key in keys.take_all("use_wandb use_tensorboard use_mlflow"):
        wanted[key.name.removeprefix("use_")] = key.is_on
        ledger.note(key, "carried over", "report_to")
    if (mode := keys.take("wandb_mode")) and mode.word != "online":
        wanted["wandb"] = False
        ledger.note(mode, "carried over", "no wandb; offline, use WANDB_MODE and report_to")
    elif mode:
        ledger.judge(mode)
    trackers = [name for name, is_on in wanted.items() if is_on]
    if trackers:
        ledger.assume("the trackers that the file names", report_to=trackers)
