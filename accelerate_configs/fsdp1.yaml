# yaml-language-server: $schema=./profile.schema.json
# full_shard on FSDP1, with its prefetch policies, for code that cannot move yet.
# Trades FSDP2's separate parameters and steadier memory for compatibility.
distributed_type: FSDP
mixed_precision: bf16
num_processes: auto
fsdp_config:
  fsdp_version: 1
  fsdp_sharding_strategy: FULL_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_backward_prefetch: BACKWARD_PRE
  fsdp_forward_prefetch: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
