"""Preparing a run: everything that can be found out, or go wrong, before the weights load."""

import json
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate.tracking import get_available_trackers

from launcher.checkpoint.manager import Identity
from launcher.config.recipe import Recipe, Task
from launcher.config.recipe_rules import global_batch, split_batch
from launcher.data.dataset import RunData, cache_folder, load_data
from launcher.data.sources import select_sources
from launcher.data.tokenize import TokenizeConfig
from launcher.diagnostics import Diagnostic, LauncherError, note, warning
from launcher.distributed.device import Placement, has_bf16
from launcher.distributed.utils import all_gather_object
from launcher.model import source
from launcher.model.assets import ModelAssets
from launcher.model.build import build_model
from launcher.model.load import StoredWeights, Weights, meta_weights, random_weights, stored_weights
from launcher.model.lora import check_frozen_copies
from launcher.model.spec import ModelSpec, ModelStats
from launcher.model.state_dict_adapter import Layout
from launcher.model.stored import address_of
from launcher.parallel.plugin import build_plugin
from launcher.parallel.units import choose_units
from launcher.parallel.verify import check_machines_agree, fingerprint
from launcher.runs.failure import is_out_of_memory
from launcher.runs.folder import RunFolder
from launcher.runs.saved import EARLIER_LENGTH, began_with_rows_cut, earlier_record
from launcher.storage.bucket import (
    path_of,
)
from launcher.train.low_precision_adamw import try_an_update
from launcher.train.optimizer import check_optimizer

_SHAPE_KEYS = {"model_type", "vocab_size", "hidden_size", "num_hidden_layers", "n_embd", "n_layer"}
_TOOLS = {"cuda": "Triton, a C compiler and Python's headers", "cpu": "a C++ compiler"}


@dataclass(frozen=True)
class PreparedRun:
    """A run whose model is found and whose data is tokenized, with no weight loaded yet."""

    task: Task
    placement: Placement
    spec: ModelSpec
    weights: Weights
    layout: Layout | None  # of the source's weights, if the run starts from them
    stats: ModelStats
    assets: ModelAssets
    data: RunData
    remarks: tuple[Diagnostic, ...]
    probes_memory: bool = False  # whether auto has leaner settings to try, should these not fit

    @property
    def recipe(self) -> Recipe:
        return self.spec.recipe

    @property
    def tokenizer(self) -> Any:
        return self.assets.tokenizer

    @property
    def folder(self) -> RunFolder:
        return RunFolder(path_of(self.recipe.output_dir))

    def rearranged(self, placement: Placement, recipe: Recipe) -> "PreparedRun":
        """Returns a run of the same steps on the same model, split in another way."""
        spec = self.spec.under(placement.settings, recipe)
        _validate_on_meta(spec, placement)
        return replace(self, placement=placement, spec=spec, probes_memory=True)

    def last_step(self, state: Mapping[str, Any]) -> int:
        """Returns the run's last step, given its data loader's state. An empty one is the start."""
        if self.recipe.max_tokens:
            return self.data.step_at(self.recipe.max_tokens, state)
        return self.recipe.max_steps or self.data.last_step(self.recipe.epochs, state)

    def identity(self) -> Identity:
        """Returns what a resumed run must have in common with its checkpoint."""
        stored = self.spec.stored
        config, start = stored.config.to_dict(), stored.adapter or stored
        return {
            "model": address_of(start.name),
            "model revision": start.commit,
            "model config": {key: config[key] for key in sorted(config) if key in _SHAPE_KEYS},
            "task": self.task,
            "lora_rank": self.recipe.lora_rank,
            "optim": self.recipe.optim,
            "load_in_4bit": self.recipe.load_in_4bit,
            "set of trained layers": self.stats.trained_layers,
            "data": self.data.fingerprint,
            **({"set of frozen weights": self.base_weights} if self.base_weights else {}),
        }

    @property
    def base_weights(self) -> str | None:
        """A digest of the local model under an adapter, which no checkpoint holds a copy of."""
        needs_it = self.recipe.lora_rank and self.spec.stored.commit is None
        return self.layout.files.fingerprint if self.layout and needs_it else None


