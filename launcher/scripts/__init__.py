"""Running a user's own script under the settings.

runner               runs it as `__main__`, with the hooks installed as it imports those libraries
accelerate_hooks     reads its plugin and `Accelerator` arguments, and hands it our accelerator
accelerator          is that accelerator, which saves a sharded model as if it were whole
supervision          watches its training: metrics, stop signals, and weights that are not finite
folder               places the run in its `output_dir`, and moves an earlier run aside
job                  describes what it trains, to compare with what a checkpoint was trained with
loop                 gives a hand-written loop stops and checkpoints
trainer_*            do the same for transformers' Trainer, whose arguments become settings
save_state           puts accelerate's `save_state` and `load_state` on our checkpoints
state_*, data_order  give such a loop its folders, its stops, and its shuffle after a resume
export               makes a model of any script's checkpoint, by its `model_description`
"""
