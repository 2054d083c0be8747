//! Starts a new operator from the template.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use clap::Parser;
use serde_json::json;

macro_rules! from_template {
    ($($name:literal,)*) => { [$(($name, include_str!(concat!("../../../template/", $name))),)*] };
}

const FILES: [(&str, &str); 11] = from_template![
    ".cargo/config.toml",
    ".dockerignore",
    ".gitignore",
    "Cargo.toml.liquid",
    "Dockerfile",
    "examples/dev.rs",
    "greeting.yaml",
    "rustfmt.toml",
    "src/lib.rs",
    "src/main.rs",
    "tests/operator.rs",
];

/// The project starts on the versions that reconcilia is tested with. Cargo drops the entries that it does not need.
const LOCK: &str = include_str!("../../../Cargo.lock");

/// Rust's keywords and crates, the folders of a build, and the template's dependencies.
const TAKEN: &str = "abstract as async await become box break const continue crate do dyn else enum extern false final \
    fn for gen if impl in let loop macro match mod move mut override priv pub ref return self static struct super trait \
    true try type typeof unsafe unsized use virtual where while yield alloc core proc-macro std test build deps examples \
    incremental anyhow k8s-openapi kube reconcilia reconcilia-test schemars serde serde-json tokio";

/// Starts a new operator, which builds and passes its test as it is.
#[derive(Parser)]
struct Flags {
    /// The folder to make. Its name becomes the operator's
    folder: PathBuf,
    /// Depend on reconcilia at this git URL [default: on the checkout that this program was built in]
    #[arg(long, value_name = "URL")]
    git: Option<String>,
}

impl Flags {
    /// What Cargo.toml says of one of reconcilia's crates. A string of JSON is one of TOML too.
    fn source(&self, package: &str) -> anyhow::Result<String> {
        if let Some(url) = &self.git {
            return Ok(format!("{{ git = {} }}", json!(url)));
        }
        let crates = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("");
        // Cargo leaves this file in its own copies of a repository, which it may delete.
        let is_checkout = crates.is_dir() && !crates.join("../.cargo-ok").exists();
        ensure!(is_checkout, "this program does not come from a checkout; say where reconcilia is with --git URL");
        Ok(format!("{{ path = {} }}", serde_json::to_string(&crates.join(package))?))
    }

    fn name(&self) -> anyhow::Result<&str> {
        let name = self.folder.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let is_label = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            && name.starts_with(char::is_alphabetic)
            && !name.ends_with('-')
            && name.len() <= 63;
        ensure!(
            is_label,
            "{name:?} cannot name an operator; use a letter, and then up to 62 of a-z, 0-9 and inner dashes"
        );
        ensure!(TAKEN.split(' ').all(|taken| taken != name), "{name} is taken in Rust; try {name}-operator");
        Ok(name)
    }

    fn make_project(&self) -> anyhow::Result<()> {
        let (name, folder) = (self.name()?, &self.folder);
        let is_free = !folder.exists() || folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        ensure!(is_free, "{} exists, and is not an empty folder", folder.display());
        let mut files = vec![("Cargo.lock", LOCK.to_owned())];
        for (file, text) in FILES {
            let mut text = text.replace("{{project-name}}", name).replace("{{crate_name}}", &name.replace('-', "_"));
            if file == "Cargo.toml.liquid" {
                for package in ["reconcilia", "reconcilia-test"] {
                    text = text.replace(
                        &format!("\n{package} = \"0.1\""),
                        &format!("\n{package} = {}", self.source(package)?),
                    );
                }
                text += "\n# It is a project of its own, also inside another's folder.\n[workspace]\n";
            }
            files.push((file.trim_end_matches(".liquid"), text));
        }
        for (file, text) in files {
            let path = folder.join(file);
            let write = || fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(&path, text));
            write().with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    flags.make_project()?;
    println!("Made the operator {} in {}. There:\n", flags.name()?, flags.folder.display());
    println!("  cargo test    # tests it on a real API server\n  cargo dev     # runs it on a throwaway control plane");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_name_or_a_folder_in_use_is_refused_and_nothing_is_written() {
        let parent = tempfile::tempdir().unwrap();
        fs::create_dir(parent.path().join("used")).unwrap();
        fs::write(parent.path().join("used/Cargo.toml"), "mine").unwrap();
        let refusals = [("My_Op", "cannot name"), ("9", "cannot name"), ("loop", "loop-operator"), ("used", "exists")];
        for (name, why) in refusals {
            let error = Flags { folder: parent.path().join(name), git: None }.make_project().unwrap_err();
            assert!(error.to_string().contains(why), "{error}");
        }
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 1);
        assert_eq!(fs::read_to_string(parent.path().join("used/Cargo.toml")).unwrap(), "mine");
    }

    #[test]
    fn a_url_stays_text_and_no_placeholder_stays() {
        let parent = tempfile::tempdir().unwrap();
        let flags = Flags { folder: parent.path().join("my-op"), git: Some("a\"\n{{crate_name}}".into()) };
        flags.make_project().unwrap();
        let read = |file: &str| fs::read_to_string(flags.folder.join(file)).unwrap();
        assert!(read("Cargo.toml").contains(r#"reconcilia-test = { git = "a\"\n{{crate_name}}" }"#));
        assert!(read("src/main.rs").contains("my_op::operator()"));
        assert!(FILES.iter().all(|(file, _)| file.starts_with("Cargo") || !read(file).contains("{{")));
    }
}
