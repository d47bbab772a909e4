use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::text::shell_line;

fn words(line: &str) -> Vec<OsString> {
    shlex::split(line).unwrap().into_iter().map(OsString::from).collect()
}

#[test]
fn secrets_are_masked_in_every_form_of_argument() {
    let lines = [
        "train.py --hf_token SECRET --lr 1",
        "--token SECRET --hub_token=SECRET --push_to_hub_token SECRET --wandb-api-key=SECRET",
        "--password 'SECRET SECRET;SECRET' '--db-pass=SECRET SECRET' -client_secret SECRET",
        "logger.wandb.api_key=SECRET ++db.password=SECRET model.authToken=SECRET",
        "env HF_TOKEN=SECRET AWS_SECRET_ACCESS_KEY=SECRET PGPASSWORD=SECRET python",
        "--env=HF_TOKEN=SECRET --conf a=1,password=SECRET,b=2",
        "sh -c 'HF_TOKEN=SECRET python train.py --api-key SECRET; echo done'",
        r#"bash -lc "export HF_TOKEN='SECRET SECRET' && run --password \"SECRET\" --lr=1""#,
        r#"--settings '{"api_key": "SECRET", "lr": 1}' 'logger={api_key:SECRET,name:a}'"#,
        "--db postgres://me:SECRET@localhost:5432/a redis://:SECRET/SECRET@SECRET@localhost/a",
        "postgres://me:SECRET@SECRET/SECRET@127.0.0.1/db smtp://me@localhost:SECRET@localhost",
        "--db a://me:SECRET@localhost/a,b://me:SECRET@localhost/b",
        "--pwd SECRET --db_pwd SECRET MYSQL_PWD=SECRET --pass SECRET --password2 SECRET",
        "--accesstoken SECRET --wandbkey SECRET --hf_token_write SECRET API_KEY_2=SECRET",
        "--session_key SECRET --bot_token SECRET --private_key SECRET",
        "curl -u me:SECRET --user=me:SECRET sh -c 'curl -u me:SECRET localhost'",
        "'http://localhost/data?access_token=SECRET&page=2'",
        "--header 'Authorization: Bearer SECRET' --header 'X-Api-Key: SECRET'",
    ];
    for (line, secret) in lines.into_iter().flat_map(|line| [(line, "x1"), (line, "longer-value")]) {
        let expected = [
            "SECRET SECRET;SECRET",
            "SECRET/SECRET@SECRET",
            "SECRET@SECRET/SECRET",
            "SECRET SECRET",
            "SECRET",
        ]
        .iter()
        .fold(line.to_owned(), |line, secret| line.replace(secret, "***"));
        let arguments =
            words(&line.replace("SECRET_", "@@").replace("SECRET", secret).replace("@@", "SECRET_"));
        assert_eq!(masked_arguments(&arguments), words(&expected.replace("***_", "SECRET_")));
        let text = Secrets::among(&arguments).mask(&shell_line(&arguments));
        assert!(!text.contains(secret), "{text}");
    }
}

#[test]
fn a_value_is_masked_for_its_shape() {
    let random = "a1B2".repeat(9);
    for before in ["hf_", "ghp_", "sk-proj-", "--key ", "--use_auth_token ", "MY_SERVICE_TOKEN="] {
        let kept = if before.ends_with([' ', '=']) { before } else { "" };
        assert_eq!(masked_arguments(&words(&format!("{before}{random}"))), words(&format!("{kept}***")));
    }
    let url = words(&format!("https://{random}@localhost/a"));
    assert_eq!(masked_arguments(&url), ["https://***@localhost/a"]);
}

#[test]
fn a_value_that_could_be_something_else_is_masked() {
    for (line, expected) in [
        ("--password -hunter22 --lr 1", "--password *** --lr 1"),
        ("sh -c 'run --password -hunter22 -v'", "sh -c 'run --password *** -v'"),
        ("--api_key --0123456789abcdef0123", "--api_key ***"),
        ("--token_for_upload 0123456789abcdef0123", "--token_for_upload ***"),
        ("--servicekey 0123456789abcdef0123", "--servicekey ***"),
        ("redis://:pw@localhost/a@b", "redis://:***@b"),
    ] {
        assert_eq!(masked_arguments(&words(line)), words(expected));
    }
}

