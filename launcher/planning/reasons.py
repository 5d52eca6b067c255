"""A choice in words, and why each part of it is as it is."""

from dataclasses import dataclass, replace

from launcher.config.recipe import Recipe
from launcher.config.recipe_rules import MICRO_BATCH
from launcher.config.settings import (
    MODEL_PARALLEL_SIZES,
    OFFLOAD,
    RECOMPUTED_SHARE,
    RECOMPUTES,
    Settings,
)
from launcher.planning.candidates import Candidate
from launcher.planning.choosing import Chooser, Costed
from launcher.terminal import counted, size


def described(settings: Settings, recipe: Recipe, blocks: int) -> str:
    tensor, context = (getattr(settings, key) for key in MODEL_PARALLEL_SIZES)
    rows = counted(recipe.batch_size, "pack" if recipe.packing else "row")
    parts = [
        f"{settings.fsdp_sharding_strategy} on a mesh of {settings.mesh}",
        *[f"{tensor} tensor ranks"] * (tensor > 1),
        *[f"{context} context ranks"] * (context > 1),
        f"{counted(recipe.gradient_accumulation_steps, 'pass')} of {rows}",
        f"{settings.recomputed(blocks) or 'none'} of {counted(blocks, 'block')} recomputed",
        *["offload"] * settings.fsdp_offload_params,
    ]
    return ", ".join(parts)


@dataclass(frozen=True)
class Reasons:
    chooser: Chooser
    chosen: Costed
    limit: float

    def of(self, key: str) -> str:
        candidate, job = self.chosen.candidate, self.chooser.job
        value, load = candidate.said.get(key), candidate.load
        if key in (RECOMPUTES, RECOMPUTED_SHARE) and value:
            return self._against(candidate.saying({RECOMPUTES: False}), "with none recomputed")
        if key == OFFLOAD and value:
            return self._against(candidate.saying({OFFLOAD: False}), "without it")
        if key in (RECOMPUTES, OFFLOAD):
            return "it fits without"
        if key in MODEL_PARALLEL_SIZES and value == 1:
            return "splitting further would be slower"
        if key == MICRO_BATCH and load.passes == 1:
            return "one pass holds all of a rank's rows"
        if key == MICRO_BATCH:
            larger = job.load(candidate.settings, 2 * load.batch_size)
            return self._against(replace(candidate, load=larger), "with twice as many")
        return self._fastest()

    def _against(self, other: Candidate, words: str) -> str:
        if (peak := self.chooser.sketched(other).peak) <= self.limit:
            return self._fastest()
        return f"{words} it would peak at about {size(peak)}, and {size(self.limit)} is the limit"

    def _fastest(self) -> str:
        return (
            f"the fastest that fits, with a peak of {size(self.chosen.peak)} in {size(self.limit)}"
        )
