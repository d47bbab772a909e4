mod collective;
mod jobs;
mod logs;
mod manual;
mod node_evidence;

use crate::model::failure::Failure;

fn report(failure: &Failure) -> String {
    anstream::adapter::strip_str(&crate::report::failure::text(failure)).to_string()
}

fn cause(failure: &Failure) -> &str {
    failure.cause.as_ref().map_or("unknown", |cause| &cause.code)
}
