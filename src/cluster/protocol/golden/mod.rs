//! Pins the wire format, which includes the types from `model` that the messages contain.
//!
//! `version-N.txt` has one frame on each line, after a word that names its type. `fuzz/run` makes its
//! seeds from the same file.

use std::collections::BTreeSet;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::message::{ToClient, ToCoordinator};
use super::token::{Challenge, ProofSide, Token};
use super::wire::{self, ClientHello, CoordinatorGreeting, HandshakeReply, VERSION, WireFrame};

const FIX: &str = "The protocol has changed, so launchers of different releases would misread each other. \
                   Raise VERSION in src/cluster/protocol/wire.rs, then rename the file in \
                   src/cluster/protocol/golden/ to match it and update its examples.";

/// Each frame's type and JSON.
fn examples() -> Vec<(String, String)> {
    let file = format!("src/cluster/protocol/golden/version-{VERSION}.txt");
    let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(&file))
        .unwrap_or_else(|error| panic!("{file}: {error}. {FIX}"));
    let lines = text.lines().map(|line| line.split_once(' ').unwrap());
    lines.map(|(kind, json)| (kind.to_owned(), json.to_owned())).collect()
}

/// Parses `json` as a frame of this type, and encodes the result.
fn reencode(kind: &str, json: &str) -> serde_json::Result<Vec<u8>> {
    fn through<T: Serialize + DeserializeOwned>(json: &str) -> serde_json::Result<Vec<u8>> {
        serde_json::from_str::<T>(json).map(|frame| wire::encode(&frame))
    }
    match kind {
        "greeting" => through::<CoordinatorGreeting>(json),
        "hello" => through::<ClientHello>(json),
        "reply" => through::<HandshakeReply>(json),
        "to-coordinator" => through::<WireFrame<ToCoordinator>>(json),
        "to-client" => through::<WireFrame<ToClient>>(json),
        _ => panic!("`{kind}` is not a frame type"),
    }
}

#[test]
fn every_example_is_read_and_written_unchanged() {
    for (kind, json) in examples() {
        let bytes = reencode(&kind, &json).unwrap_or_else(|error| panic!("{json}\n{error}. {FIX}"));
        let (header, body) = bytes.split_at(4);
        assert_eq!(String::from_utf8_lossy(body), json, "{FIX}");
        assert_eq!(header, u32::try_from(json.len()).unwrap().to_be_bytes(), "{FIX}");
    }
}

/// Replaces each name in the examples with an unknown name. If it was an enum variant, serde's error
/// lists all variants of that enum. So this test needs no list of types, and finds new enums too.
#[test]
fn every_variant_of_every_enum_has_an_example() {
    let (mut declared, mut present) = (BTreeSet::new(), BTreeSet::new());
    for (kind, json) in examples() {
        let pieces: Vec<_> = json.split('"').collect();
        for index in (1..pieces.len()).step_by(2) {
            let mut changed = pieces.clone();
            let name = std::mem::replace(&mut changed[index], "?");
            let Err(error) = reencode(&kind, &changed.join("\"")) else { continue };
            if let Some(list) = error.to_string().strip_prefix("unknown variant `?`") {
                let variants: Vec<_> = list.split('`').skip(1).step_by(2).collect();
                let label = |variant: &str| format!("{variant} (of {})", variants.join(", "));
                declared.extend(variants.iter().copied().map(label));
                present.insert(label(name));
            }
        }
    }
    assert!(!declared.is_empty(), "serde's error for an unknown variant has a new wording");
    let missing: Vec<_> = declared.difference(&present).collect();
    assert!(missing.is_empty(), "These variants have no example: {missing:?}. {FIX}");
}

/// A field that is always null or empty would hide its type from the other tests.
#[test]
fn every_field_has_a_value_in_some_example() {
    let (mut declared, mut present) = (BTreeSet::new(), BTreeSet::new());
    let mut values: Vec<Value> = examples().iter().map(|(_, json)| json.parse().unwrap()).collect();
    while let Some(value) = values.pop() {
        match value {
            Value::Array(items) => values.extend(items),
            Value::Object(fields) => {
                let names = fields.keys().cloned().collect::<Vec<_>>().join(", ");
                for (name, value) in fields {
                    let label = format!("{name} (of {names})");
                    if !value.is_null() && !value.as_array().is_some_and(Vec::is_empty) {
                        present.insert(label.clone());
                    }
                    declared.insert(label);
                    values.push(value);
                }
            }
            _ => {}
        }
    }
    let missing: Vec<_> = declared.difference(&present).collect();
    assert!(missing.is_empty(), "These fields have no value in any example: {missing:?}. {FIX}");
}

#[test]
fn the_example_handshake_has_this_version_and_valid_proofs() {
    fn first<T: DeserializeOwned>(wanted: &str) -> T {
        let (_, json) = examples().into_iter().find(|(kind, _)| kind == wanted).unwrap();
        serde_json::from_str(&json).expect(FIX)
    }
    let (greeting, hello): (CoordinatorGreeting, ClientHello) = (first("greeting"), first("hello"));
    assert_eq!(greeting.version, VERSION, "{FIX}");
    let challenge = Challenge { coordinator: &greeting.nonce, client: &hello.nonce, job_key: &hello.job_key };
    let proof = |side| Token::default().prove(side, &challenge);
    assert_eq!(hello.proof, proof(ProofSide::Client), "{FIX}");
    let accepted = HandshakeReply::Accepted { proof: proof(ProofSide::Coordinator) };
    assert_eq!(first::<HandshakeReply>("reply"), accepted, "{FIX}");
}
