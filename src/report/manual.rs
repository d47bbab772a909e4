//! The findings' manual entries, for `gpulaunch explain` and for `docs/findings.md`.

use anstyle::Style;

use crate::diagnose::Signature;
use crate::model::finding::{self, Code};
use crate::text::join;

const HEADING: Style = Style::new().bold();

fn body(code: &Code) -> String {
    join(code.manual.iter().map(|line| line.strip_prefix(' ').unwrap_or(line)), "\n")
}

/// The same name can be a pre-flight finding and the cause of a failure.
pub fn entry(typed: &str) -> Result<String, String> {
    let names = Code::all().into_iter().map(|code| code.name).chain(Signature::all().map(|cause| cause.code));
    let name = finding::find_code(typed, &Vec::from_iter(names))?;
    let entries = [Code::named(name).map(of_finding), Signature::named(name).map(of_cause)];
    Ok(join(entries.into_iter().flatten(), "\n"))
}

fn of_cause(Signature { code, heading, cause, hint, .. }: &Signature) -> String {
    format!(
        "{HEADING}{code}{HEADING:#} (the cause of a failure)\n\nSeen as: {heading}\nCause: {cause}.\nTry: {hint}.\n"
    )
}

fn of_finding(code: &Code) -> String {
    let (name, exit_code) = (code.name, code.fault.exit_code());
    format!(
        "{HEADING}{name}{HEADING:#} ({}; exit code {exit_code} if it refuses the job)\n\n{}\n",
        code.topic.name(),
        body(code)
    )
}

pub fn index() -> String {
    let codes = Code::all();
    let topics = codes.chunk_by(|one, other| one.topic == other.topic).map(|codes| {
        let names = join(codes.iter().map(|code| code.name), "\n  ");
        format!("{HEADING}{}{HEADING:#}\n  {names}\n", codes[0].topic.name())
    });
    let causes = join(Signature::all().map(|cause| cause.code), "\n  ");
    join(topics.chain([format!("{HEADING}causes of failures{HEADING:#}\n  {causes}\n")]), "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/findings.md");
    const MARK: &str = "<!-- The rest is made from the source: UPDATE_DOCS=1 cargo test -->\n";

    #[test]
    fn every_code_has_a_unique_name_and_an_entry() {
        let codes = Code::all();
        for code in &codes {
            let is_kebab = |word: &str| {
                !word.is_empty() && word.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit())
            };
            assert!(code.name.split('-').all(is_kebab), "{}", code.name);
            assert_eq!(codes.iter().filter(|other| other.name == code.name).count(), 1, "{}", code.name);
            assert!(body(code).len() > 60 && body(code).ends_with('.'), "{} needs an entry", code.name);
        }
    }

    #[test]
    fn the_page_of_findings_is_current() {
        let page = std::fs::read_to_string(PAGE).unwrap();
        let mut current = format!("{}{MARK}", page.split_once(MARK).unwrap().0);
        for codes in Code::all().chunk_by(|one, other| one.topic == other.topic) {
            current += &format!("\n## Topic: {}\n", codes[0].topic.name());
            for code in codes {
                current += &format!("\n### `{}` ({})\n\n{}\n", code.name, code.fault.exit_code(), body(code));
            }
        }
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(PAGE, &current).unwrap();
        } else {
            assert!(page == current, "run `UPDATE_DOCS=1 cargo test`");
        }
    }
}
