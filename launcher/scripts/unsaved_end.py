"""Stop signals between a `train()` that saved no checkpoint of its end and the model's save."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from transformers import TrainerCallback

from launcher.distributed.utils import all_gather_numbers, is_rank0
from launcher.scripts.session import Session


class UnsavedEnd(TrainerCallback):
    """Holds a stop signal back, so that the script goes on to save its model.

    An evaluation may outlast the grace period. There the ranks are in step, and so they call
    `save_and_stop` with the signal's number.
    """

    def __init__(
        self, session: Session, trainer: Any, save_and_stop: Callable[[int], None]
    ) -> None:
        self._interruptions, self._save_and_stop = session.interruptions, save_and_stop
        self._holding = session.ending.enter_context(ExitStack())
        self._holding.enter_context(self._interruptions.caught())
        trainer.add_callback(self)
        trainer.save_model = partial(self._save_model, trainer.save_model)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        (signals,) = all_gather_numbers(self._interruptions.signal)
        if any(signals):
            self._save_and_stop(int(max(signals)))

    def _save_model(self, original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        # Only rank 0 knows that the files are written, and its end is the end of all ranks.
        if is_rank0() and not kwargs.get("_internal_call"):
            self._holding.close()
