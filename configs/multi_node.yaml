# Data parallelism on two machines with eight GPUs each. In a two-node SLURM allocation, run it once:
#   gpulaunch --config_file configs/multi_node.yaml train.py
# Without SLURM, run it on each machine, with that machine's rank and the address of machine 0:
#   gpulaunch --config_file configs/multi_node.yaml --machine_rank 1 --main_process_ip node0 train.py
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 2
# The total for all machines.
num_processes: 16
main_process_port: 29500
