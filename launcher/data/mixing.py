"""The order of an epoch's rows, from one source or from several with weights.

Sources take turns as evenly as their weights allow, so any stretch of rows holds their shares to
within a row or two. Each source runs through its own shuffles, on across the epochs, so none of its
rows comes twice before all have come once. It is all a function of the seed and the epoch.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Mixture:
    sizes: tuple[int, ...]  # the sources' rows are numbered one source after the other
    weights: tuple[float, ...] = ()  # without them, each row comes once an epoch

    @property
    def shares(self) -> np.ndarray:
        weights = np.array(self.weights or self.sizes, dtype=float)
        return weights / weights.sum()

    @property
    def repeats(self) -> np.ndarray:
        """How often each source is gone through in an epoch."""
        return self.shares * sum(self.sizes) / self.sizes

    def epoch(self, seed: int, epoch: int) -> np.ndarray:
        rows = sum(self.sizes)
        if len(self.weights) < 2:
            return np.random.default_rng([seed, epoch]).permutation(rows)
        draws = list(map(np.arange, self._taken(epoch * rows), self._taken((epoch + 1) * rows)))
        drawn = [self._rows(source, each, seed) for source, each in enumerate(draws)]
        times = [(each + 0.5) / share for each, share in zip(draws, self.shares, strict=True)]
        return np.concatenate(drawn)[np.argsort(np.concatenate(times), kind="stable")]

    def _taken(self, total: int) -> np.ndarray:
        """From each source, among the first `total` rows. Draw j is due at (j + 0.5) / share."""
        taken = np.maximum(np.floor((total - len(self.sizes)) * self.shares), 0).astype(np.int64)
        for _ in range(total - taken.sum()):
            taken[np.argmin((taken + 0.5) / self.shares)] += 1
        return taken

    def _rows(self, source: int, draws: np.ndarray, seed: int) -> np.ndarray:
        size = self.sizes[source]
        passes = np.unique(draws // size)
        shuffles = [
            np.random.default_rng([seed, source, each]).permutation(size) for each in passes
        ]
        if not shuffles:
            return draws
        return sum(self.sizes[:source]) + np.concatenate(shuffles)[draws - passes[0] * size]
