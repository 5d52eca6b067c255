"""The options of the built-in trainer, declared once, and their resolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from launcher.config.document import read_document
from launcher.config.layers import Layer, Merge, canonical
from launcher.config.options import Options, by_any_name, declared, option
from launcher.config.settings import KEYS_BY_ANY_NAME, MODEL_PARALLEL_SIZES, Settings
from launcher.config.structures import (
    SourceSpec,
    Weight,
    parse_arguments,
    parse_sources,
    typed_scalar,
)
from launcher.diagnostics import DEFAULT, Diagnostic, Source, error, warning
from launcher.terminal import counted

Fraction = Annotated[float, Field(ge=0, lt=1)]
Task = Literal["train", "pretrain"]


@dataclass(frozen=True, kw_only=True)
class TokenOptions(Options):
    """How rows become tokens. That code is given nothing else, and all of this keys its cache."""

    text_column: str | None = option(None, "The column of plain text.", means="words")
    prompt_column: str | None = option(
        None, "The column of prompts, which carry no loss.", means="words"
    )
    completion_column: str | None = option(None, "The column of completions.", means="words")
    chat_template: str | None = option(
        None,
        "A Jinja file that replaces the tokenizer's chat template.",
        remote=False,
    )
    chat_template_kwargs: dict[str, Any] | None = option(
        None,
        'Arguments of the chat template, as JSON, such as {"enable_thinking": false}.',
        parser=parse_arguments,
    )
    assistant_only_loss: bool = option(
        True, "Train on the assistant's turns and on completions alone; false trains on all text."
    )
    prompt_format: Literal["auto", "plain", "alpaca", "chat"] = option(
        "auto",
        "How a prompt and its completion are written. auto is plain, "
        "or chat for Alpaca data that has a system prompt or a history.",
    )
    max_length: Annotated[int, Field(ge=2, le=2**24)] | None = option(
        None,
        "Tokens in a block of text, and in a row at most. "
        "By default 1024, or the model's limit if that is less.",
        aliases=("max_seq_length", "block_size"),
    )


@dataclass(frozen=True, kw_only=True)
class DataOptions(TokenOptions):
    """Which rows there are, and how they make up an epoch."""

    data: str | tuple[dict[str, Any], ...] = option(
        None,
        "Files, folders, globs, folders saved by datasets, or Hub names. "
        "In a recipe, each may have a path, config, split, revision, weight and max_rows.",
        parser=parse_sources,
        remote=False,
    )
    data_weights: tuple[Weight, ...] = option(
        (), "Each source's share of the rows, such as 3,1. By default each row counts once."
    )
    dataset_config_name: str | None = option(
        None, "The configuration of a Hub dataset.", means="words"
    )
    dataset_train_split: str | None = option(
        None, "The split to train on. By default train.", means="words"
    )
    dataset_test_split: str | None = option(
        None,
        "The split to evaluate on: of eval_data if that is given, else of DATA.",
        means="words",
    )
    packing: bool = option(False, "Pack whole rows up to max_length. batch_size then counts packs.")
    eval_data: str | None = option(None, "Data to evaluate on, in any form that DATA takes.")
    eval_fraction: Fraction = option(
        0.0, "Hold out this share of each source's rows to evaluate on."
    )

    def sources(self) -> list[SourceSpec]:
        entries = [{"path": self.data}] if isinstance(self.data, str) else self.data or ()
        return [SourceSpec(**entry) for entry in entries]

    def weights(self) -> list[float]:
        """One for each source, or none."""
        return list(self.data_weights) or [each.weight for each in self.sources() if each.weight]


@dataclass(frozen=True, kw_only=True)
class Recipe(DataOptions):
    """What to train, on what, and for how long. Names follow transformers' Trainer."""

    model: str = option(
        None,
        "A model's name on the Hub, or its folder. For pretrain, also a config.json.",
        aliases=("model_name_or_path",),
        means="input or Hub name",
    )
    tokenizer: str | None = option(
        None,
        "A name or a folder. By default the model's.",
        aliases=("tokenizer_name",),
        means="input or Hub name",
    )
    trust_remote_code: bool = option(
        False, "Run code that comes with the model.", remote=False, per_start=True
    )
    safetensors_only: bool = option(False, "Refuse weights stored as pickles.", remote=False)
    attn_implementation: (
        Literal["eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3"] | None
    ) = option(None, "transformers' attention. Only sdpa, the usual default, packs rows.")
    tuned: bool = option(True, "Pack rows and chunk the loss where the model allows it.")

    cache_dir: str | None = option(
        None,
        "Where tokenized data is kept. By default in datasets' cache.",
        means="output",
        per_machine=True,
        remote=False,
    )

    epochs: Annotated[float, Field(gt=0, le=1e6)] = option(
        1.0, "Passes over the data.", aliases=("num_train_epochs",)
    )
    max_steps: PositiveInt | None = option(
        None, "Optimizer steps, in place of epochs.", spellings={"-1": None}
    )
    batch_size: PositiveInt = option(
        4, "Rows per rank and pass.", aliases=("per_device_train_batch_size",)
    )
    gradient_accumulation_steps: PositiveInt = option(1, "Passes per optimizer step.")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = option(
        42, "Of the data order, dropout and new weights."
    )

    learning_rate: NonNegativeFloat = option(
        5e-5, "The peak. LoRA defaults to 2e-4, and pretrain to 6e-4.", aliases=("lr",)
    )
    lr_scheduler_type: Literal[
        "linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"
    ] = option("linear", "How the learning rate falls after the warm-up.")
    warmup_steps: NonNegativeFloat | Literal["all"] = option(
        0.03, "Steps of warm-up, below 1 their share of the run, or all.", spellings={"all": "all"}
    )
    weight_decay: NonNegativeFloat = option(0.0, "AdamW's. Norms and biases are spared.")
    adam_beta1: Fraction = option(0.9, "AdamW's first beta.")
    adam_beta2: Fraction = option(0.999, "AdamW's second beta.")
    adam_epsilon: PositiveFloat = option(1e-8, "AdamW's epsilon.")
    max_grad_norm: NonNegativeFloat = option(1.0, "Clip the global gradient norm; 0 does not.")

    lora_rank: NonNegativeInt = option(
        0, "Train a LoRA adapter of this rank; 0 trains all weights.", aliases=("lora_r",)
    )
    lora_alpha: PositiveFloat | None = option(None, "By default twice the rank.")
    lora_dropout: Fraction = option(0.0, "Dropout on the adapter's input.")
    lora_target_modules: tuple[str, ...] = option(
        (),
        "Names such as q_proj,v_proj. By default every linear layer but the head.",
        means="words",
    )

    eval_steps: NonNegativeInt = option(0, "Evaluate every N steps, as well as at the end.")
    eval_on_start: bool = option(False, "Also evaluate before the first step.")

    output_dir: str = option(
        "runs/default", "The run folder.", means="output", remote=False, per_start=True
    )
    overwrite_output_dir: bool = option(
        False, "Replace the run in that folder.", remote=False, per_start=True
    )
    resume: bool = option(
        False,
        "Continue from the newest sound checkpoint, or start if there has never been one.",
        remote=False,
        per_start=True,
    )
    save_steps: NonNegativeInt = option(0, "Save a checkpoint every N steps.")
    save_minutes: NonNegativeFloat = option(30.0, "Save when the last checkpoint is this old.")
    save_at_end: bool = option(True, "Save a checkpoint after the last step, beside the model.")
    save_total_limit: NonNegativeInt = option(3, "Checkpoints to keep; 0 keeps all.")
    save_dtype: Literal["source", "fp32", "bf16", "fp16"] = option(
        "source",
        "The dtype of the saved model. An adapter's source is fp32.",
        spellings={"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"},
    )
    report_to: tuple[str, ...] = option(
        (),
        "accelerate's trackers, such as tensorboard.",
        spellings={"none": ()},
        remote=False,
        means="words",
    )
    trace: bool = option(
        False, "Write a profiler trace of three early steps to trace.json.", per_start=True
    )

    def inputs(self) -> list[tuple[str, str]]:
        """The files and folders that the run may read, each with its option."""
        paths = [
            (key, getattr(self, key))
            for key, each in self.declarations.items()
            if each.is_path and each.means != "output" and key != "data"
        ]
        return [*(("data", each.path) for each in self.sources()), *(p for p in paths if p[1])]


