//! What the ranks were doing when a job hung or a collective failed.

use super::collective::Collective;
use super::failure::UserFrame;
use super::stacks::StackGroup;

#[derive(Clone, Debug)]
pub struct HangEvidence {
    /// Absent if no rank waited in a collective, or no recorder could be read.
    pub collective: Option<CollectiveEvidence>,
    pub stacks: Vec<StackGroup>,
}

#[derive(Clone, Debug)]
pub struct CollectiveEvidence {
    pub collective: Collective,
    /// The rank to blame, if the evidence names one. The next three fields are about it.
    pub rank: Option<u32>,
    pub host: Option<String>,
    pub gpu: Option<String>,
    pub frame: Option<UserFrame>,
    pub summary: String,
    pub hint: String,
    /// The report, without colour.
    pub lines: Vec<String>,
}
