//! The key that makes a marker proof. Whoever may patch an object can plant a marker on it, but cannot sign one.
//!
//! A signature has to cover the object's uid, or it would hold for any later object of that name too. The server chooses the
//! uid, so a new object has a provisional signature until its second write.

use base64::{Engine, engine::general_purpose::STANDARD};
use ring::hmac;
use serde_json::{Value, json};

use super::{
    co_owners::CoOwner,
    marker::{Marker, Signature},
    owner::Owner,
};
use crate::json::{digest, digest_of};

/// How far a marker can be believed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Proof {
    None,
    /// We have written it for some object of this name.
    Provisional,
    Whole,
}

pub(crate) struct SigningKey {
    pub bytes: [u8; 32],
    key: hmac::Key,
}

impl SigningKey {
    pub fn new(bytes: [u8; 32]) -> Self {
        Self { bytes, key: hmac::Key::new(hmac::HMAC_SHA256, &bytes) }
    }

    pub fn sign(&self, marker: Marker, uid: &str) -> Marker {
        self.sign_with(marker, Some(uid), None)
    }

    /// For an object that `account`, or else the operator, is about to create.
    pub fn sign_new(&self, marker: Marker, account: Option<&str>) -> Marker {
        self.sign_with(marker, None, account)
    }

    /// Changes the marker of the object with this uid, which is then as much proof as it was.
    pub fn amend(&self, marker: &mut Marker, uid: &str, change: impl FnOnce(&mut Marker)) {
        let (proof, account) = (self.verify(marker, uid), marker.signed.as_ref().and_then(|it| it.account.clone()));
        change(marker);
        if proof != Proof::None {
            *marker = self.sign_with(marker.clone(), (proof == Proof::Whole).then_some(uid), account.as_deref());
        }
    }

    fn sign_with(&self, mut marker: Marker, uid: Option<&str>, account: Option<&str>) -> Marker {
        let mac = STANDARD.encode(hmac::sign(&self.key, message(&marker, uid, account).as_bytes()));
        marker.signed = Some(Box::new(Signature { account: account.map(Into::into), mac }));
        marker
    }

    /// `uid` is that of the object which has the marker.
    pub fn verify(&self, marker: &Marker, uid: &str) -> Proof {
        let Some(Signature { account, mac }) = marker.signed.as_deref() else { return Proof::None };
        let mac = STANDARD.decode(mac).unwrap_or_default();
        let holds = |uid| hmac::verify(&self.key, message(marker, uid, account.as_deref()).as_bytes(), &mac).is_ok();
        if holds(Some(uid)) {
            Proof::Whole
        } else if holds(None) {
            Proof::Provisional
        } else {
            Proof::None
        }
    }

    /// A digest against which nobody without the key can test a guess.
    pub fn private_digest(&self, content: Value) -> String {
        digest(hmac::sign(&self.key, digest_of(content).as_bytes()).as_ref())
    }
}

/// It has only lists, since the order of a map's keys depends on serde_json's features.
fn message(marker: &Marker, uid: Option<&str>, account: Option<&str>) -> String {
    let owners =
        marker.entries().into_iter().map(|CoOwner { owner: Owner { id, uid }, node, retain, retainable, .. }| {
            json!([id.group, id.kind, id.namespace, id.name, uid, node, retain, retainable])
        });
    let was_retained = marker.shared.as_ref().is_some_and(|shared| shared.retain);
    let object = [&marker.object.group, &marker.object.kind, &marker.object.namespace, &marker.object.name];
    json!([marker.operator, Vec::from_iter(owners), was_retained, object, uid, account]).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ownership::{Identity, ObjectId};

    fn marker(owner: &str) -> Marker {
        let id = |kind: &str, name: &str| ObjectId {
            group: String::new(),
            kind: kind.into(),
            namespace: "a".into(),
            name: name.into(),
        };
        let (identity, owner) = (Identity::new("op", "default"), id("Site", owner));
        Marker::new(&identity, Owner { id: owner, uid: "u".into() }, "node", false, id("Secret", "s"))
    }

    /// Clusters hold these signatures. They must verify in every release.
    #[test]
    fn a_signature_is_as_documented_and_leaves_the_version_as_it_is() {
        assert_eq!(
            message(&marker("m"), Some("1"), None),
            r#"["op",[["","Site","a","m","u","node",false,false]],false,["","Secret","a","s"],"1",null]"#
        );
        let text = SigningKey::new([7; 32]).sign(marker("m"), "1").text();
        assert_eq!(
            text,
            marker("m").text().replace("}}", r#"},"signed":{"mac":"orPZafq/iNYou5IfO1yA3Z5rPEsUH+Fz2LfNmqGyIbM="}}"#)
        );
    }

    #[test]
    fn a_signature_holds_for_one_key_one_object_and_one_set_of_owners() {
        let key = SigningKey::new([7; 32]);
        let (whole, new) = (key.sign(marker("m"), "1"), key.sign_new(marker("m"), Some("deployer")));
        assert_eq!(
            [&whole, &new, &marker("m")].map(|it| key.verify(it, "1")),
            [Proof::Whole, Proof::Provisional, Proof::None]
        );
        assert_eq!((key.verify(&whole, "2"), SigningKey::new([8; 32]).verify(&whole, "1")), (Proof::None, Proof::None));

        let both = marker("n").shared_for("1".into()).joining(&marker("m").shared_for("1".into()));
        let (both, mut other_account, mut other_object) = (key.sign(both, "1"), new.clone(), new);
        other_account.signed.as_mut().unwrap().account = Some("admin".into());
        other_object.object.name = "t".into();
        let mut forgeries = [marker("n"), both.without_owner(false).unwrap(), other_account, other_object];
        (forgeries[0].signed, forgeries[1].signed) = (whole.signed, both.signed.clone());
        assert!(forgeries.iter().all(|forged| key.verify(forged, "1") == Proof::None));
        assert!(both.views().iter().all(|view| key.verify(view, "1") == Proof::Whole));
    }

    #[test]
    fn only_the_key_can_change_the_node_or_the_retention_and_that_adds_no_proof() {
        let key = SigningKey::new([7; 32]);
        let changes: [fn(&mut Marker); 4] = [
            |it| it.node = "other".into(),
            |it| it.retain = true,
            |it| it.retainable = true,
            |it| it.shared.as_mut().unwrap().retain = true,
        ];
        let plain = marker("m").shared_for("1".into());
        let all = [key.sign(plain.clone(), "1"), key.sign_new(plain.clone(), Some("deployer")), plain];
        for (marker, change) in all.iter().flat_map(|marker| changes.map(|change| (marker, change))) {
            let (mut forged, mut amended) = (marker.clone(), marker.clone());
            change(&mut forged);
            key.amend(&mut amended, "1", change);
            assert_eq!((key.verify(&forged, "1"), key.verify(&amended, "1")), (Proof::None, key.verify(marker, "1")));
        }
    }
}
