# yaml-language-server: $schema=./profile.schema.json
# Blocks stay gathered from the forward pass to the backward pass (ZeRO-2).
# Trades memory for traffic: a third less than full_shard, but the whole model must fit.
distributed_type: FSDP
mixed_precision: bf16
num_processes: auto
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: false  # SHARD_GRAD_OP
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
