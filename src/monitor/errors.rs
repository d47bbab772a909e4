//! Recognises the errors and timeouts of NCCL and gloo in a worker's output, while the job runs.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};
use memchr::{memchr2, memmem, memrchr2};

use self::CommunicationErrorKind::{Error, WatchdogAnnouncement};

/// No more than this of a line is reported.
const MAX_REPORTED_BYTES: usize = 1024;
/// No more than this of an unfinished line is kept until its end arrives.
const MAX_UNFINISHED_BYTES: usize = 4096;
const NCCL_WARN: &str = "NCCL WARN";
/// What the watchdog does after a timeout. The first that is set counts.
const ERROR_HANDLING: [&str; 2] = ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"];
/// The user wants the watchdog's dump, which it writes during its wait, or wants the timeout as an exception.
const KEEP_THE_WAIT: [&str; 5] = [
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_FR_DUMP_TEMP_FILE",
    "TORCH_NCCL_DEBUG_INFO_TEMP_FILE",
    "TORCH_NCCL_BLOCKING_WAIT",
    "NCCL_BLOCKING_WAIT",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CommunicationErrorKind {
    Error,
    /// torch's watchdog prints this, waits 60 s, and then aborts the process.
    WatchdogAnnouncement,
}

/// A line matches if it has both texts. The first is searched in all output, so it must be rare.
///
/// NCCL also prints harmless warnings, mostly at start-up, so only the known errors are listed.
const PATTERNS: &[(&str, &str, CommunicationErrorKind)] = &[
    ("Watchdog caught collective operation timeout", "", WatchdogAnnouncement),
    ("failure detected by watchdog", "", WatchdogAnnouncement),
    ("Some NCCL operations have failed or timed out", "", Error),
    ("watchdog thread terminated with exception", "", Error),
    ("watchdog got stuck for", "", Error),
    ("DistBackendError: ", "", Error),
    ("c10::DistBackendError", "", Error),
    ("NCCL error: ", "", Error),
    ("NCCL error in: ", "", Error),
    ("NCCL communicator was aborted", "", Error),
    ("Detected mismatch between collectives", "", Error),
    ("failed to pass monitoredBarrier", "", Error),
    // NCCL itself. torch repeats NCCL's last warning without the `NCCL WARN`.
    ("message truncated : receiving", "", Error),
    (NCCL_WARN, "Message truncated", Error),
    (NCCL_WARN, "Got completion", Error),
    (NCCL_WARN, "Connection closed by remote peer", Error),
    (NCCL_WARN, "Connection reset by peer", Error),
    (NCCL_WARN, "Broken pipe", Error),
    (NCCL_WARN, "collective mismatch", Error),
    // The nccl2 backend of torch 2.16, which aborts without a wait.
    ("Operation timed out after", "[TC]", Error),
    ("Aborting process on rank", "[TC]", Error),
    ("NCCL operation timed out", "", Error),
    ("nccl hit async error", "", Error),
    // gloo starts its messages with the path of its source file.
    ("gloo/transport/", "onnection closed by peer", Error),
    ("gloo/transport/", "Connection reset by peer", Error),
    ("gloo/transport/", "Broken pipe", Error),
    ("gloo/transport/", "Timed out waiting", Error),
    ("gloo/transport/", "Read timeout", Error),
    ("Application timeout caused pair closure", "", Error),
    ("gloo::EnforceNotMet", "", Error),
    ("op.preamble.length <= op.nbytes", "", Error),
];

static FIRST_TEXTS: LazyLock<AhoCorasick> = LazyLock::new(|| {
    let mut texts: Vec<_> = PATTERNS.iter().map(|pattern| pattern.0).collect();
    texts.dedup();
    // This kind of match allows the library's vectorised search.
    AhoCorasick::builder()
        .match_kind(MatchKind::LeftmostFirst)
        .build(texts)
        .expect("the patterns are constants")
});

pub fn classify(line: &[u8]) -> Option<CommunicationErrorKind> {
    let matching =
        PATTERNS.iter().filter(|(first, second, _)| contains(line, first) && contains(line, second));
    matching.map(|pattern| pattern.2).max().filter(|_| !contains(line, "NCCL INFO"))
}

pub fn is_watchdog_timeout(line: &str) -> bool {
    classify(line.as_bytes()) == Some(WatchdogAnnouncement)
}

/// Whether a rank with these variables is certain to be aborted after the watchdog's announcement, and loses
/// nothing if it is stopped at once.
pub fn can_skip_watchdog_wait(variables: &BTreeMap<String, String>) -> bool {
    let value = |name: &str| {
        variables.get(name).map(|value| value.trim().to_lowercase()).filter(|value| !value.is_empty())
    };
    let is_on = |name: &&str| {
        value(name).is_some_and(|value| !["0", "n", "no", "f", "false"].contains(&value.as_str()))
    };
    // With 0 or 2 the process lives on, and the script can handle the error.
    let aborts = ERROR_HANDLING.into_iter().find_map(value).is_none_or(|mode| mode == "1" || mode == "3");
    aborts && !KEEP_THE_WAIT.iter().any(is_on)
}

/// The variables that [`can_skip_watchdog_wait`] reads.
pub fn watchdog_variables() -> impl Iterator<Item = &'static str> {
    ERROR_HANDLING.into_iter().chain(KEEP_THE_WAIT)
}

