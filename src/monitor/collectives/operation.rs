//! The operations that the flight recorder names, and what must be equal on all ranks for each.

use crate::model::snapshot::{Call, TensorShape};

/// The entry that ends a batch. It has the sequence number of the calls in the batch, and their progress.
pub const BATCH: &str = "coalesced";

/// The name that users call, which differs from the recorder's name for some operations.
pub fn public_name(call: &Call) -> &str {
    match call.operation.as_str() {
        "all_reduce_barrier" => "barrier",
        "_all_gather_base" => "all_gather_into_tensor",
        "_reduce_scatter_base" => "reduce_scatter_tensor",
        "all_gather_v" | "_broadcast_oop" => "all_gather",
        "reduce_scatter_v" | "_reduce_oop" => "reduce_scatter",
        "all_to_all_v_single" => "all_to_all_single",
        "sparse_all_reduce" => "all_reduce",
        "allreduce_coalesced" => "all_reduce_coalesced",
        "allgather_coalesced" | "ALLGATHER_coalesced" => "all_gather_coalesced",
        "REDUCE_SCATTER_coalesced" => "reduce_scatter_coalesced",
        "recvAnySource" => "recv",
        name => name,
    }
}

/// Operations of one family can complete together, such as `all_gather` and `all_gather_into_tensor`.
/// An operation that is not known here has no family, and differs from no other.
pub fn family(call: &Call) -> Option<&'static str> {
    // `reduce_scatter` must be before `reduce`.
    const FAMILIES: [&str; 11] = [
        "barrier",
        "all_reduce",
        "all_gather",
        "all_to_all",
        "reduce_scatter",
        "reduce",
        "broadcast",
        "gather",
        "scatter",
        "send",
        "recv",
    ];
    FAMILIES.into_iter().find(|family| public_name(call).starts_with(family))
}

pub fn is_send(call: &Call) -> bool {
    family(call) == Some("send")
}

pub fn is_receive(call: &Call) -> bool {
    family(call) == Some("recv")
}

/// Whether no member can finish its part before every member has called it.
pub fn needs_every_member(call: &Call) -> bool {
    matches!(family(call), Some("barrier" | "all_reduce" | "all_gather" | "reduce_scatter"))
}

/// The tensors that a rank contributes, or that it receives into.
pub fn tensors(call: &Call) -> &[TensorShape] {
    if call.inputs.is_empty() { &call.outputs } else { &call.inputs }
}

/// The element count and the dtype that every member must use. Absent if they may differ.
pub fn payload(call: &Call, members: usize) -> Option<(i64, &str)> {
    let is_even = |part, whole| elements(part).checked_mul(members as i64) == Some(elements(whole));
    let must_be_equal = match call.operation.as_str() {
        "all_reduce" | "broadcast" | "reduce" | "send" | "recv" => true,
        "all_gather" | "all_gather_single" | "_all_gather_base" => is_even(&call.inputs, &call.outputs),
        "reduce_scatter" | "reduce_scatter_single" | "_reduce_scatter_base" => {
            is_even(&call.outputs, &call.inputs)
        }
        _ => false,
    };
    let first = tensors(call).first().filter(|_| must_be_equal)?;
    Some((elements(tensors(call)), &first.dtype))
}

fn elements(tensors: &[TensorShape]) -> i64 {
    let count = |tensor: &TensorShape| tensor.size.iter().copied().fold(1, i64::saturating_mul);
    tensors.iter().map(count).fold(0, i64::saturating_add)
}
