//! A config's values as Python objects, because the workers receive the result of Python's `str`.

use std::fmt;

use crate::text;

#[derive(Clone, Debug, PartialEq)]
pub enum ConfigValue {
    Null,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(String),
    List(Vec<ConfigValue>),
    Map(Vec<ConfigEntry>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ConfigEntry {
    pub key: String,
    pub line: Option<usize>,
    pub value: ConfigValue,
}

impl ConfigValue {
    /// The boolean that accelerate's workers read from this value.
    pub fn boolean(&self) -> Option<bool> {
        match self.to_string().trim().to_lowercase().as_str() {
            "true" | "t" | "yes" | "y" | "on" | "1" => Some(true),
            "false" | "f" | "no" | "n" | "off" | "0" => Some(false),
            _ => None,
        }
    }

    /// A whole number in any notation: `8`, `'8'`, `8.0`, `1e8`.
    pub fn integer(&self) -> Option<i128> {
        const EXACT_BELOW: f64 = 9e15;
        let number = self.number().filter(|number| number.fract() == 0.0 && number.abs() < EXACT_BELOW);
        number.map(|number| number as i128)
    }

    pub fn number(&self) -> Option<f64> {
        self.to_string().trim().replace('_', "").parse().ok().filter(|number: &f64| !number.is_nan())
    }

    fn repr(&self) -> String {
        match self {
            Self::Text(text) => format!("'{text}'"),
            other => other.to_string(),
        }
    }
}

impl fmt::Display for ConfigValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("None"),
            Self::Bool(true) => f.write_str("True"),
            Self::Bool(false) => f.write_str("False"),
            Self::Int(number) => write!(f, "{number}"),
            Self::Float(number) => f.write_str(&python_float(*number)),
            Self::Text(text) => f.write_str(text),
            Self::List(items) => write!(f, "[{}]", text::join(items.iter().map(Self::repr), ", ")),
            Self::Map(entries) => {
                let pairs = entries.iter().map(|entry| format!("'{}': {}", entry.key, entry.value.repr()));
                write!(f, "{{{}}}", text::join(pairs, ", "))
            }
        }
    }
}

/// Rust's `Debug` uses the same digits and notation as Python, but does not pad the exponent.
fn python_float(number: f64) -> String {
    let rust = format!("{number:?}").to_lowercase();
    match rust.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => rust,
    }
}

/// A user's key or value in backticks, safe to print and short enough for a message.
pub fn quoted(text: &str) -> String {
    const MAX_CHARACTERS: usize = 80;
    match text.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => format!("`{}...`", text::printable(&text[..end])),
        None => format!("`{}`", text::printable(text)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_are_written_as_python_writes_them() {
        let cases =
            [(1.0, "1.0"), (0.0001, "0.0001"), (1.5e-5, "1.5e-05"), (1e8, "100000000.0"), (1e16, "1e+16")];
        for (number, python) in cases {
            assert_eq!(ConfigValue::Float(number).to_string(), python);
        }
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(quoted(&"é".repeat(81)), format!("`{}...`", "é".repeat(80)));
    }
}
