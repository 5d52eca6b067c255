"""Choosing the modules that become FSDP units, in any model."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy

from launcher.config.settings import WRAP_CLASSES, WRAP_POLICY, WRAP_THRESHOLD, Settings
from launcher.diagnostics import LauncherError

Policy = Callable[..., bool]  # as torch calls it: (module, recurse, nonwrapped_numel)

_WRAPPER_NAMES = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)(\.|$)")
# Each rank's rows choose among these, and all ranks must run a unit together.
_ALTERNATIVES = re.compile("expert", re.IGNORECASE)
_FOUND = "blocks_found"


def plain_name(name: str) -> str:
    """Returns a module's or a parameter's name without those of the wrappers around it."""
    return _WRAPPER_NAMES.sub("", name).rstrip(".")


def class_names(module: nn.Module) -> set[str]:
    return {each.__name__ for each in type(module).__mro__}


def declared_blocks(model: nn.Module) -> set[str]:
    """Returns the block classes that a transformers model declares, as far as it has them."""
    present = {name for module in model.modules() for name in class_names(module)}
    declared = (getattr(module, "_no_split_modules", None) for module in model.modules())
    return {name for names in declared for name in names or ()} & present


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the members of the model's outermost module lists."""
    if isinstance(model, nn.ModuleList | nn.Sequential) and any(map(_has_children, model)):
        return [block for block in model if _has_children(block)]
    return [block for child in model.children() for block in repeated_blocks(child)]


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the blocks that become units if the user names no class, and notes them for later.

    They are those that the model declares, as far as they can be units, and else its repeated ones.
    """
    uses, classes = parameter_uses(model), declared_blocks(model)
    inner = list(model.modules())[1:]
    declared = [m for m in inner if class_names(m) & classes and can_stand_alone(m, uses)]
    within = {module for block in declared for module in block.modules()}
    repeated = list(_repeated(model, uses, leaves=False))
    if any(not within.isdisjoint(block.modules()) for block in repeated):
        repeated = []
    elif not (declared or repeated):
        repeated = list(_repeated(model, uses, leaves=True))
    found = dict.fromkeys(declared, False) | dict.fromkeys(repeated, True)
    names = {module: name for name, module in model.named_modules()}
    vars(model)[_FOUND] = {names[block]: is_structural for block, is_structural in found.items()}
    return [module for module in inner if module in found]


def blocks_found(model: nn.Module) -> dict[str, bool] | None:
    """Maps each block that `find_blocks` has found to whether it was by the model's structure."""
    return vars(model.module if isinstance(model, FullyShardedDataParallel) else model).get(_FOUND)


def _repeated(module: nn.Module, uses: Counter[int], *, leaves: bool) -> Iterator[nn.Module]:
    """Yields the outermost members of containers that can be units, with submodules or without."""
    is_container = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    classes = Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        if _ALTERNATIVES.search(name) or not list(child.parameters()):
            continue
        is_repeated = classes[type(child)] > 1
        if leaves:
            is_block = is_container and is_repeated
        else:  # a dict may hold anything, such as an embedding, the blocks and a norm
            is_a_list = is_container and (is_repeated or not isinstance(module, nn.ModuleDict))
            is_block = is_a_list and _has_children(child) and not _is_a_stack(child)
        if is_block and can_stand_alone(child, uses):
            yield child
        else:
            yield from _repeated(child, uses, leaves=leaves)


def _is_a_stack(module: nn.Module) -> bool:
    """Whether most of its weights lie in three or more like blocks, which make smaller units."""
    size = sum(each.numel() for each in module.parameters())
    for name, inner in module.named_modules():
        blocks = list(inner) if isinstance(inner, nn.ModuleList | nn.Sequential) else []
        are_alike = len(set(map(type, blocks))) == 1 and all(map(_has_children, blocks))
        is_most = 2 * sum(each.numel() for each in inner.parameters()) > size
        if len(blocks) > 2 and are_alike and is_most and not _ALTERNATIVES.search(name):
            return True
    return False


def is_unit(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule | FullyShardedDataParallel)


