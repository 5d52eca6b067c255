"""The options of the built-in trainer, declared once, and the parsers of structured values."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from launcher.config.layers import canonical
from launcher.config.options import BadValue, Options, by_any_name, declared, option, reason_of
from launcher.config.settings import KEYS_BY_ANY_NAME
from launcher.diagnostics import did_you_mean, spelled

Weight = Annotated[float, Field(gt=0, le=1e12, allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
SOURCE_LISTS = ("data", "eval_data")  # the options that take one source or several
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
Task = Literal["train", "pretrain"]


class SourceSpec(BaseModel):
    """One source of data, as the user gave it."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    path: Annotated[str, Field(min_length=1)]
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    weight: Weight | None = None
    max_rows: PositiveInt | None = None
    streaming: bool | None = None  # in place of the option, for this source


def parse_sources(raw: Any) -> str | tuple[dict[str, Any], ...]:
    """Returns a dict for each source, or the text of a lone path."""
    if raw == [""]:
        raise BadValue("it is empty", "is a shell variable unset?")
    entries = tuple(map(_source, raw if isinstance(raw, list | tuple) else [raw]))
    if not entries:
        raise BadValue("it names no source")
    return entries[0]["path"] if [list(each) for each in entries] == [["path"]] else entries


def parse_sources_as_json(raw: Any) -> str | tuple[dict[str, Any], ...]:
    try:
        return parse_sources(json.loads(raw) if isinstance(raw, str) else raw)
    except (json.JSONDecodeError, RecursionError):
        raise BadValue("it takes a JSON list", """such as '[{"path": "a.txt"}]'""") from None


def parse_eval_sources(raw: Any) -> str | tuple[dict[str, Any], ...]:
    """Returns what `parse_sources` does. In a flag, a source may be a JSON object."""
    listed = raw if isinstance(raw, list | tuple) else [raw]
    if "" in listed:
        raise BadValue("it is empty", "is a shell variable unset?")
    decoded = [parse_arguments(each) if str(each).startswith('{"') else each for each in listed]
    entries = source_entries(parse_sources(decoded))
    if any("weight" in each for each in entries):
        raise BadValue("a source has a weight", "every row is evaluated once; take the weight out")
    if any(each.get("streaming") for each in entries):
        raise BadValue("a source is streamed", "evaluation data is read again and again; cache it")
    return parse_sources([each for i, each in enumerate(entries) if each not in entries[:i]])


def _source(raw: Any) -> dict[str, Any]:
    given = {canonical(k): v for k, v in raw.items()} if isinstance(raw, Mapping) else {"path": raw}
    keys = SourceSpec.model_fields
    if unknown := next((key for key in given if key not in keys), None):
        hint = did_you_mean(unknown, keys) or f"a source has {', '.join(keys)}"
        raise BadValue(f"{unknown} is not a key of a source", hint)
    if isinstance(given.get("path"), str | PurePath):
        if "\0" in str(given["path"]):
            raise BadValue("it holds a NUL character")
        given["path"] = os.path.expanduser(str(given["path"]).removeprefix("file://"))
    try:
        return SourceSpec(**given).model_dump(exclude_none=True)
    except ValidationError as invalid:
        key = invalid.errors()[0]["loc"][0]
        raise BadValue(f"a source's {key}: {reason_of(invalid)}") from None


def parse_overrides(raw: Any) -> dict[str, Any] | None:
    return parse_arguments(raw, example='{"attention_dropout": 0.1}')


def parse_arguments(raw: Any, example: str = '{"enable_thinking": false}') -> dict[str, Any] | None:
    try:
        arguments = json.loads(raw) if isinstance(raw, str) else raw
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise BadValue("it takes a JSON object", f"such as '{example}'")
    return dict(arguments) or None


def parse_tokens(raw: Any) -> int:
    """Returns a number of tokens, such as 10B, 1.5T or 2e9."""
    found = re.fullmatch(r"([\d_.]+(?:e\+?\d{1,2})?) ?([kmbgt]?)", spelled(raw).strip().lower())
    with suppress(ValueError, OverflowError):
        if found and (count := round(float(found[1]) * _MULTIPLES[found[2]])) > 0:
            return count
    raise BadValue("it takes a number of tokens", "such as 500M, 10B or 1.5T")


