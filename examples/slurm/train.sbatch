#!/bin/bash
# One worker on every GPU of the allocation, for any number of nodes:
#
#   sbatch train.sbatch train.py --lr 3e-4
#   sbatch --nodes=16 train.sbatch train.py --lr 3e-4
#
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00

# With `exec`, SLURM's signals go to gpulaunch, and not to a shell, which they would kill.
exec gpulaunch -- python "$@"
