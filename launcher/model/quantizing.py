"""QLoRA's stage: the blocks' frozen matrices become 4-bit, each rank's part as it is read."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from launcher.diagnostics import LauncherError, note
from launcher.distributed.device import DTYPES
from launcher.distributed.torch_internals import gather_as_bytes
from launcher.model import nf4
from launcher.model.blueprint import Draft, Rows
from launcher.model.finding import weight_files
from launcher.model.layout import Layout
from launcher.model.stored import StoredModel
from launcher.parallel.claims import Claim
from launcher.parallel.units import repeated_blocks


def quantize(draft: Draft) -> Iterator[Claim]:
    recipe, stored = draft.blueprint.recipe, draft.blueprint.stored
    if not recipe.load_in_4bit:
        return
    cause = f"{stored.name}, which is 4-bit," if stored.is_4bit else "load_in_4bit"
    if not (recipe.lora_rank and draft.blueprint.settings.is_fsdp2):
        message = f"{cause} needs an adapter to train, and FSDP2"
        hint = "pass --lora_rank 16 --fsdp_version 2"
        raise LauncherError.of("cannot-work", message, recipe.origin("load_in_4bit"), hint=hint)
    nf4.bitsandbytes()
    inside = {module for block in repeated_blocks(draft.base) for module in block.modules()}
    layers = {
        path: layer
        for path, layer in draft.base.named_modules()
        if layer in inside and draft.text_part.holds(path) and _can_be_4bit(layer)
        if draft.text_part.own_name(path.removesuffix(".base_layer")) not in stored.left_whole
    }
    if not layers:
        message = f"{cause} finds no frozen linear layer in the blocks of this model"
        raise LauncherError.of("cannot-work", message, recipe.origin("load_in_4bit"))
    for path, layer in layers.items():
        draft.base.set_submodule(path, _as_4bit(draft, layer))
    draft.on_the_mesh.append(lambda _: gather_as_bytes())  # as floats, some codes are NaNs
    draft.remarks.append(note("unquantized", _what_stays(draft)))
    yield Claim(
        ("load_in_4bit",),
        "the number of 4-bit matrices",
        lambda live: (
            len(layers),
            sum(isinstance(m, nf4.Linear4bit) for m in live.model.modules()),
        ),
    )


def with_what_it_left_whole(stored: StoredModel) -> StoredModel:
    """The maker of a 4-bit checkpoint may have spared layers that suffer from it."""
    files: Any = weight_files(stored)
    names = Layout.of(stored, files).names
    whole = (
        name.removesuffix(".weight") for key, name in names.items() if not files.is_quantized(key)
    )
    return replace(stored, left_whole=frozenset(whole))


def _can_be_4bit(layer: Any) -> bool:
    is_linear = type(layer) in (nn.Linear, Conv1D)
    return is_linear and not layer.weight.requires_grad and layer.weight.numel() % nf4.BLOCK == 0


def _as_4bit(draft: Draft, layer: Any) -> nf4.Linear4bit:
    blueprint, weight = draft.blueprint, layer.weight
    dtype, is_turned = DTYPES[blueprint.settings.compute_dtype], type(layer) is Conv1D
    shape = tuple(weight.shape)[::-1] if is_turned else tuple(weight.shape)
    made = nf4.Linear4bit(shape, layer.bias, dtype, weight.device)
    read = draft.unread.pop((layer, "weight"), weight.detach().__getitem__)
    rows = (lambda rows: read(slice(None)).T[rows]) if is_turned else read
    blocks = partial(_read_blocks, rows, shape, dtype, blueprint.device)
    if bias := draft.unread.pop((layer, "bias"), None):
        draft.unread[made, "bias"] = bias
    if draft.unread:
        draft.unread[made, "weight"] = blocks
    elif draft.has_values and not weight.is_meta:
        made.weight.data = blocks(slice(None)).cpu()
    return made


def _read_blocks(
    read: Rows, shape: tuple[int, int], dtype: torch.dtype, device: str, blocks: slice
) -> torch.Tensor:
    span = range(shape[0] * shape[1] // nf4.BLOCK)[blocks]
    rows, skipped = nf4.covering(span.start * nf4.BLOCK, span.stop * nf4.BLOCK, shape[1])
    weights = read(rows).flatten()[skipped : skipped + len(span) * nf4.BLOCK]
    return nf4.packed(weights.to(device), dtype)


def _what_stays(draft: Draft) -> str:
    """Frozen matrices, that is. Norms and biases always do."""
    packed = {id(m.weight) for m in draft.base.modules() if isinstance(m, nf4.Linear4bit)}
    stay = {
        name.replace(".base_layer", "").removesuffix(".weight").rpartition(".")[2]
        if draft.text_part.holds(name)
        else "all that is not for text": None
        for name, each in draft.base.named_parameters()
        if each.ndim > 1 and not each.requires_grad and id(each) not in packed
    }
    return f"{len(packed)} matrices are 4-bit; not quantized: {', '.join([*stay, 'norms'])}"
