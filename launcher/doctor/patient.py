"""What every check is given."""

from dataclasses import dataclass
from pathlib import Path

import torch

from launcher.config.settings import Settings
from launcher.distributed.device import DTYPES
from launcher.doctor.specimen import Specimen


@dataclass(frozen=True)
class Patient:
    specimen: Specimen
    folder: Path  # for runs: the first rank's, which all must see
    planned_peaks: list[int] | str  # or why there are none

    @property
    def settings(self) -> Settings:
        return self.specimen.run.placement.settings

    @property
    def device(self) -> str:
        return self.specimen.run.placement.device

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.settings.compute_dtype]

    @property
    def tolerance(self) -> float:
        """Of a gradient, relative to its norm: several times what rounding does."""
        dtypes = (self.settings.compute_dtype, self.settings.reduce_dtype)
        return max({"fp32": 1e-4, "fp16": 0.01, "bf16": 0.06}[each] for each in dtypes)

    def name_of(self, rank: int) -> str:
        where = f" on machine {self.settings.machine_of(rank)}" * (self.settings.num_machines > 1)
        return f"rank {rank}{where}"
