"""One script asks Trainer for SHARD_GRAD_OP, by itself and under `launcher run`.

    python examples/override_bug.py

Stock accelerate does not shard on CPUs, so both sides print the strategy that `prepare` takes from
the plugin. Ours also goes on to prove it on the live model.
"""

import os
import subprocess
import sys
import tempfile


def ask_for_shard_grad_op() -> None:
    from accelerate import FullyShardedDataParallelPlugin
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

    config = {"version": 1, "sync_module_states": False}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, fsdp="shard_grad_op auto_wrap", fsdp_config=config)
        if arguments.fsdp_plugin_args:  # stock: this is the plugin that Trainer builds
            plugin = FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
        else:
            sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2}
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **sizes))
            accelerator = Trainer(model, arguments).accelerator
            accelerator.prepare(model)
            plugin = accelerator.state.fsdp_plugin
    if os.environ.get("RANK", "0") == "0":
        print(f"asked for SHARD_GRAD_OP, got {plugin.sharding_strategy.name}")


def main() -> None:
    for name, launch in {"stock": [], "launcher run": ["-m", "launcher", "run"]}.items():
        command = [sys.executable, *launch, __file__, "--ask"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        print(f"{name + ':':14}{done.stdout.splitlines()[-1]}")


if __name__ == "__main__":
    ask_for_shard_grad_op() if "--ask" in sys.argv else main()