@dataclass(frozen=True)
class RecipeShorthands:
    """Other ways to say a training option. Each layer's are folded before the merge."""

    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = option(
        None, "warmup_steps as a share of the run, from 0 to 1."
    )


RECIPE = declared(Recipe)
RECIPE_KEYS = RECIPE | declared(RecipeShorthands)
RECIPE_BY_ANY_NAME = by_any_name(RECIPE_KEYS)


def read_recipe(path: Path) -> Layer:
    document = read_document(path, Source.RECIPE)
    layer = Layer(Source.RECIPE, RECIPE_BY_ANY_NAME, diagnostics=list(document.diagnostics))
    for name, item in document.items.items():
        if canonical(name) in KEYS_BY_ANY_NAME:
            message = f"{name} is a setting, not a training option"
            hint = f"put it in the profile, or pass --{name}"
            layer.refuse("misplaced-key", message, item.origin, hint=hint)
        else:
            scalar = typed_scalar if canonical(name) == "chat_template_kwargs" else str
            layer.read(name, item.plain(scalar), item.origin)
    return layer


def resolve_recipe(task: Task, layers: Sequence[Layer]) -> Recipe:
    """The result's diagnostics may hold errors."""
    merge = Merge(RECIPE, map(_fold, layers))
    if task == "pretrain" or merge["lora_rank"]:
        merge.defaults["learning_rate"] = 6e-4 if task == "pretrain" else 2e-4
    if merge["max_steps"] and merge.level("epochs") > merge.level("max_steps"):
        merge.set_aside("max_steps", None, cause="epochs")
    if task == "pretrain" and merge["lora_rank"]:
        message = "lora_rank would freeze the random weights that pretrain starts from"
        merge.refuse("cannot-work", message, "lora_rank", hint="use `launcher train`")
    if merge["overwrite_output_dir"] and merge["resume"]:
        message = "resume and overwrite_output_dir contradict each other"
        merge.refuse("conflict", message, "resume", "overwrite_output_dir", hint="pass one")
    _check_weights(merge)
    _check_rivals(merge, "eval_data", "eval_fraction")
    _check_rivals(merge, "dataset_test_split", "eval_fraction")
    _check_rivals(merge, "text_column", "prompt_column")
    _check_rivals(merge, "text_column", "completion_column")
    _check_dependents(merge)
    return merge.freeze(Recipe)


