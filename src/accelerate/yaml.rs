//! Parses YAML and JSON into a [`ConfigValue`], as PyYAML would. This is the only file that uses serde_yaml.
//!
//! serde_yaml reads YAML 1.2 and gives positions only in errors. But it returns scalars as slices of the
//! input. The address of a slice gives its line, and the byte before it shows whether it is quoted.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::value::{ConfigEntry, ConfigValue};

/// The parser cannot be interrupted, so its work is limited before it starts. The work is the number of
/// tokens times the nesting depth of brackets. The number of punctuation marks limits the first, and the
/// number of brackets limits the second, however the text is quoted.
const MAX_PUNCTUATION: usize = 10_000;
const MAX_BRACKETS: usize = 200;
const MAX_DEPTH: usize = 16;
/// These two limits apply after aliases are expanded.
const MAX_VALUES: usize = 5_000;
const MAX_TEXT_BYTES: usize = 2 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct SyntaxError {
    pub line: Option<usize>,
    pub cause: String,
}

pub fn parse(text: &str) -> Result<ConfigValue, SyntaxError> {
    limit_work(text)?;
    let document = Document {
        text,
        line_ends: text.match_indices('\n').map(|(offset, _)| offset).collect(),
        values: Cell::new(0),
        bytes: Cell::new(0),
        refusal: Cell::new(None),
    };
    let root = NodeVisitor { document: &document, depth: 0 };
    root.deserialize(serde_yaml::Deserializer::from_str(text)).map_err(|error| SyntaxError {
        line: error.location().map(|location| location.line()),
        // serde_yaml would put the whole path of keys before our message.
        cause: document.refusal.get().map_or_else(|| error.to_string(), str::to_owned),
    })
}

fn limit_work(text: &str) -> Result<(), SyntaxError> {
    // A line that starts with `#` may not be a comment if it contains a quote or another YAML line ending.
    let is_comment = |line: &str| {
        line.trim_start().starts_with('#') && !line.contains(['"', '\'', '\u{85}', '\u{2028}', '\u{2029}'])
    };
    let (mut brackets, mut punctuation) = (0, 0);
    for (index, line) in text.lines().enumerate().filter(|(_, line)| !is_comment(line)) {
        for byte in line.bytes() {
            match byte {
                b'[' | b'{' => brackets += 1,
                b',' | b':' | b'-' | b'?' | b'%' | b'!' => punctuation += 1,
                _ => continue,
            }
            if brackets > MAX_BRACKETS || punctuation > MAX_PUNCTUATION {
                let cause = "it is nested too deeply, or has far more values than a normal config".to_owned();
                return Err(SyntaxError { line: Some(index + 1), cause });
            }
        }
    }
    Ok(())
}

struct Document<'t> {
    text: &'t str,
    line_ends: Vec<usize>,
    values: Cell<usize>,
    bytes: Cell<usize>,
    refusal: Cell<Option<&'static str>>,
}

impl Document<'_> {
    fn offset_of(&self, slice: &str) -> Option<usize> {
        slice.as_ptr().addr().checked_sub(self.text.as_ptr().addr()).filter(|&at| at <= self.text.len())
    }

    fn line_of(&self, slice: &str) -> Option<usize> {
        self.offset_of(slice).map(|offset| self.line_ends.partition_point(|&end| end < offset) + 1)
    }

    fn is_quoted(&self, slice: &str) -> bool {
        self.offset_of(slice)
            .and_then(|at| self.text.get(..at))
            .is_some_and(|head| head.ends_with(['"', '\'']))
    }

    fn refuse<T, E: de::Error>(&self, cause: &'static str) -> Result<T, E> {
        self.refusal.set(Some(cause));
        Err(E::custom(cause))
    }

    fn keep<E: de::Error>(&self, text: &str) -> Result<String, E> {
        self.bytes.set(self.bytes.get() + text.len());
        if self.bytes.get() > MAX_TEXT_BYTES {
            self.refuse("its aliases expand to far more text than a normal config has")
        } else if text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
            self.refuse("this value contains a zero byte, or bytes that are not UTF-8")
        } else {
            Ok(text.to_owned())
        }
    }
}

