"""Evaluation: the loss on held-out data, sample answers, and the best step so far."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from launcher import terminal
from launcher.data.dataset import RunData
from launcher.data.loader import DataLoader
from launcher.data.rows import IGNORED_LABEL, TokenRow
from launcher.diagnostics import Diagnostic, error
from launcher.distributed.utils import all_gather_numbers, all_gather_object, is_rank0
from launcher.runs.checkpoints import Checkpoint, storage_in
from launcher.runs.files import append_line
from launcher.session import RunSession
from launcher.storage.bucket import (
    path_of,
)
from launcher.train.schedule import is_due
from launcher.train.setup import PreparedRun
from launcher.train.trainer import Trainer

_TAKE_THE_LAST = "pass --resume --load_best_model_at_end false to make the last step the result"
MAX_NEW_TOKENS = 64


@dataclass(frozen=True)
class Best:
    """The step with the lowest evaluation loss so far, and how long it has stood."""

    data: str  # a digest of what is evaluated on, since losses on other data do not compare
    step: int | None = None
    loss: float | None = None
    misses: int = 0  # evaluations since, none of them lower
    evaluated: int | None = None  # the step of the latest evaluation

    @classmethod
    def on(cls, data: RunData, manifest: Mapping[str, Any] | None = None) -> Self:
        """Returns the best step that a manifest names, if it is of the same evaluation data."""
        saved = manifest["best"] if manifest else None
        if saved and saved["data"] == data.eval_fingerprint:
            return cls(**saved)
        return cls(data.eval_fingerprint)

    def after(self, step: int, loss: float) -> Self:
        if loss < (math.inf if self.loss is None else self.loss):
            return replace(self, step=step, loss=loss, misses=0, evaluated=step)
        return replace(self, misses=self.misses + 1, evaluated=step)

    def has_run_out_of(self, patience: int) -> bool:
        return 0 < patience <= self.misses


def checkpoint_of(step: int, folders: Iterable[Path]) -> Checkpoint | None:
    """Returns that step's checkpoint from the first of these folders that has one."""
    found = (storage_in(folder).at(step) for folder in folders)
    return next((each for each in found if not each.is_unfinished), None)


def damaged_best(checkpoint: Checkpoint, damage: str) -> Diagnostic:
    message = f"the best step's checkpoint, {checkpoint.path}, is damaged: {damage}"
    hint = f"put a copy in its place and --resume, or {_TAKE_THE_LAST}"
    return error("damaged-checkpoint", message, hint=hint)


def lost_best(step: int) -> Diagnostic:
    message = f"the best step, {step}, has no checkpoint any more, so it cannot be the result"
    return error("best-not-kept", message, hint=f"bring its folder back, or {_TAKE_THE_LAST}")


def best_model_errors(
    run: PreparedRun, checkpoint: Checkpoint, *, has_steps_left: bool
) -> Iterator[Diagnostic]:
    """Refuses a resume that would put another model in the place of the best one."""
    manifest, record = checkpoint.manifest(), run.folder.record()
    step = (manifest["best"] or {}).get("step")
    recipe = run.recipe
    if not recipe.load_best_model_at_end:
        is_set_aside = recipe.origin("load_best_model_at_end") == recipe.origin("eval_steps")
        if is_set_aside and record.best_step and not has_steps_left:
            message = f"without evaluations, the last step would replace the best one, {step}"
            yield error("other-job", message, hint=f"keep --eval_steps, or {_TAKE_THE_LAST}")
        return
    if not step:
        return
    if not has_steps_left and Best.on(run.data, manifest).step is None:
        message = f"step {step} was the best on other evaluation data, and no step is left"
        hint = f"keep the earlier evaluation data, raise --max_steps, or {_TAKE_THE_LAST}"
        yield error("other-job", message, hint=hint)
        return
    if has_steps_left and not run.folder.model.exists():  # no result is at stake
        return
    folders = [run.folder.checkpoints, checkpoint.path.parent]
    if origin := record.branched_from:
        folders.append(path_of(origin).parent)
    if not (best := checkpoint_of(step, folders)):
        yield lost_best(step)
    elif best != checkpoint and (damage := best.damage()):
        yield damaged_best(best, damage)


