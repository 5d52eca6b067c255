"""Every setting of the ranks and their sharding, declared once, and the names of common keys.

The options of training and data, such as the learning rate, are in `recipe.py`.
"""

import math
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat

from launcher.config.options import Options, by_any_name, declared, option, parse_size


class Strategy(StrEnum):
    """The sharding strategies, in the order of accelerate's numbers, 1 to 5."""

    FULL_SHARD = "FULL_SHARD"
    SHARD_GRAD_OP = "SHARD_GRAD_OP"
    NO_SHARD = "NO_SHARD"
    HYBRID_SHARD = "HYBRID_SHARD"
    HYBRID_SHARD_ZERO2 = "HYBRID_SHARD_ZERO2"

    @property
    def reshards(self) -> bool:
        return self in (Strategy.FULL_SHARD, Strategy.HYBRID_SHARD)

    @property
    def is_hybrid(self) -> bool:
        return self in (Strategy.HYBRID_SHARD, Strategy.HYBRID_SHARD_ZERO2)


class Mesh(NamedTuple):
    replicas: int
    shards: int

    def strategy(self, *, reshards: bool) -> Strategy:
        if self.shards == 1:
            return Strategy.NO_SHARD
        if self.replicas == 1:
            return Strategy.FULL_SHARD if reshards else Strategy.SHARD_GRAD_OP
        return Strategy.HYBRID_SHARD if reshards else Strategy.HYBRID_SHARD_ZERO2

    def __str__(self) -> str:
        return f"{self.replicas} x {self.shards}"


def _class_name(name: str) -> str:
    if not name.isidentifier():
        raise ValueError(f"{name} is not the bare name of a class")
    return name


def _pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as broken:
        raise ValueError(f"it is not a regular expression: {broken}") from None
    return pattern


def _numbered(*names: Any) -> dict[str, Any]:
    return {str(number): name for number, name in enumerate(names, start=1)}


def _in(section: str, default: Any, help: str, **details: Any) -> Any:
    return option(default, help, section=section, **details)


TOP, FSDP, PARALLELISM, DYNAMO = "", "fsdp_config", "parallelism_config", "dynamo_config"
SECTION_PREFIXES = {FSDP: "fsdp_", PARALLELISM: "parallelism_config_", DYNAMO: "dynamo_"}

RankCount = Annotated[int, Field(ge=1, le=1_000_000)]
Depth = Annotated[int, Field(ge=0, le=64)]
ClassNames = tuple[Annotated[str, AfterValidator(_class_name)], ...]
Precision = Literal["no", "bf16", "fp16"]

