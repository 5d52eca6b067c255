# yaml-language-server: $schema=./profile.schema.json
# full_shard, with the shards and the optimizer in CPU memory.
# Trades speed for GPU memory: every block crosses PCIe, and the CPU runs AdamW.
distributed_type: FSDP
mixed_precision: bf16
num_processes: auto
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # FULL_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_offload_params: true
