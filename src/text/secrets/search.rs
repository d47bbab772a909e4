//! Finds the secrets in one argument, which may itself be a shell command, a URL or JSON.

use std::ops::Range;

use super::rules;

pub struct FoundSecret {
    /// Its place in the argument.
    pub range: Range<usize>,
    /// The option, variable or user name before it.
    pub name: String,
    /// What the program receives, after a shell has removed the quotes.
    pub value: Vec<u8>,
}

/// `previous` is the argument before `word`.
pub fn secrets_in(previous: &[u8], word: &[u8]) -> Vec<FoundSecret> {
    let is_option_value =
        previous.starts_with(b"-") && !previous.contains(&b'=') && !rules::is_option(&text(word));
    let is_shell_command = matches!(previous, [b'-', b'c'] | [b'-', b'a'..=b'z', .., b'c']);

    let mut named = Vec::from_iter(is_option_value.then(|| unquoted(previous, word, 0..word.len())));
    let mut found = secrets_by_shape(word);
    for name in names(word) {
        // The whole argument is `NAME=value`, so the value can contain any character. Hydra allows `+NAME`.
        let is_first = word[..name.start].iter().all(|byte| *byte == b'+');
        if is_first && !is_shell_command && word.get(name.end) == Some(&b'=') {
            named.push(unquoted(&word[name.clone()], word, name.end + 1..word.len()));
        }
        named.extend(value_after(word, name.clone()));
        found.extend(bearer_token(word, name));
    }
    found.extend(named.iter().filter_map(|setting| login_password(word, setting)));
    found.extend(named.into_iter().filter(|secret| rules::is_secret(&secret.name, &text(&secret.value))));
    found
}

/// The well-known kinds of token and the passwords in URLs. They need no name, so `word` can be any text.
pub fn secrets_by_shape(word: &[u8]) -> Vec<FoundSecret> {
    let mut found = Vec::new();
    for name in names(word) {
        found.extend(url_passwords(word, name.end).into_iter().flatten());
        let end = name.end - word[name.clone()].iter().rev().take_while(|byte| **byte == b'.').count();
        let is_token =
            |start: &usize| ends_word(&word[..*start]) && rules::is_known_token(&word[*start..end]);
        found.extend((name.start..end).find(is_token).map(|start| unquoted(b"", word, start..end)));
    }
    found
}

/// Whether a new word starts after `before`. An escaped newline and a colour code end with a letter.
fn ends_word(before: &[u8]) -> bool {
    match before {
        [.., b'\\', b'n' | b't'] | [.., b'%', _, _] | [.., b'0'..=b'9', b'm'] => true,
        _ => !before.last().is_some_and(u8::is_ascii_alphanumeric),
    }
}

/// The password in `-u user:password`.
fn login_password(word: &[u8], setting: &FoundSecret) -> Option<FoundSecret> {
    let start = setting.range.start + memchr::memchr(b':', &word[setting.range.clone()])? + 1;
    let colon = memchr::memchr(b':', &setting.value)?;
    let (name, value) = (text(&setting.value[..colon]), setting.value[colon + 1..].to_vec());
    let is_login = rules::is_login(&setting.name, &name, &text(&value));
    is_login.then_some(FoundSecret { range: start..setting.range.end, name, value })
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn unquoted(name: &[u8], word: &[u8], range: Range<usize>) -> FoundSecret {
    FoundSecret { name: text(name), value: word[range.clone()].to_vec(), range }
}

/// The position of the first byte from `start` on that `is_wanted` rejects, or the length of the word.
fn skip(word: &[u8], start: usize, is_wanted: impl Fn(u8) -> bool) -> usize {
    start + word[start..].iter().take_while(|byte| is_wanted(**byte)).count()
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)
}

fn names(word: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = skip(word, end, |byte| !is_in_name(byte));
        end = skip(word, start, is_in_name);
        (start < end).then_some(start..end)
    })
}

