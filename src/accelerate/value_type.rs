//! The value types of keys, and how a value of each type is converted to text.
//!
//! Like accelerate, gpulaunch converts a flag's value and leaves a file's value unchanged. It accepts
//! additional spellings only in cases in which accelerate or its workers would crash.

use super::value::ConfigValue;
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    /// A flag without a value; true or false in a file.
    Switch,
    /// True or false. The workers get the user's spelling.
    Boolean,
    /// True or false. A flag's value becomes `1` or `0`.
    BooleanAsDigit,
    /// True or false. A flag's value goes through Python's `bool`, so only the empty value is false.
    PythonBool,
    /// Three booleans.
    ThreeBooleans,
    /// A whole number within these limits.
    IntegerRange(u32, u32),
    /// A whole number, of any size and sign, or `auto`.
    Integer,
    /// Any number, or `auto`.
    Real,
    /// One of these words, in any letter case.
    OneOf(&'static [&'static str]),
    /// Like `OneOf`, but any other value is also passed to the workers, which may reject it.
    Suggested(&'static [&'static str]),
    /// Comma-separated names, or a list.
    Names,
    Text,
}

/// Where a value was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueOrigin {
    Flag,
    File,
}

impl ValueType {
    pub fn value_name(self) -> Option<&'static str> {
        match self {
            Self::Switch => None,
            Self::Boolean | Self::BooleanAsDigit | Self::PythonBool => Some("BOOL"),
            Self::IntegerRange(..) | Self::Integer => Some("N"),
            Self::Real => Some("NUMBER"),
            Self::ThreeBooleans | Self::Names => Some("LIST"),
            Self::OneOf(_) | Self::Suggested(_) | Self::Text => Some("VALUE"),
        }
    }

    pub fn choices(self) -> &'static [&'static str] {
        match self {
            Self::Boolean | Self::BooleanAsDigit => &["true", "false"],
            Self::OneOf(words) | Self::Suggested(words) => words,
            _ => &[],
        }
    }

    /// The text that follows "must be" in a message.
    pub fn expected(self) -> String {
        match self {
            Self::Switch | Self::Boolean | Self::BooleanAsDigit | Self::PythonBool => {
                "`true` or `false`".to_owned()
            }
            Self::ThreeBooleans => {
                "three values, each `true` or `false`, such as `false,false,true`".to_owned()
            }
            Self::IntegerRange(min, u32::MAX) => format!("a whole number, {min} or more"),
            Self::IntegerRange(min, max) => format!("a whole number from {min} to {max}"),
            Self::Integer => "a whole number".to_owned(),
            Self::Real => "a number".to_owned(),
            Self::OneOf(words) | Self::Suggested(words) => format!("one of {}", words.join(", ")),
            Self::Names => "a list with commas between its items".to_owned(),
            Self::Text => "text".to_owned(),
        }
    }

    /// Whether the value means "not set". A null always does. For a number or a boolean, so do `''` and the
    /// `None` that `accelerate env` prints.
    pub fn is_unset(self, value: &ConfigValue) -> bool {
        let takes_words = matches!(self, Self::OneOf(_) | Self::Suggested(_) | Self::Names | Self::Text);
        match value {
            ConfigValue::Text(text) if !takes_words => text.is_empty() || text.eq_ignore_ascii_case("none"),
            _ => *value == ConfigValue::Null,
        }
    }

    /// Returns `None` if the value is not of this type.
    pub fn convert(self, value: &ConfigValue, origin: ValueOrigin) -> Option<String> {
        let written = value.to_string();
        let word = written.trim();
        match (self, origin) {
            (Self::PythonBool, ValueOrigin::Flag) => Some(ConfigValue::Bool(!written.is_empty()).to_string()),
            (Self::BooleanAsDigit, ValueOrigin::Flag) => {
                value.boolean().map(|boolean| u8::from(boolean).to_string())
            }
            (Self::Switch, ValueOrigin::Flag) => {
                value.boolean().map(|boolean| ConfigValue::Bool(boolean).to_string())
            }
            (Self::Switch | Self::Boolean | Self::BooleanAsDigit | Self::PythonBool, _) => {
                value.boolean().map(|_| word.to_owned())
            }
            (Self::ThreeBooleans, _) => triple(value, origin),
            (Self::IntegerRange(min, max), _) => {
                let number = value.integer().filter(|number| (min.into()..=max.into()).contains(number));
                number.map(|number: i128| number.to_string())
            }
            (Self::Integer | Self::Real, _) if word.eq_ignore_ascii_case("auto") => Some("auto".to_owned()),
            (Self::Integer, _) => value.integer().map(|number| number.to_string()),
            (Self::Real, ValueOrigin::Flag) => {
                value.number().map(|number| ConfigValue::Float(number).to_string())
            }
            (Self::Real, ValueOrigin::File) => value.number().map(|_| word.to_owned()),
            (Self::OneOf(words), _) => one_of(words, value),
            (Self::Suggested(words), _) => one_of(words, value).or(Some(written)),
            (Self::Names, _) => items(value).map(|names| names.join(",")),
            (Self::Text, _) => Some(written),
        }
    }
}

