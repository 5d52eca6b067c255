"""The one way to build a model: for training, the rehearsal before it, `plan` and `export`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from torch import nn

from launcher.model.fast_path import chunk_loss, pack_attention, recompute_norms
from launcher.model.load import Weights, by_name
from launcher.model.lora import add_adapter
from launcher.model.loss import PlainLoss
from launcher.model.qlora import quantize
from launcher.model.spec import ModelBuild, ModelSpec, SavedState
from launcher.model.state_dict_adapter import TextPart, tied_names
from launcher.parallel.accelerator import ShardingAccelerator
from launcher.parallel.claims import MASTER_DTYPE, Claim
from launcher.parallel.context_parallel import split_rows
from launcher.parallel.parallelize import Making
from launcher.parallel.tensor_parallel import split_layers
from launcher.parallel.weights import ReadRows, read_whole

Stage = Callable[[ModelBuild], Iterable[Claim]]


def freeze_non_text_modules(build: ModelBuild) -> Iterable[Claim]:
    """Text gives a vision tower no gradient, and weight decay would still wear it away."""
    for name, parameter in build.base.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and build.text_part.holds(name))
    return ()


def keep_weights_in_bf16(build: ModelBuild) -> Iterator[Claim]:
    if build.spec.recipe.param_dtype == "bf16":
        for parameter in filter(attrgetter("requires_grad"), build.model.parameters()):
            parameter.data = parameter.data.bfloat16()
        yield Claim(
            ("param_dtype",), MASTER_DTYPE, lambda live: ("bf16", live.observed.master_dtype)
        )


# `parallel/parallelize.py` has the stages after these, which scripts' models pass too.
STAGES: tuple[Stage, ...] = (
    freeze_non_text_modules,
    add_adapter,
    keep_weights_in_bf16,
    quantize,
    pack_attention,
    split_rows,
    split_layers,
    chunk_loss,
    recompute_norms,
)


@dataclass(frozen=True)
class Built:
    """A model that is ready to be sharded."""

    build: ModelBuild
    claims: list[Claim]
    aliases: dict[str, str]  # the second name of each tied weight, and its first
    read_rows: ReadRows | None

    def shard(self, accelerator: ShardingAccelerator) -> nn.Module:
        """Also recomputes, compiles and verifies."""
        for step in self.build.on_the_mesh:
            step(accelerator.torch_device_mesh)
        keeps_masters = self.build.spec.recipe.param_dtype == "fp32"
        making = Making(self.claims, self.read_rows, keeps_masters, splits_itself=True)
        return accelerator.prepare_built_model(self.build.model.train(), making)


def build_model(spec: ModelSpec, weights: Weights) -> Built:
    base = weights(spec)
    model, text_part = base.model, TextPart.of(spec.stored, base.model)
    saved = filter(text_part.holds, model.state_dict().keys() - tied_names(model).keys())
    saved_state = SavedState("model", {text_part.own_name(name): name for name in saved})
    loss = PlainLoss(model.config)
    build = ModelBuild(
        spec, model, model, base.has_values, loss, text_part, saved_state, base.lazy_weights
    )
    claims = [claim for stage in STAGES for claim in stage(build)]
    read_rows = by_name(build.lazy_weights, build.model)
    build.lazy_weights.clear()  # the build outlives the loading, and a reader may hold tensors
    if read_rows and not spec.settings.fsdp_cpu_ram_efficient_loading:
        read_whole(build.model, read_rows, only=[build.model])
        read_rows = None
    return Built(build, claims, tied_names(build.model), read_rows)
