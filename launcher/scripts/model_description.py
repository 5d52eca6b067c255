"""What a script's checkpoint keeps of its model beside the weights, for `launcher export`."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from launcher.runs.files import write_json

SOURCE = "source.json"


def write_description(model: nn.Module, folder: Path) -> None:
    """Writes the configs of an unwrapped model and of its adapter, if it is one of transformers."""
    folder.mkdir(exist_ok=True)
    inner: Any = getattr(model, "_orig_mod", model)
    adapters = dict(getattr(inner, "peft_config", {}))
    base = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    if not hasattr(getattr(base, "config", None), "to_json_file"):
        return
    config = deepcopy(base.config)
    own_class = next(each for each in type(base).__mro__ if not issubclass(each, FSDPModule))
    config.architectures = [own_class.__name__]
    # `save_pretrained` would validate them, and a checkpoint must not fail for that.
    config.to_json_file(folder / "config.json")
    if generation := getattr(base, "generation_config", None):
        generation.to_json_file(folder / "generation_config.json", use_diff=False)
    source = Path(config.name_or_path)
    name = str(source.resolve()) if config.name_or_path and source.is_dir() else config.name_or_path
    active = inner.active_adapters if adapters else [None]
    adapter = (active() if callable(active) else active)[0]
    write_json(folder / SOURCE, {"model": name, "adapter": adapter})
    if adapter:
        adapters[adapter].save_pretrained(folder)
