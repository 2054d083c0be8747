//! The objects that a Valkey consists of.

use std::time::Duration;

use anyhow::anyhow;
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Secret, Service},
};
use reconcilia::prelude::*;
use serde_json::{Value, from_value, json};

use crate::api::{Cx, MEMBERS, PORT, ROLE, Valkey};

const MEMBER_OF: &str = "examples.reconcilia.dev/valkey";

/// A member starts as a replica of nobody, so that it takes no write until the operator has chosen a leader.
const SERVE: &str = r#"exec valkey-server - <<END
dir /data
appendonly yes
replicaof 127.0.0.1 1
user default on >$PASSWORD ~* &* +@all -@admin
user admin on >$ADMIN_PASSWORD ~* &* +@all
masteruser admin
masterauth $ADMIN_PASSWORD
END"#;

const BACK_UP: &str = r#"set -e
cd /backups
REDISCLI_AUTH=$ADMIN_PASSWORD valkey-cli -h "$LEADER" --user admin --rdb partial
file=$(date -u +%Y%m%dT%H%M%SZ).rdb
mv partial "$file"
ls -r *.rdb | tail -n +8 | xargs rm -f
printf %s "$file" >/dev/termination-log"#;

/// A Service's name has no dot, so this is no other Valkey's name.
pub fn admin(valkey: &Valkey) -> Secret {
    Secret {
        metadata: ObjectMeta { name: Some(valkey.name_any() + ".admin"), ..Default::default() },
        ..Default::default()
    }
}

pub fn service(valkey: &Valkey) -> anyhow::Result<Service> {
    let selector = json!({MEMBER_OF: valkey.name_any(), ROLE: "leader"});
    Ok(from_value(json!({"spec": {"selector": selector, "ports": [{"name": "valkey", "port": PORT}]}}))?)
}

pub fn members(valkey: &Valkey) -> anyhow::Result<StatefulSet> {
    let (name, storage) = (valkey.name_any(), &valkey.spec.storage);
    let mut pod = pod(valkey, SERVE, password("PASSWORD", &name), "data");
    pod["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": PORT}, "periodSeconds": 2});
    pod["volumes"] = json!(storage.is_none().then(|| [json!({"name": "data", "emptyDir": {}})]));
    Ok(from_value(json!({"spec": {
        "replicas": valkey.spec.replicas,
        "serviceName": name,
        "podManagementPolicy": "Parallel",
        // The operator replaces the Pods, since only it knows which is the leader.
        "updateStrategy": {"type": "OnDelete"},
        "selector": {"matchLabels": {MEMBER_OF: name}},
        "template": {"metadata": {"labels": {MEMBER_OF: name}}, "spec": pod},
        "volumeClaimTemplates": storage.as_ref().map(|size| [claim("data", json!(size))]),
    }}))?)
}

pub fn backups(valkey: &Valkey) -> anyhow::Result<PersistentVolumeClaim> {
    let size = valkey.spec.storage.as_ref().map_or(json!("1Gi"), |size| json!(size));
    Ok(from_value(claim(&format!("{}-backups", valkey.name_any()), size))?)
}

pub fn leader_address(cx: &Cx) -> anyhow::Result<Option<String>> {
    let leader = cx.pods(MEMBERS)?.into_iter().find(|pod| pod.labels().get(ROLE).is_some_and(|role| role == "leader"));
    Ok(leader.and_then(|pod| pod.status?.pod_ip))
}

pub fn backup(valkey: &Valkey, cx: &Cx) -> anyhow::Result<Job> {
    let no_leader = || Retry::after(Duration::from_secs(1), anyhow!("there is no leader to back up"));
    let leader = leader_address(cx)?.ok_or_else(no_leader)?;
    let mut pod = pod(valkey, BACK_UP, json!({"name": "LEADER", "value": leader}), "backups");
    let claim = json!({"claimName": format!("{}-backups", valkey.name_any())});
    (pod["volumes"], pod["restartPolicy"]) =
        (json!([{"name": "backups", "persistentVolumeClaim": claim}]), json!("Never"));
    let spec = json!({"activeDeadlineSeconds": 3600, "ttlSecondsAfterFinished": 86400, "template": {"spec": pod}});
    Ok(from_value(json!({"metadata": {"name": format!("{}-backup", valkey.name_any())}, "spec": spec}))?)
}

fn claim(name: &str, size: Value) -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    json!({"metadata": {"name": name}, "spec": spec})
}

fn password(variable: &str, secret: &str) -> Value {
    json!({"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": "password"}}})
}

fn pod(valkey: &Valkey, script: &str, variable: Value, volume: &str) -> Value {
    json!({
        "containers": [{
            "name": "valkey",
            "image": valkey.spec.image,
            "command": ["sh", "-c", script],
            "env": [password("ADMIN_PASSWORD", &admin(valkey).name_any()), variable],
            "volumeMounts": [{"name": volume, "mountPath": format!("/{volume}")}],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        }],
        "securityContext": {"runAsNonRoot": true, "runAsUser": 999, "fsGroup": 999, "seccompProfile": {"type": "RuntimeDefault"}},
    })
}
