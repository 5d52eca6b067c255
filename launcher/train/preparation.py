"""Everything that can be found out, and go wrong, before a rank starts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.tracking import get_available_trackers

from launcher.config.recipe import Recipe, Task
from launcher.data.corpus import Corpus, load_corpus
from launcher.data.sources import find_data
from launcher.data.steps import DataOrder
from launcher.diagnostics import Diagnostic, LauncherError, note, warning
from launcher.fsdp.placement import DTYPES, Placement
from launcher.fsdp.plugin import build_plugin
from launcher.fsdp.units import ignored_modules, select_units
from launcher.model.adapter import add_adapter
from launcher.model.stored import StoredModel, find_model, load_tokenizer
from launcher.terminal import counted, size

DEFAULT_MAX_LENGTH = 1024


@dataclass(frozen=True)
class Job:
    task: Task
    placement: Placement
    recipe: Recipe
    source: StoredModel
    tokenizer: Any
    max_length: int
    corpus: Corpus
    eval_corpus: Corpus | None
    weight_files: list[Path]
    parameters: int
    trained_parameters: int
    trained_layers: list[str]
    generation_config: Any
    data_files: tuple[Path, ...]

    @property
    def order(self) -> DataOrder:
        per_rank = self.recipe.batch_size * self.recipe.gradient_accumulation_steps
        ranks = self.placement.settings.num_processes
        return DataOrder(len(self.corpus), ranks * per_rank, self.recipe.seed)

    @property
    def save_dtype(self) -> torch.dtype:
        source = torch.float32 if self.recipe.lora_rank else self.source.stored_dtype
        return DTYPES.get(self.recipe.save_dtype, source)

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint."""
        config = self.source.config.to_dict()
        path = Path(self.source.name)
        return {
            "model": str(path.resolve()) if path.exists() else self.source.name,
            "model config": {key: config[key] for key in sorted(config) if key in _SHAPE_KEYS},
            "task": self.task,
            "lora_rank": self.recipe.lora_rank,
            "set of trained layers": self.trained_layers,
            "data": self.corpus.digest,
        }


_SHAPE_KEYS = {"model_type", "vocab_size", "hidden_size", "num_hidden_layers", "n_embd", "n_layer"}


def prepare_job(
    task: Task, placement: Placement, recipe: Recipe, *, for_training: bool = True
) -> Job:
    _check_trackers(recipe)
    data = find_data(recipe.data, recipe.dataset_config_name)
    held_out = recipe.eval_data and find_data(recipe.eval_data, recipe.dataset_config_name, "eval")
    if held_out and held_out.files and set(held_out.files) < set(data.files):
        data = data.without(held_out.files)
    if recipe.dataset_config_name and data.files and (not held_out or held_out.files):
        message = "dataset_config_name is for a dataset on the Hub, and the data is local"
        raise LauncherError.of("cannot-work", message, recipe.origin("dataset_config_name"))
    source = find_model(recipe.model, trust_remote_code=recipe.trust_remote_code)
    tokenizer = load_tokenizer(recipe)
    max_length = choose_max_length(recipe, source)
    model = _rehearse(source, placement, recipe)
    vocabulary = len(model.get_input_embeddings().weight)
    if len(tokenizer) > vocabulary and recipe.tokenizer:
        message = f"the tokenizer has {len(tokenizer):,} tokens, and the model {vocabulary:,}"
        raise LauncherError.of("bad-value", message, hint="raise vocab_size in the config")

    corpus = load_corpus(data, recipe, tokenizer, max_length, vocabulary, recipe.cache_dir)
    eval_corpus = None
    if held_out:
        eval_corpus = load_corpus(
            held_out, recipe, tokenizer, max_length, vocabulary, recipe.cache_dir
        )
        _require_rows(eval_corpus, 1, held_out.name, "evaluation", max_length)
    elif recipe.eval_fraction and len(corpus):
        corpus, eval_corpus = corpus.split(recipe.eval_fraction)
    rows = placement.settings.num_processes * recipe.batch_size * recipe.gradient_accumulation_steps
    _require_rows(corpus, rows if for_training else 1, data.name, "one step", max_length)

    fetches = for_training and task == "train"
    files = source.weight_files(safetensors_only=recipe.safetensors_only) if fetches else []
    parameters = list(model.parameters())
    return Job(
        *(task, placement, recipe, source, tokenizer, max_length, corpus, eval_corpus, files),
        parameters=sum(each.numel() for each in parameters),
        trained_parameters=sum(each.numel() for each in parameters if each.requires_grad),
        trained_layers=sorted(
            {
                re.sub(r"\.\d+\.", ".N.", name)
                for name, each in model.named_parameters()
                if each.requires_grad
            }
        ),
        data_files=data.files,
        generation_config=source.generation_config(),
    )


