"""Converting axolotl's configs, with their datasets and prompt formats."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from launcher.config.foreign import A_KERNEL
from launcher.config.recipe import typed_scalar
from launcher.convert import common
from launcher.convert.report import ConversionReport, Key, Section
from launcher.diagnostics import spelled

# The column and role names that we detect by default, by axolotl's key for each.
_FOUND = {
    "field_messages": ("messages", "conversations", "conversation"),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
    "role": ("role", "from"),
    "content": ("content", "value"),
    "field_tools": ("tools",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt"),
    "system": ("system",),
    "tool": ("tool",),
}

_KERNEL_PLUGINS = re.compile(r".*\.(LigerPlugin|CutCrossEntropyPlugin)")
_TEXT_PART = re.compile(r"\^?(model\.)?(language_model|lm_head)\.?\*?")


def convert_axolotl(report: ConversionReport, keys: Section) -> None:
    common.convert_trainer_keys(report, keys)
    _model(report, keys)
    for renamed in keys.take_all("sequence_len micro_batch_size num_epochs lr_scheduler"):
        report.judge(renamed)
    report.assume("axolotl's default", max_length=512, batch_size=1, lr_scheduler_type="cosine")
    common.check_schedule(report, keys)
    if not (report.has("warmup_steps") or report.has("warmup_ratio")):
        report.differs("the warm-up is 3% of the run here, and axolotl ends it after 100 steps")
    if key := keys.take("batch_size"):
        passes = key.number / (report.recipe.get("batch_size") or 1)
        report.carry(
            key,
            "axolotl counts the rows of one rank in one optimizer step",
            gradient_accumulation_steps=passes,
        )
    if key := keys.take("sample_packing"):
        report.carry(key, "batch_size then counts packs" if key.is_on else "", packing=key.value)
    if "excess_length_strategy" not in keys.names():
        hint = "--dry_run counts them"
        report.differs("rows past max_length are cut here, and axolotl drops them", hint=hint)
    _adapter(report, keys)
    _template(report, keys)
    _tokens(report, keys)
    _spacings(report, keys, evaluates=_data(report, keys))
    _extras(report, keys)


def _model(report: ConversionReport, keys: Section) -> None:
    if adapter := keys.take("lora_model_dir"):
        report.carry(adapter, model=adapter.value)
    if (base := keys.take("base_model")) and adapter:
        report.already(base, "the adapter names it")
    elif base:
        report.judge(base)
    overrides: dict[str, Any] = {}
    for key in keys.take_all("model_config overrides_of_model_config"):
        if not isinstance(changes := key.item.plain(typed_scalar), dict):
            report.refuse(key, "it must hold keys of the model's config")
        elif overrides:
            report.refuse(key, "model_config is another name for it; keep one of the two")
        else:
            report.carry(key, config_overrides=(overrides := changes))


def _adapter(report: ConversionReport, keys: Section) -> None:
    adapter, every = keys.take("adapter"), None
    if adapter and adapter.word not in ("lora", "qlora"):
        report.refuse(adapter, "only lora and qlora are built in; see `launcher run`")
    elif adapter and "lora_r" not in keys.names():
        report.refuse(adapter, "it needs lora_r")
    elif adapter:
        report.note(adapter, "carried over", "lora_rank")
        every = keys.take("lora_target_linear")
    if every and every.is_on:
        report.judge(every)
        if named := keys.take("lora_target_modules"):
            if re.search("embed|lm_head", named.word):
                report.refuse(named, "list the linear layers too, in place of lora_target_linear")
            else:
                report.already(named, "every linear layer is adapted")
    elif adapter and "lora_target_modules" not in keys.names():
        common.assume_peft_targets(report)
    if every and not every.is_on:
        report.already(every, "only the named modules are adapted")
    common.convert_lora(report, keys, is_on=bool(adapter))
    keys.carry("load_in_4bit")


def _tokens(report: ConversionReport, keys: Section) -> None:
    for section in keys.inside(keys.take("special_tokens")):
        if key := section.take("eos_token"):
            report.carry(key, eos_token=key.value)
        for key in section.take_all("bos_token unk_token additional_special_tokens"):
            report.refuse(key, "the tokenizer keeps its own; remove it if that is the same")
        section.judge_the_rest()


def _data(report: ConversionReport, keys: Section) -> bool:
    """Converts the datasets, and returns whether anything is held out."""
    if listed := keys.take("datasets"):
        report.carry(listed, data=_listed(report, keys, listed))
        if report.has("text_column") and report.has("prompt_format"):
            report.differs("Alpaca data that has the text column too is read as plain text", listed)
    if key := keys.take("train_on_inputs"):
        report.carry(key, assistant_only_loss=not key.is_on, completion_only_loss=not key.is_on)
    share, tests = keys.take("val_set_size"), keys.take("test_datasets")
    if share and share.number:
        report.carry(share, **{"eval_rows" if share.number > 1 else "eval_fraction": share.value})
    elif share:
        report.already(share, "nothing is held out of the training data")
    if tests:
        _test_data(report, tests, _listed(report, keys, tests))
    return bool(tests or (share and share.number))


def _template(report: ConversionReport, keys: Section) -> None:
    if key := keys.take("chat_template_kwargs"):
        report.carry(key, chat_template_kwargs=key.item.plain(typed_scalar))
    text, named = keys.take("chat_template_jinja"), keys.take("chat_template")
    if text and (named is None or named.word == "jinja"):
        _own_template(report, text)
    elif text:
        report.ignore(text, "chat_template names another")
    if named and named.word in ("jinja", "tokenizer_default"):
        report.already(named, "the given template, or else the tokenizer's, is used")
    elif named:
        _named_template(report, named, report.recipe.get("model") or "")


def _own_template(report: ConversionReport, key: Key) -> None:
    """Carries over chat_template_jinja, which is a template's text or its file's path."""
    if "{" in str(key.value):
        report.carry_as_a_file(key, "chat_template", str(key.value))
    else:
        report.carry(key, chat_template=key.value)


def _named_template(report: ConversionReport, key: Key, model: str) -> None:
    """Converts one of axolotl's own templates, which exist only where it is installed."""
    package = find_spec("axolotl")
    files = Path(package.origin).parent.rglob("*.jinja") if package and package.origin else ()
    if file := next((each for each in files if each.stem == key.word), None):
        report.carry_as_a_file(key, "chat_template", file.read_text(encoding="utf-8"))
    elif _letters(Path(model).name).removeprefix("meta").startswith(_letters(key.word)):
        report.already(key, "by its name, the model's own template has this format")
        hint = "see it with --dry_run; for another, or if it has none, pass --chat_template FILE"
        report.differs(f"the template of {model} stands for axolotl's {key.value}", key, hint)
    else:
        report.refuse(key, "convert where axolotl is installed, or give chat_template_jinja")


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _listed(report: ConversionReport, keys: Section, key: Key) -> list[dict[str, Any]]:
    return [source for entry in keys.inside(key) for source in _sources(report, entry)]


