//! Reading configs in the formats that editors produce, and reading arbitrary bytes.

use std::fs;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::sys::stat::Mode;
use proptest::prelude::*;
use proptest::sample::select;

use super::{ResolvedJob, parse};
use crate::accelerate::{default_config, read, table};
use crate::model::environment::Environment;

const CLEAN: &str = "\
distributed_type: FSDP
mixed_precision: 'no'
num_processes: 4
fsdp_config:
  fsdp_version: 2
  fsdp_offload_params: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
";

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn all_encodings_and_spellings_of_a_config_are_equivalent() {
    let windows = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
    let json = r#"{"distributed_type":"FSDP","mixed_precision":"no","num_processes":4,"gpu_ids":null,
        "fsdp_config":{"fsdp_version":2,"fsdp_offload_params":true,"fsdp_state_dict_type":"SHARDED_STATE_DICT"}}"#;
    let texts = [
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(' ', "\u{a0}"),
        CLEAN.to_lowercase(),
        CLEAN.replace("'no'", "NO").replace("true", "yes"),
        CLEAN.replace('4', "\"4\"").replace('2', "'2'"),
        CLEAN.replace("  fsdp_version: 2", "  <<: [&two {fsdp_version: 2}, *two, {fsdp_version: 1}]"),
        CLEAN.replace("  fsdp_", "  "),
        format!("num_processes: 8\n{CLEAN}  fsdp_use_orig_params:\n"),
        format!("%YAML 1.1\n---\n{CLEAN}...\n"),
        json.to_owned(),
        windows.clone(),
    ];
    let encoded = [
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        utf16(CLEAN, u16::to_le_bytes),
        [b"# caf\xe9\n", CLEAN.as_bytes()].concat(),
    ];
    let meaning = |bytes: &[u8]| {
        let job = ResolvedJob::new(Some(&parse(bytes).unwrap()), "");
        (job.variables(), job.settings.num_processes.map(|total| total.value), job.findings)
    };
    for bytes in texts.map(String::into_bytes).into_iter().chain(encoded) {
        assert_eq!(meaning(&bytes), meaning(CLEAN.as_bytes()), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn a_syntax_error_gives_the_file_the_line_and_the_cause() {
    let cases: [(&[u8], &str); 9] = [
        (b"```yaml\na: 1\n```\n", "from Markdown"),
        (b"{\n\t// why\n\t\"a\": 1, \"b\" 2 }", "`//` comments"),
        (b"a: 1\nb:2\nc: 3\n", "put a space"),
        (b"# nothing\n", "c.yaml: it is empty"),
        (b"- a\n", "c.yaml:1: it has no keys"),
        (b"a: 1\nb: [1\nc: 2\n", "c.yaml:3: did not find expected ',' or ']'"),
        (b"a:\n\tb: 1\n", "indent with spaces"),
        (b"a: 1\nb: caf\xe9\n", "c.yaml:2: this value contains"),
        (b"a: 1\n---\nb: 2\n", "more than one document"),
    ];
    for (bytes, words) in cases {
        let finding = parse(bytes).unwrap_err();
        assert!(format!("{} {}", finding.message, finding.hint).contains(words), "{finding:#?}");
    }
}

#[test]
fn missing_large_and_endless_files_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    nix::unistd::mkfifo(&path("fifo"), Mode::S_IRWXU).unwrap();
    let padded = |size: usize| format!("{CLEAN}{}", "#".repeat(size - CLEAN.len()));
    fs::write(path("largest"), padded(1 << 20)).unwrap();
    fs::write(path("larger"), padded((1 << 20) + 1)).unwrap();
    assert!(read(&path("largest")).is_ok());
    let cases = [
        (path("missing"), "no such file"),
        (path(""), "a directory"),
        (path("larger"), "larger than 1 MiB"),
        (path("fifo"), "does not end"),
        ("/dev/zero".into(), "larger than 1 MiB"),
    ];
    for (path, cause) in cases {
        let finding = read(&path).unwrap_err();
        assert_eq!(finding.code, "config-unreadable");
        assert!(finding.message.contains(cause), "{finding:#?}");
    }
}

#[test]
fn a_pipe_is_read_to_its_end() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let writing = std::thread::spawn(move || CLEAN.bytes().try_for_each(|byte| writer.write_all(&[byte])));
    let config = read(Path::new(&format!("/dev/fd/{}", reader.as_raw_fd()))).unwrap();
    writing.join().unwrap().unwrap();
    assert_eq!(config.entries, parse(CLEAN.as_bytes()).unwrap().entries);
}

