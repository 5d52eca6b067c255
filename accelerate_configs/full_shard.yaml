# yaml-language-server: $schema=./profile.schema.json
# Parameters, gradients and optimizer state are all sharded (ZeRO-3). Start here.
# Trades traffic for memory: each block is gathered twice a step.
distributed_type: FSDP
mixed_precision: bf16
num_processes: auto
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # FULL_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
