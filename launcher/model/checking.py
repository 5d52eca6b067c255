"""Holding written weights to their source's, before anything is called a success."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

import torch

from launcher.diagnostics import RunError
from launcher.model.belongings import CONFIG
from launcher.model.layout import Layout
from launcher.model.tensor_files import TensorFiles


def check_finite(written: TensorFiles, keys: Iterable[str]) -> None:
    for key in keys:
        if not (tensor := written.read(key)).isfinite().all():
            dtype = str(tensor.dtype).removeprefix("torch.")
            raise RunError.of(
                "not-finite",
                f"the saved {key} would not be finite in {dtype}, so no model is saved",
                hint="lower --learning_rate; if they only overflow fp16, use --save_dtype bf16",
            )


def check_names(names: Iterable[str], of_the_class: Iterable[str]) -> None:
    """A trained tensor under a wrong name would leave the source's untrained one in its place."""
    if strange := set(names) - set(of_the_class):
        raise _unfaithful(f"its class has no {min(strange)}")


def check_against_source(
    folder: Path,
    written: TensorFiles,
    layout: Layout,
    dtype: torch.dtype | None,
    renamed: Collection[str],
) -> None:
    """`dtype` is what the user asked for, if anything."""
    stored = layout.stored
    if (
        json.loads((folder / CONFIG).read_bytes()).get("architectures")
        != stored.config.architectures
    ):
        raise _unfaithful("it is of another class")
    for key, source in layout.files.entries.items():
        if key in renamed:
            continue
        if (entry := written.entries.get(key)) is None:
            raise _unfaithful(f"it lacks {key}")
        grown = (stored.config.get_text_config().vocab_size, *source.shape[1:])
        if entry.shape != source.shape and not (
            entry.shape == grown and entry.shape > source.shape
        ):
            raise _unfaithful(f"{key} has the shape {list(entry.shape)}, not {list(source.shape)}")
        if entry.dtype not in (source.dtype, dtype):
            raise _unfaithful(f"{key} is {entry.dtype}, not {source.dtype}")


def _unfaithful(problem: str) -> RunError:
    message = f"the saved model would not work where its source did: {problem}"
    return RunError.of(
        "unfaithful-model", message, hint="the checkpoints are whole; please report this"
    )
