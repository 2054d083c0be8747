//! Builds a client from a kubeconfig that is not to be trusted.
//!
//! kube would run its `exec` plugin and read the files that it names, so it never sees the text. Only the fields that are
//! harmless are copied. No error quotes a value.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use kube::{Client, Config};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::Value;

use super::transport::{Protocol, transport};
use crate::json::items;

/// The fields that would have the operator run a program, read a file, or trust or be somebody else.
const REFUSED: [&str; 14] = [
    "exec",
    "auth-provider",
    "tokenFile",
    "client-certificate",
    "client-key",
    "certificate-authority",
    "proxy-url",
    "insecure-skip-tls-verify",
    "username",
    "password",
    "as",
    "as-uid",
    "as-groups",
    "as-user-extra",
];

/// kube panics if the server's URL and a request's path are too long together.
const LONGEST_SERVER: usize = 2048;
pub(crate) const LONGEST_PATH: usize = 60_000;

#[derive(Clone)]
pub(crate) struct Dialer(Arc<dyn Fn(Config) -> anyhow::Result<Client> + Send + Sync>);

impl Dialer {
    pub fn new(connect: impl Fn(Config) -> anyhow::Result<Client> + Send + Sync + 'static) -> Self {
        Self(Arc::new(connect))
    }

    pub fn direct(user_agent: &str) -> Self {
        let user_agent = user_agent.to_owned();
        Self::new(move |mut config| {
            config.headers.push((http::header::USER_AGENT, user_agent.parse()?));
            let transport = transport(&config, Protocol::Http2);
            Ok(Client::new(transport.map_err(|_| anyhow!("its CA, certificate, key or token cannot be used"))?, ""))
        })
    }

    pub fn dial(&self, kubeconfig: &[u8]) -> anyhow::Result<Client> {
        confined(kubeconfig).and_then(|config| self.0(config)).context("the kubeconfig is refused")
    }
}

fn parse(kubeconfig: &[u8]) -> anyhow::Result<Value> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(kubeconfig);
    ensure!(!is_malformed, "it is not text");
    // A deeper text could use up the stack.
    let options = serde_saphyr::options! { emit_comments: false, budget: serde_saphyr::budget! { max_depth: 16 } };
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(&text, options)
        .map_err(|error| anyhow!("it is not valid at line {}", error.location().map_or(1, |place| place.line())))?;
    Ok(documents.into_iter().next().unwrap_or_default())
}

fn confined(kubeconfig: &[u8]) -> anyhow::Result<Config> {
    let file = parse(kubeconfig)?;
    let entry = |list: &str, field: &str, name: &Value| {
        let found = items(&file[list]).iter().find(|entry| entry["name"] == *name && !name.is_null());
        found.map(|entry| &entry[field]).with_context(|| format!("it lacks the {field} that is current"))
    };
    let context = entry("contexts", "context", &file["current-context"])?;
    let (cluster, user) =
        (entry("clusters", "cluster", &context["cluster"])?, entry("users", "user", &context["user"])?);
    let is_set = |value: &Value| !(value.is_null() || *value == false || *value == "");
    if let Some(field) = REFUSED.iter().find(|field| is_set(&cluster[field]) || is_set(&user[field])) {
        bail!("it has {field}; only an https server, an inline CA, and an inline token or certificate are allowed");
    }

    let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    let is_https = |url: &http::Uri| {
        url.scheme_str() == Some("https")
            && url.query().is_none()
            && url.authority().is_some_and(|it| !it.as_str().contains('@'))
    };
    let server = text(&cluster["server"]).unwrap_or_default();
    ensure!(server.len() <= LONGEST_SERVER, "its server is longer than {LONGEST_SERVER} bytes");
    let server = server.parse().ok().filter(is_https);
    let mut config = Config::new(server.context("its server is not an https URL")?);
    let authority = text(&cluster["certificate-authority-data"]).as_deref().and_then(certificates);
    config.root_cert = Some(authority.context("it has no certificate in certificate-authority-data")?);
    config.tls_server_name = text(&cluster["tls-server-name"]);
    let credentials = &mut config.auth_info;
    let token = text(&user["token"]).map(|token| token.trim().to_owned());
    // kube would panic.
    let is_sendable = |token: &String| http::HeaderValue::from_str(token).is_ok();
    ensure!(token.iter().all(is_sendable), "its token has a line break or a control character");
    credentials.token = token.map(Into::into);
    credentials.client_certificate_data = text(&user["client-certificate-data"]).as_deref().map(unbroken);
    credentials.client_key_data = text(&user["client-key-data"]).map(|key| unbroken(&key).into());
    ensure!(
        credentials.token.is_some() || credentials.client_certificate_data.is_some(),
        "it has neither a token nor client-certificate-data"
    );
    Ok(config)
}

