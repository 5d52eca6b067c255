"""From layers to a recipe, and the rules across its options, such as those of the batch size."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from launcher.config.document import read_document
from launcher.config.layers import Layer, Merge, canonical
from launcher.config.options import URL_SCHEME, USE_A_DISK
from launcher.config.recipe import RECIPE, RECIPE_BY_ANY_NAME, Recipe, Task, typed_scalar
from launcher.config.settings import (
    CONTEXT_EXCHANGE,
    CONTEXT_SIZE,
    KEYS_BY_ANY_NAME,
    TENSOR_SIZE,
    Settings,
)
from launcher.diagnostics import DEFAULT, Diagnostic, LauncherError, Origin, Source, error, spelled
from launcher.storage.bucket import (
    is_in_a_bucket,
    path_of,
)
from launcher.storage.remote import FROM_THE_ENVIRONMENT
from launcher.terminal import counted

GLOBAL_BATCH = "global_batch_size"
MICRO_BATCH = "batch_size"
GRAD_ACCUM = "gradient_accumulation_steps"
_FOLLOWS = Origin(Source.DEFAULT, f"follows from {GLOBAL_BATCH}")

# What saves memory and changes the numbers, and so is the user's to choose.
BEYOND_SPLITTING = (
    "QLoRA (--lora_rank 16 --load_in_4bit), --optim adamw_8bit, a lower --max_length, or more GPUs"
)

_IN_A_BUCKET = re.compile(r"\w+://[^/:?]+(/(?!\.\.?(/|$))[^/?]+)*/*")
_FLOORS = ("min_lr", "min_lr_rate")
_LENGTHS = ("max_steps", "max_tokens")  # each stands in place of epochs
_OF_THE_SCHEDULE = (*_FLOORS, "min_lr_ratio", "num_decay_steps")
_EVALUATION = ("eval_data", "eval_fraction", "eval_rows", "dataset_test_split")
# Options that do nothing without one of their owners. An owner comes before its dependents.
_OWNERS = {
    **{key: ("lora_rank",) for key in RECIPE if key.startswith("lora_") and key != "lora_rank"},
    "load_in_4bit": ("lora_rank",),
    **dict.fromkeys(["eval_steps", "eval_on_start", "eval_samples"], _EVALUATION),
    **dict.fromkeys(["load_best_model_at_end", "early_stopping_patience"], ("eval_steps",)),
}


def read_recipe(path: Path) -> Layer:
    document = read_document(path, Source.RECIPE)
    layer = Layer(Source.RECIPE, RECIPE_BY_ANY_NAME, diagnostics=list(document.diagnostics))
    for name, item in document.items.items():
        if canonical(name) in KEYS_BY_ANY_NAME:
            message = f"{name} is a setting, not a training option"
            hint = f"put it in the profile, or pass --{name}"
            layer.refuse("misplaced-key", message, item.origin, hint=hint)
        else:
            is_json = canonical(name) in ("chat_template_kwargs", "config_overrides")
            scalar = typed_scalar if is_json else str
            layer.read(name, item.plain(scalar), item.origin)
    return layer


def resolve_recipe(task: Task, layers: Sequence[Layer]) -> Recipe:
    """Returns the recipe that the layers make. Its diagnostics may hold errors."""
    merge = Merge(RECIPE, map(_fold, layers))
    if task == "pretrain" or merge["lora_rank"]:
        merge.defaults["learning_rate"] = 6e-4 if task == "pretrain" else 2e-4
    _check_rivals(merge, *_LENGTHS)
    for key in _LENGTHS:
        if merge[key] and merge.level("epochs") > merge.level(key):
            merge.set_aside(key, None, cause="epochs")
    if task == "pretrain" and merge["lora_rank"]:
        message = "lora_rank would freeze the random weights that pretrain starts from"
        merge.refuse("cannot-work", message, "lora_rank", hint="use `launcher train`")
    for key in ("resume", "resume_from_checkpoint"):
        if merge["overwrite_output_dir"] and merge[key]:
            message = f"{key} and overwrite_output_dir contradict each other"
            merge.refuse("conflict", message, key, "overwrite_output_dir", hint="pass one")
    if merge["run_name"]:
        merge.defaults["output_dir"] = f"runs/{as_a_folder_name(merge['run_name'])}"
    if merge["resume_from_checkpoint"]:
        merge.force("resume", True, merge.origin("resume_from_checkpoint"))
        merge.defaults["output_dir"] = str(run_of(merge["resume_from_checkpoint"]))
    _check_batch_sizes(merge)
    _check_weights(merge)
    for holding_out in ("eval_fraction", "eval_rows"):
        _check_rivals(merge, "eval_data", holding_out)
        _check_rivals(merge, "dataset_test_split", holding_out)
    _check_rivals(merge, "eval_fraction", "eval_rows")
    _check_floor(merge)
    _check_rivals(merge, "text_column", "prompt_column")
    _check_rivals(merge, "text_column", "completion_column")
    _check_dependents(merge)
    _check_idle(merge)
    recipe = merge.freeze(Recipe)
    return replace(recipe, diagnostics=(*recipe.diagnostics, *check_no_urls(recipe)))


def global_batch(recipe: Recipe, data_ranks: int) -> int:
    per_rank = recipe.batch_size * recipe.gradient_accumulation_steps
    return recipe.global_batch_size or data_ranks * per_rank


def split_batch(recipe: Recipe, data_ranks: int) -> Recipe:
    """Returns the recipe with the micro-batch size and accumulation for its global batch.

    The ranks need not divide it: the rows of a step are spread as evenly as they go.
    """
    if (rows := recipe.global_batch_size) is None:
        return recipe
    own = math.ceil(rows / data_ranks)
    if recipe.given(GRAD_ACCUM) and not recipe.given(MICRO_BATCH):
        micro = math.ceil(own / recipe.gradient_accumulation_steps)
    else:
        micro = min(recipe.batch_size, own)
    found = {MICRO_BATCH: micro, GRAD_ACCUM: math.ceil(own / micro)}
    given = [key for key in found if recipe.given(key) and not is_from_before(recipe, key)]
    is_other = len(given) == 2 and data_ranks * math.prod(getattr(recipe, k) for k in given) != rows
    if is_other or any(found[key] != getattr(recipe, key) for key in given):
        theirs = " and ".join(f"{key}: {getattr(recipe, key)}" for key in given)
        ours = f"{GLOBAL_BATCH}: {rows} on {counted(data_ranks, 'rank')}"
        places = map(recipe.origin, (GLOBAL_BATCH, *given))
        hint = f"leave out {given[-1]}, which then follows"
        raise LauncherError.of("conflict", f"{ours} cannot work with {theirs}", *places, hint=hint)
    for key, value in found.items():
        if value != getattr(recipe, key):
            recipe = recipe.amended(key, value, _FOLLOWS)
    return recipe


def is_from_before(recipe: Recipe, key: str) -> bool:
    """Whether an earlier start had this value. Repeated or not, it may be for other ranks."""
    value = getattr(recipe, key)
    return any(each.origin.saved and each.value == value for each in recipe.history[key])


def check_complete(recipe: Recipe, needs: Collection[str]) -> list[Diagnostic]:
    """Returns an error for each of `needs` that is missing, and was not refused already."""
    hints = {"model": "pass --model", "data": "pass it as the first argument"}
    messages, found = [each.message.lower() for each in recipe.diagnostics], []
    for key, hint in hints.items():
        is_refused = any(message.startswith(f"{key} cannot") for message in messages)
        if key in needs and not (getattr(recipe, key) or is_refused):
            found.append(error("missing-key", f"no {key} is given", hint=hint))
    return found


def check_trainable(settings: Settings, recipe: Recipe) -> list[Diagnostic]:
    """Returns an error for each thing that the built-in trainer cannot do under `settings`."""
    found = list(_check_combinations(settings, recipe))
    if recipe.streams and not (recipe.max_steps or recipe.max_tokens):
        message = "streaming needs max_steps or max_tokens: the length of an epoch is not known"
        origin = recipe.origin("streaming" if recipe.streaming else "data")
        found.append(error("missing-key", message, origin, hint="pass --max_tokens, such as 10B"))
    if settings.is_fsdp1 and not settings.fsdp_use_orig_params:
        wishes = {"lora_rank": "freeze some of them", "weight_decay": "spare norms and biases"}
        flat, hint = settings.origin("fsdp_use_orig_params"), "pass --fsdp_use_orig_params true"
        for key, wish in wishes.items():
            message = f"fsdp_use_orig_params: false makes parameters flat, so {key} cannot {wish}"
            if getattr(recipe, key):
                found.append(error("cannot-work", message, flat, recipe.origin(key), hint=hint))
    return found


def check_no_urls(recipe: Recipe) -> Iterator[Diagnostic]:
    """Refuses a URL that cannot be written to, which would become a local folder such as `s3:`."""
    for key, declaration in RECIPE.items():
        origin, value = recipe.origin(key), getattr(recipe, key)
        takes_a_bucket = key in ("output_dir", "resume_from_checkpoint", "model")
        if takes_a_bucket and is_in_a_bucket(value):
            if not _IN_A_BUCKET.fullmatch(value):
                message = f"{key} takes a bucket and a path, with no password, query, `..` or `//`"
                hint = FROM_THE_ENVIRONMENT if "@" in value or "?" in value else None
                yield error("bad-value", message, origin, hint=hint)
        elif declaration.means in ("output", "checkpoint") and not origin.saved:
            hint = (
                USE_A_DISK + ", or a string that starts with s3://, gs:// or az://" * takes_a_bucket
            )
            if scheme := URL_SCHEME.match(value or ""):
                message = f"{key} takes a local path, not a URL such as {scheme[0]}//"
                yield error("unsupported", message, origin, hint=hint)


def as_a_folder_name(name: str) -> str:
    return re.sub(r"[^\w.=+-]+|^\.", "_", name)


def run_of(checkpoint: str | Path) -> Path:
    """Returns the folder of the run that wrote the checkpoint."""
    return path_of(checkpoint).absolute().parent.parent


def _check_combinations(settings: Settings, recipe: Recipe) -> Iterator[Diagnostic]:
    def clash(*keys: str, hint: str) -> Diagnostic:
        owners = {key: recipe if key in RECIPE else settings for key in keys}
        values = (f"{key}: {spelled(getattr(owner, key))}" for key, owner in owners.items())
        origins = (owner.origin(key) for key, owner in owners.items())
        return error("cannot-work", " cannot work with ".join(values), *origins, hint=hint)

    for key in ("load_in_4bit", "optim", "param_dtype"):
        if getattr(recipe, key) != RECIPE[key].default and not settings.is_fsdp2:
            cause = "fsdp_version" if settings.use_fsdp else "use_fsdp"
            yield clash(key, cause, hint="it needs FSDP2: pass --fsdp_version 2")
    if recipe.load_in_4bit and settings.parallelism_config_tp_size > 1:
        yield clash("load_in_4bit", TENSOR_SIZE, hint="shard, or split rows with context ranks")
    if settings.mixed_precision == "fp16" and settings.parallelism_config_tp_size > 1:
        hint = "tensor-parallel ranks would get different loss scales; use bf16"
        yield clash("mixed_precision", TENSOR_SIZE, hint=hint)
    if recipe.param_dtype == "bf16" and settings.mixed_precision != "bf16":
        yield clash("param_dtype", "mixed_precision", hint="pass --mixed_precision bf16")
    if recipe.param_dtype == "bf16" and recipe.optim == "muon":
        yield clash("param_dtype", "optim", hint="Muon cannot round stochastically")
    if settings.parallelism_config_cp_size > 1:
        hint = "context parallelism splits sequences inside the tuned path's attention"
        if not recipe.tuned:
            yield clash(CONTEXT_SIZE, "tuned", hint=hint)
        if recipe.attn_implementation not in (None, "sdpa"):
            yield clash(CONTEXT_SIZE, "attn_implementation", hint=hint)
        if settings.dynamo_backend != "no" and settings.dynamo_use_fullgraph:
            yield clash(
                CONTEXT_SIZE, "dynamo_use_fullgraph", hint="its all-to-all causes a graph break"
            )
        if settings.given(CONTEXT_EXCHANGE) and getattr(settings, CONTEXT_EXCHANGE) != "alltoall":
            yield clash(CONTEXT_SIZE, CONTEXT_EXCHANGE, hint="the built-in trainer uses alltoall")


def _fold(layer: Layer) -> Layer:
    layer = layer.copy()
    if ratio := layer.entries.pop("warmup_ratio", None):
        layer.assign("warmup_steps", "all" if ratio.value == 1 else ratio.value, ratio.origin)
    if sources := layer.entries.pop("data_sources", None):
        layer.assign("data", sources.value, sources.origin)
    if arguments := layer.entries.pop("lr_scheduler_kwargs", None):
        for name, value in (arguments.value or {}).items():
            if name in _OF_THE_SCHEDULE:
                layer.read(name, value, arguments.origin)
            else:
                message, hint = (
                    f"the schedule has no {name}",
                    f"it takes {', '.join(_OF_THE_SCHEDULE)}",
                )
                layer.refuse("unsupported", message, arguments.origin, hint=hint)
    return layer


def _check_batch_sizes(merge: Merge) -> None:
    """Withdraws the earliest of the three batch options if all are given, since two suffice."""
    earliest, *_, latest = sorted((GRAD_ACCUM, MICRO_BATCH, GLOBAL_BATCH), key=merge.level)
    if 0 <= merge.level(earliest) < merge.level(latest):
        merge.withdraw(earliest, cause=latest)


def _check_weights(merge: Merge) -> None:
    sources = merge["data"] if isinstance(merge["data"], tuple) else [{}]
    weighted, weights = sum("weight" in each for each in sources), merge["data_weights"]
    is_stale = weighted or (merge.origin("data_weights").saved and len(weights) != len(sources))
    if weights and is_stale and merge.level("data") > merge.level("data_weights"):
        merge.set_aside("data_weights", (), cause="data")
    elif weights and weighted and merge.level("data") == merge.level("data_weights"):
        message = "data_weights and a source's weight exclude each other"
        merge.refuse("conflict", message, "data_weights")
    elif weights and len(weights) != len(sources):
        given, needed = counted(len(weights), "weight"), counted(len(sources), "source")
        message = f"data_weights has {given} for {needed}"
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


def _check_floor(merge: Merge) -> None:
    _check_rivals(merge, *_FLOORS)
    if merge["min_lr"] > merge["learning_rate"]:
        message = f"min_lr: {merge['min_lr']:g} is above learning_rate: {merge['learning_rate']:g}"
        merge.refuse("conflict", message, "min_lr", "learning_rate")
    for key in _FLOORS:
        if merge[key] and merge["lr_scheduler_type"].startswith("constant"):
            merge.warn("no-effect", f"{key} has no effect under a constant schedule", key)


def _check_dependents(merge: Merge) -> None:
    """Sets aside an option whose owner a later layer turned off, and else refuses it."""
    levels = {key: merge.level(key) for key in RECIPE}
    for key, owners in _OWNERS.items():
        if not merge[key] or any(merge[owner] for owner in owners):
            continue
        cause = max(owners, key=levels.__getitem__)
        # A saved run has all its values in one layer, whichever of them came later.
        if levels[cause] > levels[key] or merge.origin(key).saved:
            merge.set_aside(key, merge.defaults[key], cause=cause)
            levels[key] = levels[cause]
        else:
            merge.refuse("cannot-work", f"{key} needs {' or '.join(owners)}", key)


def _check_idle(merge: Merge) -> None:
    """Names the options that change nothing beside the others, and do no harm."""
    if merge["project"] and not merge["report_to"]:
        merge.warn("no-effect", "project has no effect without report_to", "project")
    for key in filter(merge.__getitem__, _LENGTHS):
        if merge.level("epochs") == merge.level(key):
            merge.warn("no-effect", f"epochs has no effect beside {key}", "epochs")
        elif merge.given("epochs"):
            message = (
                f"epochs: {merge['epochs']:g} is overridden by {key} ({merge.origin(key).where})"
            )
            merge.note("set-aside", message, "epochs")
    if merge.given("num_decay_steps") and merge["lr_scheduler_type"] != "warmup_stable_decay":
        message = f"num_decay_steps has no effect under the {merge['lr_scheduler_type']} schedule"
        hint = "pass --lr_scheduler_type warmup_stable_decay"
        merge.warn("no-effect", message, "num_decay_steps", hint=hint)
    if merge["lr_scheduler_type"] == "constant":
        if merge.given("warmup_steps") and merge["warmup_steps"]:
            message = "warmup_steps has no effect under the constant schedule"
            hint = "use constant_with_warmup"
            merge.warn("no-effect", message, "warmup_steps", hint=hint)
        merge.force("warmup_steps", 0.0, DEFAULT)
