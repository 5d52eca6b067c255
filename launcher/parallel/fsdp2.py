"""The mends that FSDP2 needs to train any model as one process would.

FSDP2 expects every parameter to have rows, to get a gradient on every rank, and to be used only in
the forward pass of its own unit, inside that of the root. Many models break one of those rules.
"""

from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only

from launcher.diagnostics import VerificationError
from launcher.parallel.units import is_unit

_MADE_UP = "has_a_made_up_gradient"
# These read no values, so a sharded parameter answers them as a whole one would.
_WITHOUT_VALUES = {
    *("__get__", "__set__", "__len__", "dim", "element_size", "is_complex", "is_contiguous"),
    *("is_floating_point", "ndimension", "nelement", "numel", "size", "stride"),
}


def reshard(model: nn.Module) -> None:
    """Frees the gathered weights that FSDP2 keeps for a backward pass that will not come."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def sharded_parameters(model: nn.Module) -> dict[torch.Tensor, nn.Parameter]:
    """Maps each gathered copy of a parameter to the sharded parameter that training updates."""
    managed = (each for group in _groups(model) for each in group.fsdp_params)
    gathered = (each for each in managed if hasattr(each, "_unsharded_param"))
    return {each._unsharded_param: each.sharded_param for each in gathered}


def replicate(scalar: nn.Parameter, device: torch.device) -> None:
    """Averages the gradient of a parameter without dimensions, which FSDP2 cannot shard."""

    def average(gradient: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(mean := gradient / dist.get_world_size())
        return mean

    scalar.data = scalar.data.to(device)
    if scalar.requires_grad:
        scalar.register_hook(average)


def keep_class_names(model: nn.Module) -> None:
    """Names FSDP2's subclasses as their bases, since libraries save and look up that name."""
    for cls in {type(module) for module in model.modules() if isinstance(module, FSDPModule)}:
        base = next(each for each in cls.__mro__ if not issubclass(each, FSDPModule))
        for name in ("__name__", "__qualname__", "__module__"):
            setattr(cls, name, getattr(base, name))


def gather_in_fp32(model: nn.Module, exact: Collection[nn.Parameter]) -> None:
    """Spares these parameters the cast to 16 bits. FSDP2 has one policy for a whole unit."""

    def without_the_cast(each: Any, read_policy: Any, policy: Any) -> None:
        read_policy(policy)
        each.param_dtype = None

    def with_gradients_like_the_units(each: Any, make: Any, dtype: torch.dtype) -> None:
        make()
        if each._unsharded_param.grad_dtype != dtype:  # a unit's gradients are reduced together
            each._unsharded_param.grad_dtype = dtype

    for group in _groups(model):
        for each in group.fsdp_params:
            if each.sharded_param in exact and each.sharded_param.dtype is torch.float32:
                dtype, make = each.mp_policy.param_dtype, each.init_unsharded_param
                each.init_dtype_attrs = partial(without_the_cast, each, each.init_dtype_attrs)
                each.init_unsharded_param = partial(
                    with_gradients_like_the_units, each, make, dtype
                )


def reduce_unused_parameters(model: Any) -> None:
    """Gives zeros to each parameter that this rank's rows have not reached.

    FSDP2 would leave it out of the reduce-scatter, and so add up different parameters' gradients.
    """

    def fill_and_reduce(group: Any, reduce: Any, *args: Any) -> None:
        for each in group.fsdp_params:
            gathered, sharded = getattr(each, "_unsharded_param", None), each.sharded_param
            if gathered is None or not gathered.requires_grad:
                continue
            gradient = gathered.grad
            if gradient is None and each.unsharded_accumulated_grad is None:
                vars(sharded)[_MADE_UP] = is_unreached(sharded)
                gathered.grad = torch.zeros_like(gathered, dtype=gathered.grad_dtype)
                vars(gathered.grad)[_MADE_UP] = True
            # Under `no_sync`, an earlier micro-batch's zeros may still be there, unchanged.
            elif gradient is not None and (gradient._version or _MADE_UP not in vars(gradient)):
                vars(sharded)[_MADE_UP] = False
        reduce(*args)

    def list_each_unit_once(initialize: Any) -> None:
        initialize()
        root._state_ctx.all_states[:] = dict.fromkeys(root._state_ctx.all_states)
        root._lazy_init = initialize  # only its first call lists them

    for group in _groups(model):
        group.post_backward = partial(fill_and_reduce, group, group.post_backward)
    # torch 2.11 lists a unit once for each of its modules, and would reduce our zeros as often.
    root = model._get_fsdp_state()
    root._lazy_init = partial(list_each_unit_once, root._lazy_init)


