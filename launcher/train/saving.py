"""What the trainer saves and when: checkpoints, the final model, and the disk space for them."""

import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Self

import torch

from launcher import terminal
from launcher.checkpoint.manager import CheckpointManager, shared_damage
from launcher.checkpoint.stateful import OptimizerState, gathered
from launcher.config.recipe import Recipe
from launcher.data.loader import DataLoader
from launcher.data.tokenize import TOKENS_VERSION
from launcher.diagnostics import Diagnostic, RunError, warning
from launcher.distributed.device import DTYPES
from launcher.distributed.utils import broadcast_object, io_group, is_rank0, serve_rank0
from launcher.distributed.watchdog import Watchdog
from launcher.model import save
from launcher.model.assets import Provenance
from launcher.model.source import progress_of
from launcher.model.spec import ModelSpec, ModelStats, SavedState
from launcher.model.state_dict_adapter import stays_in_fp32
from launcher.runs.checkpoints import Checkpoint
from launcher.session import RunSession
from launcher.storage.bucket import (
    is_in_a_bucket,
    path_of,
)
from launcher.terminal import counted, size
from launcher.train.evaluation import Best, checkpoint_of, damaged_best, lost_best
from launcher.train.optimizer import checkpoint_bytes
from launcher.train.resume import model_config, trained_with
from launcher.train.schedule import is_due, steps_between
from launcher.train.setup import PreparedRun
from launcher.train.spikes import SpikeGuard
from launcher.train.trainer import Trainer


class Checkpointer:
    """Saves and restores the trainer's whole state, and keeps track of the best step."""

    def __init__(
        self,
        run: PreparedRun,
        trainer: Trainer,
        loader: DataLoader,
        guard: SpikeGuard,
        session: RunSession,
    ) -> None:
        self._run, self._recipe, self._trainer = run, run.recipe, trainer
        self._loader, self._guard, self._session = loader, guard, session
        self.schedule_start = 0  # the step after which the schedule took over from another
        self._folders = [run.folder.checkpoints]  # where the best checkpoint may lie
        self.best = Best.on(run.data)
        optimizer = OptimizerState(trainer.model, trainer.optimizer)
        self.manager = CheckpointManager(
            run.folder.storage,
            session.watchdog,
            states={"model": trainer.weights, "optimizer": optimizer},
            sharded=run.placement.settings.fsdp_state_dict_type == "SHARDED_STATE_DICT",
            keep=run.recipe.save_total_limit,
        )
        saved = trainer.build.saved_state
        self._facts = {
            "identity": run.identity(),
            "tokens_version": TOKENS_VERSION,
            "save_dtype": run.recipe.save_dtype,
            "saved_as": saved.names if saved.adapter_config else None,
            "trained_with": trained_with(run),
            "model_config": model_config(run),
            "config_overrides": run.spec.stored.overrides or None,
        }

    def restore(
        self, checkpoint: Checkpoint, origin: str | None, evaluate: Callable[[], float]
    ) -> None:
        """Restores all but the data loader. `origin` is the checkpoint the run branched from."""
        manifest = checkpoint.manifest()
        if origin:
            self._folders.append(path_of(origin).parent)
        self.best = Best.on(self._run.data, manifest)
        if self._recipe.load_best_model_at_end and (step := (manifest["best"] or {}).get("step")):
            self._resume_the_best(step, evaluate)
        self.manager.restore(checkpoint)
        # The losses of an earlier stage's data say nothing of what is a spike in this one's.
        if manifest["spikes"] and manifest["identity"]["data"] == self._run.data.fingerprint:
            self._guard.load_state_dict(manifest["spikes"])
        if manifest["loss_scale"]:
            self._trainer.scaler.load_state_dict(manifest["loss_scale"])

    def _resume_the_best(self, step: int, evaluate: Callable[[], float]) -> None:
        """Keeps the best step in the running, and evaluates it anew if the data has changed."""
        checkpoint = self._checkpoint_of(step)
        if checkpoint and self.best.step:
            return
        if checkpoint and not shared_damage(checkpoint):
            self.manager.restore(checkpoint, "model")
            self.best = self.best.after(step, evaluate())
            return
        self.best = Best(self.best.data)
        if is_rank0():
            message = f"the best step, {step}, has no checkpoint, so the search restarts"
            terminal.report([warning("best-not-kept", message)])

    def restore_best(self) -> None:
        """Restores the best step's weights at the end of the run, to be saved as its result."""
        if not (self._recipe.load_best_model_at_end and (step := self.best.step)):
            return
        checkpoint = self._checkpoint_of(step)
        if not checkpoint:
            self._save_and_raise(lost_best(step))
        if damage := shared_damage(checkpoint):
            self._save_and_raise(damaged_best(checkpoint, damage))
        self.manager.restore(checkpoint, "model")
        self._session.record(best_step=self.best.step, best_eval_loss=self.best.loss)
        if is_rank0():
            terminal.err.print(f"the result is step {step}, with eval loss {self.best.loss:.4f}")
            before = self._run.folder.record().eval_on_start.get("eval_loss")
            if before and self.best.loss and before < self.best.loss:
                message = f"no step beat the eval loss at the start, {before:.4f}"
                terminal.report([warning("no-better", message, hint="lower --learning_rate")])

    def _save_and_raise(self, problem: Diagnostic) -> NoReturn:
        if not self._checkpoint_of(self._loader.step):  # or the latest steps would be lost
            with self.manager:
                self.save()
        raise RunError(problem)

    def _checkpoint_of(self, step: int) -> Checkpoint | None:
        return broadcast_object(checkpoint_of(step, self._folders))

    def is_due(self, step: int, last_step: int) -> bool:
        """Whether this step is one to save, which every rank answers alike."""
        recipe = self._recipe
        return (
            is_due(step, last_step, every=recipe.save_steps)
            or (step == last_step and recipe.save_at_end)
            or (step == self.best.step and recipe.load_best_model_at_end)
        )

    def save(self, learning_rate: float | None = None) -> None:
        """Saves the latest step, which had this learning rate."""
        began, position = time.monotonic(), self._loader.state_dict()
        sources = self._run.data.sources_at(position) if is_rank0() else None
        seed = position.pop("seed", None)
        position.pop("cursors", None)  # `sources` has them
        facts = self._facts | {
            "position": position,
            "seed": self._recipe.seed if seed is None else seed,
            "sources": sources,
            "schedule": {"start": self.schedule_start, "learning_rate": learning_rate},
            "spikes": self._guard.state_dict(),
            "loss_scale": self._trainer.scaler.state_dict(),
            "best": asdict(self.best),
        }
        best_step = self.best.step if self._recipe.load_best_model_at_end else None
        self.manager.save(position["step"], facts, self._add_files, best_step)
        self._session.record_save(position["step"], pause_seconds=time.monotonic() - began)

    def _add_files(self, folder: Path) -> None:
        _write_assets(self._run, self._trainer.build.saved_state, folder)
        self._run.folder.upload()  # a resume needs the metrics up to the checkpoint's step


