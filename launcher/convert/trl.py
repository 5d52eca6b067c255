"""TRL's SFT configs, and those of the alignment handbook, which mixes datasets its own way."""

from typing import Any

from launcher.convert import common
from launcher.convert.report import ConversionReport, Key, Section

_THE_SAME = """model_name_or_path per_device_train_batch_size num_train_epochs
    lr_scheduler_type max_length max_seq_length packing eos_token report_to project load_in_4bit
    assistant_only_loss completion_only_loss chat_template_path dataset_text_field"""
_OUR_COLUMNS = {"messages", "text", "prompt", "completion", "tools", "chat_template_kwargs"}


def convert_trl(report: ConversionReport, keys: Section) -> None:
    common.convert_trainer_keys(report, keys)
    keys.carry(_THE_SAME)
    if (key := keys.take("model_revision")) and key.value != "main":
        report.carry(key, model_revision=key.value)
    elif key:
        report.already(key, "main is taken unasked")
    report.assume("TRL's default", batch_size=8, learning_rate=2e-5, max_length=1024)
    report.assume("TRL's default", fsdp_activation_checkpointing=True)
    if not report.recipe.get("max_steps"):
        report.assume("TRL's default", epochs=3)
    if not report.has("warmup_ratio"):
        report.assume("TRL's default", warmup_steps=0)
    if not report.recipe.get("assistant_only_loss"):
        report.assume("TRL trains on all turns of a chat", assistant_only_loss=False)
        report.assume("and on no prompt that has a completion", completion_only_loss=True)
    if key := keys.take("chat_template"):
        report.carry_as_a_file(key, "chat_template", str(key.value))
    keys.ignore("dtype torch_dtype", "trained weights keep an fp32 copy; see --param_dtype")
    common.check_schedule(report, keys)
    _adapter(report, keys)
    _saving(report, keys)
    _data(report, keys, evaluates=_evaluation(report, keys))


def _adapter(report: ConversionReport, keys: Section) -> None:
    switch = keys.take("use_peft")
    if switch:
        report.note(switch, "carried over", "lora_rank" if switch.is_on else "no adapter")
    common.convert_lora(report, keys, is_on=(is_on := bool(switch and switch.is_on)))
    if not is_on:
        return
    report.assume("TRL's default", lora_rank=16, lora_alpha=32, lora_dropout=0.05)
    common.assume_peft_targets(report)
    if report.recipe.get("lora_target_modules") == ("all-linear",):
        del report.recipe.entries["lora_target_modules"]


def _saving(report: ConversionReport, keys: Section) -> None:
    strategy = keys.take("save_strategy")
    if strategy and not strategy.is_on:
        report.carry(strategy, save_minutes=0, save_at_end=False)
        keys.ignore("save_steps", "nothing is saved")
    else:
        _spacing(report, keys, strategy, "save_steps")
    keys.ignore("logging_strategy", "metrics.jsonl has every step")


def _evaluation(report: ConversionReport, keys: Section) -> bool:
    """Converts the evaluation strategy, and returns whether the run evaluates."""
    strategy = keys.take("eval_strategy") or keys.take("evaluation_strategy")
    keys.ignore("do_eval", "eval_strategy decides")
    if strategy and strategy.is_on:
        _spacing(report, keys, strategy, "eval_steps")
        if strategy.word == "steps":
            report.assume("that of logging", eval_steps=report.recipe.get("logging_steps") or 10)
        return True
    for key in filter(None, [strategy, keys.take("eval_steps")]):
        report.already(key, "there is no evaluation")
    return False


def _spacing(report: ConversionReport, keys: Section, strategy: Key | None, steps: str) -> None:
    """Converts a strategy with its key `steps`, which is eval_steps or save_steps."""
    if strategy and strategy.word == "epoch":
        common.convert_spacing(report, strategy, steps, per_epoch=1)
        keys.ignore(steps, "the strategy is epoch")
    elif strategy and strategy.word != "steps":
        report.refuse(strategy, "it takes no, steps or epoch")
    elif strategy:
        report.already(strategy, f"{steps} counts steps")
    keys.carry(steps)


def _data(report: ConversionReport, keys: Section, *, evaluates: bool) -> None:
    mixture, listed = keys.take("dataset_mixture"), keys.take("datasets")
    own = "dataset_config dataset_config_name dataset_train_split dataset_test_split"
    if not (mixture or listed) and (name := keys.take("dataset_name")):
        report.carry(name, data=name.value)
        if not evaluates:
            keys.ignore("dataset_test_split", "there is no evaluation")
        keys.carry(own)
        if evaluates:
            report.assume("TRL's default", dataset_test_split="test")
        return
    keys.ignore(f"dataset_name {own}", "the list of datasets names the data")
    for section in keys.inside(mixture) or [keys]:
        if listed := listed or section.take("datasets"):
            report.carry(listed, data=[_source(report, each) for each in section.inside(listed)])
        if key := section.take("test_split_size"):
            report.carry(key, **{"eval_rows" if key.word.isdigit() else "eval_fraction": key.value})
        if section is not keys:
            section.ignore("seed", "it only draws which rows are held out or left out")
            section.judge_the_rest()


def _source(report: ConversionReport, keys: Section) -> dict[str, Any]:
    source = common.convert_source(report, keys, id="path", config="config")
    if columns := keys.take("columns"):
        if (names_kept := set(columns.word.split(","))) == {"text"}:
            report.carry(columns, text_column="text")
        elif names_kept == {"prompt", "completion"}:
            report.carry(columns, prompt_column="prompt", completion_column="completion")
        elif names_kept <= _OUR_COLUMNS:
            report.already(columns, "a row's shape tells which columns are read")
        else:
            report.refuse(columns, "supervised data has none of these; for DPO, `launcher run`")
    if weight := keys.take("weight"):
        _share(report, weight, source)
    keys.judge_the_rest()
    return source


def _share(report: ConversionReport, key: Key, source: dict[str, Any]) -> None:
    """Converts their weight, the part of a dataset that is kept. Ours is a share of the mix."""
    percent = round(100 * key.number, 6)
    if percent == 100:
        report.already(key, "each row comes once an epoch")
    elif percent in range(1, 100) and "[" not in (split := source.get("split", "train")):
        source["split"] = f"{split}[:{percent:.0f}%]"
        report.note(key, "carried over", f"split: {source['split']}")
        message = f"the first {percent:.0f}% of {split} stand for a random {percent:.0f}%"
        report.differs(message, key)
    else:
        report.refuse(key, "only whole percents below 100 make a slice; use a source's max_rows")