def _rehearse(source: StoredModel, placement: Placement, recipe: Recipe) -> Any:
    """An empty model, on which the adapter and the wrap policy are tried."""
    model = source.empty_model(attn_implementation=recipe.attn_implementation)
    if recipe.lora_rank:
        model = add_adapter(model, recipe)
    if placement.settings.use_fsdp:
        select_units(model, build_plugin(placement), placement.settings)
        ignored_modules(model, placement.settings.fsdp_ignored_modules)
    return model


def choose_max_length(recipe: Recipe, source: StoredModel) -> int:
    limit = source.max_positions
    if recipe.max_length and limit and recipe.max_length > limit:
        message = f"max_length: {recipe.max_length} is past the model's {limit} positions"
        raise LauncherError.of("bad-value", message, recipe.origin("max_length"))
    return recipe.max_length or min(limit or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)


def _check_trackers(recipe: Recipe) -> None:
    installed = [str(each) for each in get_available_trackers()] if recipe.report_to else []
    for name in recipe.report_to:
        if name.lower() not in installed:
            hint = f"install it; accelerate finds {', '.join(installed) or 'no tracker'} here"
            raise LauncherError.of("bad-value", f"report_to: {name} is not installed", hint=hint)


def _require_rows(corpus: Corpus, needed: int, name: str, purpose: str, max_length: int) -> None:
    if len(corpus) >= needed:
        return
    message = f"too little data for {purpose}: {name} gives {counted(len(corpus), 'row')} of up to "
    message += f"{max_length} tokens, and it takes {needed}"
    hint = "add data, hold out less, or lower the batch size (or, for plain text, --max_length)"
    if corpus.unlabelled:
        message += f"; {counted(corpus.unlabelled, 'row')} had no label"
        hint = "raise --max_length, so that prompts leave room" if corpus.cut else hint
    raise LauncherError.of("too-little-data", message, hint=hint)


def remarks(job: Job) -> Iterator[Diagnostic]:
    if job.task == "pretrain" and job.source.has_weights():
        message = f"pretrain starts from random weights: those of {job.source.name} are not used"
        yield warning("weights-unused", message, hint="`launcher train` continues from them")
    if len(job.corpus) < job.order.global_batch:  # only a dry run gets this far
        message = f"too little data for one step of {counted(job.order.global_batch, 'row')}"
        yield warning("too-little-data", message)
    for path in job.data_files if len(job.data_files) > 1 else ():
        if re.match(r"(test|val|valid|validation|eval|dev)\b", path.name.lower().replace("_", "-")):
            hint = "give it as --eval_data to hold it out"
            yield warning("trains-on-test", f"{path} is part of the training data", hint=hint)
    named = {job.recipe.data: job.corpus}
    if job.recipe.eval_data and job.eval_corpus:
        named[job.recipe.eval_data] = job.eval_corpus
    for name, corpus in named.items():
        if corpus.cut:
            message = f"{name}: {counted(corpus.cut, 'row')} cut at {job.max_length} tokens"
            yield warning("rows-cut", message, hint="raise --max_length to keep them whole")
        if corpus.unlabelled:
            message = f"{name}: {counted(corpus.unlabelled, 'row')} left out, having no label"
            yield note("rows-skipped", message)


def check_state_fits(job: Job, gpu_memory: int) -> Iterator[Diagnostic]:
    """Before loading: fp32 weights, gradients and AdamW's two moments, without any activation."""
    settings = job.placement.settings
    frozen = (job.parameters - job.trained_parameters) * job.source.stored_dtype.itemsize
    state = (16 * job.trained_parameters + frozen) / settings.mesh.shards
    if state > gpu_memory and not (settings.use_fsdp and settings.fsdp_offload_params):
        message = f"the model's state alone takes {size(state)} a GPU, of {size(gpu_memory)}"
        yield warning("will-not-fit", message, hint="`launcher plan` finds a profile that fits")
