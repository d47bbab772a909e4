//! SLURM's compressed lists, read without `scontrol`, which containers lack.

use std::iter;

/// No list is expanded beyond this many entries. The largest machines have a tenth as many nodes.
pub const LIMIT: usize = 1 << 17;
/// The longest name that DNS allows.
const NAME_LIMIT: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ListError {
    #[error("is not in SLURM's syntax")]
    Malformed,
    #[error("has more than {LIMIT} entries")]
    TooLong,
}

/// Expands `n[01-02,10],m7`, in the order of `scontrol show hostnames`.
pub fn hosts(list: &str) -> Result<Vec<String>, ListError> {
    let mut in_brackets = false;
    let patterns = list.split(|c: char| {
        in_brackets = (in_brackets || c == '[') && c != ']';
        !in_brackets && (c == ',' || c.is_ascii_whitespace())
    });
    let mut names = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        names.extend(expand(pattern, LIMIT - names.len())?);
    }
    if names.is_empty() { Err(ListError::Malformed) } else { Ok(names) }
}

/// Expands `2(x3),1` to 2, 2, 2 and 1.
pub fn counts(list: &str) -> Result<Vec<u32>, ListError> {
    let mut counts = Vec::new();
    for run in list.split(',') {
        let repeated = run.strip_suffix(')').and_then(|run| run.split_once("(x"));
        let (count, times) = repeated.unwrap_or((run, "1"));
        let times: usize = number(times)?;
        if times > LIMIT - counts.len() {
            return Err(ListError::TooLong);
        }
        counts.extend(iter::repeat_n(number::<u32>(count)?, times));
    }
    Ok(counts)
}

/// Expands one name with any number of brackets to at most `max_names` names.
fn expand(pattern: &str, max_names: usize) -> Result<Vec<String>, ListError> {
    let mut pieces = pattern.split('[');
    let mut names = vec![literal(pieces.next().unwrap_or_default())?.to_owned()];
    let mut pieces = pieces.peekable();
    while let Some(piece) = pieces.next() {
        let (ranges, after) = piece.split_once(']').ok_or(ListError::Malformed)?;
        let after = literal(after)?;
        let numbers = numbers(ranges, max_names / names.len())?;
        let joined =
            |name: &String, number: &String| literal(&format!("{name}{number}{after}")).map(String::from);
        // SLURM varies the last bracket fastest, and the others from the first to the last.
        names = if pieces.peek().is_none() {
            names.iter().flat_map(|name| numbers.iter().map(|n| joined(name, n))).collect::<Result<_, _>>()?
        } else {
            numbers.iter().flat_map(|n| names.iter().map(|name| joined(name, n))).collect::<Result<_, _>>()?
        };
    }
    if names.len() > max_names { Err(ListError::TooLong) } else { Ok(names) }
}

/// Expands `01-03,7`. The low end of a range sets the width.
fn numbers(ranges: &str, max_names: usize) -> Result<Vec<String>, ListError> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        let width = low.len();
        let (low, high): (u64, u64) = (number(low)?, number(high)?);
        if high.checked_sub(low).ok_or(ListError::Malformed)? >= (max_names - numbers.len()) as u64 {
            return Err(ListError::TooLong);
        }
        numbers.extend((low..=high).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

fn literal(text: &str) -> Result<&str, ListError> {
    let is_name_character = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if text.len() <= NAME_LIMIT && text.bytes().all(is_name_character) {
        Ok(text)
    } else {
        Err(ListError::Malformed)
    }
}

fn number<N: std::str::FromStr>(text: &str) -> Result<N, ListError> {
    let is_plain = text.len() <= NAME_LIMIT && text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| is_plain).ok_or(ListError::Malformed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::text::join;

    #[test]
    fn host_lists_expand_as_scontrol_expands_them() {
        for (list, expected) in [
            ("n[8-11]", "n8 n9 n10 n11"),
            ("n[098-101]", "n098 n099 n100 n101"),
            ("n[001-002,010],m7", "n001 n002 n010 m7"),
            ("n[01-3],n[9-010]", "n01 n02 n03 n9 n10"),
            ("n[3,1-2],b2,a1,b2", "n3 n1 n2 b2 a1 b2"),
            ("a b,,[1-2]", "a b 1 2"),
            ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
            ("n[1-2][3-4]", "n13 n14 n23 n24"),
            ("ip-10-0-1-[9-10]", "ip-10-0-1-9 ip-10-0-1-10"),
            ("a[1-2]b[3-4]c[5-6]", "a1b3c5 a1b3c6 a2b3c5 a2b3c6 a1b4c5 a1b4c6 a2b4c5 a2b4c6"),
            ("n[1-2]-ib", "n1-ib n2-ib"),
        ] {
            assert_eq!(hosts(list).unwrap().join(" "), expected);
        }
    }

    #[test]
    fn invalid_lists_are_malformed() {
        for list in ["", ",", "n[3-1]", "n[]", "n[a-c]", "n[1-5:2]", "n[1-2", "n1]", "n[[1]]", "n[+1]", "a;b"]
        {
            assert_eq!(hosts(list), Err(ListError::Malformed), "{list}");
        }
        for list in ["", "2,", "2(x)", "2(3)", "(x2)", "-1", "2(x3"] {
            assert_eq!(counts(list), Err(ListError::Malformed), "{list}");
        }
    }

    #[test]
    fn expansion_stops_at_the_limit() {
        for list in ["n[0-18446744073709551615]", "a[1-999]b[1-999]c[1-999]", "n[1-131072],one-more"] {
            assert_eq!(hosts(list), Err(ListError::TooLong), "{list}");
        }
        assert_eq!(counts("8(x131072)").unwrap().len(), LIMIT);
        assert_eq!(counts("8(x131072),1"), Err(ListError::TooLong));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn compressed_hosts_expand_to_the_original_names(
            groups in prop::collection::vec(("[a-z][a-z0-9-]{0,5}", 0..2000_u32, 0..20_u32, 1..6_usize), 1..5),
        ) {
            let list = groups.iter().map(|(name, low, more, width)| format!("{name}[{low:0width$}-{}]", low + more));
            let names = groups.iter().flat_map(|(name, low, more, width)| {
                (*low..=low + more).map(move |number| format!("{name}{number:0width$}"))
            });
            prop_assert_eq!(hosts(&join(list, ",")), Ok(names.collect()));
        }

        #[test]
        fn compressed_counts_expand_to_the_original_counts(expected in prop::collection::vec(1..4_u32, 1..30)) {
            let runs = expected.chunk_by(PartialEq::eq).map(|run| match run {
                [only] => only.to_string(),
                _ => format!("{}(x{})", run[0], run.len()),
            });
            prop_assert_eq!(counts(&join(runs, ",")), Ok(expected));
        }

        #[test]
        fn whatever_is_accepted_is_a_list_of_names(list in r"[n0-9,\[\]()x é-]{0,14}") {
            let names = hosts(&list).unwrap_or_default();
            prop_assert!(names.len() <= LIMIT && counts(&list).unwrap_or_default().len() <= LIMIT);
            prop_assert!(names.iter().all(|name| !name.is_empty() && literal(name).is_ok()));
        }
    }
}
