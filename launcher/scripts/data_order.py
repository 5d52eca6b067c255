"""The order of a prepared data loader's rows, which accelerate's own checkpoints leave out.

A resumed script skips the batches that it has seen. That is right only if the loader shuffles as
it did at the start of that pass, and not as it does in the first epoch.
"""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any
from weakref import WeakSet

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, get_sampler
from wrapt import wrap_function_wrapper

_orders: WeakSet["DataOrder"] = WeakSet()


class DataOrder:
    """Follows the passes over one loader, and over the copies that `skip_first_batches` makes."""

    def __init__(self, loader: Any, ranks: int) -> None:
        self.loader = loader
        if ranks > 1 and loader.generator is None and not loader.num_workers:
            # Each pass draws a seed for workers that it does not have. Drawn from the global
            # generator, an evaluation that the resumed script leaves out would change the dropout.
            loader.base_dataloader.generator = torch.Generator()
        self._open: tuple[Any, dict[str, Any]] | None = None  # a pass, and the state at its start
        self._to_replay: torch.Tensor | None = None
        _orders.add(self)
        _hook_accelerate()

    def state_dict(self) -> dict[str, Any]:
        if self._open and not self._open[0].end_of_dataloader:
            return self._open[1]
        return self._state(self._open[0].iteration + 1 if self._open else self.loader.iteration)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loader.iteration, self._to_replay = state["epoch"], state.get("global")
        for name, generator in self._generators().items():
            if name in state:
                generator.set_state(state[name])

    def follow(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        replayed, self._to_replay = self._to_replay, None
        start = torch.get_rng_state() if replayed is None else replayed
        self._open = loader, self._state(loader.iteration) | {"global": start}
        try:
            # The first batch draws the pass's seeds, which the saved random state is past already.
            with torch.random.fork_rng([], enabled=replayed is not None):
                torch.set_rng_state(start)
                first = list(islice(batches, 1))
            while first:
                yield first.pop()
            yield from batches
        finally:
            self._open, self.loader.iteration = None, loader.iteration

    def _state(self, epoch: int) -> dict[str, Any]:
        states = {name: each.get_state() for name, each in self._generators().items()}
        return states | {"epoch": epoch}

    def _generators(self) -> dict[str, torch.Generator]:
        found = {
            "workers": self.loader.generator,
            "sampler": getattr(get_sampler(self.loader), "generator", None),
            "synchronized": getattr(self.loader, "synchronized_generator", None),
        }
        return {name: each for name, each in found.items() if isinstance(each, torch.Generator)}


@cache
def _hook_accelerate() -> None:
    for kind in (DataLoaderShard, DataLoaderDispatcher):
        wrap_function_wrapper(kind, "__iter__", _iterate)


def _iterate(original: Any, loader: Any, *_: Any) -> Iterator[Any]:
    orders = [each for each in _orders if each.loader is loader]
    orders += [each for each in _orders if _is_a_copy(loader, each.loader)]
    return orders[0].follow(loader, original()) if orders else original()


def _is_a_copy(loader: Any, prepared: Any) -> bool:
    skipping = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    inner = getattr(skipping, "batch_sampler", None)
    if inner is None:  # a stream, which has no sampler
        return loader.dataset is prepared.dataset
    return inner is prepared.batch_sampler or inner is prepared.sampler
