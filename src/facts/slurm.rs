//! What SLURM has allocated on this node.

#[derive(Clone, Debug, Default)]
pub struct SlurmAllocation {
    pub job_id: String,
    /// SLURM's name for this node, which can differ from its host name.
    pub node: Option<String>,
    /// How many GPUs the job or step has on this node, over all its tasks.
    pub gpus_on_node: Option<u32>,
    /// Their indices on the host.
    pub gpu_ids: Vec<String>,
    pub cpus_on_node: Option<u32>,
}