def prepare_run(
    task: Task, placement: Placement, recipe: Recipe, *, for_training: bool = True
) -> PreparedRun:
    """Finds the model, checks it on the meta device, and tokenizes the data."""
    check_trackers(recipe)
    recipe = split_batch(recipe, placement.settings.data_ranks)
    cache = cache_folder(recipe.cache_dir)
    selection = select_sources(recipe, outputs=[cache])
    stored = source.find_model_to_train(recipe, _revision(recipe))
    if task == "pretrain" and stored.adapter:
        message = f"{recipe.model} is an adapter"
        raise LauncherError.of("cannot-work", message, hint="use `launcher train`")
    loaded = source.load_tokenizer(recipe, stored)
    tokenizer = loaded.tokenizer
    if recipe.tokenizer or recipe.add_tokens:
        stored = stored.with_vocabulary(len(tokenizer))
    if stored.is_4bit and task == "train" and for_training:
        stored = source.with_what_it_left_whole(stored)
    spec = ModelSpec.for_training(stored, recipe, placement.settings, placement.device)
    spec = replace(spec, has_new_tokens=loaded.has_new_tokens)
    if not recipe.max_length and began_with_rows_cut(recipe):
        recipe = recipe.amended("max_length", spec.block_length, EARLIER_LENGTH)
        spec = spec.under(placement.settings, recipe)
    stats, model_remarks = _validate_on_meta(spec, placement)

    rows = global_batch(recipe, placement.settings.data_ranks)
    tokenizing = tokenize_config(spec, tokenizer, stats.vocabulary)
    data = load_data(selection, recipe, tokenizing, cache, rows, recipe.seed)
    spec = replace(spec, longest_row=data.longest_row)
    if for_training and (too_little := data.too_little()):
        raise LauncherError(too_little, *data.remarks)
    if data.outgrows_the_model:  # many a tokenizer has a token that its model lacks, and never uses
        spec = replace(spec, stored=(stored := stored.with_vocabulary(len(tokenizer))))
        stats, model_remarks = _validate_on_meta(spec, placement)

    weights, layout = _initial_weights(task, spec) if for_training else (meta_weights, None)
    inherited = () if task == "pretrain" and recipe.tokenizer else stored.stop_ids
    taught = data.stop_tokens
    if recipe.eos_token or not inherited:
        taught = [tokenizer.eos_token, *taught]
    stop_ids = tuple(dict.fromkeys([*inherited, *tokenizer.convert_tokens_to_ids(taught)]))
    assets = ModelAssets(stored, tokenizer, loaded.is_the_sources, stop_ids)
    remarks = (*_remarks(task, spec, data), *model_remarks)
    if layout:
        remarks += tuple(_loading_remarks(layout, spec))
    remarks += tuple(_past_the_last_step(recipe))
    return PreparedRun(task, placement, spec, weights, layout, stats, assets, data, remarks)


def _past_the_last_step(recipe: Recipe) -> Iterator[Diagnostic]:
    if not (last := recipe.max_steps):
        return
    if recipe.skip_steps and min(map(int, re.findall(r"\d+", recipe.skip_steps))) > last:
        yield warning("no-effect", f"skip_steps names no step up to max_steps: {last}")
    if recipe.num_decay_steps > last:
        message = (
            f"num_decay_steps is more than max_steps: {last}, so the rate falls from the start"
        )
        yield warning("no-effect", message)


def tokenize_config(spec: ModelSpec, tokenizer: Any, vocabulary: int) -> TokenizeConfig:
    sizes = (spec.block_length, vocabulary, spec.stored.stop_ids)
    return TokenizeConfig(spec.recipe, tokenizer, *sizes, row_limit=spec.row_limit)


def _revision(recipe: Recipe) -> str | None:
    """Returns the revision to load. A resume keeps its commit, even if the branch has moved."""
    record = earlier_record(recipe)
    keys = ("model", "model_revision")
    is_the_same = all(getattr(recipe, key) == record.option(key) for key in keys)
    return (is_the_same and record.model_commit) or recipe.model_revision


def _validate_on_meta(spec: ModelSpec, placement: Placement) -> tuple[ModelStats, list[Diagnostic]]:
    """Builds the model on the meta device, and tries the optimizer and the wrap policy on it."""
    build = build_model(spec, meta_weights)
    check_optimizer(build)
    if placement.settings.use_fsdp:
        choose_units(build.model, build_plugin(placement), placement.settings)
    return ModelStats.of(build), build.remarks


def _initial_weights(task: Task, spec: ModelSpec) -> tuple[Weights, Layout | None]:
    if task == "pretrain":
        return random_weights, None
    files = source.weight_files(spec.stored, safetensors_only=spec.recipe.safetensors_only)
    check_frozen_copies(layout := Layout.of(spec.stored, files))
    return partial(stored_weights, layout), layout


def _loading_remarks(layout: Layout, spec: ModelSpec) -> Iterator[Diagnostic]:
    yield from layout.remarks()
    stored = spec.stored
    if not (spec.settings.fsdp_cpu_ram_efficient_loading or stored.is_4bit):
        return
    if obstacle := StoredWeights(layout, meta_weights(spec).model).obstacle():
        if stored.is_4bit:
            raise LauncherError.of("bad-weights", f"cannot load {stored.name}: {obstacle}")
        who = "rank 0" if spec.settings.rank_0_can_load_alone else "every rank"
        yield note("loaded-whole", f"{who} must load all the weights: {obstacle}")