#[derive(Clone, Copy)]
struct NodeVisitor<'d> {
    document: &'d Document<'d>,
    depth: usize,
}

impl NodeVisitor<'_> {
    fn child<E: de::Error>(self) -> Result<Self, E> {
        let document = self.document;
        document.values.set(document.values.get() + 1);
        if self.depth >= MAX_DEPTH {
            document.refuse("it is nested too deeply")
        } else if document.values.get() > MAX_VALUES {
            document.refuse("with its aliases expanded, it has far more values than a normal config")
        } else {
            Ok(Self { document, depth: self.depth + 1 })
        }
    }
}

impl<'de> DeserializeSeed<'de> for NodeVisitor<'_> {
    type Value = ConfigValue;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<ConfigValue, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident($($argument:ident: $type:ty)?) => $value:expr;)+) => {$(
        fn $method<E: de::Error>(self $(, $argument: $type)?) -> Result<ConfigValue, E> {
            Ok($value)
        }
    )+};
}

impl<'de> Visitor<'de> for NodeVisitor<'_> {
    type Value = ConfigValue;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    visit_scalars! {
        visit_unit() => ConfigValue::Null;
        visit_none() => ConfigValue::Null;
        visit_bool(value: bool) => ConfigValue::Bool(value);
        visit_i64(value: i64) => ConfigValue::Int(value.into());
        visit_u64(value: u64) => ConfigValue::Int(value.into());
        visit_i128(value: i128) => ConfigValue::Int(value);
        visit_u128(value: u128) => ConfigValue::Text(value.to_string());
        visit_f64(value: f64) => ConfigValue::Float(value);
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<ConfigValue, E> {
        self.document.keep(text).map(ConfigValue::Text)
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<ConfigValue, E> {
        let typed = if self.document.is_quoted(text) { None } else { yaml_1_1(text) };
        typed.map_or_else(|| self.visit_str(text), Ok)
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, _: A) -> Result<ConfigValue, A::Error> {
        self.document.refuse("a value that starts with `!` is a YAML tag, which accelerate does not read")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<ConfigValue, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(self.child()?)? {
            items.push(item);
        }
        Ok(ConfigValue::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<ConfigValue, A::Error> {
        let (mut merged, mut own) = (Vec::new(), Vec::new());
        while let Some((key, line)) = access.next_key_seed(KeyVisitor(self.document))? {
            let value = access.next_value_seed(self.child()?)?;
            if key != "<<" {
                own.push(ConfigEntry { key, line, value });
            } else if let Some(entries) = entries_to_merge(value) {
                merged.extend(entries);
            } else {
                return self.document.refuse("`<<` takes a mapping or a list of mappings");
            }
        }
        Ok(ConfigValue::Map(last_wins(merged.into_iter().chain(own))))
    }
}

/// Reads a key as it was written, with its line.
struct KeyVisitor<'d>(&'d Document<'d>);

impl<'de> DeserializeSeed<'de> for KeyVisitor<'_> {
    type Value = (String, Option<usize>);

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for KeyVisitor<'_> {
    type Value = (String, Option<usize>);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the name of a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<Self::Value, E> {
        Ok((self.0.keep(key)?, self.0.line_of(key)))
    }
}

/// Unquoted words that are text in YAML 1.2, but that PyYAML reads as booleans or numbers.
fn yaml_1_1(word: &str) -> Option<ConfigValue> {
    match word {
        "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Some(ConfigValue::Bool(true)),
        "no" | "No" | "NO" | "off" | "Off" | "OFF" => Some(ConfigValue::Bool(false)),
        _ if word.starts_with(|c: char| c.is_ascii_digit()) => {
            let radix = if word.starts_with('0') { 8 } else { 10 };
            i128::from_str_radix(&word.replace('_', ""), radix).ok().map(ConfigValue::Int)
        }
        _ => None,
    }
}

/// Returns the entries in the order to apply them. The first mapping has priority, so it is applied last.
fn entries_to_merge(value: ConfigValue) -> Option<Vec<ConfigEntry>> {
    match value {
        ConfigValue::Map(entries) => Some(entries),
        ConfigValue::List(maps) => {
            Some(maps.into_iter().rev().map(entries_to_merge).collect::<Option<Vec<_>>>()?.concat())
        }
        _ => None,
    }
}

/// As in a Python dict, a repeated key keeps its first position and gets its last value.
fn last_wins(entries: impl Iterator<Item = ConfigEntry>) -> Vec<ConfigEntry> {
    let mut places = std::collections::HashMap::new();
    let mut kept = Vec::new();
    for entry in entries {
        let place = *places.entry(entry.key.clone()).or_insert(kept.len());
        match kept.get_mut(place) {
            Some(earlier) => *earlier = entry,
            None => kept.push(entry),
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_as_pyyaml_reads_it() {
        let cases = [
            ("[no, 'no', NO, \"NO\", On, y, nO]", "[False, 'no', False, 'NO', True, 'y', 'nO']"),
            ("[010, '010', 08, 1_000, 0x10, 1.0, ~]", "[8, '010', '08', 1000, 16, 1.0, None]"),
            ("a: 0,1", "{'a': '0,1'}"),
            ("a: 1\nb: 2\na: 3", "{'a': 3, 'b': 2}"),
            ("a: &x no\nb: *x", "{'a': False, 'b': False}"),
            ("b: 0\n<<: [{a: 1}, {a: 2, b: 2, c: 2}]", "{'a': 1, 'b': 0, 'c': 2}"),
            ("{\n\t\"a\":1,\n\t\"b\": \"x\\/y\"\n}", "{'a': 1, 'b': 'x/y'}"),
            ("1: a\nno: b", "{'1': 'a', 'no': 'b'}"),
        ];
        for (text, python) in cases {
            assert_eq!(parse(text).unwrap().to_string(), python, "{text}");
        }
    }

    #[test]
    fn a_repeated_key_has_the_line_of_the_value_that_is_used() {
        let ConfigValue::Map(entries) = parse("# é\na: 1\n\n'b': 2\n<<:\n  c: 3\na: 4\n").unwrap() else {
            panic!()
        };
        let lines: Vec<_> = entries.iter().map(|entry| (entry.key.as_str(), entry.line.unwrap())).collect();
        assert_eq!(lines, [("c", 6), ("a", 7), ("b", 4)]);
    }

    #[test]
    fn input_that_needs_too_much_time_or_memory_is_refused() {
        let doubling = (0..40).map(|n| format!("a{0}: &a{0} [*a{n}, *a{n}, *a{n}, *a{n}]\n", n + 1));
        let cases = [
            ("[".repeat(20_000), "nested too deeply"),
            ("[']', ".repeat(20_000), "nested too deeply"),
            (format!("['\n#', {}", "[".repeat(20_000)), "nested too deeply"),
            ("- ".repeat(1_000), "nested too deeply"),
            ("%TAG !a! b\n".repeat(50_000), "far more values"),
            ("a: &a [*a]".to_owned(), "nested too deeply"),
            (format!("a0: &a0 x\n{}", doubling.collect::<String>()), "far more values"),
            (format!("a: &a {}\nb: [{}]", "x".repeat(10_000), "*a, ".repeat(1_000)), "far more text"),
        ];
        for (text, cause) in cases {
            assert!(parse(&text).unwrap_err().cause.contains(cause), "{text:.40}");
        }
        assert!(parse(&format!("# {}\na: 1", "[".repeat(1_000))).is_ok());
    }

    #[test]
    fn an_error_has_its_line() {
        for text in ["a: 1\n\tb: 2", "a: 1\nb: c: d", "a: 1\nb: *x", "a: 1\nb: !env X", "a: 1\nb: \"\\0\""] {
            assert_eq!(parse(text).unwrap_err().line, Some(2), "{text}");
        }
    }
}