_STRATEGIES = _numbered(*Strategy) | {"_hybrid_shard_zero2": Strategy.HYBRID_SHARD_ZERO2}
_PRECISIONS: dict[str, Any] = {
    "spellings": {"none": "no", "false": "no", "fp32": "no", "bfloat16": "bf16", "float16": "fp16"},
    "refused": {"fp8": "use bf16"},
}
_OF_THIS_MACHINE: dict[str, Any] = {"per_start": True, "per_machine": True}
_NO_LOCAL_STATE = "use SHARDED_STATE_DICT, which also loads on another number of ranks"
_OTHER_BACK_ENDS = "deepspeed megatron_lm xla tpu multi_xpu multi_npu multi_mlu multi_musa \
multi_sdaa multi_hpu multi_neuron"


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """How a run was asked to be launched and sharded. `resolve` makes one."""

    distributed_type: Literal["FSDP", "MULTI_GPU", "MULTI_CPU", "NO"] = _in(
        TOP,
        "MULTI_GPU",
        "FSDP shards the model. The other types run it unsharded.",
        spellings={"false": "NO"},
        refused=dict.fromkeys(
            _OTHER_BACK_ENDS.split(),
            "only FSDP and plain data parallel run here, on CUDA or CPUs; "
            "the full_shard profile matches ZeRO-3, and shard_grad_op ZeRO-2",
        ),
    )
    use_fsdp: bool = option(
        False,
        "Turn FSDP on or off. Any other FSDP flag turns it on; off means NO_SHARD.",
        variable="ACCELERATE_USE_FSDP",
    )
    mixed_precision: Precision = _in(
        TOP,
        "no",
        "The dtype of computation. Trained weights keep an fp32 master copy.",
        variable="ACCELERATE_MIXED_PRECISION",
        **_PRECISIONS,
    )

    fsdp_version: Literal[1, 2] = _in(
        FSDP, 2, "FSDP1 or FSDP2. A profile that does not say is FSDP1, as under accelerate."
    )
    fsdp_sharding_strategy: Strategy = _in(
        FSDP,
        Strategy.FULL_SHARD,
        "What is sharded, and over which ranks. The numbers 1 to 5 work too.",
        spellings=_STRATEGIES,
    )
    fsdp_shard_group_size: RankCount | None = _in(
        FSDP,
        None,
        "Ranks that share one copy of the model under a hybrid strategy. "
        "By default the shard size of parallelism_config, else the ranks of one machine.",
    )
    fsdp_expert_parallel_size: RankCount = _in(
        FSDP,
        1,
        "Ranks that share a layer's experts out among them. It must divide the ranks that hold "
        "one copy of the model. FSDP2 and the built-in trainer only.",
    )
    fsdp_auto_wrap_policy: Literal["TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"] = _in(
        FSDP,
        "TRANSFORMER_BASED_WRAP",
        "How the model is cut into units that are all-gathered one at a time. "
        "A profile that does not say is NO_WRAP, as under accelerate.",
    )
    fsdp_transformer_layer_cls_to_wrap: ClassNames = _in(
        FSDP,
        (),
        "The classes that become units. By default, the model's declared or repeated blocks.",
        aliases=("fsdp_transformer_cls_names_to_wrap",),
        variable="FSDP_TRANSFORMER_CLS_TO_WRAP",
        means="words",
    )
    fsdp_min_num_params: NonNegativeInt = _in(
        FSDP, 100_000_000, "The parameters that make a module a unit under SIZE_BASED_WRAP."
    )
    fsdp_ignored_modules: Annotated[str, AfterValidator(_pattern)] | None = _in(
        FSDP,
        None,
        "A regular expression for the names of frozen modules that stay unsharded.",
        remote=False,
        means="words",
    )
    fsdp_offload_params: bool = _in(
        FSDP,
        False,
        "Keep parameters, gradients and optimizer state in CPU memory.",
        aliases=("fsdp_cpu_offload",),
    )
    fsdp_activation_checkpointing: bool = _in(
        FSDP, False, "Activation checkpointing: recompute each unit in the backward pass."
    )
    fsdp_activation_checkpointing_fraction: Annotated[float, Field(gt=0, le=1)] = _in(
        FSDP, 1.0, "The share of units that are recomputed, from the first. Below 1, FSDP2 only."
    )
    fsdp_activation_checkpointing_offload: bool = _in(
        FSDP, False, "Keep the inputs of recomputed units in CPU memory. FSDP2 only."
    )
    fsdp_forward_prefetch: bool = _in(
        FSDP, False, "All-gather the next unit early in the forward pass."
    )
    fsdp_forward_prefetch_depth: Depth = _in(
        FSDP, 0, "Units gathered ahead in the forward pass. Above 1, FSDP2 only."
    )
    fsdp_backward_prefetch: Literal["BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"] = _in(
        FSDP,
        "BACKWARD_PRE",
        "When the backward pass gathers the next unit. "
        "FSDP1 defaults to NO_PREFETCH, and BACKWARD_POST is FSDP1 only.",
        aliases=("fsdp_backward_prefetch_policy",),
        spellings=_numbered("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"),
    )
    fsdp_backward_prefetch_depth: Depth = _in(
        FSDP, 1, "Units gathered ahead in the backward pass. Above 1, FSDP2 only."
    )
    fsdp_limit_all_gathers: bool = _in(
        FSDP, True, "Limit the all-gathers in flight, to save memory. FSDP2 always does."
    )
    fsdp_reduce_dtype: Literal["fp32", "bf16", "fp16"] | None = _in(
        FSDP,
        None,
        "The dtype in which gradients are reduced. By default that of mixed_precision.",
        spellings={"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"},
    )
    fsdp_state_dict_type: Literal["FULL_STATE_DICT", "SHARDED_STATE_DICT"] = _in(
        FSDP,
        "SHARDED_STATE_DICT",
        "Whether rank 0 gathers and writes a checkpoint, or every rank writes its shard. "
        "FSDP1 defaults to FULL_STATE_DICT.",
        spellings={"1": "FULL_STATE_DICT", "3": "SHARDED_STATE_DICT"},
        refused={
            "local_state_dict": _NO_LOCAL_STATE,
            "2": f"2 is LOCAL_STATE_DICT; {_NO_LOCAL_STATE}",
        },
    )
    fsdp_cpu_ram_efficient_loading: bool = _in(
        FSDP, True, "Load the weights without a whole copy on every rank."
    )
    fsdp_sync_module_states: bool = _in(
        FSDP, True, "Start every rank from rank 0's weights and buffers."
    )
    fsdp_use_orig_params: bool = _in(
        FSDP, True, "Expose the original parameters, not flat ones. FSDP2 always does."
    )

    parallelism_config_dp_replicate_size: RankCount = _in(
        PARALLELISM, 1, "Copies of the model. Above 1 the strategy is a hybrid, or NO_SHARD."
    )
    parallelism_config_dp_shard_size: RankCount = _in(
        PARALLELISM, 1, "Ranks that share one copy. By default it follows from the strategy."
    )
    parallelism_config_tp_size: RankCount = _in(
        PARALLELISM, 1, "Ranks that split each layer's matrices. FSDP2 only."
    )
    parallelism_config_cp_size: RankCount = _in(
        PARALLELISM, 1, "Ranks that split each row's tokens. FSDP2 only."
    )
    parallelism_config_cp_backend: Literal["torch"] = _in(
        PARALLELISM, "torch", "The implementation of context parallelism."
    )
    parallelism_config_cp_comm_strategy: Literal["allgather", "alltoall"] = _in(
        PARALLELISM,
        "allgather",
        "How a script's context parallel ranks exchange keys and values. "
        "The built-in trainer always uses alltoall.",
    )

    dynamo_backend: Literal["no", "eager", "aot_eager", "inductor", "cudagraphs"] = _in(
        DYNAMO,
        "no",
        "Compile the model with this torch.compile backend.",
        aliases=("torch_compile_backend",),
        spellings={"false": "no"},
    )
    dynamo_mode: Literal["default", "reduce-overhead", "max-autotune"] = _in(
        DYNAMO, "default", "torch.compile's mode.", aliases=("torch_compile_mode",)
    )
    dynamo_use_fullgraph: bool = _in(DYNAMO, False, "Make a graph break an error.")
    dynamo_use_dynamic: bool | None = _in(
        DYNAMO, None, "Compile for dynamic shapes. By default torch decides."
    )
    dynamo_use_regional_compilation: bool = _in(
        DYNAMO, True, "Compile block by block instead of the whole model."
    )

    num_processes: RankCount = _in(
        TOP,
        "auto",
        "The world size: ranks on all machines. auto is one per GPU, or 2 a machine on CPUs.",
        spellings={"auto": "auto", "gpu": "auto", "-1": "auto"},
    )
    num_machines: RankCount = _in(TOP, 1, "Machines in the job.", remote=False, per_start=True)
    machine_rank: NonNegativeInt = _in(
        TOP, 0, "This machine's number, from 0.", remote=False, **_OF_THIS_MACHINE
    )
    main_process_ip: str | None = _in(
        TOP, None, "The address of machine 0.", remote=False, means="words", **_OF_THIS_MACHINE
    )
    main_process_port: Annotated[int, Field(ge=0, le=65535)] | None = _in(
        TOP,
        None,
        "The rendezvous port. By default a free one, or 29500 on several machines.",
        remote=False,
        per_start=True,
    )
    rdzv_backend: Literal["static", "c10d"] = _in(
        TOP, "static", "static uses machine_rank; c10d numbers the machines itself.", remote=False
    )
    same_network: bool = _in(
        TOP, True, "Has no effect, since machines always meet at main_process_ip.", remote=False
    )
    gpu_ids: tuple[NonNegativeInt, ...] = _in(
        TOP,
        (),
        "The GPUs to use on each machine, or all.",
        spellings={"all": ()},
        **_OF_THIS_MACHINE,
    )
    enable_cpu_affinity: bool = _in(
        TOP,
        False,
        "Pin each rank to the cores next to its GPU, or to its share of the cores.",
        variable="ACCELERATE_CPU_AFFINITY",
        per_machine=True,
    )
    debug: bool = _in(
        TOP,
        False,
        "Check the shapes in accelerate's collectives, and keep library warnings on screen.",
        variable="ACCELERATE_DEBUG_MODE",
    )

    device: Literal["auto", "cuda", "cpu"] = option(
        "auto", "Without a GPU, auto runs CPU ranks that really shard."
    )
    gpu_memory: str | None = option(
        None,
        "What --profile auto and plan may use of one GPU, such as 24GB. By default all of it. "
        "On CPU ranks, the budget for a rank's tensors.",
        parser=parse_size,
        means="words",
        per_machine=True,
    )
    host_memory: str | None = option(
        None,
        "What --profile auto and plan may use of one machine's own memory. By default all of it.",
        parser=parse_size,
        means="words",
        per_machine=True,
    )
    verify: Literal["error", "warn"] = option(
        "error", "When the live model differs from the settings: stop, or record it and go on."
    )
    max_restarts: Annotated[int, Field(ge=0, le=100)] = option(
        0, "Restart the ranks this many times after a failure. Training then resumes."
    )
    grace_period: PositiveFloat = option(
        600.0, "Seconds that ranks get to save after a stop signal, before they are killed."
    )
    hang_timeout: Annotated[float, Field(gt=0, le=1e7)] = option(
        1800.0, "Seconds without progress after which the job ends.", aliases=("ddp_timeout",)
    )
    join_timeout: Annotated[float, Field(gt=0, le=1e7)] = option(
        60.0, "Seconds to wait for all machines to arrive."
    )

    @property
    def is_fsdp1(self) -> bool:
        return self.use_fsdp and self.fsdp_version == 1

    @property
    def is_fsdp2(self) -> bool:
        return self.use_fsdp and self.fsdp_version == 2

    @property
    def compute_dtype(self) -> str:
        return "fp32" if self.mixed_precision == "no" else self.mixed_precision

    @property
    def reduce_dtype(self) -> str:
        """Returns the gradients' dtype. Plain data parallel reduces those of fp32 weights."""
        return (self.fsdp_reduce_dtype or self.compute_dtype) if self.use_fsdp else "fp32"

    @property
    def records_graphs(self) -> bool:
        """Whether the compile mode captures CUDA graphs."""
        is_tuned = self.dynamo_backend == "inductor" and self.dynamo_mode != "default"
        return is_tuned or self.dynamo_backend == "cudagraphs"

    @property
    def data_ranks(self) -> int:
        """Returns the data parallel size. Tensor and context parallel ranks share their rows."""
        return self.parallelism_config_dp_replicate_size * self.parallelism_config_dp_shard_size

    @property
    def mesh(self) -> Mesh:
        """Returns the ranks as FSDP sees them. Context parallel ranks hold shards too."""
        return Mesh(
            self.parallelism_config_dp_replicate_size,
            self.parallelism_config_dp_shard_size * self.parallelism_config_cp_size,
        )

    @property
    def effective_strategy(self) -> Strategy:
        """Returns the strategy on this mesh, where a hybrid with one group is its plain form."""
        return self.mesh.strategy(reshards=self.fsdp_sharding_strategy.reshards)

    @property
    def ranks_per_machine(self) -> int:
        return self.num_processes // self.num_machines

    @property
    def rank_0_can_load_alone(self) -> bool:
        """Whether rank 0 may load the weights and broadcast them.

        It may not under tensor or expert parallelism, whose weights are split before FSDP's turn.
        """
        return self.parallelism_config_tp_size == self.fsdp_expert_parallel_size == 1

    def recomputed(self, units: int) -> int:
        """Returns how many of `units` are checkpointed, rounded up so that no share is lost."""
        if not self.fsdp_activation_checkpointing:
            return 0
        return math.ceil(round(self.fsdp_activation_checkpointing_fraction * units, 9))

    def machine_of(self, rank: int) -> int:
        return rank // self.ranks_per_machine


