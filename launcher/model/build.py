"""The one way to build a model: for training, its check on the meta device, plan and export.

A model passes through `STAGES`. `--tuned` stands for three of them, which make up the fast path:
`pack_attention`, `chunk_loss` and `recompute_norms`. `probe.py` has found which of them serve.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from launcher.config.settings import CONTEXT_EXCHANGE, CONTEXT_SIZE, Settings
from launcher.diagnostics import LauncherError
from launcher.distributed.device import DTYPES
from launcher.model.attention import (
    hand_the_pack_down,
    kernel_serves,
    register_packed_attention,
    try_the_kernel,
)
from launcher.model.experts import ExpertLoad
from launcher.model.load import Weights, by_name
from launcher.model.lora import add_adapter
from launcher.model.loss import ChunkedLoss, Loss
from launcher.model.probe import asks_for_a_router_loss
from launcher.model.qlora import quantize
from launcher.model.rotary import rotate_row_by_row
from launcher.model.spec import ModelBuild, ModelSpec, SavedState
from launcher.model.state_dict_adapter import TextPart, tied_names
from launcher.model.stored import StoredModel, attention_of, set_attention
from launcher.parallel.claims import EXCHANGE, MASTER_DTYPE, Claim
from launcher.parallel.context_parallel import cp_attention_name, cp_obstacle
from launcher.parallel.expert_parallel import ep_claim, plan_ep
from launcher.parallel.observe import ContextSplit
from launcher.parallel.tensor_parallel import plan_tp, tp_claim, tp_refusal
from launcher.parallel.units import class_names, kept_in_fp32, repeated_blocks
from launcher.parallel.weights import read_whole


def require_a_causal_model(build: ModelBuild) -> Iterable[Claim]:
    if build.spec.traits.sees_later_tokens:
        raise not_causal(build.spec.stored)
    return ()


def not_causal(stored: StoredModel) -> LauncherError:
    message = f"{stored.name} is not causal: a token sees those after it, and so its own label"
    hint = "for a masked language model or an encoder, use your own script with `launcher run`"
    if getattr(stored.config.get_text_config(), "is_decoder", None) is False:
        hint += """; --config_overrides '{"is_decoder": true}' may make it causal"""
    return LauncherError.of("not-causal", message, hint=hint)


def freeze_non_text_modules(build: ModelBuild) -> Iterable[Claim]:
    """Freezes what text gives no gradient, such as a vision tower: weight decay would erode it."""
    for name, parameter in build.base.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and build.text_part.holds(name))
    return ()


def keep_exact_weights_in_fp32(build: ModelBuild) -> Iterable[Claim]:
    """Loads in fp32 what the model's class keeps so, as transformers does under any dtype."""
    for parameter in kept_in_fp32(build.base, DTYPES[build.spec.settings.compute_dtype]):
        parameter.data = parameter.data.float()
    return ()


def keep_weights_in_bf16(build: ModelBuild) -> Iterator[Claim]:
    if build.spec.recipe.param_dtype == "bf16":
        for parameter in filter(attrgetter("requires_grad"), build.model.parameters()):
            parameter.data = parameter.data.bfloat16()
        build.options.fp32_master_weights = False
        yield Claim(
            ("param_dtype",), MASTER_DTYPE, lambda live: ("bf16", live.observed.master_dtype)
        )


def pack_attention(build: ModelBuild) -> Iterator[Claim]:
    spec, expected = build.spec, build.spec.recipe.attn_implementation
    obstacle = spec.traits.not_packed
    if expected not in (None, "sdpa"):
        obstacle = f"attn_implementation is {expected}"
    elif _forbids_graph_breaks(spec.settings):
        obstacle = "dynamo_use_fullgraph forbids their graph break"
    if spec.traits.not_batched:
        build.options.remarks.append(f"each row is a micro-batch: {spec.traits.not_batched}")
    elif obstacle and spec.recipe.tuned:
        build.options.remarks.append(f"rows are padded, not packed: {obstacle}")
    build.fast_path["packed"] = spec.recipe.tuned and not obstacle
    if build.packs_rows:
        if spec.traits.drops_the_pack:
            hand_the_pack_down(build.base)
        if with_kernel := _has_a_sound_kernel(build):
            build.fast_path["varlen"] = True
        set_attention(build.base, name := register_packed_attention(with_kernel=with_kernel))
        yield attention_claim(name)
    elif expected:
        yield attention_claim(expected)


def keep_each_rows_angles(build: ModelBuild) -> Iterable[Claim]:
    settings = build.spec.settings
    if not build.spec.traits.rotary_follows_length:
        return ()
    if _forbids_graph_breaks(settings) and not settings.dynamo_use_regional_compilation:
        message = "dynamo_use_fullgraph cannot work: each row needs rotary angles of its own"
        hint = "set dynamo_use_regional_compilation: true, which leaves them outside the graphs"
        origin = settings.origin("dynamo_use_fullgraph")
        raise LauncherError.of("cannot-work", message, origin, hint=hint)
    rotate_row_by_row(build.base)
    return ()


def check_the_router_loss(build: ModelBuild) -> Iterable[Claim]:
    """Says so if `output_router_logits` adds nothing to the loss, and refuses it as an override."""
    spec, message = build.spec, "this model has no router's loss, so output_router_logits adds none"
    has_one = spec.traits.router or spec.traits.own_loss
    origin, overrides = spec.recipe.origin("config_overrides"), spec.recipe.config_overrides or {}
    if has_one or spec.traits.failure:
        return ()
    if not asks_for_a_router_loss(spec.stored.config):
        if any("aux_loss" in key and value for key, value in overrides.items()):
            message = "the router's coefficient has no effect without output_router_logits"
            raise LauncherError.of("no-effect", message, origin, hint="override that too")
        return ()
    if "output_router_logits" in str(overrides):
        raise LauncherError.of("cannot-work", message, origin, hint="leave that key out")
    build.options.remarks.append(message)
    return ()


