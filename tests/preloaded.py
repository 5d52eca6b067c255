"""What the fork server imports once, so that no rank or command has to."""

import gc
from functools import cache
from importlib import import_module

gc.disable()
for name in [
    "launcher.launch.training",
    "launcher.launch.doctoring",
    "launcher.launch.scripting",
    "launcher.cli.train",
    "launcher.planning.auto",
    "launcher.planning.describing",
    "launcher.planning.plan",
    "bitsandbytes",  # peft imports it for any adapter
    "peft",
    "pytest",
    "torch._dynamo",
    "training",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
]:
    import_module(name)
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
# accelerate asks this for each parameter, and reads the package's metadata each time.
modeling = import_module("accelerate.utils.modeling")
modeling.is_torchao_available = cache(modeling.is_torchao_available)
gc.freeze()  # or each child's first collection walks, and so copies, all of it
gc.enable()
