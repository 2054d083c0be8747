use std::{
    fs,
    sync::atomic::{AtomicI64, Ordering::SeqCst},
};

use serde_json::{Value, json};

use super::*;

fn config(user: Value) -> Config {
    let mut config = Config::new("https://127.0.0.1:1".parse().unwrap());
    (config.auth_info, config.root_cert) = (serde_json::from_value(user).unwrap(), Some(Vec::new()));
    config
}

/// A certificate and its key.
fn identity() -> [String; 2] {
    let made = rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap();
    [made.cert.pem(), made.signing_key.serialize_pem()]
}

#[test]
fn a_missing_empty_or_half_written_file_keeps_what_worked_and_holds_up_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let [authority, certificate, key, token] = ["ca", "crt", "key", "token"].map(|name| folder.path().join(name));
    let ([good_certificate, good_key], [_, other_key]) = (identity(), identity());
    let good =
        [(&authority, &*good_certificate), (&certificate, &good_certificate), (&key, &good_key), (&token, "t\n")];
    let restore = || good.iter().for_each(|(file, text)| fs::write(file, text).unwrap());
    let mut base = config(json!({"client-certificate": certificate, "client-key": key, "tokenFile": token}));
    base.root_cert_file = Some(authority.clone());
    let mut sources = Sources::new(base, Environment::seeded(0));
    restore();
    assert!(sources.refresh(false).is_empty());
    let working = sources.current();

    let cut_bundle = good_certificate.clone() + &good_certificate[..100];
    let key_on_one_line = good_key.replace('\n', " ");
    let mut damages = vec![
        (&authority, Some(&*cut_bundle)),
        (&certificate, Some(&good_certificate[..100])),
        (&key, Some(&good_key[..100])),
        (&key, Some(&key_on_one_line)),
        (&key, Some(&other_key)),
        (&token, Some("a\nb")),
    ];
    damages.extend(good.iter().flat_map(|(file, _)| [(*file, None), (*file, Some(""))]));
    for (file, text) in damages {
        text.map_or_else(|| fs::remove_file(file), |text| fs::write(file, text)).unwrap();
        let failures = Vec::from_iter(sources.refresh(true).iter().map(|error| format!("{error:#}")));
        assert!(failures.len() == 1 && failures[0].contains(file.to_str().unwrap()), "{text:?}: {failures:?}");
        assert!(failures[0].len() < 250, "a file is quoted: {failures:?}");
        assert!(Arc::ptr_eq(&working, &sources.current()), "{text:?} was adopted");
        restore();
    }

    fs::remove_file(&key).unwrap();
    fs::write(&authority, good_certificate.repeat(2)).unwrap();
    assert_eq!(sources.refresh(false).len(), 1);
    assert_eq!(sources.current().root_cert.as_ref().unwrap().len(), 2);
}

#[test]
fn a_plugin_runs_before_the_expiry_on_a_refusal_and_again_after_a_failure() {
    let (answer, second) = (tempfile::NamedTempFile::new().unwrap(), Arc::new(AtomicI64::new(0)));
    let clock = second.clone();
    let environment = Environment::new(move || Timestamp::from_second(clock.load(SeqCst)).unwrap(), 0, "test");
    let mut sources = Sources::new(config(json!({"exec": {"command": "cat", "args": [answer.path()]}})), environment);
    // Offers a token at some second, and gives the one that is then in use.
    let mut offer = |now, is_refused, token: &str, expiry: Option<i64>| {
        let expiry = expiry.map(|expiry| Timestamp::from_second(expiry).unwrap());
        fs::write(&answer, json!({"status": {"token": token, "expirationTimestamp": expiry}}).to_string()).unwrap();
        second.store(now, SeqCst);
        sources.refresh(is_refused);
        sources.credentials.token.clone().unwrap()
    };
    assert_eq!(offer(0, false, "first", Some(100)), "first");
    assert_eq!(offer(79, false, "second", None), "first");
    assert_eq!(offer(80, false, "", None), "first");
    assert_eq!(offer(89, false, "second", None), "first");
    assert_eq!(offer(90, false, "second", None), "second");
    assert_eq!(offer(1_000_000, false, "third", None), "second");
    assert_eq!(offer(1_000_000, true, "third", None), "third");
}

#[test]
fn a_source_that_the_kubeconfig_overrides_is_not_read() {
    let user = json!({"token": "t", "tokenFile": "/nowhere", "exec": {"command": "false"}});
    assert!(Sources::new(config(user), Environment::seeded(0)).refresh(true).is_empty());
}