/// kubectl allows line breaks in base64.
fn unbroken(base64: &str) -> String {
    base64.replace(['\r', '\n'], "")
}

fn certificates(base64: &str) -> Option<Vec<Vec<u8>>> {
    let pem = STANDARD.decode(unbroken(base64)).ok()?;
    let all = CertificateDer::pem_slice_iter(&pem).map(|it| it.map(|der| der.to_vec())).collect::<Result<Vec<_>, _>>();
    all.ok().filter(|all| !all.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn kubeconfig() -> Value {
        let authority = rcgen::generate_simple_self_signed(["a".into()]).unwrap().cert.pem();
        let cluster =
            json!({"server": "https://127.0.0.1:1/hunter2", "certificate-authority-data": STANDARD.encode(authority)});
        json!({
            "current-context": "b",
            "contexts": [{"name": "a", "context": {"user": "a"}}, {"name": "b", "context": {"cluster": "c", "user": "b"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "a", "user": {"exec": {"command": "false"}}}, {"name": "b", "user": {"token": "hunter2"}}],
        })
    }

    #[test]
    fn the_current_context_is_read_in_each_encoding_that_kubectl_reads() {
        let text = serde_saphyr::to_string(&kubeconfig()).unwrap().replace('\n', "\r\n");
        let wide = Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [kubeconfig().to_string().into_bytes(), format!("\u{feff}---\n{text}").into_bytes(), wide] {
            let config = confined(&bytes).unwrap();
            assert!(config.auth_info.token.is_some() && config.auth_info.exec.is_none() && config.root_cert.is_some());
        }
    }

    #[test]
    fn whatever_could_run_a_program_or_read_a_file_is_refused_by_name_and_no_value_is_quoted() {
        let refusal = |text: &str| {
            let error = format!("{:#}", confined(text.as_bytes()).unwrap_err());
            assert!(!error.contains("hunter2"), "{error}");
            error
        };
        let edited = |pointer: &str, field: &str, value: Value| {
            let mut file = kubeconfig();
            file.pointer_mut(pointer).unwrap()[field] = value;
            refusal(&file.to_string())
        };
        for field in ["exec", "auth-provider", "tokenFile", "client-certificate", "client-key", "as"] {
            assert!(edited("/users/1/user", field, json!("hunter2")).contains(field));
        }
        for field in ["certificate-authority", "proxy-url", "insecure-skip-tls-verify", "certificate-authority-data"] {
            assert!(edited("/clusters/0/cluster", field, json!("hunter2")).contains(field));
        }
        for server in ["http://hunter2", "https://a:hunter2@b", "file:///hunter2", "hunter2", ""] {
            assert!(edited("/clusters/0/cluster", "server", json!(server)).contains("https"));
        }
        let long = format!("https://hunter2/{}", "a".repeat(65_000));
        assert!(edited("/clusters/0/cluster", "server", json!(long)).contains("longer than 2048"));
        assert!(edited("/users/1/user", "token", json!("hunter2\nhunter2")).contains("line break"));
        assert!(edited("/users/1/user", "token", Value::Null).contains("neither a token"));
        assert!(edited("", "current-context", json!("hunter2")).contains("lacks the context"));
        assert!(
            refusal("a: b\ntoken: [hunter2\n").contains("not valid at line") && refusal("hunter2").contains("lacks")
        );
        assert!(refusal(&"[".repeat(100_000)).contains("not valid at line 1"));
    }
}
