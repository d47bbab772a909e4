# FSDP 2: parameters, gradients and optimizer state sharded over all visible GPUs. Needs accelerate 1.6.
#   gpulaunch --config_file configs/fsdp.yaml train.py
distributed_type: FSDP
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  # Shard at each layer of a transformers model. For other models, name the layers'
  # class in fsdp_transformer_layer_cls_to_wrap.
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  # false keeps the parameters gathered until the backward pass, which is faster but uses more memory.
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
