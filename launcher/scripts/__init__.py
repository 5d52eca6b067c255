"""Running a user's own script under the settings.

runner               runs it as `__main__`, with the hooks installed as it imports those libraries
context              what the script has given so far, and what has been prepared
accelerate_hooks     reads its plugin and `Accelerator` arguments, and hands it our accelerator
trainer_hooks        reads its `TrainingArguments`, and keeps Trainer's defaults out
supervision          its training as a run: the folder, stop signals and the watchdog
health               ends a run whose weights are not finite, or whose steps all overflow
job                  what it trains, to compare with what a checkpoint was trained with
earlier_run          moves aside what a new start would write over
trainer_start        where `Trainer.train` starts, with `trainer_resuming` and `trainer_job`
trainer_training     `Trainer.train` under supervision, with `trainer_checkpoints`,
                     `trainer_weights`, `trainer_optimizer` and `trainer_reference`
unsaved_end          stop signals after a `Trainer.train` that saved no checkpoint of its end
resumable            a hand-written loop under supervision
"""
