"""What the fork server imports once, so that no rank or command has to."""

import gc
from functools import cache
from importlib import import_module

from launcher.libraries import hide_from_transformers

gc.disable()
# Importing these starts CUDA where there is a GPU, and no forked process could then use it.
if import_module("launcher.distributed.device").count_gpus():
    hide_from_transformers("torchao")
else:
    import_module("bitsandbytes")  # peft imports it for any adapter
for name in [
    "launcher.launch.training",
    "launcher.doctor.runner",
    "launcher.scripts.runner",
    "launcher.cli.train",
    "launcher.planning.auto",
    "launcher.planning.job",
    "launcher.planning.plan",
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