def show_samples(run: PreparedRun, trainer: Trainer, step: int, beat: Callable[[], None]) -> None:
    """Generates answers to the first evaluation rows, and adds them to samples.jsonl."""
    dims = trainer.dims
    rows = [_prompt_and_reply(row) for row in run.data.eval_rows(run.recipe.eval_samples)]
    answers: dict[int, list[int]] = {}
    at_once = dims.dp_size * run.recipe.batch_size
    with trainer.evaluating():
        for first in range(0, len(rows), at_once):
            mine = range(first, min(first + at_once, len(rows)))[dims.dp_rank :: dims.dp_size]
            prompts = [rows[index][0] for index in mine]
            answers |= zip(mine, _generate(run, trainer, prompts, beat), strict=True)
    answers = {index: each for ranks in all_gather_object(answers) for index, each in ranks.items()}
    if not is_rank0():
        return
    for index, (prompt, reply) in enumerate(rows):
        tokens = {"prompt": prompt, "answer": answers[index], "expected": reply}
        sample: dict[str, Any] = {key: run.tokenizer.decode(ids) for key, ids in tokens.items()}
        stopped = any(token in run.assets.stop_ids for token in answers[index])
        append_line(run.folder.samples_path, {"step": step, **sample, "stopped": stopped})
        if index == 0:
            terminal.err.print(f"step {step}: {sample['prompt'][-100:]!r} -> {sample['answer']!r}")


def _prompt_and_reply(row: TokenRow) -> tuple[list[int], list[int]]:
    """Splits a row before its last trained span. Plain text is cut in half."""
    ids, labels = row
    trained = labels != IGNORED_LABEL
    start = int(np.flatnonzero(trained[1:] & ~trained[:-1])[-1]) + 1
    start = max(len(ids) // 2, 1) if start == 1 and trained[1:].all() else start
    return ids[:start].tolist(), labels[start:][trained[start:]].tolist()


def _generate(
    run: PreparedRun, trainer: Trainer, prompts: list[list[int]], beat: Callable[[], None]
) -> list[list[int]]:
    """Decodes greedily and without a cache, since every rank must join each forward pass."""
    texts = [list(prompt) for prompt in prompts] or [[0]]  # a rank without any still takes part
    limit = run.spec.stored.max_positions or math.inf
    active = {index for index, prompt in enumerate(prompts) if len(prompt) < limit}
    for _ in range(MAX_NEW_TOKENS):
        if not any(all_gather_numbers(len(active))[0]):
            break
        # The padding comes last, where a causal model's earlier tokens cannot see it.
        ids = pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
        inputs = {"input_ids": ids}
        if run.spec.traits.rotary_follows_length:
            lengths = torch.tensor([len(text) for text in texts])
            inputs["attention_mask"] = (torch.arange(ids.shape[1]) < lengths[:, None]).long()
        inputs = {name: each.to(trainer.accelerator.device) for name, each in inputs.items()}
        logits = trainer.model(**inputs, use_cache=False).logits
        for index in sorted(active):
            texts[index].append(token := int(logits[index, len(texts[index]) - 1].argmax()))
            if token in run.assets.stop_ids or len(texts[index]) >= limit:
                active.remove(index)
        beat()
    return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=False)]


class _Stopped(Exception):
    """All ranks raise this together, between two micro-batches."""


@dataclass
class Evaluation:
    """Evaluates the model between steps, and gives way to a stop signal. Use it on every rank."""

    run: PreparedRun
    trainer: Trainer
    loader: DataLoader
    session: RunSession
    stop_signal: int = 0  # the one that has cut an evaluation short

    def is_due(self, step: int, last_step: int) -> bool:
        """Whether an evaluation follows this step. Step 0 is the run's start."""
        recipe = self.run.recipe
        if not self.run.data.eval_label_counts:
            return False
        if step == 0:
            return recipe.eval_on_start
        return step == last_step or is_due(step, last_step, every=recipe.eval_steps)

    def after(self, step: int) -> dict[str, float]:
        """Returns the metrics, or none if a stop signal came, since the save must not wait."""
        try:
            if self.run.recipe.eval_samples:
                show_samples(self.run, self.trainer, step, self._beat_or_stop)
            return self.metrics(self._beat_or_stop)
        except _Stopped:
            return {}

    def loss(self) -> float:
        """Returns the loss on all evaluation sets. A stop signal does not cut this short."""
        return self.metrics(self.session.watchdog.beat)["eval_loss"]

    def metrics(self, after_a_batch: Callable[[], None]) -> dict[str, float]:
        counts, batches = self.run.data.eval_label_counts, self.loader.eval_batches
        losses = {name: self.trainer.evaluate(batches(name), after_a_batch) for name in counts}
        loss = fmean(losses.values(), list(counts.values()))
        metrics = {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))}
        if self.run.data.has_several_sources:
            metrics |= {f"eval_{name}_loss": each for name, each in losses.items() if name}
        return metrics

    def _beat_or_stop(self) -> None:
        self.session.watchdog.beat()
        self.stop_signal = int(max(all_gather_numbers(self.session.interruptions.signal)[0]))
        if self.stop_signal:
            raise _Stopped
