# DeepSpeed ZeRO 2: gradients and optimizer state sharded over all visible GPUs. Needs deepspeed installed.
#   gpulaunch --config_file configs/deepspeed.yaml train.py
distributed_type: DEEPSPEED
mixed_precision: bf16
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: 1
  gradient_clipping: 1.0
  # On several machines, start one launcher on each machine. DeepSpeed does not start them over ssh.
  deepspeed_multinode_launcher: standard
