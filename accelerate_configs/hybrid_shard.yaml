# yaml-language-server: $schema=./profile.schema.json
# full_shard inside each group of ranks, and a copy of the model in every group.
# Trades memory for less traffic between machines: only gradients cross the slow link.
distributed_type: FSDP
mixed_precision: bf16
num_processes: 4
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # HYBRID_SHARD, with the mesh below
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
parallelism_config:  # follows --num_processes and --num_machines
  parallelism_config_dp_replicate_size: 2
  parallelism_config_dp_shard_size: 2
