//! The test kit itself.

use std::{
    io::{BufRead, BufReader, ErrorKind, Write},
    process::Command,
};

use crate::support::*;

/// The ids and command lines of the processes that `parent` started.
fn children(parent: u32) -> Vec<(String, String)> {
    let ids = std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let is_child = |id: &String| {
        let status = std::fs::read_to_string(format!("/proc/{id}/status"));
        status.is_ok_and(|status| status.contains(&format!("\nPPid:\t{parent}\n")))
    };
    ids.filter(is_child).map(|id| (id.clone(), command_line(&id))).collect()
}

/// Empty once the process has ended.
fn command_line(id: &str) -> String {
    const NO_SUCH_PROCESS: i32 = 3;
    match std::fs::read_to_string(format!("/proc/{id}/cmdline")) {
        Err(error) if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(NO_SUCH_PROCESS) => {
            String::new()
        }
        read => read.unwrap(),
    }
}

#[tokio::test]
async fn nothing_is_left_running_or_on_disk_after_a_kill() {
    let folder = tempfile::tempdir().unwrap();
    let demo = Process::start(Command::new(example("demo")).env("TMPDIR", folder.path())).unwrap();
    until("the demo's operator runs", async || demo.stdout().contains("$ kubectl")).await;
    let started = children(demo.id());
    demo.signal("KILL").unwrap();
    for program in ["etcd\0", "kube-apiserver\0", "mirror\0"] {
        assert!(started.iter().any(|(_, command)| command.contains(program)), "{program} is not in {started:?}");
    }
    until("they have all ended", async || started.iter().all(|(id, _)| command_line(id).is_empty())).await;
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

fn without_installers(cache: &std::path::Path) -> Command {
    let mut command = Command::new(example("programs"));
    command.env_clear().env("PATH", cache).env("XDG_CACHE_HOME", cache);
    command
}

#[tokio::test]
async fn what_is_not_pinned_needs_an_installer() {
    let cache = tempfile::tempdir().unwrap();
    let message = output(without_installers(cache.path()).env("RECONCILIA_TEST_KUBERNETES", "1.31.0"), "").await;
    assert_has(&message.failure(), &["kubernetes-server=1.31.0", "needs micromamba, mamba, conda or pixi"]);
}

#[tokio::test]
async fn a_fetch_goes_through_the_proxy_to_the_mirror_and_unpacks_nothing_with_a_wrong_checksum() {
    let (cache, proxy) = (tempfile::tempdir().unwrap(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let mut command = without_installers(cache.path());
    command.env("HTTP_PROXY", format!("http://{}", proxy.local_addr().unwrap()));
    let asked = std::thread::spawn(move || {
        let mut stream = proxy.accept().unwrap().0;
        let head = Vec::from_iter(BufReader::new(&stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty()));
        stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nwrong").unwrap();
        head[0].clone()
    });
    let message = output(command.env("CONDA_CHANNEL_ALIAS", "http://127.0.0.1:1/mirror"), "").await.failure();
    assert_has(&message, &["cannot fetch linux-64/", "and not the pinned"]);
    assert_has(&asked.join().unwrap(), &["GET http://127.0.0.1:1/mirror/conda-forge/linux-64/"]);
    let left = std::fs::read_dir(cache.path().join("reconcilia/kubernetes-1.34.3")).unwrap();
    assert_eq!(Vec::from_iter(left.map(|entry| entry.unwrap().file_name())), ["lock"]);
}

#[tokio::test]
#[should_panic(expected = "reconcilia_cache has no sample")]
async fn a_metric_that_does_not_exist_is_neither_zero_nor_one_with_a_longer_name() {
    let t = World::new().await;
    let operator = t.spawn("mirror", &[]).await;
    operator.metric("reconcilia_cache_objects", "").await;
    operator.metric("reconcilia_cache", "").await;
}

#[tokio::test]
#[should_panic(expected = "configmap is not among the TYPES")]
async fn requests_for_a_resource_that_does_not_exist_are_not_counted_as_zero() {
    World::new().await.count("delete", "configmap");
}

#[tokio::test]
#[should_panic(expected = "ConfigMap absent does not exist")]
async fn an_object_that_does_not_exist_has_no_fields_to_read() {
    World::new().await.copy("absent").get().await;
}
