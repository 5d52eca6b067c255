"""Running a user's own script under the settings.

session           what the script has said so far, and what has been prepared
accelerate_hooks  reads its plugin and `Accelerator` arguments, and hands it our accelerator
trainer_hooks     reads its `TrainingArguments`, and keeps Trainer's defaults out
runner            runs it as `__main__`, with the hooks installed as it imports those libraries
"""
