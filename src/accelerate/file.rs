//! Finds a config and reads it, with limits on its size and on the time to wait for it.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::value::{ConfigEntry, ConfigValue};
use super::yaml;
use crate::model::environment::Environment;
use crate::model::finding::{Finding, codes};
use crate::model::source::Source;
use crate::text::printable;

codes! {
    /// The accelerate config could not be read: it is missing, a directory, not readable by this user, larger
    /// than 1 MiB, or a pipe or device whose input does not end. Check the path given to `--config_file`. A
    /// relative path starts at the working directory. If the file is accelerate's default config,
    /// `--no-config` runs the job without it.
    UNREADABLE = "config-unreadable", Config, Job;

    /// The accelerate config is not valid YAML or JSON, or a key has a value that is not valid. The message
    /// gives the line. Correct that line, or write a new file with `accelerate config`. If the file is
    /// accelerate's default config, `--no-config` runs the job without it.
    pub(super) INVALID = "config-invalid", Config, Job;
}

const NO_BREAK_SPACE: char = '\u{a0}';
const MAX_BYTES: u64 = 1 << 20;
const READ_TIMEOUT: Duration = Duration::from_millis(500);
/// For `<(command)`. A process is known to be writing, but it may have to start Python first.
const COMMAND_READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Config {
    path: PathBuf,
    pub(super) entries: Vec<ConfigEntry>,
}

impl Config {
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Finding> {
        let invalid = |line, cause: &str, hint: &str| {
            let source = Source::File { path: path.to_owned(), line };
            INVALID
                .error(format!("cannot read the config {source}: {}", printable(cause)), hint)
                .about(&source)
        };
        let not_a_config = "give a file of `key: value` lines, like the file that `accelerate config` writes";
        let text = decode(bytes);
        match yaml::parse(&text) {
            Ok(ConfigValue::Map(entries)) => Ok(Self { path: path.to_owned(), entries }),
            Ok(ConfigValue::Null) => Err(invalid(None, "it is empty", not_a_config)),
            Ok(_) => Err(invalid(Some(1), "it has no keys", not_a_config)),
            Err(error) => Err(invalid(error.line, &error.cause, syntax_hint(&text))),
        }
    }

    pub(super) fn entry(&self, key: &str) -> Option<&ConfigEntry> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    /// The entries under a top-level key.
    pub(super) fn section(&self, key: &str) -> &[ConfigEntry] {
        match self.entry(key) {
            Some(ConfigEntry { value: ConfigValue::Map(entries), .. }) => entries,
            _ => &[],
        }
    }

    pub(super) fn at(&self, line: Option<usize>) -> Source {
        Source::File { path: self.path.clone(), line }
    }
}

/// The parser's messages for common mistakes do not say how to fix them.
fn syntax_hint(text: &str) -> &'static str {
    let hint = |line: &str| match line.trim_start_matches(' ') {
        line if line.starts_with('\t') && !text.trim_start().starts_with('{') => {
            Some("indent with spaces, not tabs")
        }
        line if line.starts_with("```") => Some("remove the ``` lines that were copied from Markdown"),
        line if line.trim_start().starts_with("//") => Some("remove the `//` comments"),
        line if lacks_a_space(line) => Some("put a space between each key's `:` and its value"),
        _ => None,
    };
    text.lines().find_map(hint).unwrap_or("correct the file, or write a new one with `accelerate config`")
}

fn lacks_a_space(line: &str) -> bool {
    line.split_once(':').is_some_and(|(key, rest)| {
        key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && rest.starts_with(|c: char| !c.is_whitespace())
    })
}

/// The config that `accelerate launch` reads without `--config_file`, if that file exists.
pub fn default_config(environment: &Environment) -> Option<PathBuf> {
    default_path(environment).filter(|path| path.is_file())
}

fn default_path(environment: &Environment) -> Option<PathBuf> {
    let root = environment.get_os("HF_HOME").map_or_else(
        || Path::new(environment.get_os("XDG_CACHE_HOME").unwrap_or("~/.cache".as_ref())).join("huggingface"),
        PathBuf::from,
    );
    let root = match root.strip_prefix("~") {
        Ok(rest) => environment.get_os("HOME").map(PathBuf::from).or_else(std::env::home_dir)?.join(rest),
        Err(_) => root,
    };
    Some(root.join("accelerate/default_config.yaml"))
}

pub fn read(path: &Path) -> Result<Config, Finding> {
    if path.as_os_str().is_empty() {
        return Err(
            UNREADABLE.error("`--config_file` is empty", "check for a shell variable that is not set")
        );
    }
    let bytes = bytes_of(path).map_err(|error| {
        let source = Source::File { path: path.to_owned(), line: None };
        let (cause, hint) = match error.kind() {
            io::ErrorKind::NotFound => {
                ("there is no such file".to_owned(), "check the path after `--config_file`")
            }
            io::ErrorKind::PermissionDenied => {
                ("permission denied".to_owned(), "make it readable by this user")
            }
            io::ErrorKind::IsADirectory => ("it is a directory".to_owned(), "name a YAML or JSON file in it"),
            _ => (
                error.to_string(),
                "give `--config_file` a YAML or JSON file, like the file that `accelerate config` writes",
            ),
        };
        UNREADABLE.error(format!("cannot read the config {source}: {cause}"), hint).about(&source)
    })?;
    Config::parse(path, &bytes)
}

fn bytes_of(path: &Path) -> io::Result<Vec<u8>> {
    // A blocking `open` of a FIFO would wait for a writer for ever.
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let is_substituted = path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd");
    let deadline = Instant::now() + if is_substituted { COMMAND_READ_TIMEOUT } else { READ_TIMEOUT };
    let mut limited = (&file).take(MAX_BYTES + 1);
    let mut bytes = Vec::new();
    loop {
        wait_for_input(&file, deadline)?;
        match limited.read_to_end(&mut bytes) {
            Ok(_) if limited.limit() == 0 => return Err(io::Error::other("it is larger than 1 MiB")),
            Ok(_) => return Ok(bytes),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
}

/// A regular file is always ready, so a slow file system never causes a timeout.
fn wait_for_input(file: &File, deadline: Instant) -> io::Result<()> {
    loop {
        let left = PollTimeout::try_from(deadline.saturating_duration_since(Instant::now()));
        match poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], left.unwrap_or(PollTimeout::ZERO)) {
            Ok(0) => return Err(io::Error::other("it is a pipe or device whose input does not end")),
            Ok(_) => return Ok(()),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// Bytes that are not text become U+FFFD, which is allowed in a comment but not in a value.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if text.contains(NO_BREAK_SPACE) {
        text.split_inclusive('\n').map(with_plain_spaces).collect()
    } else {
        text
    }
}

/// Text copied from a web page has no-break spaces, which YAML would treat as part of a key or value.
fn with_plain_spaces(line: &str) -> String {
    let is_space = |c| c == ' ' || c == NO_BREAK_SPACE;
    let after_key = line.split_once(':').map_or(line, |(_, rest)| rest);
    let (head, value) = line.split_at(line.len() - after_key.trim_start_matches(is_space).len());
    head.replace(NO_BREAK_SPACE, " ") + value
}
