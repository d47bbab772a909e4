//! Writes to stdout, and returns the errors that Rust's own `Stdout` hides.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

static WAS_CLOSED: AtomicBool = AtomicBool::new(false);

/// Rust opens `/dev/null` in the place of a closed stdout before `main` starts, so this has to run earlier.
#[used]
// SAFETY: the section holds pointers to C functions, and this function needs nothing from Rust's runtime.
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = record_whether_closed;

extern "C" fn record_whether_closed() {
    // SAFETY: `F_GETFD` takes no pointer and changes nothing.
    WAS_CLOSED.store(unsafe { libc::fcntl(libc::STDOUT_FILENO, libc::F_GETFD) } < 0, Ordering::Relaxed);
}

pub fn write(text: &str) -> io::Result<()> {
    if WAS_CLOSED.load(Ordering::Relaxed) && !text.is_empty() {
        return Err(io::Error::from_raw_os_error(libc::EBADF));
    }
    // `Stdout` treats a descriptor that is not open for writing as a success.
    File::from(io::stdout().as_fd().try_clone_to_owned()?).write_all(text.as_bytes())
}
