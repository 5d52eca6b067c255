"""What each check is given, with the tiny model and data that it trains, and what it returns."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from rich.text import Text
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from launcher.config.layers import Layer
from launcher.config.recipe import RECIPE_BY_ANY_NAME
from launcher.config.recipe_rules import resolve_recipe
from launcher.config.settings import MODEL_PARALLEL_SIZES, Settings
from launcher.diagnostics import Source
from launcher.distributed.device import DTYPES, Placement
from launcher.train.setup import PreparedRun, prepare_run

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}
_WORDS = ["<eos>", *(f"w{number}" for number in range(1, 512))]
_SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_TRAINING = {
    "max_length": 48,
    "batch_size": 2,
    "gradient_accumulation_steps": 3,  # a first micro-batch, a last, and one between
    "max_steps": 4,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "eval_fraction": 0.1,
    "save_at_end": False,
}


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check: what was found, what to do about it, and any measurements."""

    status: Literal["passed", "failed", "skipped"]
    detail: str
    fix: str | None = None
    measured: dict[str, Any] = field(default_factory=dict)

    def render(self, name: str) -> Text:
        line = Text.assemble((f"{self.status:8}", _STYLES[self.status]), f"{name:15}{self.detail}")
        return line.append(f"\n{'':23}fix: {self.fix}") if self.fix else line


def passed(detail: str, **measured: Any) -> CheckResult:
    return CheckResult("passed", detail, None, measured)


def failed(detail: str, fix: str, **measured: Any) -> CheckResult:
    return CheckResult("failed", detail, fix, measured)


def skipped(reason: str, **measured: Any) -> CheckResult:
    return CheckResult("skipped", reason, None, measured)


def prepare_tiny_run(folder: Path, placement: Placement) -> PreparedRun:
    """Writes a tiny model and its data into the folder, and prepares to train on them."""
    _write_model(folder / "model", placement.settings)
    rows = _rows(32 * placement.settings.data_ranks)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = {"model": "model", "data": "rows.jsonl", "cache_dir": "cache", "output_dir": "run"}
    options = _TRAINING | {key: str(folder / name) for key, name in paths.items()}
    entries = ((key, value, key) for key, value in options.items())
    recipe = resolve_recipe("train", [Layer.of(Source.RECIPE, RECIPE_BY_ANY_NAME, entries)])
    return prepare_run("train", placement, recipe)


def divisible(shape: dict[str, int], settings: Settings) -> dict[str, int]:
    """Returns a model's shape, widened so that the tensor and context ranks can split it."""
    tensor, context = (getattr(settings, key) for key in MODEL_PARALLEL_SIZES)
    shared = math.lcm(shape["num_key_value_heads"], tensor)
    return shape | {
        "num_key_value_heads": shared,
        "num_attention_heads": math.lcm(shape["num_attention_heads"], shared, tensor * context),
        "intermediate_size": math.lcm(shape["intermediate_size"], tensor),
        "hidden_size": math.lcm(shape["hidden_size"], shared, tensor * context),
    }


def _write_model(folder: Path, settings: Settings) -> None:
    shape = divisible(_SHAPE | _HEADS, settings)
    config = LlamaConfig(vocab_size=len(_WORDS), tie_word_embeddings=True, **shape)
    config.bos_token_id, config.eos_token_id = None, 0
    model, generator = LlamaForCausalLM(config), np.random.default_rng(0)
    for weight in model.parameters():  # large enough for attention to matter
        values = generator.normal(weight.ndim == 1, 0.06, weight.shape)
        weight.data.copy_(torch.from_numpy(values))
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(_WORDS)}, "<eos>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained(folder)


def _rows(count: int) -> Iterator[dict[str, str]]:
    generator = np.random.default_rng(1)
    for lengths in generator.integers(2, 22, (count, 2)):
        prompt, completion = (" ".join(generator.choice(_WORDS[1:], each)) for each in lengths)
        yield {"prompt": prompt, "completion": f" {completion}"}


@dataclass(frozen=True)
class CheckContext:
    """What every check is given: the tiny run, a folder to train in, and the planned memory."""

    run: PreparedRun
    folder: Path  # rank 0's, which all ranks must see
    planned_peaks: list[int] | str  # or why there are none

    @property
    def settings(self) -> Settings:
        return self.run.placement.settings

    @property
    def device(self) -> str:
        return self.run.placement.device

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.settings.compute_dtype]

    @property
    def head_size(self) -> int:
        return _HEADS["head_dim"]

    @property
    def tolerance(self) -> float:
        """The relative error that a gradient may have: several times what rounding does."""
        dtypes = (self.settings.compute_dtype, self.settings.reduce_dtype)
        return max({"fp32": 1e-4, "fp16": 0.01, "bf16": 0.06}[each] for each in dtypes)

    def name_of(self, rank: int) -> str:
        if self.settings.num_machines == 1:
            return f"rank {rank}"
        return f"rank {rank} on machine {self.settings.machine_of(rank)}"

    def run_with(self, **options: Any) -> PreparedRun:
        recipe = replace(self.run.recipe, **options)
        return replace(self.run, spec=replace(self.run.spec, recipe=recipe))
