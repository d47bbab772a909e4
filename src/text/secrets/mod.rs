//! Finds the secrets in a command line, and masks them in arguments and in text.

mod rules;
mod search;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use self::search::FoundSecret;
use super::{printable, shell};

const MASK: &[u8] = b"***";
/// A shorter value also occurs in text by chance, so it is masked only directly after its name.
const DISTINCT_LENGTH: usize = 6;

/// The arguments, with `***` in the place of each secret.
pub fn masked_arguments(arguments: &[OsString]) -> Vec<OsString> {
    let masked = |(word, found): (&[u8], Vec<FoundSecret>)| {
        OsString::from_vec(replaced(word, found.into_iter().map(|secret| secret.range).collect()))
    };
    search_each(arguments).map(masked).collect()
}

/// The secrets of one command line, to mask in any text that may quote them.
#[derive(Default)]
pub struct Secrets(BTreeSet<Spelling>);

/// One way in which a secret can appear in text.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Spelling {
    name: String,
    text: String,
}

impl Secrets {
    pub fn among(arguments: &[OsString]) -> Self {
        let mut spellings = BTreeSet::new();
        for (word, found) in search_each(arguments) {
            for FoundSecret { range, name, value } in found {
                let name = name.trim_start_matches('-');
                let texts = [&word[range], &value].into_iter().flat_map(spellings_of);
                spellings.extend(texts.map(|text| Spelling { name: name.to_owned(), text }));
            }
        }
        Self(spellings)
    }

    /// Also masks well-known kinds of token and passwords in URLs that are not on the command line.
    pub fn mask(&self, text: &str) -> String {
        let by_shape = search::secrets_by_shape(text.as_bytes()).into_iter().map(|secret| secret.range);
        let ranges = self.0.iter().flat_map(|spelling| spelling.ranges_in(text)).chain(by_shape).collect();
        String::from_utf8_lossy(&replaced(text.as_bytes(), ranges)).into_owned()
    }
}

impl Spelling {
    fn ranges_in(&self, text: &str) -> Vec<Range<usize>> {
        let start_of_secret = &self.text[..self.text.ceil_char_boundary(DISTINCT_LENGTH)];
        let range = |start: usize| {
            let same = text[start..].chars().zip(self.text.chars()).take_while(|(one, other)| one == other);
            let end = start + same.map(|(c, _)| c.len_utf8()).sum::<usize>();
            let (before, after) = (&text[..start], &text[end..]);
            let is_secret = if self.text.len() < DISTINCT_LENGTH {
                self.ends_with_name(before) && !after.starts_with(char::is_alphanumeric)
            } else {
                // A long line may have been cut in the middle of the secret.
                let is_cut =
                    after.is_empty() || ["\n", "...", " ..."].iter().any(|cut| after.starts_with(cut));
                end - start == self.text.len() || is_cut
            };
            is_secret.then_some(start..end)
        };
        let starts = text.char_indices().map(|(start, _)| start);
        starts.filter(|start| text[*start..].starts_with(start_of_secret)).filter_map(range).collect()
    }

    /// argparse prints `--db-password` as `db_password`.
    fn ends_with_name(&self, text: &str) -> bool {
        let text = text.trim_end_matches([' ', '=', ':', ',', '\'', '"', '\\', '$']);
        match self.name.as_str() {
            "" => text.ends_with("//"),
            name => text.ends_with(name) || text.ends_with(&name.replace('-', "_")),
        }
    }
}

fn search_each(arguments: &[OsString]) -> impl Iterator<Item = (&[u8], Vec<FoundSecret>)> {
    let words = arguments.iter().map(|word| word.as_bytes());
    let previous = [&b""[..]].into_iter().chain(words.clone());
    previous.zip(words).map(|(previous, word)| (word, search::secrets_in(previous, word)))
}

/// The value as it is, and as gpulaunch, a shell or Python would quote it.
fn spellings_of(value: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(value);
    let mut spellings = vec![
        shell::in_single_quotes(&text),
        shell::in_dollar_quotes(value),
        printable(&text),
        text.escape_debug().to_string(),
        text.replace('\\', r"\\"),
        // As in torchrun, a script receives `$` for `$$`.
        text.replace("$$", "$"),
        text.to_string(),
    ];
    spellings.extend(text.lines().filter(|line| line.len() >= DISTINCT_LENGTH).map(str::to_owned));
    spellings.retain(|spelling| !spelling.is_empty());
    spellings
}

/// The ranges may overlap.
fn replaced(text: &[u8], mut ranges: Vec<Range<usize>>) -> Vec<u8> {
    ranges.sort_by_key(|range| range.start);
    let (mut result, mut copied_to) = (Vec::new(), None);
    for range in ranges {
        if copied_to.is_none_or(|end| range.start > end) {
            result.extend([&text[copied_to.unwrap_or(0)..range.start], MASK].concat());
        }
        copied_to = copied_to.max(Some(range.end));
    }
    result.extend(&text[copied_to.unwrap_or(0)..]);
    result
}