def _sources(report: ConversionReport, keys: Section) -> list[dict[str, Any]]:
    source = common.convert_source(report, keys)
    if kind := keys.take("type"):
        _format(report, kind, keys)
    keys.ignore("ds_type", "a file's name tells its format")
    for key in keys.take_all("chat_template chat_template_jinja"):
        if key.word == "tokenizer_default" and not report.has("chat_template"):
            report.already(key, "the tokenizer's template is used")
        else:
            report.refuse(key, "a run has one template; move it to the top level")
    sources = [source]
    if (files := keys.take("data_files")) and source.get("path") in ("json", "csv", "parquet"):
        sources = [{"path": each} for each in spelled(files.value).split(",")]
        report.note(files, "carried over", "each is a source")
    elif files:
        report.refuse(files, "download those files, and list each as a path")
    inner = [*keys.inside(keys.take("message_property_mappings")), *keys.inside(keys.take("roles"))]
    for section in (keys, *inner):
        for key in section.take_all(" ".join(_FOUND)):
            if set(key.word.split(",")) <= set(known := _FOUND[key.own_name]):
                report.already(key, "it is found unasked")
            else:
                report.refuse(key, f"rename it in the data to {' or '.join(known)}")
        section.judge_the_rest()
    return sources


def _format(report: ConversionReport, kind: Key, keys: Section) -> None:
    if kind.word == "alpaca":
        report.carry(kind, prompt_format="alpaca")
    elif kind.word == "chat_template":
        report.already(kind, "chats are written by the template")
    elif kind.word == "completion":
        message = "documents are joined into full blocks here, with an end token between"
        report.differs(message, kind)
        if column := keys.take("field"):
            report.note(column, "carried over", "text_column")
        report.carry(kind, text_column=column.value if column else "text")
    else:
        report.refuse(kind, "the formats here are alpaca, chat_template and completion")


