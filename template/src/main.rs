#[tokio::main]
async fn main() -> std::process::ExitCode {
    {{crate_name}}::operator().main().await
}