/// The value in `NAME=value`, `--name value` or `"name": "value"`.
fn value_after(word: &[u8], name: Range<usize>) -> Option<FoundSecret> {
    let separator = skip(word, name.end, |byte| b"'\"".contains(&byte));
    let is_in_list = separator > name.end || word[..name.start].last().is_some_and(|c| b"{(,".contains(c));
    let name = &word[name];
    let after_spaces = |start| skip(word, start, |byte| byte.is_ascii_whitespace() || byte == b'\\');
    let start = match word.get(separator)? {
        b'=' => separator + 1,
        // A plain word before a colon is more likely a part of a sentence.
        b':' if is_in_list || name.iter().any(|byte| b"_-".contains(byte)) => after_spaces(separator + 1),
        b' ' | b'\t' if name.starts_with(b"-") => {
            let start = after_spaces(separator);
            let next = &word[start..skip(word, start, |byte| !byte.is_ascii_whitespace())];
            (!rules::is_option(&text(next))).then_some(start)?
        }
        _ => return None,
    };
    let (length, value) = shell_value(&word[start..], if is_in_list { b",}]" } else { b"" });
    let range = match word[start..start + length] {
        [first @ (b'\'' | b'"'), .., last] if first == last => start + 1..start + length - 1,
        _ => start..start + length,
    };
    Some(FoundSecret { range, name: text(name), value })
}

/// Reads one word as a shell does. Returns its length, and its value without quotes.
fn shell_value(source: &[u8], other_ends: &[u8]) -> (usize, Vec<u8>) {
    let (mut position, mut value) = (0, Vec::new());
    // A quote after plain text more likely ends a string that contains the whole setting.
    let mut may_open_quote = true;
    loop {
        let (length, piece) = match &source[position..] {
            [b'\\', escaped, ..] => (2, std::slice::from_ref(escaped)),
            [quote @ (b'\'' | b'"'), rest @ ..] => match memchr::memchr(*quote, rest) {
                Some(end) if may_open_quote => (end + 2, &rest[..end]),
                _ => return (position, value),
            },
            [byte, ..] if !b" \t\n;&|)".contains(byte) && !other_ends.contains(byte) => {
                (1, std::slice::from_ref(byte))
            }
            _ => return (position, value),
        };
        value.extend(piece);
        (position, may_open_quote) = (position + length, length > 1);
    }
}

/// The password in `scheme://user:password@host`, or a token in the place of the user.
///
/// People also paste passwords that contain `/` or `@` without encoding them. So the password can end at the
/// first `@` before a path or at the last `@` of the URL, and both values are returned.
fn url_passwords(word: &[u8], scheme_end: usize) -> Option<Vec<FoundSecret>> {
    let start = word[scheme_end..].starts_with(b"://").then_some(scheme_end + 3)?;
    let url = &word[..skip(word, start, |byte| !byte.is_ascii_whitespace())];
    let url = &url[..memchr::memmem::find(&url[start..], b"://").map_or(url.len(), |next| start + next)];
    let last_at_before_path =
        |from| memchr::memrchr(b'@', &url[..skip(url, from, |byte| !b"/?,".contains(&byte))]);
    let user_end = skip(url, start, |byte| !b":/?#@[".contains(&byte));
    if url.get(user_end) == Some(&b'@') && rules::looks_random(&text(&url[start..user_end])) {
        return Some(vec![unquoted(b"", word, start..user_end)]);
    }
    let colon = skip(url, user_end, |byte| !b":/?#[".contains(&byte));
    let port_end = skip(url, (url.get(colon) == Some(&b':')).then_some(colon + 1)?, |c| c.is_ascii_digit());
    let is_port = port_end > colon + 1 && url.get(port_end).is_some_and(|c| b"/?,\"".contains(c));
    // The user can be an email address, but `git@host:owner/name@branch` has no password.
    if is_port || (colon > user_end && last_at_before_path(colon)? < colon) {
        return None;
    }
    let first_at = colon + memchr::memchr(b'@', &url[colon..])?;
    let ends = [last_at_before_path(first_at)?, memchr::memrchr(b'@', url)?];
    let ends = ends.into_iter().filter(|at| !url[*at..].starts_with(b"@sha256:"));
    let passwords = ends.map(|at| unquoted(&url[start..colon], word, colon + 1..at));
    Some(passwords.filter(|password| !rules::is_placeholder(&text(&password.value))).collect())
}

/// The token in the HTTP header `Authorization: Bearer TOKEN`.
fn bearer_token(word: &[u8], name: Range<usize>) -> Option<FoundSecret> {
    let before = word[..name.start].trim_ascii_end().last_chunk::<14>();
    let is_header = before.is_some_and(|header| header.eq_ignore_ascii_case(b"authorization:"));
    let start = (is_header && word.get(name.end) == Some(&b' ')).then_some(name.end + 1)?;
    let end = skip(word, start, |byte| is_in_name(byte) || b"+/=~".contains(&byte));
    (start < end).then(|| unquoted(&word[name], word, start..end))
}