def is_unreached(parameter: nn.Parameter) -> bool:
    """Whether this rank's rows have given the parameter no gradient since it was last cleared."""
    return parameter.grad is None or vars(parameter).get(_MADE_UP, False)


def allow_calls_of_parts(model: Any) -> None:
    """Lets a script call a part of the model, such as an encoder, without the model's forward."""
    root = model._get_fsdp_state()

    def is_outside() -> bool:
        return root._training_state.name == "IDLE"

    def start_at_the_root(*_: Any) -> None:
        root._lazy_init()  # or the first unit to run would take itself for the root

    def gather(_: nn.Module, args: Any, kwargs: Any) -> Any:
        if not is_outside():
            return None
        start_at_the_root()
        model.unshard()
        dtype = root._mp_policy.param_dtype

        def cast(each: torch.Tensor) -> torch.Tensor:
            return each.to(dtype) if dtype and each.is_floating_point() else each

        return tree_map_only(torch.Tensor, cast, (args, kwargs))

    def reduce_after_backward(_: nn.Module, __: Any, output: Any) -> Any:
        return root._register_pre_backward_hook(_without_views(output)) if is_outside() else None

    holders = {each._module_info.module for each in _own_parameters(root)}
    holders |= {one for each in _own_parameters(root) for one in each._module_info.shared_modules}
    for module in list(model.modules())[1:]:
        if is_unit(module):
            module.register_forward_pre_hook(start_at_the_root, prepend=True)
        elif module in holders:
            module.register_forward_pre_hook(gather, prepend=True, with_kwargs=True)
            module.register_forward_hook(reduce_after_backward)


def allow_changes_to_outputs(model: nn.Module) -> None:
    """Copies a unit's output if it is a view, since an in-place change would drop FSDP's hook.

    FSDP1 has the same fault, and its wrapper runs the inner module's hooks before its own.
    """
    for module in filter(is_unit, model.modules()):
        inner: Any = module if isinstance(module, FSDPModule) else module.module
        inner.register_forward_hook(lambda _, __, output: _without_views(output), prepend=True)


@cache
def allow_assigning_data() -> None:
    """Makes `parameter.data = value` reach a sharded parameter, which would ignore it."""
    inherited: Any = torch.Tensor.data

    def assign(own: DTensor, value: torch.Tensor) -> None:
        is_alike = isinstance(value, DTensor) and (value.shape, value.dtype) == (
            own.shape,
            own.dtype,
        )
        if isinstance(own, nn.Parameter) and is_alike:
            own.detach().copy_(value.detach())
        else:
            inherited.__set__(own, value)

    DTensor.data = property(inherited.__get__, assign)  # type: ignore[assignment]


