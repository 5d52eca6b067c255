# yaml-language-server: $schema=./profile.schema.json
# Two ranks split each layer's matrices, and full_shard runs across those pairs.
# Trades traffic inside a machine for smaller gathered blocks, and a smaller global batch.
distributed_type: FSDP
mixed_precision: bf16
num_processes: 4
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # FULL_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
parallelism_config:  # the shard size follows --num_processes
  parallelism_config_dp_shard_size: 2
  parallelism_config_tp_size: 2
