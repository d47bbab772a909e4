//! JUnit XML, with one test case per topic.

use super::findings::without_colour;
use super::overview::{self, TopicResult, TopicStatus};
use super::record::Record;
use super::{findings, nodes};
use crate::model::finding::{Finding, Severity};
use crate::text::{join, printable};

pub fn document(record: Record<'_>) -> String {
    let results = overview::topic_results(record);
    let with =
        |wanted: &[TopicStatus]| results.iter().filter(|result| wanted.contains(&result.status)).count();
    let counts = format!(
        r#"tests="{}" failures="{}" errors="0" skipped="{}""#,
        results.len(),
        with(&[TopicStatus::Error]),
        with(&[TopicStatus::Skipped, TopicStatus::Unknown]),
    );
    let findings = nodes::merged(record.findings);
    let cases: String = results.iter().map(|result| case(result, &findings)).collect();
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
         <testsuites>\n  <testsuite name=\"gpulaunch\" {counts}>\n{cases}  </testsuite>\n</testsuites>\n"
    )
}

fn case(TopicResult { topic, status, summary }: &TopicResult, all: &[Finding]) -> String {
    let about = || all.iter().filter(|finding| finding.topic == *topic);
    let details = escaped(&without_colour(&findings::text(about(), "")));
    let summary = escaped(&printable(summary));
    let body = match (about().find(|finding| finding.severity == Severity::Error), status) {
        (Some(first), _) => {
            let (code, message) = (escaped(&printable(&first.code)), escaped(&findings::message(first)));
            format!(r#"<failure type="{code}" message="{message}">{details}</failure>"#)
        }
        (None, TopicStatus::Skipped | TopicStatus::Unknown) => format!(r#"<skipped message="{summary}"/>"#),
        (None, _) => format!("<system-out>{summary}\n{details}</system-out>"),
    };
    format!("    <testcase classname=\"gpulaunch\" name=\"{}\">{body}</testcase>\n", topic.name())
}

/// Escapes text for XML. The text must already be printable.
fn escaped(text: &str) -> String {
    let escape = |c| match c {
        '&' | '<' | '>' | '"' => format!("&#{};", u32::from(c)),
        // XML cannot represent these two characters.
        '\u{fffe}' | '\u{ffff}' => c.escape_default().to_string(),
        _ => c.to_string(),
    };
    join(text.chars().map(escape), "")
}
