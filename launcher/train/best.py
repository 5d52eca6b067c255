"""The lowest evaluation loss so far. Checkpoints carry it, so it survives a resume."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from launcher.data.corpus import Corpus


@dataclass(frozen=True)
class Best:
    data: str  # a digest of what is evaluated on, since losses on other data do not compare
    step: int | None = None
    loss: float | None = None
    misses: int = 0  # evaluations since, none of them lower

    @classmethod
    def on(cls, corpora: Mapping[str, Corpus], saved: Mapping[str, Any] | None = None) -> Self:
        """As a checkpoint `saved` it, if that was evaluated on the same corpora."""
        data = " ".join(corpus.digest for corpus in corpora.values())
        return cls(**saved) if saved and saved["data"] == data else cls(data)

    def after(self, step: int, loss: float) -> Self:
        if loss < (math.inf if self.loss is None else self.loss):
            return replace(self, step=step, loss=loss, misses=0)
        return replace(self, misses=self.misses + 1)

    def has_run_out_of(self, patience: int) -> bool:
        return 0 < patience <= self.misses