def _test_data(report: ConversionReport, key: Key, sources: list[dict[str, Any]]) -> None:
    for source in sources:
        split = source.pop("split", "train")
        is_a_file = bool(Path(str(source.get("path", ""))).suffix)
        if not (is_a_file and split == "train"):  # which is their name for a file's one split
            source["split"] = split
    if len(sources) == 1 and sources[0].keys() == {"path", "split"}:
        report.carry(key, eval_data=sources[0]["path"], dataset_test_split=sources[0]["split"])
    else:
        report.carry(key, eval_data=sources)


def _spacings(report: ConversionReport, keys: Section, *, evaluates: bool) -> None:
    if not evaluates:
        keys.ignore("evals_per_epoch eval_steps eval_strategy", "nothing is held out")
    keys.carry("eval_steps save_steps")
    for theirs, ours in {"evals_per_epoch": "eval_steps", "saves_per_epoch": "save_steps"}.items():
        if found := keys.take(theirs):
            common.convert_spacing(report, found, ours, found.number)
    evals, saves = map(report.recipe.get, ("eval_steps", "save_steps"))
    if evals and saves and saves % evals == 0:
        remark = "axolotl's default when saves fall on evaluations"
        report.assume(remark, load_best_model_at_end=True)
    for key in keys.take_all("eval_strategy save_strategy"):
        if key.word == "epoch":
            common.convert_spacing(report, key, key.name.replace("strategy", "steps"), per_epoch=1)
        elif key.word == "steps":
            report.already(key, "the given step counts set the interval")
        elif (key.name, key.is_on) == ("save_strategy", False):
            report.carry(key, save_minutes=0, save_at_end=False)
        elif not (key.is_on or evals):
            report.ignore(key, "what is held out is evaluated once, at the end")
        else:
            report.refuse(key, "remove it, and space evaluations and saves by their steps")


def _extras(report: ConversionReport, keys: Section) -> None:
    if key := keys.take("plugins"):
        if all(map(_KERNEL_PLUGINS.fullmatch, spelled(key.value).split(","))):
            report.ignore(key, A_KERNEL)
        else:
            report.refuse(key, "axolotl's plugins do not run here")
    if key := keys.take("unfrozen_parameters"):
        patterns = key.word.split(",")
        if "language_model" in key.word and all(map(_TEXT_PART.fullmatch, patterns)):
            report.already(key, "only a model's text part is trained")
        else:
            report.judge(key)
    wanted = {"wandb": "wandb_project" in keys.names()}
    for key in keys.take_all("use_wandb use_tensorboard use_mlflow"):
        wanted[key.name.removeprefix("use_")] = key.is_on
        report.note(key, "carried over", "report_to")
    if (mode := keys.take("wandb_mode")) and mode.word != "online":
        wanted["wandb"] = False
        report.note(mode, "carried over", "no wandb; offline, use WANDB_MODE and report_to")
    elif mode:
        report.judge(mode)
    if trackers := [name for name, is_on in wanted.items() if is_on]:
        report.assume("the trackers that the file names", report_to=trackers)
