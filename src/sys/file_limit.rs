//! The limit on open files: the launcher raises its own, and the workers get the original limit.

use std::io;
use std::sync::OnceLock;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::close;

static ORIGINAL: OnceLock<(u64, u64)> = OnceLock::new();

/// The launcher holds several files for each worker.
pub fn raise() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        ORIGINAL.get_or_init(|| (soft, hard));
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    // Grow the kernel's descriptor table now. Once there are threads, each doubling takes milliseconds.
    if let Ok(high) = fcntl(io::stderr(), FcntlArg::F_DUPFD_CLOEXEC(1000)) {
        let _ = close(high);
    }
}

/// The soft and the hard limit from before [`raise`].
pub fn for_workers() -> Option<(u64, u64)> {
    ORIGINAL.get().copied()
}
