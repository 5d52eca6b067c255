"""Loading a model with its adapter in one process, and answering a prompt greedily."""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from launcher.config.recipe import Recipe
from launcher.data.chat.grammar import Words, learn
from launcher.data.chat.template import CannotRender, Template
from launcher.data.chat.turns import Chat, Turn
from launcher.data.dataset import check_template_arguments
from launcher.data.rows import Pair, alpaca_prompt, plain_prompt
from launcher.diagnostics import LauncherError
from launcher.libraries import import_extra
from launcher.model.assets import Provenance
from launcher.model.build import build_model
from launcher.model.hub import wrap_load_errors
from launcher.model.load import StoredWeights, whole_weights
from launcher.model.lora import PEFT_PREFIX
from launcher.model.safetensors_io import TensorFiles
from launcher.model.source import find_model, own_tokenizer, weight_files
from launcher.model.spec import ModelSpec
from launcher.model.state_dict_adapter import Layout
from launcher.model.stored import StoredModel
from launcher.parallel.weights import read_whole


@dataclass(frozen=True)
class Answer:
    prompt: str  # as the model saw it
    answer: str
    tokens: int
    stopped: bool
    stop_token: str | None


class Generator:
    def __init__(self, name: str, options: Recipe) -> None:
        stored = find_model(name, options.model_revision, options.trust_remote_code)
        self._tokenizer, self._limit = own_tokenizer(stored), stored.max_positions or math.inf
        self._stop_ids = stored.stop_ids or (self._tokenizer.eos_token_id,)
        check_template_arguments(options, self._tokenizer, f"the chat template of {name}")
        trained = Provenance.read((stored.adapter or stored).folder)
        self._arguments = options.chat_template_kwargs or trained.chat_template_kwargs or {}
        self._form: str = options.prompt_format
        if self._form == "auto":
            usual = "chat" if self._tokenizer.chat_template else "plain"
            self._form = trained.prompt_form or usual
        Layout.of(stored, weight_files(stored))  # refuses files that do not make up the model
        device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = stored.stored_dtype if device == "cuda" else torch.float32
        self._model = with_its_adapter(load_base(stored, dtype), stored).to(device)

    def answer(self, prompt: str, system: str, max_new_tokens: int) -> Answer:
        text = self._render(prompt, system)
        tokens = self._tokenizer(text, add_special_tokens=self._form != "chat").input_ids
        if (length := len(tokens)) >= self._limit:
            message = f"the prompt has {length:,} tokens, and the model {self._limit:,} positions"
            raise LauncherError.of("bad-value", message)
        ids = torch.tensor([tokens], dtype=torch.long, device=self._model.device)
        new = self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(max_new_tokens, self._limit - length),
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            eos_token_id=list(self._stop_ids),
            pad_token_id=self._stop_ids[0],
        )[0, length:].tolist()
        stop = self._tokenizer.decode(new[-1:]) if new[-1] in self._stop_ids else None
        answer = self._tokenizer.decode(new[:-1] if stop else new)
        return Answer(text, answer, len(new), bool(stop), stop)

    def _render(self, prompt: str, system: str) -> str:
        pair, end = Pair(prompt, "", system=system), self._tokenizer.eos_token
        if self._form == "alpaca":
            return alpaca_prompt(pair, end).text
        if self._form != "chat":
            return plain_prompt(pair, end, gap="\n\n" if self._form == "instruction" else "").text
        opening = [Turn("system", system)] if system else []
        chat = Chat([*opening, Turn("user", prompt)])
        try:
            template = Template(self._tokenizer, self._arguments)
            grammar = learn(template, Words(self._tokenizer), frozenset(), with_tools=False)
            return grammar.template.render(chat, as_a_prompt=True).text
        except CannotRender as refusal:
            message = f"the chat template cannot write this prompt: {refusal}"
            raise LauncherError.of("chat-template", message) from None


def load_base(stored: StoredModel, dtype: torch.dtype) -> Any:
    if not stored.is_4bit:
        weights = partial(whole_weights, in_own_class=_fits_the_own_class(stored))
        return build_model(ModelSpec.plain(stored, dtype), weights).base
    model = empty_base(stored, dtype)
    source = StoredWeights(Layout.of(stored, weight_files(stored)), model)
    source.load_buffers()
    read_whole(model, source.read, only=[model])
    return model


def empty_base(stored: StoredModel, dtype: torch.dtype) -> Any:
    model = stored.outline(dtype) if _fits_the_own_class(stored) else stored.empty_model(dtype)
    model.generation_config = stored.generation_config or model.generation_config
    return model


def with_its_adapter(model: Any, stored: StoredModel) -> Any:
    if stored.adapter is None:
        return model.eval()
    peft = import_extra("peft", extra="lora")
    with wrap_load_errors(f"the adapter {stored.adapter.name}"), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        folder = str(stored.adapter.folder)
        adapted = peft.PeftModel.from_pretrained(model, folder)
        # peft drops the tensors that it has no place for, and only this way of loading names them.
        dropped = adapted.load_adapter(folder, "default").unexpected_keys
    if unplaced := [key for key in dropped if ".lora_" in key]:
        message = f"{stored.adapter.name} holds {unplaced[0]}, which this model has no place for"
        hint = f"check that {stored.name} is the model that it was trained on"
        raise LauncherError.of("bad-weights", message, hint=hint)
    return adapted.eval()


def _fits_the_own_class(stored: StoredModel) -> bool:
    """Whether any adapter is for the whole model, and not for a multimodal one's text part."""
    if stored.adapter is None or stored.wrapper_class is None:
        return True
    modules = dict(stored.outline().named_modules())
    keys = TensorFiles.open([stored.adapter.weights_file]).entries
    paths = (k.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for k in keys if ".lora_" in k)
    return all(path.replace(".base_layer", "") in modules for path in paths)
