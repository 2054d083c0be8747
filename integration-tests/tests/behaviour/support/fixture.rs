//! The operator in src/bin/fixture.rs.

use std::process::Command;

use super::*;

impl World<'_> {
    /// The fixture's binary, as this test's instance. The caller says which namespaces it watches.
    pub fn fixture(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_fixture"));
        command.args(arguments).env("KUBECONFIG", self.proxy.kubeconfig()).env("RECONCILIA_LISTEN", "127.0.0.1:0");
        command.env("RECONCILIA_INSTANCE", &self.home).env("RUST_LOG", "info");
        command
    }
}