def parse_steps(raw: Any) -> str | None:
    """Returns steps and ranges of steps as one text, such as 120-140,200."""
    words = re.sub(r"\s*[-\u2013]\s*", "-", spelled(raw)).replace(",", " ").split()
    if words == ["none"]:
        return None
    for word in words:
        found = re.fullmatch(r"([1-9][0-9]{0,11})(?:-([1-9][0-9]{0,11}))?", word)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise BadValue(f"{word} is not a step or a range of steps", "such as 120-140,200")
    return ",".join(words) or None


@dataclass(frozen=True)
class StepRanges:
    ranges: tuple[range, ...]

    @classmethod
    def of(cls, text: str | None) -> "StepRanges":
        ends = (each.split("-") for each in text.split(",")) if text else ()
        return cls(tuple(range(int(each[0]), int(each[-1]) + 1) for each in ends))

    def __contains__(self, step: object) -> bool:
        return any(step in each for each in self.ranges)


def typed_scalar(text: str) -> Any:
    """Returns a recipe's scalar with its type, since a template tells false from "false"."""
    with suppress(ValueError):
        return json.loads(text.lower()) if text.lower() in ("true", "false") else int(text)
    return float(text) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) else text


def source_entries(data: str | Sequence[dict[str, Any]] | None) -> Sequence[dict[str, Any]]:
    """Returns the result of `parse_sources` as a list, also where it is a lone path."""
    return [{"path": data}] if isinstance(data, str) else data or ()


def _whole_from_one(value: float) -> float:
    if value >= 1 and value != int(value):
        raise ValueError("from 1 on, it takes a whole number")
    return value if 0 < value < 1 else int(value)


Spacing = Annotated[NonNegativeFloat, AfterValidator(_whole_from_one)]  # steps, or a share of all


