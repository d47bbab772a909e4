//! Decides which names and values are secrets.
//!
//! In training scripts most tokens and keys are no secrets: `--pad_token`, `--max_tokens`, `--text_key`. So
//! such a value counts only if the name has a known qualifier, or if the value looks random.

const PASSWORDS: [&str; 7] =
    ["password", "passwd", "passphrase", "secret", "apikey", "apitoken", "authtoken"];
const AMBIGUOUS: [&str; 8] =
    ["token", "key", "pass", "auth", "credential", "credentials", "signature", "sig"];
/// Directly before an ambiguous word, these show that it means a credential.
const QUALIFIERS: &str = "access account anthropic api auth azure bearer bot client comet databricks db \
    encryption gh git github gitlab hf hub huggingface license mlflow modelscope neptune ngc oauth openai \
    private redis refresh sas secret security session slack smtp swanlab tracking vault wandb";
/// An option that starts with one of these usually takes no value, as in `--use_auth_token`.
const SWITCHES: [&str; 6] = ["use", "no", "ask", "prompt", "with", "without"];

/// The prefix of each well-known kind of token, and how many letters and digits it has in a row at least.
const TOKEN_SHAPES: [(&str, usize); 20] = [
    ("hf_", 30),
    ("api_org_", 30),
    ("wandb_v1_", 16),
    ("sk-", 20),
    ("nvapi-", 16),
    ("ghp_", 30),
    ("gho_", 30),
    ("ghs_", 30),
    ("ghu_", 30),
    ("github_pat_", 20),
    ("glpat-", 10),
    ("xoxb-", 16),
    ("xoxp-", 16),
    ("pypi-", 30),
    ("dapi", 32),
    ("AKIA", 16),
    ("ASIA", 16),
    ("AIza", 12),
    ("ya29.", 16),
    ("eyJ", 16),
];

/// Whether `value` is a secret if it is given to the option, variable or key `name`.
pub fn is_secret(name: &str, value: &str) -> bool {
    let parts = parts_of(name);
    let Some((last, before)) = parts.split_last().filter(|_| !is_placeholder(value)) else { return false };
    let is_password = PASSWORDS.iter().any(|word| last.ends_with(word));
    if !is_password && !AMBIGUOUS.contains(&last.as_str()) {
        return false;
    }
    let is_file = value.starts_with(['/', '.', '~']) && value.contains('/') && value.contains('.');
    match before {
        [first, ..] if SWITCHES.contains(&first.as_str()) => looks_random(value),
        _ if is_password => true,
        _ if is_file => false,
        [.., qualifier] if QUALIFIERS.split(' ').any(|known| known == qualifier) => true,
        // The example scripts of Hugging Face use `--token` for the credential.
        [] if last == "token" => !value.starts_with(['<', '[']) && value.parse::<i32>().is_err(),
        _ => looks_random(value),
    }
}

/// Whether `word` has the shape of a well-known kind of token.
pub fn is_known_token(word: &str) -> bool {
    TOKEN_SHAPES.iter().any(|(prefix, length)| {
        word.strip_prefix(prefix).is_some_and(|rest| runs(rest).any(|run| run.len() >= *length))
    })
}

pub fn looks_random(value: &str) -> bool {
    let is_mixed = |run: &str| run.contains(char::is_numeric) && run.contains(char::is_alphabetic);
    runs(value).any(|run| run.len() >= 16 && is_mixed(run)) || uuid::Uuid::try_parse(value).is_ok()
}

/// A value that only turns something on or off, or that names where the secret is: `$HF_TOKEN`.
pub fn is_placeholder(value: &str) -> bool {
    let is_variable =
        |name: &str| name.starts_with(['{', '(']) || name.chars().all(|c| c.is_ascii_uppercase() || c == '_');
    ["", "true", "false", "yes", "no", "none", "null"].contains(&value.to_lowercase().as_str())
        || value.strip_prefix('$').is_some_and(is_variable)
}

fn runs(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|run| !run.is_empty())
}

/// "wandb", "api" and "key" for `--wandb-api-key`, `WANDB_API_KEY` and `wandb.apiKey`.
fn parts_of(name: &str) -> Vec<String> {
    let is_same_part = |left: &u8, right: &u8| !(left.is_ascii_lowercase() && right.is_ascii_uppercase());
    let parts = runs(name).flat_map(|run| run.as_bytes().chunk_by(is_same_part));
    parts.map(|part| String::from_utf8_lossy(part).to_lowercase()).collect()
}
