//! What SLURM 22.05 sets in a job of two nodes with four GPUs each, as the first process sees it.

use super::ancestry::Ancestry;
use super::place::SlurmJob;
use super::variables;
use crate::model::environment::Environment;

pub const LOGIN: &str =
    "SLURM_JOB_ID=17 SLURM_JOB_NODELIST=node[1-2] SLURM_NNODES=2 SLURM_TASKS_PER_NODE=1(x2)";

pub const BATCH: &str = "SLURM_JOB_ID=17 SLURM_JOB_NODELIST=node[1-2] SLURM_NNODES=2 SLURMD_NODENAME=node1
    SLURM_NTASKS=8 SLURM_NTASKS_PER_NODE=4 SLURM_TASKS_PER_NODE=4(x2) SLURM_PROCID=0 SLURM_LOCALID=0
    SLURM_NODEID=0 SLURM_CPUS_ON_NODE=4 SLURM_GPUS_ON_NODE=4 SLURM_JOB_GPUS=0,1,2,3
    CUDA_VISIBLE_DEVICES=0,1,2,3";

pub const TASK_PER_NODE: &str = "SLURM_JOB_ID=17 SLURM_JOB_NODELIST=node[1-2] SLURM_NNODES=2
    SLURMD_NODENAME=node1 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=node[1-2] SLURM_STEP_NUM_NODES=2
    SLURM_TASKS_PER_NODE=1(x2) SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0
    SLURM_CPUS_ON_NODE=4 SLURM_GPUS_ON_NODE=4 SLURM_STEP_GPUS=0,1,2,3 CUDA_VISIBLE_DEVICES=0,1,2,3";

pub const TASK_PER_GPU: &str = "SLURM_JOB_ID=17 SLURM_JOB_NODELIST=node[1-2] SLURM_NNODES=2
    SLURMD_NODENAME=node1 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=node[1-2] SLURM_STEP_NUM_NODES=2
    SLURM_TASKS_PER_NODE=4(x2) SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0
    SLURM_CPUS_ON_NODE=4 SLURM_GPUS_ON_NODE=4 SLURM_STEP_GPUS=0,1,2,3 CUDA_VISIBLE_DEVICES=0,1,2,3";

/// The variables in `shape`. Those in `changes` override them.
pub fn pairs<'a>(shape: &'a str, changes: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    shape.split_whitespace().chain(changes.split_whitespace()).filter_map(|word| word.split_once('='))
}

pub fn environment(shape: &str, changes: &str) -> Environment {
    pairs(shape, changes).collect()
}

/// The facts as a container would see them, without access to the process tree.
pub fn facts(environment: &Environment) -> Option<SlurmJob> {
    variables::read(environment, &Ancestry::default())
}
