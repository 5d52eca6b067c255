"""Noticing when ranks fall out of step, and naming the place.

FSDP needs every rank to run the same units in the same order. Otherwise the ranks' all-gathers pair
up wrongly, and they hang, crash or mix two layers. So each rank keeps a trail of what it has run.
The ranks compare their trails whenever one thing follows another for the first time, which after
the first step is rare. A rank that is stuck posts its trail to the store, for the others to read.
"""

import json
import os
import sysconfig
import threading
import time
import traceback
import zlib
from collections import deque
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from launcher import terminal
from launcher.diagnostics import VerificationError, warning

_SECONDS_TO_WAIT_IN_SILENCE = 20
_SECONDS_TO_LET_ANOTHER_RANK_SPEAK = 8
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")
_NOT_THE_SCRIPT = (*_LIBRARIES, f"{Path(__file__).parents[1]}/")

RUN_THE_SAME_UNITS = (
    "every rank must run the same units in the same order; turn off what skips some, such as "
    "layerdrop, or name classes that always run in fsdp_transformer_layer_cls_to_wrap"
)
CALL_ON_EVERY_RANK = "every rank must take part; move the call out of `if is_main_process`"

# What must be the same on all ranks, what to tell the user of it, and the hint if it is not.
Event = tuple[str, str, str]
Trail = tuple[int, list[Event]]  # the number of events so far, and the latest of them


def lockstep() -> "Lockstep":
    """Returns this process's one `Lockstep`. The first call is a collective."""
    return _lockstep_of(dist.group.WORLD)


@lru_cache(maxsize=1)
def _lockstep_of(world: Any) -> "Lockstep":
    return Lockstep(world)


def scripts_line() -> str:
    """Returns the innermost line of the user's own code that is running, in brackets."""
    for frame, line in traceback.walk_stack(None):
        if not frame.f_code.co_filename.startswith(_NOT_THE_SCRIPT):
            return f" ({frame.f_code.co_filename}:{line})"
    return ""


class Lockstep:
    """A rank's trail, with a process group of its own that no other collective can pair with."""

    def __init__(self, world: Any) -> None:
        self.timeout = 1800.0
        self.is_alone = False  # whether the other ranks are known to be waiting for this one
        self.is_active = world.size() > 1 and dist.get_backend() != "fake"
        self._rank, self._ranks = world.rank(), world.size()
        self._events: deque[Event] = deque([("", "", "")], maxlen=1024)
        self._count = self._digest = self._posted = 0
        self._known: set[tuple[str, str]] = set()
        if self.is_active:
            self.group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=7))
            self._store = dist.PrefixStore("lockstep", world.get_group_store())
            threading.Thread(target=self._watch, daemon=True).start()

    def record(self, name: str, description: str) -> None:
        """Records something that every rank must do next. It waits only if the order is new."""
        if self.is_alone:
            raise _out_of_step(
                f"rank {self._rank} {description} while it saves alone", CALL_ON_EVERY_RANK
            )
        order = self._events[-1][0], name
        self._add((name, description, RUN_THE_SAME_UNITS))
        if self.is_active and order not in self._known:
            self._known.add(order)
            self._agree(False, self.timeout)

    def meet(
        self,
        name: str,
        description: str,
        message: Any = None,
        hint: str = "",
        patient: bool = False,
    ) -> list[Any]:
        """Waits for all ranks to meet under this name, and returns their messages.

        `hint` says what to change if they do not come. A `patient` rank never times out.
        """
        self._add((name, description, hint))
        if not self.is_active:
            return [message]
        messages: list[Any] = [None] * self._ranks
        if self._agree(message is not None, float("inf") if patient else self.timeout):
            dist.all_gather_object(messages, message, self.group)
        return messages

    def require_every_rank(self, call: str) -> None:
        """Raises unless every rank makes this call."""
        self.meet(call, f"calls {call}{scripts_line()}", hint=CALL_ON_EVERY_RANK)

    def _add(self, event: Event) -> None:
        self._events.append(event)
        self._count, self._digest = self._count + 1, zlib.crc32(event[0].encode(), self._digest)

    def _agree(self, has_a_message: bool, timeout: float) -> bool:
        """Waits until all ranks have come by the same trail. Returns whether any has a message."""
        numbers = torch.tensor([self._digest, -self._digest, has_a_message], device="cpu")
        work = dist.all_reduce(numbers, dist.ReduceOp.MAX, self.group, async_op=True)
        _, description, hint = self._events[-1]
        seconds = 0
        while not _completes_within_a_second(work):
            seconds += 1
            if found := self._difference_from_the_next_rank():
                raise found
            if seconds == _SECONDS_TO_WAIT_IN_SILENCE and hint == CALL_ON_EVERY_RANK:
                message = f"rank {self._rank} {description}, and waits for the other ranks"
                terminal.report([warning("out-of-step", message, hint=hint)])
            if seconds > timeout:
                raise dist.DistError(f"Timed out waiting for all ranks; this one {description}")
        highest, lowest, any_message = numbers.tolist()
        if highest != -lowest:
            trails: list[Any] = [None] * self._ranks
            dist.all_gather_object(trails, self._trail(), self.group)
            for theirs in enumerate(trails):
                if found := _difference((0, trails[0]), theirs):
                    raise found
            raise _out_of_step("they have run other units", RUN_THE_SAME_UNITS)
        return bool(any_message)

    def _trail(self) -> Trail:
        return self._count, list(self._events)

    def _difference_from_the_next_rank(self) -> VerificationError | None:
        """Posts this rank's trail, and compares it with what the next rank has posted."""
        trail, other = self._trail(), (self._rank + 1) % self._ranks
        if trail[0] != self._posted:
            self._store.set(str(self._rank), json.dumps(trail))
            self._posted = trail[0]
        if not self._store.check([str(other)]):
            return None
        theirs = json.loads(self._store.get(str(other)))
        return _difference(*sorted([(self._rank, trail), (other, theirs)]))

    def _watch(self) -> None:
        """Ends a rank that is stuck in a collective which the others will never join."""
        count = seconds = 0
        with suppress(dist.DistError):  # the store has gone with rank 0
            while self.is_active and dist.is_initialized():
                count, seconds = self._count, seconds + 1 if count == self._count else 0
                found = seconds and count and self._difference_from_the_next_rank()
                if found and count == self._count and seconds > _SECONDS_TO_LET_ANOTHER_RANK_SPEAK:
                    terminal.report(found.diagnostics)
                    os._exit(found.exit_status)
                time.sleep(1)


def _completes_within_a_second(work: Any) -> bool:
    with suppress(RuntimeError):  # which is also how it times out
        return work.wait(timedelta(seconds=1))
    return work.is_completed() and work.wait()


def _difference(one: tuple[int, Trail], other: tuple[int, Trail]) -> VerificationError | None:
    """Returns an error for the first event at which two ranks' trails differ, if there is one."""
    ours, theirs = (
        dict(enumerate(events, start=count - len(events))) for _, (count, events) in (one, other)
    )
    for index in sorted(ours.keys() & theirs.keys()):
        (name, does, hint), (other_name, other_does, other_hint) = ours[index], theirs[index]
        if name != other_name:
            cause = f"rank {one[0]} {does}, while rank {other[0]} {other_does}"
            are_units = hint == other_hint == RUN_THE_SAME_UNITS
            return _out_of_step(cause, RUN_THE_SAME_UNITS if are_units else CALL_ON_EVERY_RANK)
    return None


def _out_of_step(cause: str, hint: str) -> VerificationError:
    message = f"the ranks are running different collectives: {cause}"
    return VerificationError.of("out-of-step", message, hint=hint)
