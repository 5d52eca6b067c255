"""Comparing what the model does with what the settings say. The plugin plays no part."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torch import nn

from launcher.config.settings import (
    STRATEGY,
    WRAP_CLASSES,
    WRAP_POLICY,
    WRAP_THRESHOLD,
    Settings,
)
from launcher.diagnostics import Diagnostic, VerificationError, spelled
from launcher.fsdp.observe import Observation, edge_modules, observe
from launcher.fsdp.ranks import from_every_rank
from launcher.fsdp.units import class_names, declared_blocks, plain_name

_PADDING = 0.05  # FSDP1 pads each unit, which shows in the share of a tiny model

Claim = tuple[str, str, Any, Any]  # the setting, the aspect of it, expected, observed


@dataclass(frozen=True)
class Verdict:
    observed: Observation
    differences: tuple[Diagnostic, ...]
    seconds: float  # without the wait for ranks that are still loading


def verify(model: nn.Module, settings: Settings, *, kept: frozenset[str] = frozenset()) -> Verdict:
    """Call on every rank; all raise together. `kept` are settings that a Python object replaces."""
    began = time.perf_counter()
    observed = observe(model)
    mine = [
        claim
        for claim in _claims(model, settings, observed, kept)
        if claim[2] != claim[3] and claim[0] not in kept
    ]
    seconds = time.perf_counter() - began
    reports = from_every_rank((mine, observed.parameter_share))
    failed = {claim[:2]: claim for claims, _ in reversed(reports) for claim in claims}
    share, expected = fmean(share for _, share in reports), 1 / settings.mesh.shards
    if abs(share - expected) > _PADDING * expected:
        shares = (f"{expected:.0%}", f"{share:.0%}")
        failed[STRATEGY, "share"] = (STRATEGY, "the share of parameters on a rank", *shares)
    differences = tuple(_difference(claim, settings) for claim in failed.values())
    if differences and settings.verify == "error":
        raise VerificationError(*differences)
    return Verdict(observed, differences, seconds)


def _difference(claim: Claim, settings: Settings) -> Diagnostic:
    key, aspect, expected, observed = claim
    return Diagnostic(
        "error" if settings.verify == "error" else "warning",
        "not-what-runs",
        f"{key}: {aspect} should be {spelled(expected)}, "
        f"and the live model has {spelled(observed)}",
        (settings.origin(key),),
        "something wrapped or changed the model apart from the settings; --verify warn goes on",
    )


def _claims(
    model: nn.Module, settings: Settings, observed: Observation, kept: frozenset[str]
) -> Iterator[Claim]:
    version = settings.fsdp_version if settings.use_fsdp else None
    yield "fsdp_version", "the FSDP version", version or "none", observed.fsdp_version or "none"
    is_frozen = not any(parameter.requires_grad for parameter in model.parameters())
    if settings.use_fsdp or not is_frozen:  # DDP leaves a frozen model as it is
        yield STRATEGY, "the mesh (replicas x shards)", str(settings.mesh), str(observed.mesh)
    if settings.mixed_precision != "no":
        yield "mixed_precision", "the dtype of the master weights", "fp32", observed.master_dtype
    if settings.dynamo_backend != "no":
        yield "dynamo_backend", "compilation", True, observed.compiled_modules > 0
    if not (settings.use_fsdp and observed.units):
        return

    edges = edge_modules(model)
    blocks = [name for name in observed.units if name not in edges]
    if blocks or settings.fsdp_version == 1:  # FSDP2 never reshards a lone root
        yield STRATEGY, "the strategy", settings.effective_strategy, observed.fsdp_sharding_strategy
    yield from _wrapping(model, settings, observed, blocks, kept)
    compute, reduce = settings.compute_dtype, settings.reduce_dtype
    yield "mixed_precision", "the dtype of computation", compute, observed.param_dtype
    yield "fsdp_reduce_dtype", "the dtype of the reduction", reduce, observed.reduce_dtype

    as_set = [
        "fsdp_offload_params",
        "fsdp_activation_checkpointing_offload",
        "fsdp_backward_prefetch",
    ]
    if settings.fsdp_version == 1:
        as_set += ["fsdp_use_orig_params", "fsdp_limit_all_gathers", "fsdp_forward_prefetch_depth"]
    for key in as_set:
        yield key, "it", getattr(settings, key), getattr(observed, key)
    if settings.fsdp_version == 2:
        for key, least in {
            "fsdp_forward_prefetch_depth": 0,
            "fsdp_backward_prefetch_depth": 1,
        }.items():
            reach = max(len(blocks) - 1, least)  # no deeper than there are units ahead
            yield key, "it", min(getattr(settings, key), reach), min(getattr(observed, key), reach)


def _wrapping(
    model: nn.Module,
    settings: Settings,
    observed: Observation,
    blocks: list[str],
    kept: frozenset[str],
) -> Iterator[Claim]:
    modules = {plain_name(name): module for name, module in model.named_modules()}
    if settings.fsdp_version == 1 and not all(each.requires_grad for each in model.parameters()):
        # Beside frozen weights, FSDP1 needs each trained layer as a unit of its own.
        blocks = [name for name in blocks if next(modules[name].children(), None) is not None]
    policy = None if WRAP_POLICY in kept else settings.fsdp_auto_wrap_policy
    if policy == "TRANSFORMER_BASED_WRAP":
        wanted = set(settings.fsdp_transformer_layer_cls_to_wrap or declared_blocks(model))
        named = {name for name, module in modules.items() if name and class_names(module) & wanted}
        # A block whose parameters all lie in inner units holds none itself.
        absent = named - set(observed.units) - set(observed.ignored_modules)
        missed = [name for name in absent if not any(b.startswith(f"{name}.") for b in blocks)]
        key = WRAP_CLASSES if settings.given(WRAP_CLASSES) else WRAP_POLICY
        yield key, "the number of blocks left unwrapped", 0, len(missed) + (not named)
        yield key, "the number of units of other classes", 0, len(set(blocks) - named)
    elif policy == "SIZE_BASED_WRAP":
        small = [name for name in blocks if observed.units[name] < settings.fsdp_min_num_params]
        yield WRAP_THRESHOLD, "the number of smaller units", 0, len(small)
        yield WRAP_POLICY, "wrapping", True, len(observed.units) > 1
    elif policy == "NO_WRAP":
        yield WRAP_POLICY, "the number of inner units", 0, len(blocks)

    key, checkpointed = "fsdp_activation_checkpointing", set(observed.checkpointed_modules)
    if settings.fsdp_activation_checkpointing:
        yield key, "the number of units not recomputed", 0, len(set(blocks) - checkpointed)
        yield key, "replaying dropout", True, observed.checkpoints_replay_dropout
    else:
        yield key, "the number of recomputed modules", 0, len(checkpointed)
