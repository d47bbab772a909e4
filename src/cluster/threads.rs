//! Starts the threads of the client and the coordinator. The launcher waits for them, so it must learn of
//! a panic in one.

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::thread::{self, JoinHandle};

use super::findings;
use crate::model::finding::Finding;

/// If `work` panics, `on_panic` is called on the same thread, after everything that `work` owns was dropped.
pub fn spawn(
    name: &'static str,
    work: impl FnOnce() + Send + 'static,
    on_panic: impl FnOnce(Finding) + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(move || {
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(work)) {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied());
            on_panic(findings::panicked(name, text.unwrap_or("no message")));
        }
    })
}