def watch_for_writes(model: nn.Module) -> set[nn.Parameter]:
    """Returns a set that gains each parameter which its unit's first training pass changes.

    Such a change goes to the gathered copy, and is lost with it.
    """
    changed: set[nn.Parameter] = set()

    def watch(unit: Any) -> None:
        group, before = unit._get_fsdp_state()._fsdp_param_group, {}

        def norms() -> dict[nn.Parameter, float]:
            trained = (each for each in group.fsdp_params if each.sharded_param.requires_grad)
            copies = {each.sharded_param: each.unsharded_param.detach() for each in trained}
            return {key: each.norm(dtype=_wide(each)).item() for key, each in copies.items()}

        @torch.compiler.disable
        def at_the_start(*_: Any) -> None:
            if torch.is_grad_enabled():
                before.update(norms())

        @torch.compiler.disable
        def at_the_end(*_: Any) -> None:
            if before:
                changed.update(key for key, norm in norms().items() if abs(norm - before[key]) > 0)
                for hook in hooks:
                    hook.remove()

        start = unit.register_forward_pre_hook(at_the_start)
        hooks = (start, unit.register_forward_hook(at_the_end, prepend=True))

    for module in model.modules():
        if isinstance(module, FSDPModule) and module._get_fsdp_state()._fsdp_param_group:
            watch(module)
    return changed


class GatherOnUse(TorchFunctionMode):
    """Gathers a parameter that the model reads outside the forward pass of its unit.

    It sees every operation, so it stays on only for a model that has been found to need it.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        self._dtype, self._is_needed = dtype, False
        self._tried: set[bool] = set()  # of training and evaluation
        self._entered: list[bool] = []
        model.register_forward_pre_hook(self._before_forward)
        model.register_forward_hook(self._after_forward, prepend=True, always_call=True)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__name__ in ("T", "mT", "data"):
            name = func.__self__.__name__
        if name in _WITHOUT_VALUES or not tree_any_only(DTensor, _is_a_parameter, (args, kwargs)):
            return func(*args, **kwargs or {})
        if name.endswith("_") and not name.endswith("__") and isinstance(args[0], DTensor):
            return func(*args, **kwargs or {})  # it changes the parameter, and so its shards
        self._is_needed = True
        args, kwargs = tree_map_only(DTensor, self._gathered, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _gathered(self, parameter: DTensor) -> torch.Tensor:
        """All-gathers it in a way that autograd follows back, with a reduce-scatter."""
        mesh = parameter.device_mesh
        if parameter.device.type != mesh.device_type:
            message = "the model reads an offloaded weight outside the forward pass of its unit"
            hint = "pass --fsdp_offload_params false, or --fsdp_auto_wrap_policy NO_WRAP"
            raise VerificationError.of("cannot-work", message, hint=hint)
        whole = parameter.redistribute(mesh, [Replicate()] * mesh.ndim)
        plain = whole.to_local(grad_placements=[Partial()] * mesh.ndim)
        if plain.requires_grad:
            plain.register_hook(partial(_before_reduction, parameter))
        return plain.to(self._dtype) if self._dtype and plain.is_floating_point() else plain

    def _before_forward(self, model: nn.Module, _: Any) -> None:
        self._entered.append(self._is_needed or model.training not in self._tried)
        self._tried.add(model.training)
        if self._entered[-1]:
            self.__enter__()

    def _after_forward(self, *_: Any) -> None:
        if self._entered and self._entered.pop():
            self.__exit__(None, None, None)


def _before_reduction(parameter: DTensor, gradient: torch.Tensor) -> torch.Tensor:
    vars(parameter)[_MADE_UP] = False
    if gradient.is_cuda:  # FSDP2 may be adding to the same gradient, in another stream
        torch.cuda.synchronize()
    return gradient / parameter.device_mesh.size()


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _is_a_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter)


def _without_views(output: Any) -> Any:
    def is_a_view(each: torch.Tensor) -> bool:
        return each.requires_grad and each._base is not None

    if not tree_any_only(torch.Tensor, is_a_view, output):
        return output
    return tree_map_only(torch.Tensor, lambda one: one.clone() if is_a_view(one) else one, output)


def _own_parameters(state: Any) -> list[Any]:
    return state._fsdp_param_group.fsdp_params if state._fsdp_param_group else []


def _groups(model: nn.Module) -> Iterator[Any]:
    """Yields FSDP2's parameter group of each unit. Modules sharded as a list share one."""
    states = (each._get_fsdp_state() for each in model.modules() if isinstance(each, FSDPModule))
    yield from filter(None, (state._fsdp_param_group for state in dict.fromkeys(states)))
