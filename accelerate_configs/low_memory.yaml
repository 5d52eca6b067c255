# yaml-language-server: $schema=./profile.schema.json
# recompute and offload together.
# Trades the most speed for the least GPU memory.
distributed_type: FSDP
mixed_precision: bf16
num_processes: auto
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # FULL_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_activation_checkpointing: true
  fsdp_offload_params: true
