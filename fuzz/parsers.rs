//! Fuzzes the parser that `FUZZ_PARSER` names. All share one binary, because each build takes minutes.
#![no_main]

use std::sync::LazyLock;

use gpulaunch::fuzzing::PARSERS;

static PARSER: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_PARSER").unwrap_or_default();
    PARSERS.iter().find(|(name, _)| *name == wanted).expect("FUZZ_PARSER names a parser").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| PARSER(bytes));
