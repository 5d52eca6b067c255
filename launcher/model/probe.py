"""Asking a model what it does, by running a few tokens through it.

Each tuned piece is compared with the model's own forward pass on one row at a time. The model is a
`StandIn`, so the answers follow from the config alone: `plan`, `auto` and every rank get the same.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.initialization import no_init_weights

from launcher.data.loader import CollateConfig, MicroBatch, collate
from launcher.data.rows import IGNORED_LABEL, TokenRow
from launcher.model.attention import hand_the_pack_down, register_packed_attention
from launcher.model.experts import RouterLoss
from launcher.model.loss import ChunkedLoss, LogitTransform, Loss, OwnLoss
from launcher.model.rotary import watching_rotary_embeddings
from launcher.model.stand_in import StandIn
from launcher.model.stored import StoredModel, attention_of, set_attention
from launcher.parallel.expert_parallel import expert_modules

_LENGTHS, _SHARED = (8, 5), 3  # the two rows begin with the same tokens
_TOLERANCE = 2e-4  # of the largest logit. fp32 is off by 1e-6, and a leak by a tenth or more.
_LONGEST_ROW = 2**20
_SPY = "probing"
_UNTRIED = "the probe has not run"

_answers: dict[tuple[str, str, str | None], "Traits"] = {}


@dataclass(frozen=True)
class Traits:
    """What the probe has found. Each `not_...` is the reason why that piece cannot serve."""

    failure: str | None = None  # why the model cannot run without its weights, or on a CPU
    sees_later_tokens: bool = False
    not_batched: str | None = None  # rows cannot even share a padded micro-batch
    not_packed: str | None = _UNTRIED
    not_chunked: str | None = _UNTRIED
    logits: LogitTransform = LogitTransform()
    router: RouterLoss | None = None
    own_loss: OwnLoss | None = None  # if its objective has a term that we cannot take row by row
    drops_the_pack: bool = False  # whether its layers do not pass the rows or positions on
    head_sizes: frozenset[int] = frozenset()  # as the attention kernel gets them
    rotary_follows_length: bool = False
    read_uncalled: frozenset[str] = frozenset()  # linear layers, with N for a block's number
    expert_counts: frozenset[int] = frozenset()  # of its layers


def probe(stored: StoredModel, attention: str | None) -> Traits:
    """Returns the model's traits under the attention that the user has asked for."""
    on_a_cpu = attention if attention in ("eager", "sdpa") else None
    key = (stored.name, stored.config.to_json_string(use_diff=False), on_a_cpu)
    if key not in _answers:
        with _leaving_no_mark():
            with no_init_weights():
                model = stored.empty_model(attn_implementation=on_a_cpu)
            counts = frozenset(each.num_experts for each in expert_modules(model))
            _answers[key] = replace(_traits_of(model, stored), expert_counts=counts)
    return _answers[key]


def sees_later_tokens(model: Callable[..., Any], vocabulary: int, device: torch.device) -> bool:
    """Whether a live model's predictions depend on what follows. It allows for 16-bit rounding."""
    rows = (torch.tensor(ids[: min(_LENGTHS)], device=device) for ids, _ in _rows(vocabulary))
    first, second = (model(input_ids=ids[None], use_cache=False).logits[0].float() for ids in rows)
    change = (first - second).norm(dim=-1)
    return bool(change[:_SHARED].max() > 0.03 * change[_SHARED:].max())


def _traits_of(model: Any, stored: StoredModel) -> Traits:
    try:
        trial = _Trial(model, min(stored.max_positions or _LONGEST_ROW, _LONGEST_ROW))
    except Exception as raised:  # as when its kernels need a GPU
        reason = f"the probe cannot run this model: {_first_line(raised)}"
        own_loss = _loss_if_untried(model)
        not_batched = reason if own_loss else None
        return Traits(reason, False, not_batched, reason, reason, own_loss=own_loss)
    if trial.sees_later_tokens():
        return Traits(sees_later_tokens=True)
    router, own_loss = trial.objective()
    not_batched = _obstacle(trial.padded)
    if own_loss:
        not_batched = "its loss has a term of its own, which is taken for each row by itself"
    not_packed = not_batched or _obstacle(trial.packed)
    not_chunked = (own_loss and not_batched) or _obstacle(trial.chunked)
    return Traits(
        not_batched=not_batched,
        not_packed=not_packed,
        not_chunked=not_chunked,
        logits=trial.logit_transform,
        router=router,
        own_loss=own_loss,
        drops_the_pack=trial.drops_the_pack,
        head_sizes=frozenset(trial.head_sizes),
        rotary_follows_length=trial.rotary_follows_length,
        read_uncalled=trial.read_uncalled,
    )


def asks_for_a_router_loss(config: Any) -> bool:
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


def _loss_if_untried(model: Any) -> OwnLoss | None:
    """Returns the loss for a model whose own could not be run, so that no term of it is lost."""
    return OwnLoss(shifts=True) if asks_for_a_router_loss(model.config) else None


