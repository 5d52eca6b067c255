# yaml-language-server: $schema=./profile.schema.json
# Every rank holds everything, as in plain data parallel training.
# Trades memory for speed: the only traffic is one reduction of the gradients.
distributed_type: FSDP
mixed_precision: bf16
num_processes: auto
fsdp_config:
  fsdp_version: 1  # plain accelerate cannot say NO_SHARD on FSDP2
  fsdp_sharding_strategy: NO_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
