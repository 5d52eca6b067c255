"""What the fork server imports once, so that no rank or command has to."""

import gc
from importlib import import_module

gc.disable()
for name in [
    "launcher.launch.training",
    "launcher.launch.doctoring",
    "launcher.launch.scripting",
    "launcher.cli.train",
    "launcher.planning.plan",
    "peft",
    "pytest",
    "torch._dynamo",
    "training",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
]:
    import_module(name)
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping(
    "llama"
)  # cached
gc.freeze()  # or each child's first collection walks, and so copies, all of it
gc.enable()
