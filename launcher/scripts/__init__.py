"""Running a user's own script under the settings.

runner               runs it as `__main__`, with the hooks installed as it imports those libraries
session              what the script has said so far, and what has been prepared
accelerate_hooks     reads its plugin and `Accelerator` arguments, and hands it our accelerator
trainer_hooks        reads its `TrainingArguments`, and keeps Trainer's defaults out
supervision          its training as a run: the folder, stop signals and the watch
trainer_training     `Trainer.train` under that supervision, with `trainer_resuming`,
                     `trainer_checkpoints`, `trainer_weights` and `trainer_optimizer`
resumable            a hand-written loop under it
"""