def embeddings_of(model: Any) -> tuple[nn.Module | None, nn.Module | None]:
    """Returns the input and the output embedding, if the model names them as transformers' do."""
    found: list[Any] = [None, None]
    for index, side in enumerate(("input", "output")):
        with suppress(AttributeError, NotImplementedError):
            found[index] = getattr(model, f"get_{side}_embeddings")()
    embedding, head = (each if isinstance(each, nn.Module) else None for each in found)
    return embedding, head


def norms_of(model: nn.Module) -> list[nn.Module]:
    """Returns the norms that lie beside the blocks, of which the last is the final norm."""
    prefix = getattr(model, "base_model_prefix", "")
    base = getattr(model, prefix, model) if prefix else model
    layers = base.children() if isinstance(base, nn.Module) else ()
    return [layer for layer in layers if "Norm" in "".join(class_names(layer))]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Returns the blocks that activation checkpointing wraps when there are no FSDP units."""
    declared = declared_blocks(model)
    blocks = [each for each in model.modules() if class_names(each) & declared]
    if not (blocks := blocks or repeated_blocks(model)):
        message = "gradient_checkpointing finds no blocks in this model"
        raise LauncherError.of("nothing-wrapped", message)
    return blocks


def _has_children(module: nn.Module) -> bool:
    """Whether the module has submodules other than those that wrappers add."""
    return any(plain_name(name) for name, _ in module.named_modules())


def choose_units(
    model: nn.Module, plugin: Any, settings: Settings
) -> tuple[list[nn.Module], list[nn.Module]]:
    """Returns the modules that become units, in the model's order, and those that stay whole."""
    ignored = _ignored_modules(model, plugin.ignored_modules)
    whole = {inner for module in ignored for inner in module.modules()}
    return [unit for unit in _select_units(model, plugin, settings) if unit not in whole], ignored


def _ignored_modules(
    model: nn.Module, ignored: str | Iterable[nn.Module] | None
) -> list[nn.Module]:
    if isinstance(ignored, str):
        found = [m for name, m in model.named_modules() if re.fullmatch(ignored, plain_name(name))]
    else:
        found = list(ignored or ())
    if ignored and not found:
        message = f"fsdp_ignored_modules: {ignored} matches the name of no module"
        raise LauncherError.of("nothing-ignored", message, hint="it must match a whole name")
    if any(parameter.requires_grad for module in found for parameter in module.parameters()):
        message = "fsdp_ignored_modules names a module with trainable parameters"
        hint = "nothing would reduce their gradients, and the ranks would drift apart; freeze them"
        raise LauncherError.of("cannot-work", message, hint=hint)
    return found


def _select_units(model: nn.Module, plugin: Any, settings: Settings) -> list[nn.Module]:
    """Returns the units that the plugin's wrap policy selects, in the model's order."""
    policy = plugin.auto_wrap_policy
    if policy is None:
        return []
    if policy is transformer_auto_wrap_policy:
        return _units_by_class(model, plugin.transformer_cls_names_to_wrap, settings)
    setting, key = "the script's wrap policy", WRAP_POLICY
    if policy is size_based_auto_wrap_policy:
        setting, key = f"{WRAP_THRESHOLD}: {plugin.min_num_params}", WRAP_THRESHOLD
        policy = partial(policy, min_num_params=plugin.min_num_params)
    units = _units_by_policy(model, policy)
    if not units:
        raise _nothing_wrapped(model, f"{setting} wraps no module", settings, key)
    return units


def _units_by_class(model: nn.Module, names: Any, settings: Settings) -> list[nn.Module]:
    if not names:
        blocks = find_blocks(model)
        if settings.fsdp_activation_checkpointing and not blocks:
            message = "activation checkpointing finds no blocks in this model"
            raise _nothing_wrapped(model, message, settings, "fsdp_activation_checkpointing")
        return blocks
    wanted, inner = set(names), list(model.modules())[1:]
    if absent := wanted - {name for module in inner for name in class_names(module)}:
        message = f"{WRAP_CLASSES}: {', '.join(sorted(absent))} matches no module"
        raise _nothing_wrapped(model, message, settings, WRAP_CLASSES)
    units = [module for module in inner if class_names(module) & wanted]
    uses = parameter_uses(model)
    for unit in units:
        if not can_stand_alone(unit, uses):
            message = f"a {type(unit).__name__} cannot be a unit: it is tied to another module"
            raise _nothing_wrapped(model, f"{message}, or has no forward", settings, WRAP_CLASSES)
    return units