def attention_claim(name: str) -> Claim:
    def compare(live: Any) -> tuple[str, str]:
        inner = next(m for m in live.model.modules() if "PreTrainedModel" in class_names(m))
        return name, attention_of(inner)

    return Claim(("attn_implementation",), "the attention", compare)


def plan_context_parallel(build: ModelBuild) -> Iterator[Claim]:
    settings, config = build.spec.settings, build.base.config
    if (size := settings.parallelism_config_cp_size) == 1:
        return
    traits = build.spec.traits
    if not build.packs_rows:
        obstacle: str | None = f"it needs packed rows, and {traits.not_packed}"
    elif traits.rotary_follows_length:
        obstacle = "its rotary angles go by the last position, which would differ between ranks"
    elif traits.router:
        obstacle = "the router's loss needs each row on one rank; turn output_router_logits off"
    else:
        obstacle = cp_obstacle(config, settings)
    if obstacle:
        message = f"{CONTEXT_SIZE}: {size} cannot work: {obstacle}"
        raise LauncherError.of("cannot-work", message, settings.origin(CONTEXT_SIZE))
    build.options.cp_config, split = config, ContextSplit(size, "alltoall")
    yield attention_claim(cp_attention_name(config))
    yield Claim((CONTEXT_EXCHANGE,), EXCHANGE, lambda live: (split, live.observed.context_split))


def plan_tensor_parallel(build: ModelBuild) -> Iterator[Claim]:
    settings = build.spec.settings
    if settings.parallelism_config_tp_size == 1:
        return
    if build.spec.recipe.load_in_4bit:
        raise tp_refusal(settings, "4-bit matrices cannot be split")
    build.options.tp_plan = plan_tp(build.base, settings)
    yield tp_claim(build.options.tp_plan)


def plan_expert_parallel(build: ModelBuild) -> Iterator[Claim]:
    spec = build.spec
    if spec.settings.fsdp_expert_parallel_size > 1:
        build.options.ep_plan = plan_ep(build.base, spec.traits.expert_counts, spec.settings)
        build.options.ep_root = build.base
        yield ep_claim(build.options.ep_plan)


def count_expert_load(build: ModelBuild) -> Iterable[Claim]:
    if build.spec.traits.expert_counts:
        build.expert_load = ExpertLoad.of(build.base)
    return ()


def chunk_loss(build: ModelBuild) -> Iterator[Claim]:
    spec, head = build.spec, build.base.get_output_embeddings()
    settings, traits, obstacle = spec.settings, spec.traits, spec.traits.not_chunked
    if not (obstacle or isinstance(head, nn.Linear)):
        obstacle = "the head has an adapter"
    elif _forbids_graph_breaks(settings) and not settings.dynamo_use_regional_compilation:
        obstacle = "dynamo_use_fullgraph forbids its graph break"
    if obstacle and spec.recipe.tuned:
        build.options.remarks.append(f"the loss holds all the logits, not chunks: {obstacle}")
    build.fast_path["chunked_loss"] = spec.recipe.tuned and not obstacle
    if build.fast_path["chunked_loss"]:
        where = (spec.device, settings.dynamo_backend)
        build.loss = loss = ChunkedLoss(build.base, traits.logits, traits.router, *where)
        yield Claim(("tuned",), "the loss in the head", lambda live: (True, loss.is_in(live.model)))


def recompute_norms(build: ModelBuild) -> Iterable[Claim]:
    """Checkpoints each RMS norm, which stores up to three copies of its input and is cheap to redo.

    It changes no number and no setting asks for it, so there is nothing to claim.
    """
    settings, blocks = build.spec.settings, repeated_blocks(build.base)
    if not build.spec.recipe.tuned or settings.dynamo_backend != "no":
        return ()
    options: Any = {"use_reentrant": False, "preserve_rng_state": False}
    for block in blocks[settings.recomputed(len(blocks)) :]:
        for module in block.modules():
            if type(module).__name__.endswith("RMSNorm"):
                module.forward = partial(checkpoint, module.forward, **options)
    return ()


# After these comes `parallelize`, which scripts' models pass too.
STAGES: tuple[Callable[[ModelBuild], Iterable[Claim]], ...] = (
    require_a_causal_model,
    freeze_non_text_modules,
    keep_exact_weights_in_fp32,
    add_adapter,
    keep_weights_in_bf16,
    quantize,
    pack_attention,
    keep_each_rows_angles,
    check_the_router_loss,
    plan_context_parallel,
    plan_tensor_parallel,
    plan_expert_parallel,
    count_expert_load,
    chunk_loss,
    recompute_norms,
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
        loss=spec.traits.own_loss or Loss(spec.traits.router),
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


def _has_a_sound_kernel(build: ModelBuild) -> bool:
    """Whether `varlen_attn` works. Only a rank asks: the process that forks them avoids CUDA."""
    spec = build.spec
    dtype = DTYPES[spec.settings.compute_dtype]
    cases = [(spec.device, dtype, size) for size in sorted(spec.traits.head_sizes)]
    if not (build.has_values and cases and all(kernel_serves(*each) for each in cases)):
        return False
    for case in cases:
        try_the_kernel(*case)
    return True


def _forbids_graph_breaks(settings: Settings) -> bool:
    """Whether the model must compile as one graph, which packing and the chunked loss break."""
    return settings.dynamo_backend != "no" and settings.dynamo_use_fullgraph
