# yaml-language-server: $schema=./profile.schema.json
# shard_grad_op inside each group of ranks, and a copy of the model in every group.
# Trades more memory than hybrid_shard for fewer gathers inside a machine too.
distributed_type: FSDP
mixed_precision: bf16
num_processes: 4
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: false  # HYBRID_SHARD_ZERO2, with the mesh below
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
parallelism_config:  # follows --num_processes and --num_machines
  parallelism_config_dp_replicate_size: 2
  parallelism_config_dp_shard_size: 2