#[test]
fn tokens_and_url_passwords_are_masked_in_any_text() {
    let token = format!("hf_{}", "aB".repeat(17));
    for text in
        ["bad token @@.", "('@@')", "key-@@", r"a\n@@", "a%0A@@", "\x1b[1m@@", "at a://me:@@@host/b c@d"]
    {
        let secret = if text.contains("://") { "p@ss/w0rd" } else { &token };
        assert_eq!(Secrets::default().mask(&text.replacen("@@", secret, 1)), text.replacen("@@", "***", 1));
    }
    let ordinary = "hf_hub_download failed for tcp://localhost:29500 as me@localhost";
    assert_eq!(Secrets::default().mask(ordinary), ordinary);
}

#[test]
fn ordinary_arguments_are_not_masked() {
    let arguments = words(
        "--tokenizer bert --max_tokens 512 --pad_token '<pad>' --eos_token=</s> --eos_token_id 2 \
         --placeholder_token sks --initializer_token toy --token '[CLS]' --token 50256 --key value \
         --text_key content --checkpoint_key teacher --state_key model.layers.0.self_attn --forward_pass fast \
         --use_auth_token True --use_auth_token data.json --hf_token --lr 1 --hub_token '' hf_token=null \
         --password_file pw.txt --private_key /keys/id.pem --api_key_env OPENAI_API_KEY PWD=/home \
         TOKENIZERS_PARALLELISM=false 'api_key=${oc.env:KEY}' --prompt 'Next token: the secret is out' \
         hf_hub_download_directory_for_this_experiment sk-learn-baseline hf://datasets/a/b@main \
         --revision 0123456789abcdef0123456789abcdef01234567 ssh://git@localhost/a http://localhost:80/a@b \
         --session_key user_id --token cls --bot_token '<bot>' --private_key data/k.pem --password -v \
         --cache_key resnet50imagenet1k224 --pwd /work -u 1000:1000 -u me:me -u train.py --monkey patch \
         --token_cache_dir cache/0123456789abcdef0123 ssh://git@localhost:owner/name@main \
         docker://ubuntu:22.04@sha256:0a sh -c 'run --hf_token $HF_TOKEN --api_key \"$(cat key)\"'",
    );
    assert_eq!(masked_arguments(&arguments), arguments);
}

#[test]
fn text_that_quotes_a_secret_is_masked() {
    let secrets = Secrets::among(&words(r"--db-password 1 --api_key 'long\$$value' --token abcdefghij"));
    for (text, expected) in [
        ("rank 1: Namespace(db_password='1', seed=1)", "rank 1: Namespace(db_password='***', seed=1)"),
        ("['--db-password', '1']", "['--db-password', '***']"),
        (r"long\$$value long\\$$value long\$value", "*** *** ***"),
        ("invalid: abcdefgh ...", "invalid: *** ..."),
        ("abcdefgh is something else", "abcdefgh is something else"),
    ] {
        assert_eq!(secrets.mask(text), expected);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_password_with_any_bytes_is_masked_in_a_shell_line(rest in vec(1..=u8::MAX, 0..12)) {
        let arguments = ["--password".into(), OsString::from_vec([b"p", &rest[..]].concat())];
        let line = Secrets::among(&arguments).mask(&shell_line(&arguments));
        prop_assert!(["***", "'***'", "$'***'"].contains(&&line["--password ".len()..]), "{line}");
    }

    #[test]
    fn no_argument_causes_a_panic(arguments in vec(r#"(--token|a_secret|-c|-u|a://|[=:@ '"\\,{é1/]){0,12}"#, 0..4)) {
        let arguments = Vec::from_iter(arguments.iter().map(OsString::from));
        let masked = masked_arguments(&arguments);
        prop_assert_eq!(masked.len(), arguments.len());
        Secrets::among(&arguments).mask(&shell_line(&arguments));
    }
}
