# yaml-language-server: $schema=./profile.schema.json
# full_shard, recomputing the activations of each block in the backward pass.
# Trades about a third more computation for most of the activation memory.
distributed_type: FSDP
mixed_precision: bf16
num_processes: auto
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # FULL_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_activation_checkpointing: true
