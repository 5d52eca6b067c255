"""Writing checkpoints. Sharded ones are copied to CPU memory and written in the background."""

import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from launcher.checkpoint.parts import TENSORS, gathered, training_state
from launcher.data.steps import Position
from launcher.diagnostics import RunError
from launcher.fsdp.ranks import from_every_rank, is_first_rank
from launcher.model.export import DESCRIPTION, describe_model
from launcher.runs.checkpoints import Checkpoint, describe_files, list_checkpoints
from launcher.train.learner import Learner
from launcher.train.preparation import Job


class Saver:
    def __init__(self, job: Job, learner: Learner, folder: Path) -> None:
        self._job, self._learner, self._folder = job, learner, folder
        self._sharded = learner.accelerator.settings.fsdp_state_dict_type == "SHARDED_STATE_DICT"
        # Its own group, so that a save's collectives cannot interleave with training's.
        self._group = dist.new_group(backend="gloo")
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._writing: Future[None] | None = None
        self._last_save = time.monotonic()

    def is_overdue(self) -> bool:
        minutes = self._job.recipe.save_minutes
        return bool(minutes) and time.monotonic() - self._last_save >= 60 * minutes

    def save(self, position: Position) -> None:
        self.wait()
        state = training_state(self._learner)
        progress = {"position": asdict(position), "loss_scale": self._learner.scaler.state_dict()}
        checkpoint = Checkpoint.at(self._folder, position.step)
        state = (
            tree_map_only(torch.Tensor, _copy_to_cpu, state) if self._sharded else gathered(state)
        )
        self._writing = self._thread.submit(self._write, checkpoint, state, progress)
        if not self._sharded:
            self.wait()
        self._last_save = time.monotonic()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, checkpoint: Checkpoint, state: Any, progress: dict[str, Any]) -> None:
        partial, job = checkpoint.partial, self._job
        with _naming_the_cause(checkpoint):
            writer = _Writer(partial / TENSORS, per_thread_copy_ahead=0)
            if self._sharded:
                dcp.save(state, storage_writer=writer, process_group=self._group)
            elif is_first_rank():
                dcp.save(state, storage_writer=writer, no_dist=True)
            state.clear()
            written = list((partial / TENSORS).glob(f"__{dist.get_rank()}_*"))
            if is_first_rank():
                describe_model(job, self._learner, partial / DESCRIPTION)
                written += [partial / TENSORS / ".metadata", *(partial / DESCRIPTION).rglob("*.*")]
            listed = from_every_rank(describe_files(partial, written), self._group)
            if is_first_rank():
                files = {name: entry for part in listed for name, entry in part.items()}
                facts = {"seed": job.recipe.seed, "save_dtype": job.recipe.save_dtype}
                checkpoint.commit(files, **progress, **facts, identity=job.identity())
                for old in list_checkpoints(self._folder)[job.recipe.save_total_limit or 10**9 :]:
                    old.remove()
            dist.barrier(self._group)


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as failure:  # torch.save buries a failed write under its own check
            raise (
                failure.__context__ if isinstance(failure.__context__, OSError) else failure
            ) from None


def _copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """On the local shard, which spares each tensor a trip through DTensor's dispatcher."""
    if not isinstance(tensor, DTensor):
        return tensor.to("cpu", copy=True)
    local = tensor.to_local().to("cpu", copy=True)
    return DTensor(local, tensor._spec, requires_grad=False)


@contextmanager
def _naming_the_cause(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (OSError, dcp.CheckpointException) as failure:
        shutil.rmtree(checkpoint.partial, ignore_errors=True)  # give the space back
        causes = getattr(failure, "failures", {0: (failure, None)})
        cause = next(iter(causes.values()))[0]
        raise RunError.of(
            "save-failed",
            f"cannot write {checkpoint.path}: {cause}",
            hint="earlier checkpoints are whole; make room, then --resume",
        ) from None