class _Differs(Exception):
    """A piece does not agree with the model. Its message is the reason, for the banner."""


def _obstacle(check: Callable[[], None]) -> str | None:
    try:
        check()
    except _Differs as reason:
        return str(reason)
    except Exception as raised:  # a model that was not written for it may fail in any way
        return f"the model fails with it: {_first_line(raised)}"
    return None


class _Trial:
    """A stand-in with its logits on two rows, each alone. The methods compare pieces with those."""

    def __init__(self, model: Any, positions: int) -> None:
        self._model, self._run, self._positions = model, StandIn(model), positions
        self._rows = _rows(model.config.get_text_config().vocab_size)
        with watching_rotary_embeddings(model) as follow_the_length:
            self._alone = [self._logits(self._batch([row])) for row in self._rows]
        if not all(each.isfinite().all() for each in self._alone):
            raise ValueError("its logits are not finite with random weights")
        if not self._sees_earlier_tokens():  # then it would pass every check below
            raise ValueError("with random weights, its tokens do not affect each other")
        self.rotary_follows_length = follow_the_length(positions)
        self.read_uncalled = self._run.read_uncalled
        self.logit_transform = LogitTransform()
        self.drops_the_pack = False
        self.head_sizes: set[int] = set()

    def sees_later_tokens(self) -> bool:
        first, second = self._alone
        return not _agree(first[:_SHARED], second[:_SHARED])

    def _sees_earlier_tokens(self) -> bool:
        (ids, labels), (other_ids, _) = self._rows
        logits = self._logits(self._batch([(np.append(other_ids[-1], ids[1:]), labels)]))
        change = (logits - self._alone[0])[1:].abs().max()
        return bool(change > 5 * _TOLERANCE * logits.abs().max())

    def objective(self) -> tuple[RouterLoss | None, OwnLoss | None]:
        """Finds what the model's own loss adds to the cross-entropy."""
        batch = self._batch(self._rows[:1])
        inputs = batch.inputs | {"use_cache": False}
        for shifts in (True, False):  # most models move their labels by one token themselves
            with suppress(Exception), self._training():
                output = self._run(**inputs, labels=OwnLoss(shifts).labels(batch))
                router = RouterLoss.of(output, batch)
                known = F.cross_entropy(output.logits[0, batch.positions], batch.targets)
                known += router.weight * output.aux_loss if router else 0
                if torch.isclose(output.loss, known, rtol=1e-5):
                    return router, None
        with suppress(Exception):
            return None, OwnLoss(shifts=self._ignores_the_first_label(inputs))
        return None, _loss_if_untried(self._model)

    def padded(self) -> None:
        if not self._is_as_alone(self._batch(self._rows)):
            raise _Differs("a row's logits depend on the padding, or on the other rows")

    def packed(self) -> None:
        self._look_at_the_attention()
        with self._attention(register_packed_attention(with_kernel=False)):
            if not _agree(self._logits(self._batch(self._rows[:1])), self._alone[0]):
                raise _Differs("its attention computes something that ours does not")
            with suppress(Exception):
                if self._keeps_rows_apart():
                    return
            hand_the_pack_down(self._model)
            self.drops_the_pack = True
            if not self._keeps_rows_apart():
                raise _Differs("a row's logits depend on its place in the pack")

    def chunked(self) -> None:
        head, batch = self._model.get_output_embeddings(), self._batch(self._rows[:1])
        if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
            raise _Differs("its head is not a linear layer")
        if self._alone[0].shape[-1] != head.out_features:
            raise _Differs("its logits leave out a part of the head's output")
        if self._run.reads_a_weight_after(head, **batch.inputs, use_cache=False):
            raise _Differs("its logits depend on a weight outside the head")
        self.logit_transform = self._fit_the_logits(head, batch)
        expected = Loss()(self._run, batch)
        found = ChunkedLoss(self._model, self.logit_transform)(self._run, batch)
        if not all(map(_agree, found[:2], expected[:2])):
            raise _Differs("its logits are more than the head's output, scaled or capped")

    def _keeps_rows_apart(self) -> bool:
        batch = self._batch(self._rows, packed=True)
        try:
            with self._run.counting_from_afar(batch.token_count):
                return self._is_as_alone(batch)
        except (IndexError, RuntimeError):  # it indexes something by those numbers
            return self._is_as_alone(batch)

    def _look_at_the_attention(self) -> None:
        """Checks what a few tokens cannot show, under an attention that lets none see another."""
        calls = []

        def attend(_: Any, query: Any, __: Any, value: Any, *mask: Any, **options: Any) -> Any:
            calls.append((mask[0] if mask else options.pop("attention_mask"), options))
            if options.get("softcap") is None and options.get("s_aux") is None:
                self.head_sizes.add(max(query.shape[-1], value.shape[-1]))
            own = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
            return own.transpose(1, 2).contiguous(), None

        AttentionInterface.register(_SPY, attend)
        AttentionMaskInterface.register(_SPY, _mask_with_its_rule)
        ids = torch.tensor(self._rows[0][0]).repeat(2, 1)
        ids[1, 0] = int(self._rows[1][0][-1])
        with self._attention(_SPY):
            first, second = self._run(input_ids=ids, use_cache=False).logits
        if not calls:
            raise _Differs("it has no attention that transformers lets us replace")
        if not _agree(first[1:], second[1:]):
            raise _Differs("some of its layers carry state along the row")
        for mask, options in calls:
            tensors = {name for name, value in options.items() if torch.is_tensor(value)}
            if unknown := tensors - {"position_ids", "cache_position", "s_aux"}:
                raise _Differs(f"its attention takes {min(unknown)}, which ours does not")
            if mask is not None and not self._is_a_window(mask, options.get("sliding_window")):
                raise _Differs("its attention mask is neither causal nor a window that it names")

    def _is_a_window(self, mask: torch.Tensor, window: int | None) -> bool:
        """Whether the mask's rule is that of our attention, also at the model's last positions."""
        keys, zero = torch.arange(self._positions), torch.tensor(0)
        queries = keys[[self._positions // 2 + 1, -1], None]
        ours = (keys <= queries) & (keys > queries - (window or self._positions))
        rule = vars(mask).get("rule")
        with _RepeatingTheLastToken():
            return rule is not None and torch.equal(rule(zero, zero, queries, keys), ours)

    def _fit_the_logits(self, head: nn.Linear, batch: MicroBatch) -> LogitTransform:
        """Lets the head give known numbers, and reads from the logits what becomes of them."""
        given = torch.tensor([2.0**-10, 2.0**20, *range(-45, 46, 15)])

        def plant(_: nn.Module, __: Any, output: torch.Tensor) -> None:
            output[..., : len(given)] = given

        with head.register_forward_hook(plant):
            found = self._logits(batch)[0, : len(given)]
        scale, largest = (found[0] / given[0]).item(), found[1].item()
        is_capped = largest < scale * given[1].item() / 2
        transform = LogitTransform(float(f"{scale:.7g}"), largest if is_capped else None)
        if not _agree(transform(given[2:]), found[2:]):
            raise _Differs("its logits are more than the head's output, scaled or capped")
        return transform

    def _ignores_the_first_label(self, inputs: dict[str, Any]) -> bool:
        labels = inputs["input_ids"].repeat(2, 1)
        labels[1, 0] = IGNORED_LABEL
        first, second = (self._run(**inputs, labels=each[None]).loss for each in labels)
        return bool(first == second)

    def _batch(self, rows: list[TokenRow], *, packed: bool = False) -> MicroBatch:
        return collate(rows, CollateConfig(packed, max_length=self._positions))

    def _logits(self, batch: MicroBatch) -> torch.Tensor:
        """Returns the logits of the rows' tokens, one row after the other."""
        logits = self._run(**batch.inputs, use_cache=False).logits.flatten(0, 1)
        return logits[batch.token_rows < batch.row_count]

    def _is_as_alone(self, batch: MicroBatch) -> bool:
        return _agree(self._logits(batch), torch.cat(self._alone))

    @contextmanager
    def _attention(self, name: str) -> Iterator[None]:
        own = attention_of(self._model)
        set_attention(self._model, name)
        try:
            yield
        finally:
            set_attention(self._model, own)

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Lets autograd follow the embeddings, since some terms exist only in training."""

        def follow(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
            return output.detach().requires_grad_().clone()

        try:
            embedding = self._model.train().get_input_embeddings()
            with torch.enable_grad(), embedding.register_forward_hook(follow):
                yield
        finally:
            self._model.eval()


class _RepeatingTheLastToken(TorchFunctionMode):
    """Lets a mask's rule look up positions past the short row, such as whether they are images."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            table, indices = args
            pairs = zip(indices, table.shape, strict=True)
            args = table, tuple(index.clamp(max=size - 1) for index, size in pairs)
        return func(*args, **kwargs or {})


def _mask_with_its_rule(**arguments: Any) -> torch.Tensor | None:
    if (mask := AttentionMaskInterface()["eager"](**arguments)) is not None:
        vars(mask)["rule"] = arguments["mask_function"]
    return mask


def _rows(vocabulary: int) -> list[TokenRow]:
    """Returns rows of tokens from the middle of the vocabulary, where few are special."""
    tokens = (vocabulary // 3 + np.random.default_rng(0).permutation(sum(_LENGTHS))) % vocabulary
    first, second = np.split(tokens, _LENGTHS[:1])
    second[:_SHARED] = first[:_SHARED]
    return [(ids, np.array([IGNORED_LABEL, *ids[1:]])) for ids in (first, second)]


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())


def _first_line(raised: Exception) -> str:
    return f"{type(raised).__name__}: {raised}".splitlines()[0][:120]


@contextmanager
def _leaving_no_mark() -> Iterator[None]:
    """Computes on one thread, since ranks that are forked after a threaded product would hang."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(threads)
