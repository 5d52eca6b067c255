"""A model of any size that runs a few tokens in milliseconds, with no weight loaded.

It is the model's own code at its own widths. Three things make it cheap:

- Every weight is a strided view of one small pool of random numbers.
- A matrix product with such a weight uses only 64 of the input's features.
- Of blocks that are built alike, only the first runs.

Each token is still mapped by itself, so whatever the model does across tokens stays as it is.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from launcher.distributed.torch_internals import GROUPED_MM, TorchDispatchMode
from launcher.parallel.units import repeated_blocks
from launcher.parallel.weights import materialize

_FEATURES = 64
_COPIED_AT_ONCE = 2**18  # numbers, which fit a processor's cache
_DEVIATION = 0.25  # attention's scores then reach about 10, where a cap on them shows
_SCAN_CHUNK = 4  # Mamba's scan pads a row to whole chunks, of hundreds of tokens
_FAR_ALONG = 100_003
_NUMBERS_A_BLOCK = re.compile(r"(layer|block)_?(idx|id|index|num|number)$")

aten = torch.ops.aten


def of_any_block(path: str) -> str:
    """Returns a module's path with N in place of its block's number."""
    return re.sub(r"\.\d+\.", ".N.", path)


class StandIn:
    """Takes an empty model, and is then called as the model would be."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval()
        for module in model.modules():
            if isinstance(vars(module).get("chunk_size"), int) and hasattr(module, "A_log"):
                module.chunk_size = _SCAN_CHUNK
        left_out = _skip_repeated_blocks(model)
        parameters = [each for each in model.parameters() if each not in left_out]
        self._products = _CheapProducts(_fill(parameters))
        self._layers = {
            layer.weight: (of_any_block(path), layer)
            for path, layer in model.named_modules()
            if isinstance(layer, nn.Linear) and not layer.weight.is_meta
        }
        for _, layer in self._layers.values():
            layer.register_forward_pre_hook(self._products.enter)
            layer.register_forward_hook(self._products.leave, always_call=True)

    def __call__(self, **inputs: Any) -> Any:
        with self._products:
            return self.model(**inputs)

    @property
    def read_uncalled(self) -> frozenset[str]:
        """The linear layers whose weight has been used outside their own forward pass."""
        return frozenset(
            self._layers[each][0] for each in self._products.read & self._layers.keys()
        )

    def reads_a_weight_after(self, layer: nn.Module, **inputs: Any) -> bool:
        """Whether any stored tensor is used after `layer`. Its value here is not real."""
        used = self._products.used
        with layer.register_forward_hook(lambda *_: used.clear()):
            self(**inputs)
        return not used.isdisjoint(map(id, self.model.state_dict(keep_vars=True).values()))

    @contextmanager
    def counting_from_afar(self, tokens: int) -> Iterator[None]:
        """Makes a model that numbers its tokens itself take them for the end of a long sequence."""
        self._products.shifted = tokens
        try:
            yield
        finally:
            self._products.shifted = None


def _skip_repeated_blocks(model: Any) -> set[nn.Parameter]:
    """Makes each block that is like an earlier one do nothing, and returns their parameters."""
    blocks, latest = repeated_blocks(model), [None]
    paths = {module: of_any_block(f"{path}.") for path, module in model.named_modules()}
    config = vars(model.config.get_text_config())
    seen, skipped, kept = set[str](), set[nn.Parameter](), set[nn.Parameter]()

    def note(_: nn.Module, __: Any, output: Any) -> None:
        latest[0] = output

    for block in blocks:
        stack = [each for each in blocks if paths[each] == paths[block]]
        lists = _lists_by_block(config, len(stack))
        kind = repr((paths[block], [each[stack.index(block)] for each in lists], *_build_of(block)))
        if kind in seen:
            block.forward = lambda *_, **__: latest[0]
        else:
            block.register_forward_hook(note)
        (skipped if kind in seen else kept).update(block.parameters())
        seen.add(kind)
    return skipped - kept


def _lists_by_block(config: dict[str, Any], blocks: int) -> list[list[Any]]:
    """Returns the config's lists with a value for each block, but for those that name them all."""
    lists = (each for each in config.values() if isinstance(each, list) and len(each) == blocks)
    return [each for each in lists if each != list(range(blocks))]


def _build_of(block: nn.Module) -> Iterator[Any]:
    for path, module in block.named_modules():
        yield path, type(module), [each.shape for each in module.parameters(recurse=False)]
        for name, value in vars(module).items():
            if isinstance(value, int | str | None) and not _NUMBERS_A_BLOCK.match(name):
                yield name, value


def _fill(parameters: list[nn.Parameter]) -> torch.Tensor:
    """Gives the parameters their values, and returns the pool that the matrices are views of."""
    reach = max(sum(each.shape) for each in parameters) + len(parameters)
    pool = torch.randn(reach, generator=torch.Generator().manual_seed(0)) * _DEVIATION
    for offset, parameter in enumerate(parameters):
        value = pool.as_strided(parameter.shape, [1] * parameter.ndim, offset)
        if not parameter.is_floating_point():
            value = torch.zeros_like(parameter, device="cpu")
        elif parameter.ndim < 2:  # most are the scales of norms
            value = 1 + value / 2
        materialize(parameter.requires_grad_(False), value)
    return pool


class _CheapProducts(TorchDispatchMode):
    def __init__(self, pool: torch.Tensor) -> None:
        super().__init__()
        self.read: set[torch.Tensor] = set()
        self.used: set[int] = set()  # the ids of the arguments of all operations
        self.shifted: int | None = None
        self._pool = pool.untyped_storage().data_ptr()
        self._layers_entered = 0

    def enter(self, *_: Any) -> None:
        self._layers_entered += 1

    def leave(self, *_: Any) -> None:
        self._layers_entered -= 1

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used.update(map(id, args))
        if not self._layers_entered:
            self.read.update(each for each in args if isinstance(each, nn.Parameter))
        if func.overloadpacket.__name__.endswith("_") and self._is_a_weight(args[0]):
            return args[0]  # a change to one weight would change them all
        if func is GROUPED_MM:  # every expert stands for the first
            func, args, kwargs = aten.mm.default, (args[0], args[1][0]), {}
        run = partial(func, **kwargs or {})
        if func in (aten.mm.default, aten.addmm.default, aten.bmm.default):
            *bias, left, right = args
            if self._is_a_weight(left) or self._is_a_weight(right):
                step = max(left.shape[-1] // _FEATURES, 1)
                return _by_columns(run, bias, left[..., ::step], right[..., ::step, :])
        result = run(*args)
        if func.overloadpacket is aten.arange and len(result) == self.shifted:
            return result + _FAR_ALONG
        return result

    def _is_a_weight(self, value: Any) -> bool:
        return torch.is_tensor(value) and value.untyped_storage().data_ptr() == self._pool


def _by_columns(
    product: Callable[..., torch.Tensor],
    bias: list[torch.Tensor],
    left: torch.Tensor,
    right: torch.Tensor,
) -> torch.Tensor:
    """Multiplies by a few columns at a time, since BLAS needs a copy of a view whose rows overlap.

    A whole copy would be tens of megabytes of fresh memory at each call of a model's head.
    """
    width = math.ceil(_COPIED_AT_ONCE / max(right.shape[:-1].numel(), 1))
    left, bias = left.contiguous(), [each.expand(len(left), right.shape[-1]) for each in bias]
    parts = zip(*(each.split(width, -1) for each in (*bias, right)), strict=True)
    return torch.cat([product(*added, left, part.contiguous()) for *added, part in parts], -1)
