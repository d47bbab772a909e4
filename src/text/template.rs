//! Python's `Template.safe_substitute`, which torchrun uses for arguments and log prefixes.

/// Replaces `$name`, `${name}` and `$$`. All other text is unchanged.
pub fn fill(template: &[u8], values: &[(&str, &str)]) -> Vec<u8> {
    let (mut filled, mut rest) = (Vec::new(), template);
    while let [first, after @ ..] = rest {
        match values.iter().find_map(|(name, value)| Some((value, after_placeholder(rest, name)?))) {
            Some((value, following)) => {
                filled.extend_from_slice(value.as_bytes());
                rest = following;
            }
            None => {
                filled.push(*first);
                rest = rest.strip_prefix(b"$$").unwrap_or(after);
            }
        }
    }
    filled
}

/// If `text` starts with `$name` or `${name}`, returns the text after it.
fn after_placeholder<'a>(text: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let continues_name = |rest: &[u8]| rest.first().is_some_and(|c| c.is_ascii_alphanumeric() || *c == b'_');
    match text.strip_prefix(b"$")? {
        [b'{', braced @ ..] => braced.strip_prefix(name.as_bytes())?.strip_prefix(b"}"),
        bare => bare.strip_prefix(name.as_bytes()).filter(|rest| !continues_name(rest)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_names_and_a_doubled_dollar_change() {
        let table = [
            ("--rank=${local_rank}x", "--rank=3x"),
            ("$local_rank/$local_rank", "3/3"),
            ("$local_ranks ${rank} $HOME $", "$local_ranks ${rank} $HOME $"),
            ("$$local_rank $$$local_rank", "$local_rank $3"),
        ];
        for (argument, filled) in table {
            assert_eq!(fill(argument.as_bytes(), &[("local_rank", "3")]), filled.as_bytes());
        }
    }
}
