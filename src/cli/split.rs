//! Finds where the launcher's options end and the target begins, and normalises each option's spelling.
//!
//! clap cannot do this: only torchrun's flags may be abbreviated, and the arguments after the target must not
//! be parsed.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use super::options::OptionSpec;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct SplitArguments {
    /// For clap: known options as `--name` or `--name=value`, and anything else unchanged.
    pub options: Vec<OsString>,
    /// How each option was last typed, by its name.
    pub spellings: BTreeMap<String, String>,
    /// The target and its arguments.
    pub target: Vec<OsString>,
    pub after_separator: bool,
}

pub fn split(arguments: &[OsString], specs: &[OptionSpec]) -> SplitArguments {
    let mut words = SplitArguments::default();
    let mut rest = arguments;
    while let [word, after @ ..] = rest {
        let typed = match word.as_bytes() {
            b"--" => {
                (words.after_separator, rest) = (true, after);
                break;
            }
            [b'-', b'-', long @ ..] => long_option(long, specs).map(|typed| vec![typed]),
            [b'-', letters @ ..] if !letters.is_empty() => short_options(letters, specs),
            _ => break,
        };
        rest = after;
        let Some(typed) = typed else {
            words.options.push(word.clone());
            continue;
        };
        for TypedOption { spec, spelling, mut value } in typed {
            if let (Some(_), None, [next, after @ ..]) = (spec.value, value, rest)
                && !looks_like_an_option(next)
            {
                (value, rest) = (Some(next.as_bytes()), after);
            }
            let mut option = OsString::from(format!("--{}", spec.name));
            option.extend(value.into_iter().flat_map(|value| [OsStr::new("="), OsStr::from_bytes(value)]));
            words.options.push(option);
            words.spellings.insert(spec.name.clone(), spelling);
        }
    }
    words.target = rest.to_vec();
    words
}

struct TypedOption<'a> {
    spec: &'a OptionSpec,
    spelling: String,
    /// The value, if it is in the same argument as the option.
    value: Option<&'a [u8]>,
}

fn long_option<'a>(word: &'a [u8], specs: &'a [OptionSpec]) -> Option<TypedOption<'a>> {
    let mut parts = word.splitn(2, |byte| *byte == b'=');
    let typed = str::from_utf8(parts.next()?).ok()?;
    let name = typed.replace('_', "-");
    let mut longer = specs.iter().filter(|spec| spec.owner.is_torchrun() && spec.name.starts_with(&name));
    let abbreviated = longer.next().filter(|_| longer.next().is_none());
    let spec = specs.iter().find(|spec| spec.name == name).or(abbreviated)?;
    Some(TypedOption { spec, spelling: format!("--{typed}"), value: parts.next() })
}

fn short_options<'a>(mut letters: &'a [u8], specs: &'a [OptionSpec]) -> Option<Vec<TypedOption<'a>>> {
    let mut options = Vec::new();
    while let [letter, rest @ ..] = letters {
        let letter = char::from(*letter);
        let spec = specs.iter().find(|spec| spec.short == Some(letter))?;
        let has_value = spec.value.is_some() && !rest.is_empty();
        let value = has_value.then(|| rest.strip_prefix(b"=").unwrap_or(rest));
        options.push(TypedOption { spec, spelling: format!("-{letter}"), value });
        letters = if has_value { &[] } else { rest };
    }
    Some(options)
}

/// An empty shell variable leaves a flag without a value. The next flag must not become that value.
fn looks_like_an_option(word: &OsStr) -> bool {
    matches!(word.as_bytes(), [b'-', second, ..] if *second == b'-' || second.is_ascii_alphabetic())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::options::Options;
    use crate::text::shell_line;

    fn words(line: &str) -> SplitArguments {
        let arguments: Vec<_> = line.split(' ').map(OsString::from).collect();
        split(&arguments, &Options::specs())
    }

    #[test]
    fn options_are_normalised_and_the_target_is_unchanged() {
        let table = [
            ("--nproc_per-node 2 a.py --tee 3", "--nproc-per-node=2", "a.py --tee 3"),
            ("--nnode=1 --nproc=8 -- python --x", "--nnodes=1 --nproc-per-node=8", "python --x"),
            ("-m --role r pkg -- --run=x", "--module --role=r", "pkg -- --run=x"),
            ("-qt3 -r=0:1 -t 2 a.py", "--quiet --tee=3 --redirects=0:1 --tee=2", "a.py"),
            ("--role --tee 3 a.py", "--role --tee=3", "a.py"),
            ("--node-rank -1 --rdzv_conf=a=b -", "--node-rank=-1 --rdzv-conf=a=b", "-"),
            // An ambiguous abbreviation, an abbreviation of a non-torchrun flag, and an unknown flag: clap
            // rejects all three.
            ("--rdzv --dry -x a.py", "--rdzv --dry -x", "a.py"),
        ];
        for (line, options, target) in table {
            let words = words(line);
            assert_eq!(
                (shell_line(words.options), shell_line(words.target)),
                (options.into(), target.into())
            );
        }
    }

    #[test]
    fn the_last_spelling_is_remembered() {
        assert_eq!(words("--master-port 1 --master_p=2").spellings["master-port"], "--master_p");
    }
}
