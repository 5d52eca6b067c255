"""A rank's peak by arithmetic alone: rough, and quick enough for thousands of candidates.

It leaves out the buffers of collectives. What it lets through, a trace then has to confirm.
"""

from dataclasses import dataclass
from typing import Self

from launcher.config.settings import Settings
from launcher.distributed.device import DTYPES
from launcher.model.loss import BYTES_A_LOGIT, chunk_rows
from launcher.model.spec import ModelSpec, ModelStats
from launcher.planning.estimate import Planner, gathered_bytes
from launcher.planning.workload import Load
from launcher.train.optimizer import state_bytes

_GRADIENTS_OF_ACTIVATIONS = 0.4  # that a block holds at once, as a share of what it keeps


@dataclass(frozen=True)
class Sketch:
    blocks: int
    before_activations: float
    at_the_end: float  # of the backward pass, with all gradients
    loss: float
    kept: float  # by a block
    block_input: float  # all that a recomputed block keeps
    offloaded: int

    @classmethod
    def of(cls, planner: Planner, settings: Settings, load: Load) -> Self:
        blueprint, census = planner.blueprint.under(settings), planner.census(settings)
        state, offloaded = state_bytes(blueprint, census), 0
        if settings.fsdp_offload_params:
            state, offloaded = dict.fromkeys(state, 0), sum(state.values())
        held = sum(state.values()) + gathered_bytes(settings, census)
        tokens = load.tokens / settings.parallelism_config_cp_size
        width = blueprint.stored.config.get_text_config().hidden_size
        return cls(
            blocks=len(census.blocks),
            before_activations=held - state["gradients"] * (load.passes == 1),
            at_the_end=held if settings.fsdp_sharding_strategy.reshards else 0,
            loss=_of_the_loss(blueprint, census, tokens),
            kept=tokens * planner.kept_for_a_token(settings, load),
            block_input=tokens * width * DTYPES[settings.compute_dtype].itemsize,
            offloaded=offloaded,
        )

    def peak(self, recomputed: int) -> float:
        return max(self.with_activations(recomputed), self.at_the_end)

    def with_activations(self, recomputed: int) -> float:
        """The peak while they are alive: at the head, or in the last block's backward pass."""
        kept = (self.blocks - recomputed) * self.kept
        in_a_block = max(kept, self.kept) + _GRADIENTS_OF_ACTIVATIONS * self.kept
        at_the_most = max(kept + self.loss, in_a_block)
        return self.before_activations + recomputed * self.block_input + at_the_most


def _of_the_loss(blueprint: ModelSpec, census: ModelStats, tokens: float) -> float:
    logits, size = tokens * census.vocabulary, DTYPES[blueprint.settings.compute_dtype].itemsize
    if not census.fast_path["chunked_loss"]:
        return logits * (size + 8)
    gradient = 0 if blueprint.recipe.lora_rank else 4 * census.head
    rows = min(tokens, chunk_rows(census.vocabulary, blueprint.device))
    return gradient + rows * census.vocabulary * BYTES_A_LOGIT
