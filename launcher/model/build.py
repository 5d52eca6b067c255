"""The one way to build a model: for training, its check on the meta device, plan and export.

A model passes through `STAGES`. `--tuned` stands for three of them, which make up the fast path:
`pack_attention`, `chunk_loss` and `recompute_norms`.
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
from launcher.model.attention import kernel_serves, register_packed_attention, try_the_kernel
from launcher.model.load import Weights, by_name
from launcher.model.lora import add_adapter
from launcher.model.loss import ChunkedLoss, PlainLoss
from launcher.model.qlora import quantize
from launcher.model.spec import ModelBuild, ModelSpec, SavedState
from launcher.model.state_dict_adapter import TextPart, tied_names
from launcher.parallel.claims import EXCHANGE, MASTER_DTYPE, Claim
from launcher.parallel.context_parallel import cp_attention_name, cp_obstacle
from launcher.parallel.observe import ContextSplit
from launcher.parallel.tensor_parallel import plan_tp, tp_claim, tp_refusal
from launcher.parallel.units import class_names, repeated_blocks
from launcher.parallel.weights import read_whole

# Their tokens meet only in attention, and their logits are the head's output as it is.
# `tests/model/test_fast_path.py` compares each with the plain path.
TUNED_FAMILIES = {
    "gemma",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "opt",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
}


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


def pack_attention(build: ModelBuild) -> Iterator[Claim]:
    config = build.base.config
    build.fast_path["packed"] = (
        _is_served(build)
        and config._attn_implementation == "sdpa"
        and not getattr(config, "use_bidirectional_attention", False)
        and not _forbids_graph_breaks(build.spec.settings)
    )
    expected: str | None = build.spec.recipe.attn_implementation
    if build.packs_rows:
        if with_kernel := _has_a_sound_kernel(build):
            build.fast_path["varlen"] = True
        config._attn_implementation = expected = register_packed_attention(with_kernel=with_kernel)
    if expected:
        yield attention_claim(expected)


def attention_claim(name: str) -> Claim:
    def compare(live: Any) -> tuple[str, str]:
        inner = next(m for m in live.model.modules() if "PreTrainedModel" in class_names(m))
        return name, inner.config._attn_implementation

    return Claim(("attn_implementation",), "the attention", compare)


def plan_context_parallel(build: ModelBuild) -> Iterator[Claim]:
    settings, config = build.spec.settings, build.base.config
    if (size := settings.parallelism_config_cp_size) == 1:
        return
    obstacle = cp_obstacle(config, settings)
    if not build.packs_rows:
        families = ", ".join(sorted(TUNED_FAMILIES))
        obstacle = f"it needs packed rows, which are for {families}"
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


def chunk_loss(build: ModelBuild) -> Iterator[Claim]:
    head, settings = build.base.get_output_embeddings(), build.spec.settings
    build.fast_path["chunked_loss"] = (
        _is_served(build)
        and type(head) is nn.Linear
        and head.bias is None
        and not getattr(build.base.config, "final_logit_softcapping", None)
        and (settings.dynamo_use_regional_compilation or not _forbids_graph_breaks(settings))
    )
    if build.fast_path["chunked_loss"]:
        build.loss = loss = ChunkedLoss(head, build.spec.device, settings.dynamo_backend)
        yield Claim(("tuned",), "the loss in the head", lambda live: (True, loss.is_in(live.model)))


def recompute_norms(build: ModelBuild) -> Iterable[Claim]:
    """Checkpoints each RMS norm, which stores up to three copies of its input and is cheap to redo.

    It changes no number and no setting asks for it, so there is nothing to claim.
    """
    settings, blocks = build.spec.settings, repeated_blocks(build.base)
    if not _is_served(build) or settings.dynamo_backend != "no":
        return ()
    options: Any = {"use_reentrant": False, "preserve_rng_state": False}
    for block in blocks[settings.recomputed(len(blocks)) :]:
        for module in block.modules():
            if type(module).__name__.endswith("RMSNorm"):
                module.forward = partial(checkpoint, module.forward, **options)
    return ()


# After these comes `parallelize`, which scripts' models pass too.
STAGES: tuple[Callable[[ModelBuild], Iterable[Claim]], ...] = (
    freeze_non_text_modules,
    add_adapter,
    keep_weights_in_bf16,
    quantize,
    pack_attention,
    plan_context_parallel,
    plan_tensor_parallel,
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


def _has_a_sound_kernel(build: ModelBuild) -> bool:
    """Whether `varlen_attn` works. Only a rank asks: the process that forks them avoids CUDA."""
    config, spec = build.base.config, build.spec
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    case = (spec.device, DTYPES[spec.settings.compute_dtype], size)
    if serves := build.has_values and kernel_serves(*case):
        try_the_kernel(*case)
    return serves


def _is_served(build: ModelBuild) -> bool:
    config = build.base.config
    return (
        build.spec.recipe.tuned
        and config.model_type in TUNED_FAMILIES
        and type(build.base).__module__.startswith("transformers.")
        and not getattr(config, "output_router_logits", False)
    )


def _forbids_graph_breaks(settings: Settings) -> bool:
    """Whether the model must compile as one graph, which packing and the chunked loss break."""
    return settings.dynamo_backend != "no" and settings.dynamo_use_fullgraph