def _fold(layer: Layer) -> Layer:
    layer = layer.copy()
    if ratio := layer.entries.pop("warmup_ratio", None):
        layer.say("warmup_steps", "all" if ratio.value == 1 else ratio.value, ratio.origin)
    return layer


def _check_weights(merge: Merge) -> None:
    sources = merge["data"] if isinstance(merge["data"], tuple) else [{}]
    weighted, weights = sum("weight" in each for each in sources), merge["data_weights"]
    if weights and weighted and merge.level("data") > merge.level("data_weights"):
        merge.set_aside("data_weights", (), cause="data")
    elif weights and weighted and merge.level("data") == merge.level("data_weights"):
        merge.refuse(
            "conflict", "data_weights and a source's weight exclude each other", "data_weights"
        )
    elif weights and len(weights) != len(sources):
        message = f"data_weights has {len(weights)} for {counted(len(sources), 'source')}"
        merge.refuse("bad-value", message, "data_weights", hint="give one for each source")
    elif not weights and 0 < weighted < len(sources):
        merge.refuse("bad-value", "only some sources have a weight", "data", hint="give each one")


def _check_rivals(merge: Merge, *keys: str) -> None:
    if all(merge[key] for key in keys):
        earlier, later = sorted(keys, key=merge.level)
        if merge.level(earlier) < merge.level(later):
            merge.set_aside(earlier, merge.defaults[earlier], cause=later)
        else:
            merge.refuse("conflict", f"{earlier} and {later} exclude each other", *keys)


def _check_dependents(merge: Merge) -> None:
    needs = {
        **dict.fromkeys(["lora_alpha", "lora_dropout", "lora_target_modules"], ("lora_rank",)),
        **dict.fromkeys(
            ["eval_steps", "eval_on_start"], ("eval_data", "eval_fraction", "dataset_test_split")
        ),
    }
    for key, owners in needs.items():
        overridden = max(map(merge.level, owners)) > merge.level(key)
        if merge[key] and not any(merge[owner] for owner in owners) and not overridden:
            merge.refuse("cannot-work", f"{key} needs {' or '.join(owners)}", key)
    if merge["max_steps"] and merge.level("epochs") == merge.level("max_steps"):
        message = "epochs has no effect beside max_steps"
        merge.report(warning("no-effect", message, merge.origin("epochs")))
    if merge["lr_scheduler_type"] == "constant":
        if merge.given("warmup_steps") and merge["warmup_steps"]:
            message = "warmup_steps has no effect under the constant schedule"
            hint = "use constant_with_warmup"
            merge.report(warning("no-effect", message, merge.origin("warmup_steps"), hint=hint))
        merge.force("warmup_steps", 0.0, DEFAULT)


def check_complete(recipe: Recipe) -> list[Diagnostic]:
    hints = {"model": "pass --model", "data": "pass it as the first argument"}
    return [
        error("missing-key", f"no {key} is given", hint=hint)
        for key, hint in hints.items()
        if not (
            getattr(recipe, key)
            or any(each.message.lower().startswith(f"{key} cannot") for each in recipe.diagnostics)
        )
    ]


def check_trainable(settings: Settings, recipe: Recipe) -> list[Diagnostic]:
    """What the built-in trainer cannot do under these settings."""
    found = [
        error(
            "cannot-work",
            f"the built-in trainer does not use {key}",
            settings.origin(key),
            hint=f"pass --{key} 1, or start your own script with `launcher run`",
        )
        for key in MODEL_PARALLEL_SIZES
        if getattr(settings, key) > 1
    ]
    if settings.is_fsdp1 and not settings.fsdp_use_orig_params:
        wishes = {"lora_rank": "freeze some of them", "weight_decay": "spare norms and biases"}
        found += [
            error(
                "cannot-work",
                f"fsdp_use_orig_params: false makes parameters flat, so {key} cannot {wish}",
                settings.origin("fsdp_use_orig_params"),
                recipe.origin(key),
                hint="pass --fsdp_use_orig_params true",
            )
            for key, wish in wishes.items()
            if getattr(recipe, key)
        ]
    return found
