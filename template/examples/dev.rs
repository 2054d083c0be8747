//! `cargo dev` runs the operator on a throwaway control plane.

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    reconcilia_test::run_locally({{crate_name}}::operator()).await
}