def _write_assets(run: PreparedRun, saved_state: SavedState, folder: Path) -> None:
    """Writes all of a model's or an adapter's folder but the weights."""
    run.assets.write(folder, with_config=saved_state.adapter_config is None)
    provenance = Provenance(run.data.prompt_form, run.recipe.chat_template_kwargs, run.base_weights)
    if saved_state.adapter_config:
        saved_state.adapter_config.save_pretrained(folder)
        provenance = replace(provenance, config_overrides=run.spec.stored.overrides or None)
    provenance.write(folder)


def save_result(run: PreparedRun, trainer: Trainer, watchdog: Watchdog) -> None:
    trainer.optimizer.state.clear()  # room for the gathered weights
    save_model(run, trainer, watchdog, run.folder.model)


def save_model(run: PreparedRun, trainer: Trainer, watchdog: Watchdog, target: Path) -> None:
    """Writes the model or adapter from rank 0, which gathers one tensor at a time."""
    saved_state, stored = trainer.build.saved_state, run.spec.stored
    asked = DTYPES.get(run.recipe.save_dtype)
    layout = None if saved_state.adapter_config else run.layout
    exact = (name for name in saved_state.names if stays_in_fp32(trainer.build.base, name))
    dtypes = layout.dtypes_by_name(asked) if layout else dict.fromkeys(exact, torch.float32)
    usual = torch.float32 if saved_state.adapter_config else asked or stored.stored_dtype
    state = trainer.weights.state_dict()

    def gather(saved_name: str) -> Any:
        part = {saved_name: state[saved_state.names[saved_name]]}
        return gathered(part, watchdog.beat_for_all, dtypes.get(saved_name, usual)).get(saved_name)

    def write(fetch: Callable[[str], torch.Tensor]) -> None:
        weights = save.OnDemand(saved_state.names, fetch)
        with watchdog.io_in_progress(), save.model_folder(target) as folder:
            _write_assets(run, saved_state, folder)
            replace(Provenance.read(folder), trained_to=progress_of(run.folder)).write(folder)
            if saved_state.adapter_config:
                save.write_adapter(folder, weights, asked)
            elif layout:
                terminal.report(save.write_like_the_source(folder, weights, layout, asked))
            else:
                saved = {live: name for name, live in saved_state.names.items()}
                by_live_name = save.OnDemand(saved, lambda live: fetch(saved[live]))
                save.write_afresh(folder, by_live_name, stored, usual)
            _carry_over(target, folder)
        when = "done" if target == run.folder.model else "saved"
        terminal.err.print(f"{when}: the {saved_state.noun} is in {target}")

    serve_rank0(write, gather, io_group())