#[test]
fn the_default_config_is_under_the_first_root_that_is_set() {
    let folder = tempfile::tempdir().unwrap();
    let home = folder.path().to_str().unwrap();
    let file = |root: &str| folder.path().join(root).join("accelerate/default_config.yaml");
    for root in ["hf", "xdg/huggingface", ".cache/huggingface"] {
        fs::create_dir_all(file(root).parent().unwrap()).unwrap();
        fs::write(file(root), CLEAN).unwrap();
    }
    let xdg = ("XDG_CACHE_HOME", &*format!("{home}/xdg"));
    let cases = [
        (vec![], Some(".cache/huggingface")),
        (vec![xdg], Some("xdg/huggingface")),
        (vec![xdg, ("HF_HOME", "~/hf")], Some("hf")),
        (vec![xdg, ("HF_HOME", "~/empty")], None),
    ];
    for (variables, root) in cases {
        let environment: Environment = variables.into_iter().chain([("HOME", home)]).collect();
        assert_eq!(default_config(&environment), root.map(file));
    }
}

/// No input may cause a panic, or produce text that is unsafe for a terminal or for `exec`.
fn assert_handled_safely(bytes: &[u8], words: &str) {
    let findings = match parse(bytes) {
        Err(finding) => vec![finding],
        Ok(config) => {
            let job = ResolvedJob::new(Some(&config), words);
            for (name, value) in job.variables() {
                assert!(name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'), "{name:?}");
                assert!(!value.contains('\0'), "{value:?}");
            }
            [job.settings.check_version(Some("1.0")), job.findings].concat()
        }
    };
    for finding in findings {
        assert!(!(finding.message.clone() + &finding.hint).contains(char::is_control), "{finding:?}");
    }
}

#[rustfmt::skip]
const VALUES: &[&str] = &[
    "0", "1", "2", "-1", "4294967295", "99999999999999999999999999999999999999999", "1e400", ".nan", "''", "~", "no",
    "true", "FSDP", "DEEPSPEED", "MULTI_CPU", "fp8", "auto", "[]", "[[1],{a: b}]", "\"\\e\\n\"", "é", "a=b",
];

fn names() -> impl Strategy<Value = &'static str> {
    let rows = table::keys().map(|(_, key)| key.name);
    select(rows.chain(table::OTHER_TOP_LEVEL_KEYS.iter().chain(VALUES).copied()).collect::<Vec<_>>())
}

/// Real keys in any place with any value, and real flags with any value.
fn jobs() -> impl Strategy<Value = (String, String)> {
    let pairs = |max| prop::collection::vec((names(), select(VALUES)), 0..max);
    let section = select(table::sections().map(|(name, _)| name).collect::<Vec<_>>());
    let head = (select(&["FSDP", "DEEPSPEED", "NO", "MEGATRON_LM"][..]), select(VALUES), select(VALUES));
    (head, pairs(4), section, pairs(12), pairs(3)).prop_map(
        |((kind, total, machines), top, section, inner, flags)| {
            let lines = |pairs: Vec<(&str, &str)>, indent: &str| -> String {
                pairs.iter().map(|(key, value)| format!("{indent}{key}: {value}\n")).collect()
            };
            let head = lines(
                vec![("distributed_type", kind), ("num_processes", total), ("num_machines", machines)],
                "",
            );
            let yaml = format!("{head}{}{section}:\n{}", lines(top, ""), lines(inner, "  "));
            (yaml, flags.iter().map(|(name, value)| format!("{name}={value} ")).collect())
        },
    )
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn arbitrary_bytes_are_handled_safely(bytes in prop::collection::vec(any::<u8>(), 0..200)) {
        assert_handled_safely(&bytes, "");
    }

    #[test]
    fn arbitrary_punctuation_is_handled_safely(text in r#"([-?:,\[\]{}#!|>'"%\\ \t\n]|: |- |&a |\*a|<<: |---|a|0){0,60}"#) {
        assert_handled_safely(text.as_bytes(), "");
    }

    #[test]
    fn a_damaged_config_is_handled_safely(at in 0..CLEAN.len(), cut in 0..20usize, patch in prop::collection::vec(any::<u8>(), 0..4)) {
        let mut bytes = CLEAN.as_bytes().to_vec();
        bytes.splice(at..(at + cut).min(CLEAN.len()), patch);
        assert_handled_safely(&bytes, "");
    }

    #[test]
    fn any_value_of_any_key_is_handled_safely((yaml, words) in jobs()) {
        assert_handled_safely(yaml.as_bytes(), &words);
    }

    #[test]
    fn the_encoding_changes_neither_values_nor_lines((yaml, _) in jobs()) {
        let windows = utf16(&format!("\u{feff}{}", yaml.replace('\n', "\r\n")), u16::to_le_bytes);
        prop_assert_eq!(format!("{:?}", parse(&windows)), format!("{:?}", parse(yaml.as_bytes())));
    }
}
