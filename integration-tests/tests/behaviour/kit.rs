//! The test kit itself.

use std::{io::ErrorKind, process::Command};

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

#[tokio::test]
async fn without_an_installer_it_says_how_to_get_one() {
    let empty = tempfile::tempdir().unwrap();
    let mut command = Command::new(example("programs"));
    let message = output(command.env("PATH", empty.path()).env("XDG_CACHE_HOME", empty.path()), "").await.failure();
    assert_has(&message, &["needs micromamba, mamba, conda or pixi", "micromamba-installation"]);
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
