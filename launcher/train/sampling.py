"""What the model answers to held-out prompts, while it is still sharded.

Every rank must take part in each forward pass, so all decode in step, greedily and without a cache.
"""

import math
from collections.abc import Callable
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from launcher import terminal
from launcher.data.corpus import IGNORED_LABEL, TokenRow
from launcher.distributed.utils import all_gather_numbers, all_gather_object, is_rank0
from launcher.runs.files import append_line
from launcher.train.learner import Learner
from launcher.train.preparation import PreparedRun

MAX_NEW_TOKENS = 64


def show_samples(run: PreparedRun, learner: Learner, step: int, beat: Callable[[], None]) -> None:
    wanted, roles = run.recipe.eval_samples, learner.roles
    of_each = [each.read(range(min(wanted, len(each)))) for each in run.data.evaluation.values()]
    rows = [_prompt_and_reply(row) for row in chain(*zip_longest(*of_each)) if row][:wanted]
    answers: dict[int, list[int]] = {}
    per_pass = roles.data_size * run.recipe.batch_size
    with learner.evaluating():
        for first in range(0, len(rows), per_pass):
            mine = range(first, min(first + per_pass, len(rows)))[
                roles.data_rank :: roles.data_size
            ]
            answers |= zip(
                mine, _answers(run, learner, [rows[i][0] for i in mine], beat), strict=True
            )
    answers = {index: each for ranks in all_gather_object(answers) for index, each in ranks.items()}
    for index, (prompt, reply) in enumerate(rows) if is_rank0() else ():
        tokens = {"prompt": prompt, "answer": answers[index], "expected": reply}
        sample: dict[str, Any] = {key: run.tokenizer.decode(ids) for key, ids in tokens.items()}
        stopped = any(token in run.belongings.stop_ids for token in answers[index])
        append_line(run.folder.samples_path, {"step": step, **sample, "stopped": stopped})
        if index == 0:
            terminal.err.print(f"step {step}: {sample['prompt'][-100:]!r} -> {sample['answer']!r}")


def _prompt_and_reply(row: TokenRow) -> tuple[list[int], list[int]]:
    """The reply is the row's last trained span. Plain text is cut in half."""
    ids, labels = row
    trained = labels != IGNORED_LABEL
    start = int(np.flatnonzero(trained[1:] & ~trained[:-1])[-1]) + 1
    start = max(len(ids) // 2, 1) if start == 1 and trained[1:].all() else start
    return ids[:start].tolist(), labels[start:][trained[start:]].tolist()


def _answers(
    run: PreparedRun, learner: Learner, prompts: list[list[int]], beat: Callable[[], None]
) -> list[list[int]]:
    texts = [list(prompt) for prompt in prompts] or [[0]]  # a rank without any still takes part
    limit = run.blueprint.stored.max_positions or math.inf
    going = {index for index, prompt in enumerate(prompts) if len(prompt) < limit}
    for _ in range(MAX_NEW_TOKENS):
        if not any(all_gather_numbers(len(going))[0]):
            break
        # The padding comes last, where a causal model's earlier tokens cannot see it.
        ids = pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
        logits = learner.model(input_ids=ids.to(learner.accelerator.device), use_cache=False).logits
        for index in sorted(going):
            texts[index].append(token := int(logits[index, len(texts[index]) - 1].argmax()))
            if token in run.belongings.stop_ids or len(texts[index]) >= limit:
                going.remove(index)
        beat()
    return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=False)]