fn one_of(words: &[&str], value: &ConfigValue) -> Option<String> {
    // A bare `no` or `NO` is a boolean in YAML 1.1.
    let written = if *value == ConfigValue::Bool(false) { "no".to_owned() } else { value.to_string() };
    words.iter().find(|word| word.eq_ignore_ascii_case(written.trim())).map(|&word| word.to_owned())
}

fn items(value: &ConfigValue) -> Option<Vec<String>> {
    let written = match value {
        ConfigValue::Map(_) => return None,
        ConfigValue::List(items) => text::join(items, ","),
        other => other.to_string(),
    };
    Some(written.split(',').map(|item| item.trim().to_owned()).collect())
}

/// Also accepts `(false, false, true)`, and one boolean for all three, because accelerate's examples use
/// both.
fn triple(value: &ConfigValue, origin: ValueOrigin) -> Option<String> {
    let words = if let ConfigValue::Bool(_) = value { vec![value.to_string(); 3] } else { items(value)? };
    let kind = if origin == ValueOrigin::Flag { ValueType::BooleanAsDigit } else { ValueType::Switch };
    let booleans = words.iter().map(|word| {
        kind.convert(
            &ConfigValue::Text(word.trim_matches(['(', ')', '[', ']']).to_owned()),
            ValueOrigin::Flag,
        )
    });
    booleans
        .collect::<Option<Vec<_>>>()
        .filter(|booleans| booleans.len() == 3)
        .map(|booleans| booleans.join(","))
}

#[cfg(test)]
mod tests {
    use super::ValueType::*;
    use super::*;
    use crate::accelerate::yaml;

    #[test]
    fn values_in_a_file() {
        let cases = [
            (Boolean, "yes", Some("True")),
            (Boolean, "'yes'", Some("yes")),
            (Boolean, "maybe", None),
            (PythonBool, "false", Some("False")),
            (BooleanAsDigit, "true", Some("True")),
            (IntegerRange(1, 8), "' 8'", Some("8")),
            (IntegerRange(1, 8), "9", None),
            (IntegerRange(1, 8), "1.5", None),
            (IntegerRange(0, 8), "true", None),
            (Integer, "1e8", Some("100000000")),
            (Integer, "Auto", Some("auto")),
            (Integer, ".inf", None),
            (Real, "1", Some("1")),
            (Real, "'1.0'", Some("1.0")),
            (Real, "1,0", None),
            (Real, ".nan", None),
            (OneOf(&["NO"]), "no", Some("NO")),
            (OneOf(&["bf16"]), "BF16", Some("bf16")),
            (OneOf(&["bf16"]), "bf32", None),
            (Suggested(&["FULL_SHARD"]), "1", Some("1")),
            (Names, "0", Some("0")),
            (Names, "[0, 1]", Some("0,1")),
            (Names, "'0, 1'", Some("0,1")),
            (Names, "0 1", Some("0 1")),
            (ThreeBooleans, "(false, false, true)", Some("False,False,True")),
            (ThreeBooleans, "false", Some("False,False,False")),
            (ThreeBooleans, "[true, true]", None),
        ];
        for (kind, written, text) in cases {
            let value = yaml::parse(written).unwrap();
            assert_eq!(kind.convert(&value, ValueOrigin::File).as_deref(), text, "{kind:?} {written}");
        }
    }

    #[test]
    fn values_of_flags() {
        let cases = [
            (Real, "1", "1.0"),
            (BooleanAsDigit, "yes", "1"),
            (PythonBool, "false", "True"),
            (ThreeBooleans, "n,n,y", "0,0,1"),
        ];
        for (kind, typed, text) in cases {
            assert_eq!(kind.convert(&ConfigValue::Text(typed.to_owned()), ValueOrigin::Flag).unwrap(), text);
        }
    }
}