def _carry_over(old: Path, new: Path) -> None:
    """Copies what the user has put beside an earlier result, such as its model card."""
    if is_in_a_bucket(old) or not old.is_dir():  # in a bucket they stay where they are
        return
    for path in old.iterdir():
        is_ours = re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", path.name)
        if is_ours or (new / path.name).exists() or not path.exists():
            continue
        if path.is_dir():
            shutil.copytree(path, new / path.name)
        else:
            shutil.copy2(path, new)


@dataclass(frozen=True)
class DiskNeed:
    """The bytes that a run's checkpoints and its result take on the disk."""

    checkpoint: int
    checkpoints: int  # the most that are new at once
    result: int
    models: int  # of that size, which `save_model_steps` leaves on the way

    @classmethod
    def of(cls, spec: ModelSpec, stats: ModelStats, checkpoints: int, steps: range) -> Self:
        recipe, every = spec.recipe, steps_between(spec.recipe.save_model_steps, steps.stop)
        models = steps.stop // every - steps.start // every if every else 0
        usual = torch.float32 if recipe.lora_rank else spec.stored.stored_dtype
        result = stats.trained * DTYPES.get(recipe.save_dtype, usual).itemsize
        return cls(checkpoint_bytes(spec, stats), checkpoints, result, models)

    @property
    def total(self) -> int:
        return self.checkpoints * self.checkpoint + (1 + self.models) * self.result

    def __str__(self) -> str:
        kept = f"{counted(self.checkpoints, 'checkpoint')} of {size(self.checkpoint)}"
        kept += f", {counted(self.models, 'model')}" if self.models else ""
        return f"{size(self.total)}: {kept}, and its result"


def check_disk_holds(run: PreparedRun, steps: range) -> Iterator[Diagnostic]:
    """Warns of a small disk. It may compress, or the run end early, so this refuses nothing."""
    folder, recipe = run.folder, run.recipe
    if is_in_a_bucket(folder.path):
        return
    place = folder.checkpoints if folder.checkpoints.exists() else folder.path  # it may be a link
    existing = len(folder.storage.list())
    count = most_new_at_once(recipe, steps, existing, by_the_clock=bool(recipe.save_minutes))
    need = DiskNeed.of(run.spec, run.stats, count, steps)
    if need.total > (free := shutil.disk_usage(place).free):
        message = f"{place} has {size(free)} free, and the run may need {need}"
        hint = "make room, lower --save_total_limit, or choose another --output_dir"
        yield warning("disk-too-small", message, hint=hint)


def most_new_at_once(recipe: Recipe, steps: range, existing: int, *, by_the_clock: bool) -> int:
    """Returns how many checkpoints beyond the `existing` ones the disk must hold at one time.

    `steps` are those still to take, and count from 0.
    """
    limit, last = recipe.save_total_limit, steps.stop
    every = steps_between(recipe.save_steps, last)
    saves = (last - 1) // every - steps.start // every if every else 0
    saves += recipe.save_at_end or is_due(last, last, every=every)
    if recipe.load_best_model_at_end:
        saves += len(steps) // steps_between(recipe.eval_steps, last)
    if limit:  # the oldest goes only once a new one is complete
        most = limit + 1 + recipe.load_best_model_at_end - min(existing, limit)
        saves = most if by_the_clock else min(saves, most)
    return max(min(saves, len(steps)), 0)
