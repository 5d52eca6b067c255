"""The one way to build a model: for training, its check on the meta device, plan and export."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from launcher.config.settings import CONTEXT_EXCHANGE, CONTEXT_SIZE
from launcher.diagnostics import LauncherError
from launcher.model import fast_path
from launcher.model.load import Weights, by_name
from launcher.model.lora import add_adapter
from launcher.model.loss import PlainLoss
from launcher.model.qlora import quantize
from launcher.model.spec import ModelBuild, ModelSpec, SavedState
from launcher.model.state_dict_adapter import TextPart, tied_names
from launcher.parallel.claims import EXCHANGE, MASTER_DTYPE, Claim
from launcher.parallel.context_parallel import cp_attention_name, cp_obstacle
from launcher.parallel.observe import ContextSplit
from launcher.parallel.tensor_parallel import plan_tp, tp_claim, tp_refusal
from launcher.parallel.weights import read_whole


def freeze_non_text_modules(build: ModelBuild) -> Iterable[Claim]:
    """Freezes what text gives no gradient, such as a vision tower: weight decay would erode it."""
    for name, parameter in build.base.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and build.text_part.holds(name))
    return ()


def keep_weights_in_bf16(build: ModelBuild) -> Iterator[Claim]:
    if build.spec.recipe.param_dtype == "bf16":
        for parameter in filter(attrgetter("requires_grad"), build.model.parameters()):
            parameter.data = parameter.data.bfloat16()
        build.options.fp32_master_weights = False
        yield Claim(
            ("param_dtype",), MASTER_DTYPE, lambda live: ("bf16", live.observed.master_dtype)
        )


def plan_context_parallel(build: ModelBuild) -> Iterator[Claim]:
    settings, config = build.spec.settings, build.base.config
    if (size := settings.parallelism_config_cp_size) == 1:
        return
    obstacle = cp_obstacle(config, settings)
    if not build.packs_rows:
        families = ", ".join(sorted(fast_path.TUNED_FAMILIES))
        obstacle = f"it needs packed rows, which are for {families}"
    if obstacle:
        message = f"{CONTEXT_SIZE}: {size} cannot work: {obstacle}"
        raise LauncherError.of("cannot-work", message, settings.origin(CONTEXT_SIZE))
    build.options.cp_config, split = config, ContextSplit(size, "alltoall")
    yield fast_path.attention_claim(cp_attention_name(config))
    yield Claim((CONTEXT_EXCHANGE,), EXCHANGE, lambda live: (split, live.observed.context_split))


def plan_tensor_parallel(build: ModelBuild) -> Iterator[Claim]:
    settings = build.spec.settings
    if settings.parallelism_config_tp_size == 1:
        return
    if build.spec.recipe.load_in_4bit:
        raise tp_refusal(settings, "4-bit matrices cannot be split")
    build.options.tp_plan = plan_tp(build.base, settings)
    yield tp_claim(build.options.tp_plan)


# After these comes `parallelize`, which scripts' models pass too.
STAGES: tuple[Callable[[ModelBuild], Iterable[Claim]], ...] = (
    freeze_non_text_modules,
    add_adapter,
    keep_weights_in_bf16,
    quantize,
    fast_path.pack_attention,
    plan_context_parallel,
    plan_tensor_parallel,
    fast_path.chunk_loss,
    fast_path.recompute_norms,
)


def build_model(spec: ModelSpec, weights: Weights) -> ModelBuild:
    """Returns the model after all stages, ready for `parallelize`."""
    base = weights(spec)
    model, text_part = base.model, TextPart.of(spec.stored, base.model)
    saved = filter(text_part.holds, model.state_dict().keys() - tied_names(model).keys())
    build = ModelBuild(
        spec=spec,
        base=model,
        model=model,
        has_values=base.has_values,
        loss=PlainLoss(model.config),
        text_part=text_part,
        saved_state=SavedState("model", {text_part.own_name(name): name for name in saved}),
        lazy_weights=base.lazy_weights,
    )
    build.claims = [claim for stage in STAGES for claim in stage(build)]
    read_rows = by_name(build.lazy_weights, build.model)
    build.lazy_weights.clear()  # the build outlives the loading, and a reader may hold tensors
    if spec.settings.fsdp_cpu_ram_efficient_loading:
        build.options.read_rows = read_rows
    elif read_rows:
        read_whole(build.model, read_rows, only=[build.model])
    return build