@dataclass(frozen=True, kw_only=True)
class TokenOptions(Options):
    """How rows become tokens. Tokenizing sees no other option, and these key its cache."""

    text_column: str | None = option(
        None, "The column of plain text.", aliases=("dataset_text_field",), means="words"
    )
    prompt_column: str | None = option(
        None, "The column of prompts, which carry no loss.", means="words"
    )
    completion_column: str | None = option(None, "The column of completions.", means="words")
    chat_template: str | None = option(
        None,
        "A Jinja file that replaces the tokenizer's chat template.",
        aliases=("chat_template_path",),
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
    completion_only_loss: bool | None = option(
        None, "Overrides assistant_only_loss for rows with a prompt and a completion."
    )
    prompt_format: Literal["auto", "plain", "alpaca", "chat"] = option(
        "auto",
        "How a prompt and its completion are written. auto is plain, "
        "or chat for Alpaca data that has a system prompt or a history.",
    )
    max_length: Annotated[int, Field(ge=2, le=2**24)] | None = option(
        None,
        "Cut rows at so many tokens, and give blocks of text and packs this length. By default "
        "rows stay whole, and blocks and packs have 1024, or the model's limit if that is less.",
        aliases=("max_seq_length", "block_size"),
    )

    @property
    def spares_prompts(self) -> bool:
        """Whether the prompt carries no loss, in rows that have a prompt and a completion."""
        own = self.completion_only_loss
        return self.assistant_only_loss if own is None else own


@dataclass(frozen=True, kw_only=True)
class DataOptions(TokenOptions):
    """Which rows there are, and how they make up an epoch."""

    data: str | tuple[dict[str, Any], ...] = option(
        None,
        "Files, folders, globs, URLs, token files, folders saved by datasets, or Hub names. "
        "In a recipe, each may have a path, config, split, revision, weight, max_rows "
        "and streaming.",
        parser=parse_sources,
    )
    data_weights: tuple[Weight, ...] = option(
        (), "Each source's share of the rows, such as 3,1. By default each row counts once."
    )
    dataset_config_name: str | None = option(
        None, "The configuration of a Hub dataset.", aliases=("dataset_config",), means="words"
    )
    dataset_train_split: str | None = option(
        None, "The split to train on. By default train.", means="words"
    )
    dataset_test_split: str | None = option(
        None,
        "The split to evaluate on: of eval_data if that is given, else of DATA.",
        means="words",
    )
    streaming: bool = option(
        False,
        "Start at once, and tokenize ahead of the steps. It needs max_steps or max_tokens.",
        aliases=("dataset_streaming",),
    )
    packing: bool = option(False, "Pack whole rows up to max_length. batch_size then counts packs.")
    eval_data: str | tuple[dict[str, Any], ...] | None = option(
        None,
        "Data to evaluate on, in any form that DATA takes. "
        "Repeat the flag, or give a list in a recipe, for several sets, each with its own loss.",
        parser=parse_eval_sources,
    )
    eval_fraction: Fraction = option(
        0.0, "Hold out this share of each source's rows to evaluate on."
    )
    eval_rows: NonNegativeInt = option(0, "Hold out about so many rows of all sources together.")

    @property
    def holds_out(self) -> bool:
        return bool(self.eval_fraction or self.eval_rows)

    def sources(self) -> list[SourceSpec]:
        return [SourceSpec(**entry) for entry in source_entries(self.data)]

    def eval_sources(self) -> list[SourceSpec]:
        return [SourceSpec(**entry) for entry in source_entries(self.eval_data)]

    @property
    def streams(self) -> bool:
        return any(self.streaming if s.streaming is None else s.streaming for s in self.sources())

    def weights(self) -> list[float]:
        """Returns one weight for each source, or an empty list."""
        return list(self.data_weights) or [each.weight for each in self.sources() if each.weight]


@dataclass(frozen=True, kw_only=True)
class Recipe(DataOptions):
    """What to train, on what, and for how long. Names follow transformers' Trainer."""

    model: str = option(
        None,
        "A model or a LoRA adapter, by its Hub name or folder, or a finished run's folder. "
        "For pretrain, also a config.json.",
        aliases=("model_name_or_path",),
        means="input or Hub name",
    )
    model_revision: str | None = option(
        None,
        "A branch, tag or commit on the Hub. A resume keeps the first start's commit.",
        means="words",
    )
    config_overrides: dict[str, Any] | None = option(
        None,
        """Changes to the model's config, as JSON, such as {"output_router_logits": true}.""",
        parser=parse_overrides,
    )
    tokenizer: str | None = option(
        None,
        "The tokenizer's name or folder. By default the model's.",
        aliases=("tokenizer_name",),
        means="input or Hub name",
    )
    add_tokens: tuple[str, ...] = option(
        (),
        "Tokens to add, such as <a>,</a>. The embeddings grow to hold them.",
        means="words",
        verbatim=True,
    )
    eos_token: str | None = option(
        None, "The end token, in place of the tokenizer's.", means="words"
    )
    trust_remote_code: bool = option(
        False, "Run code that comes with the model.", remote=False, per_start=True
    )
    safetensors_only: bool = option(False, "Refuse weights stored as pickles.", remote=False)
    attn_implementation: (
        Literal["eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3"] | None
    ) = option(None, "transformers' attention. Rows are packed only by default, or with sdpa.")
    tuned: bool = option(True, "Leave out padding and chunk the loss, where the model allows it.")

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
    max_tokens: PositiveInt | None = option(
        None, "The run's length in tokens, such as 10B, in place of epochs.", parser=parse_tokens
    )
    batch_size: PositiveInt = option(
        4,
        "The micro-batch size: rows per rank in one forward pass.",
        aliases=("per_device_train_batch_size",),
    )
    gradient_accumulation_steps: PositiveInt = option(1, "Passes per optimizer step.")
    global_batch_size: Annotated[int, Field(ge=1, le=2**24)] | None = option(
        None,
        "Rows in an optimizer step, on any number of ranks. It sets the gradient accumulation. "
        "By default ranks x batch_size x gradient_accumulation_steps.",
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = option(
        42, "Seeds the data order, dropout and new weights.", affects_training=True
    )

    learning_rate: NonNegativeFloat = option(
        5e-5,
        "The peak rate. LoRA defaults to 2e-4, and pretrain to 6e-4.",
        aliases=("lr",),
        affects_training=True,
    )
    lr_scheduler_type: Literal[
        "linear",
        "cosine",
        "constant",
        "constant_with_warmup",
        "inverse_sqrt",
        "warmup_stable_decay",
    ] = option(
        "linear",
        "How the learning rate falls after the warm-up.",
        spellings={"cosine_with_min_lr": "cosine"},
        affects_training=True,
    )
    num_decay_steps: Spacing = option(
        0.1,
        "The last steps of warmup_stable_decay, in which the rate falls. Below 1, a share.",
        affects_training=True,
    )
    min_lr: NonNegativeFloat = option(
        0.0, "The learning rate falls to this floor.", affects_training=True
    )
    min_lr_rate: Annotated[float, Field(ge=0, le=1)] = option(
        0.0, "The floor as a share of the peak.", aliases=("min_lr_ratio",), affects_training=True
    )
    warmup_steps: NonNegativeFloat | Literal["all"] = option(
        0.03,
        "Steps of warm-up, below 1 their share of the run, or all.",
        spellings={"all": "all"},
        affects_training=True,
    )
    optim: Literal["adamw", "adamw_8bit", "muon"] = option(
        "adamw",
        "adamw_8bit keeps its moments in 8 bits. "
        "muon is for the blocks' matrices, with AdamW for the rest.",
        spellings=dict.fromkeys(["adamw_torch", "adamw_torch_fused"], "adamw")
        | dict.fromkeys(["adamw_torch_8bit", "adamw_bnb_8bit"], "adamw_8bit"),
        refused={
            "paged_adamw_8bit": "nothing is paged here; use adamw_8bit, and offload if need be",
            "paged_adamw_32bit": "nothing is paged here; use adamw, and offload if need be",
        },
    )
    param_dtype: Literal["fp32", "bf16"] = option(
        "fp32",
        "The dtype of trained weights. bf16 keeps no master copy, and rounds stochastically.",
        spellings={"float32": "fp32", "bfloat16": "bf16"},
        affects_training=True,
    )
    weight_decay: NonNegativeFloat = option(
        0.0, "AdamW's weight decay. Norms and biases get none.", affects_training=True
    )
    adam_beta1: Fraction = option(0.9, "AdamW's first beta.", affects_training=True)
    adam_beta2: Fraction = option(0.999, "AdamW's second beta.", affects_training=True)
    adam_epsilon: PositiveFloat = option(1e-8, "AdamW's epsilon.", affects_training=True)
    max_grad_norm: NonNegativeFloat = option(
        1.0, "Clip the global gradient norm to this; 0 turns clipping off.", affects_training=True
    )
    skip_spikes: bool = option(
        False,
        "Leave out an update whose loss or gradient norm is not finite, or unusually high.",
        affects_training=True,
    )
    skip_steps: str | None = option(
        None,
        "Leave out these steps' rows and updates, such as 120-140,200. Later steps keep theirs.",
        parser=parse_steps,
        means="words",
        affects_training=True,
    )

    lora_rank: NonNegativeInt = option(
        0, "Train a LoRA adapter of this rank; 0 trains all weights.", aliases=("lora_r",)
    )
    load_in_4bit: bool = option(False, "QLoRA: keep the blocks' frozen matrices in 4-bit NF4.")
    lora_alpha: PositiveFloat | None = option(
        None, "LoRA's alpha. By default twice the rank.", affects_training=True
    )
    lora_dropout: Fraction = option(0.0, "Dropout on the adapter's input.", affects_training=True)
    lora_target_modules: tuple[str, ...] = option(
        (),
        "Names such as q_proj,v_proj. By default every linear layer but the head.",
        means="words",
    )
    lora_modules_to_save: tuple[str, ...] | None = option(
        None,
        "Modules that are trained whole beside the adapter, or none. "
        "By default the embeddings and the head, if the model is to learn new tokens.",
        spellings={"none": ()},
        means="words",
    )

    eval_steps: Spacing = option(
        0, "Evaluate every N steps, as well as at the end. Below 1, a share of the run."
    )
    eval_on_start: bool = option(False, "Also evaluate before the first step.")
    eval_samples: Annotated[int, Field(ge=0, le=1000)] = option(
        0, "Answer this many held-out prompts at each evaluation, in samples.jsonl."
    )
    load_best_model_at_end: bool = option(
        False, "Keep the checkpoint with the lowest evaluation loss, and make it the result."
    )
    early_stopping_patience: NonNegativeInt = option(
        0, "Stop after this many evaluations in a row without a lower loss; 0 never stops."
    )

    output_dir: str = option(
        "runs/default",
        "The run folder, on a disk or as s3://BUCKET/PATH. With a run_name, by default runs/NAME.",
        means="output",
        remote=False,
        per_start=True,
    )
    overwrite_output_dir: bool = option(
        False, "Replace the run in that folder.", remote=False, per_start=True
    )
    resume: bool = option(
        False,
        "Continue from the newest valid checkpoint, or start if there has never been one.",
        remote=False,
        per_start=True,
    )
    resume_from_checkpoint: str | None = option(
        None,
        "Go on from this checkpoint, in its own run or in a new output_dir.",
        means="checkpoint",
        remote=False,
        per_start=True,
    )
    save_steps: Spacing = option(0, "Save a checkpoint every N steps. Below 1, a share of the run.")
    save_model_steps: Spacing = option(
        0, "Save a model in models/step-N every N steps, and keep them all. Below 1, a share."
    )
    save_minutes: NonNegativeFloat = option(30.0, "Save when the last checkpoint is this old.")
    save_at_end: bool = option(True, "Save a checkpoint after the last step, beside the model.")
    save_total_limit: NonNegativeInt = option(3, "Checkpoints to keep; 0 keeps all.")
    save_dtype: Literal["source", "fp32", "bf16", "fp16"] = option(
        "source",
        "The dtype of the saved model. An adapter's source is fp32.",
        spellings={"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"},
    )
    run_name: str | None = option(
        None,
        "The run's name in lists, plots and trackers. By default the run folder's name.",
        means="words",
    )
    logging_steps: Spacing = option(
        0,
        """Show and track every Nth step. Below 1, a share of the run. 0 tracks every step, and
        shows one every few seconds. metrics.jsonl has them all.""",
    )
    project: str | None = option(
        None,
        "The trackers' project. By default WANDB_PROJECT, or fsdp-launcher.",
        means="words",
        remote=False,
    )
    report_to: tuple[str, ...] = option(
        (),
        "accelerate's trackers, such as tensorboard.",
        spellings={"none": ()},
        remote=False,
        means="words",
    )
    trace: bool = option(
        False, "Profile steps 2 to 4 on every rank, and say where the time went.", per_start=True
    )

    def inputs(self) -> list[tuple[str, str]]:
        """Returns the files and folders that the run may read, each with its option."""
        paths = [
            (key, getattr(self, key))
            for key, each in self.declarations.items()
            if each.is_path and each.means.startswith("input") and key not in SOURCE_LISTS
        ]
        return [
            *(("data", each.path) for each in self.sources()),
            *(("eval_data", each.path) for each in self.eval_sources()),
            *(p for p in paths if p[1]),
        ]


@dataclass(frozen=True)
class RecipeShorthands:
    """Other ways to give a training option. They are folded in their layer, before the merge."""

    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = option(
        None, "warmup_steps as a share of the run, from 0 to 1."
    )
    data_sources: tuple[dict[str, Any], ...] = option(
        None,
        "A recipe's list of sources as JSON, in place of DATA.",
        parser=parse_sources_as_json,
        remote=False,
    )
    lr_scheduler_kwargs: dict[str, Any] | None = option(
        None, "min_lr, min_lr_rate or num_decay_steps, as a JSON object.", parser=parse_arguments
    )


RECIPE = declared(Recipe)
RECIPE_KEYS = RECIPE | declared(RecipeShorthands)
RECIPE_BY_ANY_NAME = by_any_name(RECIPE_KEYS)
OPTIONS_BY_ANY_NAME = KEYS_BY_ANY_NAME | RECIPE_BY_ANY_NAME  # settings too
