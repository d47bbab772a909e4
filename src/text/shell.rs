//! Command lines that a user can paste into a shell.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::join;

/// Quotes one word for a shell, if it needs quotes. The result is always one printable line: control
/// characters and bytes that are not UTF-8 are written in the `$'...'` form of bash, zsh and ksh.
pub fn shell_word(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-+=,./:@%".contains(c);
    match word.to_str().filter(|text| !text.contains(is_unprintable)) {
        // zsh expands a word that starts with `=`.
        Some(text) if !text.is_empty() && !text.starts_with('=') && text.chars().all(is_plain) => text.into(),
        Some(text) => format!("'{}'", in_single_quotes(text)),
        None => format!("$'{}'", in_dollar_quotes(word.as_bytes())),
    }
}

pub fn shell_line<W: AsRef<OsStr>>(words: impl IntoIterator<Item = W>) -> String {
    join(words.into_iter().map(shell_word), " ")
}

pub(super) fn in_single_quotes(text: &str) -> String {
    text.replace('\'', r"'\''")
}

pub(super) fn in_dollar_quotes(word: &[u8]) -> String {
    let hexadecimal = |bytes: &[u8]| join(bytes.iter().map(|byte| format!(r"\x{byte:02x}")), "");
    let escaped = |c: char| match c {
        '\n' | '\t' | '\r' | '\\' => c.escape_default().to_string(),
        // After `\'`, the history expansion of an interactive bash would treat the rest as unquoted.
        _ if c == '\'' || is_unprintable(c) => hexadecimal(c.to_string().as_bytes()),
        _ => c.to_string(),
    };
    word.utf8_chunks()
        .map(|chunk| join(chunk.valid().chars().map(escaped), "") + &hexadecimal(chunk.invalid()))
        .collect()
}

/// Control characters, and the characters that end a line or change the direction of the text.
fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::text::printable;

    #[test]
    fn a_word_gets_the_simplest_quotes_that_keep_it() {
        let words = ["--lr=0.1", "", "a b", "it's", "$HOME", "é", "a\nb"];
        assert_eq!(shell_line(words), r"--lr=0.1 '' 'a b' 'it'\''s' '$HOME' 'é' $'a\nb'");
    }

    fn word() -> impl Strategy<Value = Vec<u8>> {
        let text = r#"[a-f0-9'"\\$`!*?~#=&;|<>(){}\[\] \n\t\r\x01\x1b\x7f\u{85}\u{2028}é-]{0,10}"#;
        prop_oneof![vec(1..=u8::MAX, 0..10), text.prop_map(String::into_bytes)]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn bash_reads_the_same_words(words in vec(word(), 1..20), locale in "C|C\\.UTF-8") {
            let line = shell_line(words.iter().map(|word| OsStr::from_bytes(word)));
            prop_assert_eq!(&printable(&line), &line);
            let script = format!(r"printf '%s\0' {line}");
            let printed = Command::new("bash").args(["-c", &script]).env("LC_ALL", locale).output().unwrap();
            prop_assert_eq!(printed.stdout, [words.join(&0), vec![0]].concat());
        }
    }
}
