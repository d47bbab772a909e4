//! The limit on open files: ours is raised, and the workers get the one that we were given.

use std::io;
use std::sync::OnceLock;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::close;

static GIVEN: OnceLock<(u64, u64)> = OnceLock::new();

/// The launcher holds several files for each worker.
pub fn raise() {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        GIVEN.get_or_init(|| (soft, hard));
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    // Once there are threads, each doubling of the kernel's table of descriptors takes milliseconds.
    if let Ok(high) = fcntl(io::stderr(), FcntlArg::F_DUPFD_CLOEXEC(1000)) {
        let _ = close(high);
    }
}

/// The soft and the hard limit from before [`raise`].
pub fn for_workers() -> Option<(u64, u64)> {
    GIVEN.get().copied()
}
