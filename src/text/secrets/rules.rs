//! Decides which names and values are secrets.
//!
//! In training scripts most tokens and keys are no secrets: `--pad_token`, `--max_tokens`, `--text_key`. So
//! such a value counts only if the name has a known qualifier, or if the value looks random.

const PASSWORDS: &str = "password passwd pwd passphrase secret apikey apitoken authtoken";
const AMBIGUOUS: &str = "token key pass pw auth credential credentials signature sig";
/// Directly before an ambiguous word, these show that it means a credential.
const QUALIFIERS: &str = "access account anthropic api auth azure bearer bot client comet databricks db \
    encryption gh git github gitlab hf hub huggingface license mlflow modelscope neptune ngc oauth openai \
    private redis refresh sas secret security session slack smtp swanlab tracking vault wandb";
/// An option that starts with one of these usually takes no value, as in `--use_auth_token`.
const SWITCHES: &str = "use no ask prompt with without";
/// At the end of a name, these only select one of several credentials, as in `--hf_token_write`.
const VARIANTS: &str = "admin dev new old prod read ro rw staging test value write";
/// Directly before "key", these show that it identifies data, even if the value looks random.
const DATA_KEYS: &str = "cache checkpoint ckpt column label metric partition sort state text";
/// Directly before "key", these can mean a credential or a field of a data set.
const FIELD_KEYS: &str = "account client session tracking";
const SPECIAL_TOKENS: &str = "bos cls eos first last mask mean pad sep unk";
const FILE_EXTENSIONS: &str = "cer crt der env json key p12 pem pfx pub txt yaml yml";
/// The options of curl and similar programs that take `user:password`.
const LOGIN_OPTIONS: &str = "-u --user --proxy-user --auth";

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
    let qualifier = before.last().map_or("", String::as_str);
    match last.as_str() {
        _ if before.first().is_some_and(|first| is_in(SWITCHES, first)) => {
            parts.iter().any(|part| is_credential_word(part)) && looks_random(value)
        }
        // The working directory.
        "pwd" if ["", "old"].contains(&qualifier) && value.starts_with('/') => false,
        _ if is_in(PASSWORDS, last) => true,
        _ if is_file(value) => false,
        "dir" | "file" | "path" => false,
        _ if !is_in(AMBIGUOUS, last) => {
            before.iter().any(|part| is_credential_word(part)) && looks_random(value)
        }
        "key" if is_in(DATA_KEYS, qualifier) => false,
        _ if looks_random(value) => true,
        "key" if is_in(FIELD_KEYS, qualifier) && is_field_name(value) => false,
        "token" if value.starts_with(['<', '[']) && value.ends_with(['>', ']']) => false,
        // The example scripts of Hugging Face use `--token` for the credential.
        "token" if before.is_empty() => {
            !is_in(SPECIAL_TOKENS, &value.to_lowercase()) && value.parse::<i32>().is_err()
        }
        "pass" | "pw" if before.is_empty() => value.parse::<f64>().is_err(),
        _ => is_in(QUALIFIERS, qualifier),
    }
}

/// Whether `option user:password` is a login. `docker -u 1000:1000` and `-u me:me` name a group.
pub fn is_login(option: &str, user: &str, password: &str) -> bool {
    is_in(LOGIN_OPTIONS, option)
        && user.parse::<u32>().is_err()
        && user != password
        && !password.starts_with("//")
        && !is_placeholder(password)
}

/// Whether `word` is more likely the next option than a value such as `-hunter22`.
pub fn is_option(word: &str) -> bool {
    let is_option_like = word.starts_with("--") || (word.starts_with('-') && word.len() <= 2);
    is_option_like && (word.contains('=') || !looks_random(word))
}

/// Whether `word` has the shape of a well-known kind of token.
pub fn is_known_token(word: &[u8]) -> bool {
    TOKEN_SHAPES.iter().any(|(prefix, length)| {
        let is_long =
            |rest: &[u8]| rest.split(|c| !c.is_ascii_alphanumeric()).any(|run| run.len() >= *length);
        word.strip_prefix(prefix.as_bytes()).is_some_and(is_long)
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

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word)
}

fn is_credential_word(word: &str) -> bool {
    is_in(PASSWORDS, word) || is_in(AMBIGUOUS, word)
}

fn is_file(value: &str) -> bool {
    (value.starts_with(['/', '.', '~']) && value.contains('/') && value.contains('.'))
        || value.rsplit_once('.').is_some_and(|(_, extension)| is_in(FILE_EXTENSIONS, extension))
}

fn is_field_name(value: &str) -> bool {
    (value == "id" || value.contains('_')) && value.chars().all(|c| c.is_ascii_lowercase() || c == '_')
}

/// "wandb" and "key" for `--wandb-key`, `WANDB_KEY_2`, `wandb.key`, `wandbKey` and `--wandbkey_prod`.
fn parts_of(name: &str) -> Vec<String> {
    let is_same_part = |left: &u8, right: &u8| !(left.is_ascii_lowercase() && right.is_ascii_uppercase());
    let parts = runs(name).flat_map(|run| run.as_bytes().chunk_by(is_same_part));
    let mut words = Vec::new();
    for part in parts.map(|part| String::from_utf8_lossy(part).to_lowercase()) {
        let part = part.trim_end_matches(char::is_numeric);
        let start = PASSWORDS.split(' ').chain(AMBIGUOUS.split(' ')).find_map(|word| part.strip_suffix(word));
        let (first, second) = part.split_at(start.map_or(0, str::len));
        words.extend([first, second].into_iter().filter(|word| !word.is_empty()).map(str::to_owned));
    }
    while words.pop_if(|word| is_in(VARIANTS, word)).is_some() {}
    words
}