@dataclass(frozen=True)
class Shorthands:
    """Other ways to give a setting. `spellings.py` turns them into settings in their layer."""

    fsdp_reshard_after_forward: Strategy = _in(
        FSDP,
        None,
        "true is FULL_SHARD and false SHARD_GRAD_OP, or their hybrids beside a replicate size. "
        "A strategy's name works too.",
        spellings=_STRATEGIES
        | dict.fromkeys(["true", "yes", "on", "1"], True)
        | dict.fromkeys(["false", "no", "off", "0"], False),
    )
    fsdp_mixed_precision: Precision = _in(
        FSDP, None, "mixed_precision, under another name.", **_PRECISIONS
    )
    use_bf16: bool = option(None, "bf16, or no if false, unless a precision is given beside it.")
    bf16: bool = option(None, "mixed_precision: bf16. false turns bf16 off, and leaves fp16 on.")
    gradient_checkpointing: bool = option(
        None,
        "Recompute each block's activations, with FSDP on or off. It changes no other setting.",
        aliases=("activation_checkpointing",),
    )
    torch_compile: bool = option(None, "dynamo_backend: inductor, unless one is given beside it.")
    fp16: bool = _in(TOP, None, "The old spelling of mixed_precision: fp16. false leaves bf16 on.")
    use_cpu: bool = _in(
        TOP, None, "true means --device cpu.", aliases=("cpu",), variable="ACCELERATE_USE_CPU"
    )


