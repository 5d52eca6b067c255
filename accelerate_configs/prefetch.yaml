# yaml-language-server: $schema=./profile.schema.json
# full_shard, gathering two blocks ahead in both passes.
# Trades the memory of those blocks for less waiting on the network.
distributed_type: FSDP
mixed_precision: bf16
num_processes: auto
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # FULL_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  # Our own keys. Plain accelerate runs FSDP2's implicit prefetching instead.
  fsdp_forward_prefetch_depth: 2
  fsdp_backward_prefetch_depth: 2
