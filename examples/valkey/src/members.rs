//! Asks the members who leads, and tells them whom to follow.

use std::time::Duration;

use anyhow::Context as _;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use reconcilia::prelude::*;
use redis::{AsyncConnectionConfig, InfoDict};
use serde_json::json;

use crate::api::{ADMIN, Cx, MEMBERS, PORT, ROLE};

pub struct Member {
    pub pod: Pod,
    pub address: String,
    /// Whether its Pod is from an earlier template.
    pub is_outdated: bool,
    /// What it says of replication, if it answers.
    info: Option<InfoDict>,
}

impl Member {
    fn says(&self, field: &str, value: &str) -> bool {
        self.info.as_ref().and_then(|info| info.get::<String>(field)).is_some_and(|said| said == value)
    }

    pub fn is_ready(&self) -> bool {
        let mut conditions = self.pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    }

    fn answers(&self) -> bool {
        self.info.is_some()
    }

    pub fn leads(&self) -> bool {
        self.says("role", "master")
    }

    fn offset(&self) -> u64 {
        self.info.as_ref().and_then(|info| info.get("master_repl_offset")).unwrap_or(0)
    }
}

pub struct Members {
    pub all: Vec<Member>,
    /// How many there are to be, once the controller has seen their StatefulSet.
    wanted: Option<usize>,
    password: String,
}

impl Members {
    pub async fn ask(cx: &Cx) -> anyhow::Result<Self> {
        let (set, secret) = (cx.live_all(MEMBERS)?.pop().unwrap_or_default(), cx.live(ADMIN)?);
        let password = secret.data.unwrap_or_default().remove("password").context("the admin has no password")?;
        let revision = set.status.and_then(|status| status.update_revision);
        let wanted = set.spec.replicas.filter(|_| revision.is_some()).map(|replicas| replicas as usize);
        let mut members = Self { all: Vec::new(), wanted, password: String::from_utf8(password.0)? };
        let ask = async |pod: Pod| {
            let address = pod.status.as_ref().and_then(|status| status.pod_ip.clone()).unwrap_or_default();
            let info = members.send(&address, &["INFO", "replication"]).await.ok();
            let is_outdated = revision.is_some() && pod.labels().get("controller-revision-hash") != revision.as_ref();
            Member { pod, address, is_outdated, info: info.map(|text| InfoDict::new(&text)) }
        };
        members.all = join_all(cx.pods(MEMBERS)?.into_iter().map(ask)).await;
        Ok(members)
    }

    pub async fn send(&self, address: &str, command: &[&str]) -> anyhow::Result<String> {
        let address = address.parse::<std::net::IpAddr>()?.to_string();
        let patience = Some(Duration::from_secs(3));
        let config = AsyncConnectionConfig::new().set_connection_timeout(patience).set_response_timeout(patience);
        let client = redis::Client::open((address, PORT))?;
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        redis::cmd("AUTH").arg("admin").arg(&self.password).exec_async(&mut connection).await?;
        Ok(redis::cmd(command[0]).arg(&command[1..]).query_async(&mut connection).await?)
    }

    pub fn leader(&self) -> Option<&Member> {
        self.all.iter().filter(|member| member.leads()).max_by_key(|member| member.offset())
    }

    /// What keeps the members from being one leader and its replicas, all in step.
    pub fn trouble(&self) -> Option<String> {
        if Some(self.all.len()) != self.wanted || self.all.iter().any(|it| it.pod.metadata.deletion_timestamp.is_some())
        {
            return Some("a member is coming or going".into());
        }
        let Some(leader) = self.leader() else { return (!self.all.is_empty()).then(|| "there is no leader".into()) };
        let follows = |it: &Member| it.says("master_host", &leader.address) && it.says("master_link_status", "up");
        let astray = self.all.iter().find(|it| it.address != leader.address && !follows(it))?;
        Some(format!("{} does not follow the leader yet", astray.pod.name_any()))
    }

    /// Chooses a leader if there is none, and makes the others follow it. Returns the Pod that has been promoted.
    ///
    /// It chooses only while every member answers, since a silent one may still lead, or have the latest data.
    pub async fn converge(&self, former_leader: Option<&str>, cx: &Cx) -> anyhow::Result<Option<String>> {
        let is_failing_over = |it: &Member| it.answers() && !it.says("master_failover_state", "no-failover");
        if self.all.iter().any(is_failing_over) {
            return Ok(None);
        }
        let can_choose = self.wanted.is_some_and(|it| self.all.len() >= it) && self.all.iter().all(Member::answers);
        let merit = |it: &&Member| (it.offset(), it.pod.metadata.name.as_deref() == former_leader);
        let best = self.all.iter().rev().max_by_key(merit).filter(|_| can_choose);
        let Some(leader) = self.leader().or(best) else { return Ok(None) };
        if !leader.leads() {
            self.send(&leader.address, &["REPLICAOF", "NO", "ONE"]).await?;
        }
        for member in self.all.iter().filter(|member| member.answers()) {
            let role = if member.address == leader.address { "leader" } else { "replica" };
            if role == "replica" && !member.says("master_host", &leader.address) {
                self.send(&member.address, &["REPLICAOF", &leader.address, &PORT.to_string()]).await?;
            }
            if member.pod.labels().get(ROLE).is_none_or(|old| old != role) {
                cx.patch(&member.pod, json!({"metadata": {"labels": {ROLE: role}}})).await?;
            }
        }
        Ok((!leader.leads()).then(|| leader.pod.name_any()))
    }
}