def _remarks(task: Task, spec: ModelSpec, data: RunData) -> Iterator[Diagnostic]:
    stored, recipe = spec.stored, spec.recipe
    if task == "pretrain" and source.has_weights(stored):
        message = f"pretrain starts from random weights: those of {stored.name} are not used"
        yield warning("weights-unused", message, hint="`launcher train` continues from them")
    if before := stored.vocabulary_in_files:
        after = stored.config.get_text_config().vocab_size
        yield note("vocabulary", f"the embeddings grow from {before:,} to {after:,} tokens")
    if stored.overrides and recipe.lora_rank:
        message = "an adapter has no config.json, so peft alone will not apply config_overrides"
        hint = "`launcher generate` does, and `launcher export --merge` writes them into the model"
        yield warning("adapter-overrides", message, hint=hint)
    if too_little := data.too_little():  # only a dry run gets this far
        yield replace(too_little, severity="warning")
    yield from data.remarks


def check_nodes_match(run: PreparedRun) -> None:
    """Refuses machines whose tokenizer, data, config or weights differ. Call it on every rank."""
    if run.placement.settings.num_machines > 1:
        check_machines_agree(run.placement.settings, _facts(run), _files(run))


def _facts(run: PreparedRun) -> dict[str, Any]:
    stored, tokenizer = run.spec.stored, run.tokenizer
    config = json.loads(stored.config.to_json_string(use_diff=False))
    vocabulary = json.loads(tokenizer.backend_tokenizer.to_str())
    facts = {
        "the tokenizer": fingerprint(json.dumps(vocabulary, sort_keys=True), tokenizer.eos_token),
        "the data's tokens": run.data.fingerprint[:16],
        "the evaluation data's tokens": fingerprint(run.data.eval_fingerprint),
        "the model's stop tokens": run.assets.stop_ids,
        **{f"the config's {key}": str(value) for key, value in config.items() if key[0] != "_"},
    }
    if run.recipe.lora_rank or stored.adapter:
        facts["the version of peft"] = version("peft")
    adapter = stored.adapter.config if stored.adapter else {}
    return facts | {f"the adapter's {key}": str(value) for key, value in adapter.items()}


def _files(run: PreparedRun) -> dict[str, Path]:
    stored = run.spec.stored
    weights = {entry.file for entry in run.layout.files.entries.values()} if run.layout else set()
    if stored.adapter:
        weights.add(stored.adapter.weights_file)
    files = {f"the weights in {path.name}": path for path in weights}
    if stored.folder and stored.trust_remote_code:
        files |= {f"the code in {path.name}": path for path in stored.folder.glob("*.py")}
    return files


def check_compiler(spec: ModelSpec) -> None:
    """Compiles a tiny kernel of each kind that the run will need. Call it on every rank."""
    settings, recipe, device = spec.settings, spec.recipe, spec.device
    if settings.dynamo_backend == "inductor":
        kernel = torch.compile(lambda numbers: 2 * numbers + 1, backend="inductor")
        setting = "dynamo_backend: inductor"
        hint = f"install {_TOOLS[device]}, or pass --dynamo_backend no"
        _require_compiles(lambda: kernel(torch.ones(8, device=device)), setting, hint)
    in_8_bits, in_bf16 = recipe.optim == "adamw_8bit", recipe.param_dtype == "bf16"
    if (in_8_bits or in_bf16) and device == "cuda" and not settings.fsdp_offload_params:
        if in_bf16 and not all(all_gather_object(has_bf16())):
            message = "param_dtype: bf16 needs a GPU with bf16 instructions, to compile its update"
            hint = "pass --param_dtype fp32; --optim adamw_8bit saves memory on any GPU"
            raise LauncherError.of("cannot-work", message, recipe.origin("param_dtype"), hint=hint)
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        setting = "optim: adamw_8bit" if in_8_bits else "param_dtype: bf16"
        hint = f"install {_TOOLS[device]}, or train with --optim adamw --param_dtype fp32"
        _require_compiles(partial(try_an_update, in_8_bits, dtype), setting, hint)


def _require_compiles(trial: Callable[[], object], setting: str, hint: str) -> None:
    failure = None
    try:
        trial()
    except RuntimeError as raised:  # dynamo wraps whatever its backend raises in one
        if is_out_of_memory(raised):
            raise
        lines = (line for line in str(raised).splitlines() if not line.endswith("raised:"))
        cause = next(lines, repr(raised))
        failure = f"{setting} needs torch.compile, which fails on {socket.gethostname()}: {cause}"
    if message := next(filter(None, all_gather_object(failure)), None):
        raise LauncherError.of("no-compiler", message, hint=hint)


def check_trackers(recipe: Recipe) -> None:
    installed = [str(each) for each in get_available_trackers()] if recipe.report_to else []
    for name in recipe.report_to:
        if name.lower() not in installed:
            hint = f"install it; accelerate finds {', '.join(installed) or 'no tracker'} here"
            raise LauncherError.of("bad-value", f"report_to: {name} is not installed", hint=hint)
