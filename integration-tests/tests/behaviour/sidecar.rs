//! The `sidecar` example.

use std::{
    fs,
    io::ErrorKind,
    os::unix::fs::{MetadataExt, symlink},
    path::Path,
};

use crate::support::*;

async fn holds(path: &Path, content: Option<&[u8]>) {
    let is_so = async || match fs::read(path) {
        Ok(found) => Ok(Some(&*found) == content),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(content.is_none()),
        Err(error) => Err(error.into()),
    };
    reconcilia_test::eventually(&format!("{} holds {content:?}", path.display()), is_so).await.unwrap();
}

#[tokio::test]
async fn files_follow_their_objects_also_across_a_restart_and_stay_inside_the_folder() {
    let (t, folder, outside) = (World::new().await, tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let start = async || t.spawn("sidecar", &["--selector=files", "--folder", folder.path().to_str().unwrap()]).await;
    let file = |path: &str| folder.path().join(&t.home).join(path);
    let labelled = |mut body: Value| {
        body["metadata"] = json!({"labels": {"files": ""}});
        body
    };
    fs::write(outside.path().join("precious"), "kept").unwrap();
    fs::create_dir_all(file("secret")).unwrap();
    symlink(outside.path(), file("secret/s")).unwrap();
    symlink(outside.path(), file("secret/stale")).unwrap();

    let map = t
        .here(CONFIG_MAP, "m")
        .create(labelled(json!({"data": {"a": "1\r\n", ".b": ""}, "binaryData": {"c": "AP8="}})))
        .await;
    let secret = t.here(SECRET, "s").create(labelled(json!({"stringData": {"k": "hunter2"}}))).await;
    let unselected = t.here(CONFIG_MAP, "u").create(labelled(json!({"data": {"a": "1"}}))).await;
    let operator = start().await;
    for (path, content) in [
        ("configmap/m/a", &b"1\r\n"[..]),
        ("configmap/m/.b", b""),
        ("configmap/m/c", b"\x00\xff"),
        ("secret/s/k", b"hunter2"),
        ("configmap/u/a", b"1"),
    ] {
        holds(&file(path), Some(content)).await;
    }
    assert_eq!(["secret/s", "secret/s/k"].map(|path| file(path).metadata().unwrap().mode() & 0o777), [0o700, 0o600]);

    let reader = fs::File::open(file("configmap/m/a")).unwrap();
    map.patch(json!({"data": {"a": "2", ".b": null}})).await;
    holds(&file("configmap/m/.b"), None).await;
    assert_eq!(
        (std::io::read_to_string(reader).unwrap(), fs::read_to_string(file("configmap/m/a")).unwrap()),
        ("1\r\n".into(), "2".into())
    );
    unselected.label("files", ()).await;
    holds(&file("configmap/u/a"), None).await;
    assert!(!operator.process.stderr().contains("hunter2"));

    drop(operator);
    secret.delete().await;
    map.patch(json!({"binaryData": null})).await;
    let _operator = start().await;
    holds(&file("secret/s/k"), None).await;
    holds(&file("configmap/m/c"), None).await;
    map.delete().await;
    until("the folder is empty", async || fs::read_dir(folder.path()).unwrap().next().is_none()).await;
    assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 1);
    assert!(t.proxy.writes().is_empty());
}
