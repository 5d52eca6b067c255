"""Which ways of saving memory the built-in trainer can combine. None of this needs the model."""

from collections.abc import Iterator

from launcher.config.recipe import RECIPE, Recipe
from launcher.config.settings import CONTEXT_EXCHANGE, CONTEXT_SIZE, TENSOR_SIZE, Settings
from launcher.diagnostics import Diagnostic, error, spelled

# What saves memory and changes the numbers, and so is the user's to choose.
BEYOND_SPLITTING = (
    "QLoRA (--lora_rank 16 --load_in_4bit), --optim adamw_8bit, a lower --max_length, or more GPUs"
)


def check_combinations(settings: Settings, recipe: Recipe) -> Iterator[Diagnostic]:
    def clash(*keys: str, hint: str) -> Diagnostic:
        owners = {key: recipe if key in RECIPE else settings for key in keys}
        said = (f"{key}: {spelled(getattr(owner, key))}" for key, owner in owners.items())
        origins = (owner.origin(key) for key, owner in owners.items())
        return error("cannot-work", " cannot work with ".join(said), *origins, hint=hint)

    for key in ("load_in_4bit", "optim", "param_dtype"):
        if getattr(recipe, key) != RECIPE[key].default and not settings.is_fsdp2:
            cause = "fsdp_version" if settings.use_fsdp else "use_fsdp"
            yield clash(key, cause, hint="it needs FSDP2: pass --fsdp_version 2")
    if recipe.load_in_4bit and settings.parallelism_config_tp_size > 1:
        yield clash("load_in_4bit", TENSOR_SIZE, hint="shard, or split rows with context ranks")
    if settings.mixed_precision == "fp16" and settings.parallelism_config_tp_size > 1:
        yield clash(
            "mixed_precision", TENSOR_SIZE, hint="its ranks would scale the loss apart; use bf16"
        )
    if recipe.param_dtype == "bf16" and settings.mixed_precision != "bf16":
        yield clash("param_dtype", "mixed_precision", hint="pass --mixed_precision bf16")
    if recipe.param_dtype == "bf16" and recipe.optim == "muon":
        yield clash("param_dtype", "optim", hint="Muon cannot round stochastically")
    if settings.parallelism_config_cp_size > 1:
        hint = "rows are split inside the tuned path's attention"
        if not recipe.tuned:
            yield clash(CONTEXT_SIZE, "tuned", hint=hint)
        if recipe.attn_implementation not in (None, "sdpa"):
            yield clash(CONTEXT_SIZE, "attn_implementation", hint=hint)
        if settings.dynamo_backend != "no" and settings.dynamo_use_fullgraph:
            yield clash(CONTEXT_SIZE, "dynamo_use_fullgraph", hint="the exchange breaks the graph")
        if settings.given(CONTEXT_EXCHANGE) and getattr(settings, CONTEXT_EXCHANGE) != "alltoall":
            yield clash(CONTEXT_SIZE, CONTEXT_EXCHANGE, hint="the built-in trainer uses alltoall")