SETTINGS = declared(Settings)
KEYS = SETTINGS | declared(Shorthands)
KEYS_BY_ANY_NAME = by_any_name(KEYS)

STRATEGY = "fsdp_sharding_strategy"
RESHARD = "fsdp_reshard_after_forward"
REPLICATE_SIZE = "parallelism_config_dp_replicate_size"
SHARD_SIZE = "parallelism_config_dp_shard_size"
GROUP_SIZE = "fsdp_shard_group_size"
EXPERT_SIZE = "fsdp_expert_parallel_size"
WRAP_POLICY = "fsdp_auto_wrap_policy"
WRAP_CLASSES = "fsdp_transformer_layer_cls_to_wrap"
WRAP_THRESHOLD = "fsdp_min_num_params"
GRADIENT_CHECKPOINTING = "gradient_checkpointing"
OFFLOAD, RECOMPUTES = "fsdp_offload_params", "fsdp_activation_checkpointing"
RECOMPUTED_SHARE = "fsdp_activation_checkpointing_fraction"
TENSOR_SIZE, CONTEXT_SIZE = "parallelism_config_tp_size", "parallelism_config_cp_size"
CONTEXT_EXCHANGE = "parallelism_config_cp_comm_strategy"
MODEL_PARALLEL_SIZES = (TENSOR_SIZE, CONTEXT_SIZE)
