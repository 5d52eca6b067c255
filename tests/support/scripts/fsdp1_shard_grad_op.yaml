# With the keys that plain accelerate drops.
distributed_type: FSDP
fsdp_config:
  fsdp_reshard_after_forward: SHARD_GRAD_OP
  fsdp_transformer_layer_cls_to_wrap: LlamaDecoderLayer
  fsdp_backward_prefetch_policy: BACKWARD_PRE
  fsdp_limit_all_gathers: false
  fsdp_state_dict_type: SHARDED_STATE_DICT
