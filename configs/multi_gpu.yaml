# Data parallelism: a complete copy of the model on each GPU of this machine, or of the SLURM allocation.
#   gpulaunch --config_file configs/multi_gpu.yaml train.py
# Without num_processes, gpulaunch starts one worker per visible GPU. `accelerate launch` needs the count.
distributed_type: MULTI_GPU
mixed_precision: bf16