fn contains(line: &[u8], text: &str) -> bool {
    memmem::find(line, text.as_bytes()).is_some()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommunicationErrorLine {
    pub kind: CommunicationErrorKind,
    pub text: String,
}

/// Finds the first error of one stream, and the first announcement, however the stream is cut into chunks.
#[derive(Default)]
pub struct CommunicationErrorScanner {
    only_nccl_warnings: bool,
    unfinished: Vec<u8>,
    worst: Option<CommunicationErrorKind>,
    found: Vec<CommunicationErrorLine>,
}

impl CommunicationErrorScanner {
    pub fn for_stderr() -> Self {
        Self::default()
    }

    /// NCCL prints its warnings on stdout. Anything else there is the script's own output.
    pub fn for_stdout() -> Self {
        Self { only_nccl_warnings: true, ..Self::default() }
    }

    /// A carriage return also ends a line, so that a progress bar is not part of the next error.
    pub fn push(&mut self, chunk: &[u8]) {
        let Some((first, last)) = memchr2(b'\n', b'\r', chunk).zip(memrchr2(b'\n', b'\r', chunk)) else {
            return self.keep(chunk);
        };
        self.keep(&chunk[..first]);
        self.end_line();
        self.scan(&chunk[first..last]);
        self.keep(&chunk[last + 1..]);
    }

    /// Treats the unfinished line as complete.
    pub fn end_line(&mut self) {
        let mut line = std::mem::take(&mut self.unfinished);
        self.scan(&line);
        line.clear();
        self.unfinished = line;
    }

    /// The lines that were found since the last call.
    pub fn take(&mut self) -> Vec<CommunicationErrorLine> {
        std::mem::take(&mut self.found)
    }

    fn keep(&mut self, piece: &[u8]) {
        let room = MAX_UNFINISHED_BYTES - self.unfinished.len();
        self.unfinished.extend_from_slice(&piece[..piece.len().min(room)]);
    }

    fn scan(&mut self, mut lines: &[u8]) {
        while let Some(at) = self.next_candidate(lines) {
            let start = memrchr2(b'\n', b'\r', &lines[..at]).map_or(0, |end| end + 1);
            let end = memchr2(b'\n', b'\r', &lines[at..]).map_or(lines.len(), |length| at + length);
            let line = &lines[start..end];
            if let Some(kind) = classify(line).filter(|&kind| Some(kind) > self.worst) {
                self.worst = Some(kind);
                let text = String::from_utf8_lossy(&line[..line.len().min(MAX_REPORTED_BYTES)]);
                self.found.push(CommunicationErrorLine { kind, text: text.trim().to_owned() });
            }
            lines = &lines[end..];
        }
    }

    fn next_candidate(&self, lines: &[u8]) -> Option<usize> {
        match self.worst {
            Some(WatchdogAnnouncement) => None,
            _ if lines.is_empty() => None,
            _ if self.only_nccl_warnings => memmem::find(lines, NCCL_WARN.as_bytes()),
            _ => FIRST_TEXTS.find(lines).map(|found| found.start()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: &str = "[rank0]:[E1225 11:27:53.1 ProcessGroupNCCL.cpp:688] [Rank 0] Watchdog caught collective \
                           operation timeout: WorkNCCL(SeqNum=12, OpType=ALLREDUCE) ran for 10001 milliseconds";
    const ABORTED: &str =
        "[rank0]: torch.distributed.DistBackendError: NCCL communicator was aborted on rank 0.";
    const TRUNCATED: &str = "n1:7:9 [0] transport/net_socket.cc:540 NCCL WARN NET/Socket : peer 127.0.0.1<4242> \
                             message truncated : receiving 4160 bytes instead of 4";

    #[test]
    fn the_watchdogs_wait_is_kept_if_the_user_needs_it() {
        let skips = |pairs: &[(&str, &str)]| {
            can_skip_watchdog_wait(&pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect())
        };
        assert!(skips(&[]));
        assert!(skips(&[("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"), ("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")]));
        assert!(!skips(&[("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")]));
        assert!(!skips(&[("TORCH_NCCL_DUMP_ON_TIMEOUT", "true")]));
        assert!(!skips(&[("TORCH_FR_DUMP_TEMP_FILE", "/dumps/rank_")]));
        assert!(!skips(&[("TORCH_NCCL_BLOCKING_WAIT", "1")]));
    }

    #[test]
    fn errors_and_announcements_are_told_apart_from_harmless_lines() {
        let announcements = [
            TIMEOUT,
            "[PG ID 0 PG GUID 0(default_pg) Rank 0]  failure detected by watchdog at work sequence id: 12",
        ];
        let errors = [
            ABORTED,
            TRUNCATED,
            "n1:7:9 [0] NCCL WARN NET/IB : Got completion from peer 10.0.0.3<5001> with error 12, opcode 0",
            "n1:7:9 [0] misc/socket.cc:49 NCCL WARN socketProgress: Connection closed by remote peer n2<4242>",
            "[Rank 0] Collective WorkNCCL(SeqNum=12) raised the following async exception: NCCL error: invalid usage",
            "terminate called after throwing an instance of 'c10::DistBackendError'",
            "[TC][rank=0][name=0] Operation timed out after 600000 ms",
            "[TC][rank=0][name=0] Aborting process on rank 0 due to timeout - timeout watchdog detected operation timeout",
            "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer [::1]:1",
            "RuntimeError: [gloo/transport/tcp/pair.cc:538] Read error [127.0.0.1]:1: Connection reset by peer",
            "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 2000ms for recv operation",
            "terminate called after throwing an instance of 'gloo::EnforceNotMet'",
        ];
        let harmless = [
            "n1:7:7 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]",
            "n1:7:7 [0] transport/net_ib.cc:115 NCCL WARN NET/IB : Got async event : client reregistration",
            "n1:7:9 [0] proxy.cc:1457 NCCL WARN [Service thread] Accept failed Resource temporarily unavailable",
            "n1:7:7 [0] NCCL INFO NET/IB : No device found.",
            "n1:7:9 [0] NCCL INFO RAS reports NCCL error: none",
            "[Gloo] Rank 0 is connected to 1 peer ranks. Expected number of connected peer ranks is : 1",
            "[W ProcessGroupNCCL.cpp:1553] Warning: WARNING: destroy_process_group() was not called",
            "ConnectionResetError: [Errno 104] Connection reset by peer",
            "curl: (28) Operation timed out after 30000 milliseconds",
            "    except dist.DistBackendError:",
        ];
        for (lines, kind) in
            [(&announcements[..], Some(WatchdogAnnouncement)), (&errors, Some(Error)), (&harmless, None)]
        {
            for line in lines {
                assert_eq!(classify(line.as_bytes()), kind, "{line}");
            }
        }
    }

    fn found(mut scanner: CommunicationErrorScanner, output: &str, chunk_size: usize) -> Vec<String> {
        output.as_bytes().chunks(chunk_size).for_each(|chunk| scanner.push(chunk));
        scanner.end_line();
        scanner.take().into_iter().map(|line| line.text).collect()
    }

    #[test]
    fn the_first_error_and_the_first_announcement_are_found_however_the_output_is_cut() {
        let output = format!("loss 3\n\r1%\r{ABORTED}\r\n{TRUNCATED}\n{TIMEOUT}\n{TIMEOUT}\n");
        for size in 1..=output.len() {
            assert_eq!(found(CommunicationErrorScanner::for_stderr(), &output, size), [ABORTED, TIMEOUT]);
            assert_eq!(found(CommunicationErrorScanner::for_stdout(), &output, size), [TRUNCATED]);
        }
    }

    #[test]
    fn a_long_line_without_an_end_is_found_and_cut() {
        let output = format!("{ABORTED}{}", "x".repeat(100_000));
        assert_eq!(
            found(CommunicationErrorScanner::for_stderr(), &output, 999),
            [&output[..MAX_REPORTED_BYTES]]
        );
    }
}