def _units_by_policy(model: nn.Module, policy: Policy) -> list[nn.Module]:
    """Applies a policy bottom-up, as FSDP1 does: a module counts only what no inner unit holds."""
    chosen: set[nn.Module] = set()
    uses = parameter_uses(model)

    def wrapped_within(module: nn.Module) -> int:
        size = sum(parameter.numel() for parameter in module.parameters())
        if not policy(module=module, recurse=True, nonwrapped_numel=size):
            return 0
        wrapped = sum(map(wrapped_within, module.children()))
        wanted = policy(module=module, recurse=False, nonwrapped_numel=size - wrapped)
        if wanted and module is not model and can_stand_alone(module, uses):
            chosen.add(module)
            return size
        return wrapped

    wrapped_within(model)
    return [module for module in model.modules() if module in chosen]


def parameter_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def fp32_rule(model: nn.Module, compute_dtype: torch.dtype | None) -> Callable[[str], bool]:
    """Returns what tells from a weight's name whether a transformers model keeps it in fp32."""
    keys = {
        torch.bfloat16: ["_keep_in_fp32_modules_strict"],
        torch.float16: ["_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"],
    }.get(compute_dtype or torch.float32, [])
    models = (each for each in model.modules() if hasattr(type(each), "base_model_prefix"))
    rules = {rule for each in models for key in keys for rule in getattr(each, key, None) or ()}

    def is_kept(name: str) -> bool:
        own = plain_name(name).replace(".base_layer", "")  # as it was before peft wrapped its layer
        return any(re.search(rule.replace("*", ".*"), own) for rule in rules)

    return is_kept


def kept_in_fp32(model: nn.Module, compute_dtype: torch.dtype | None) -> list[nn.Parameter]:
    """Returns the weights that the model keeps in fp32 while it computes in this dtype."""
    is_kept, named = fp32_rule(model, compute_dtype), model.named_parameters()
    return [each for name, each in named if each.is_floating_point() and is_kept(name)]


def packed_away(model: nn.Module) -> int:
    """Returns how many more weights the model has than its packed 4-bit tensors have elements."""
    return sum(vars(module).get("packed_away", 0) for module in model.modules())


def first_names(model: nn.Module) -> dict[str, str]:
    """Maps every name of a parameter to its first name. A tied one has several."""
    first = {each: plain_name(name) for name, each in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {plain_name(name): first[each] for name, each in named}


def state_dict_names(model: nn.Module) -> dict[str, str]:
    """Maps every name in the state dict to its first name, which for a buffer is its own."""
    first = first_names(model)
    return {name: first.get(name, name) for name in map(plain_name, model.state_dict())}


def trained_names(model: nn.Module) -> dict[str, str]:
    """Returns the part of `first_names` that is of trained parameters."""
    trained = {plain_name(name) for name, each in model.named_parameters() if each.requires_grad}
    return {name: first for name, first in first_names(model).items() if first in trained}


def can_stand_alone(module: nn.Module, uses: Counter[int]) -> bool:
    """Whether the module can be a unit: it has a forward pass, and shares no weight with others."""
    own = parameter_uses(module)
    return has_forward(module) and all(uses[key] == own[key] for key in own)


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _nothing_wrapped(model: nn.Module, message: str, settings: Settings, key: str) -> LauncherError:
    blocks = {type(block).__name__: block for block in repeated_blocks(model)}
    listed = ", ".join(
        f"{name} ({sum(each.numel() for each in block.parameters()):,} parameters)"
        for name, block in blocks.items()
    ) or ", ".join(sorted({type(module).__name__ for module in model.children()}))
    hint = f"this model's block classes are {listed}; name one in {WRAP_CLASSES}"
    return LauncherError.of("nothing-wrapped", message, settings.origin(key), hint=hint)
