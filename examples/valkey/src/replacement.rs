//! The steps that replace outdated members one at a time, with the leader last.

use std::time::Duration;

use reconcilia::{Step, prelude::*};

use crate::{
    api::{Cx, MEMBERS, PORT},
    members::{Member, Members},
};

fn again(reason: impl Into<String>) -> anyhow::Result<Step> {
    Ok(Step::again_after(Duration::from_secs(1), reason))
}

/// It changes with the image and with the password.
pub fn revision(cx: &Cx) -> anyhow::Result<Option<String>> {
    Ok(cx.live_all(MEMBERS)?.pop().and_then(|set| set.status?.update_revision))
}

pub async fn replace(cx: &Cx, is_due: fn(&Member) -> bool) -> anyhow::Result<Step> {
    let members = Members::ask(cx).await?;
    let due = members.all.iter().filter(|member| member.is_outdated && is_due(member));
    let next = due.min_by_key(|member| member.is_ready());
    // One that is not ready, as after a wrong image, serves nobody, and would keep the others waiting for ever.
    if let Some(trouble) = members.trouble().filter(|_| next.is_none_or(Member::is_ready)) {
        return again(trouble);
    }
    let Some(next) = next else { return Ok(Step::done()) };
    if next.pod.metadata.deletion_timestamp.is_none() {
        cx.delete(&next.pod).await?;
    }
    again(format!("replacing {}", next.pod.name_any()))
}

/// Valkey pauses writes until the replica has caught up, so none is lost.
pub async fn fail_over(cx: &Cx) -> anyhow::Result<Step> {
    let members = Members::ask(cx).await?;
    if let Some(trouble) = members.trouble() {
        return again(trouble);
    }
    let (leader, successor) =
        (members.leader().filter(|it| it.is_outdated), members.all.iter().find(|it| !it.is_outdated));
    let Some((leader, successor)) = leader.zip(successor) else { return Ok(Step::done()) };
    members
        .send(&leader.address, &["FAILOVER", "TO", &successor.address, &PORT.to_string(), "TIMEOUT", "5000"])
        .await?;
    cx.publish_event("FailingOver", &format!("from {} to {}", leader.pod.name_any(), successor.pod.name_any()));
    again(format!("handing over to {}", successor.pod.name_any()))
}
