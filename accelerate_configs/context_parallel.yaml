# yaml-language-server: $schema=./profile.schema.json
# Two ranks split each row's tokens, and activations are recomputed.
# For rows too long for one GPU. Raise the size until they fit.
distributed_type: FSDP
mixed_precision: bf16
num_processes: auto
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # FULL_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_activation_checkpointing: true
parallelism_config:
  parallelism_config_cp_size: 2
  parallelism_config_cp_comm_strategy: alltoall
