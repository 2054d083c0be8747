//! What one pass desires: which node claims which object, and so what is surplus.
//!
//! A plan is filled in node by node, because a node's desired function may read what its parents made.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::Arc,
};

use anyhow::anyhow;

use crate::{
    failure::Retry,
    object::{Address, Allowance, ClusterId, Key, Kind},
    ownership::Owned,
};

/// What a plan needs to know of a declared node.
pub(crate) struct PlannedNode {
    pub name: String,
    pub parents: Vec<usize>,
    /// The kinds of the objects that it may make, if it makes any.
    pub makes: Option<Allowance>,
    /// Whether it may make both Pods and what they use.
    pub is_mixed: bool,
    /// Whether it stands for the claims of StatefulSets.
    pub keeps_claims: bool,
}

impl PlannedNode {
    fn may_make(&self, kind: &Kind) -> bool {
        self.makes.as_ref().is_some_and(|makes| makes.allows_kind(kind))
    }

    fn shares_a_kind_with(&self, other: &Self) -> bool {
        self.makes.as_ref().zip(other.makes.as_ref()).is_some_and(|(these, those)| these.overlaps(those))
    }
}

/// How a node's part in a pass has ended, or would have.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Ready,
    NotReady,
    Excluded,
    Inactive,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// It may yet say what it desires.
    Pending,
    Computed,
    /// It will not say in this pass, because it or an ancestor is excluded, has failed or is not ready.
    HeldBack,
    /// It or an ancestor is not active, so it keeps what it has and wants nothing more.
    Inactive,
}

/// The node that desires an object, and where in its list that first stands.
#[derive(Clone, Copy)]
struct Claim {
    node: usize,
    position: usize,
}

pub(crate) struct Plan {
    nodes: Arc<[PlannedNode]>,
    stages: Vec<Stage>,
    endings: Vec<Option<Ending>>,
    /// The nodes that are holding a change back.
    holding: Vec<usize>,
    claims: BTreeMap<Address, Claim>,
    /// The kinds that a quota has refused, each with the namespace and an empty name.
    over_quota: BTreeSet<Address>,
}

impl Plan {
    /// Parents come before their children in `nodes`.
    pub fn new(nodes: Arc<[PlannedNode]>) -> Self {
        let (stages, endings) = (vec![Stage::Pending; nodes.len()], vec![None; nodes.len()]);
        Self { stages, endings, holding: Vec::new(), nodes, claims: BTreeMap::new(), over_quota: BTreeSet::new() }
    }

    /// Whether every earlier node of the same kind has had its say. Of two nodes that desire one object the earlier
    /// gets it, whichever is quicker, so a node must not [`claim`](Self::claim) before this holds.
    pub fn may_claim(&self, node: usize) -> bool {
        let mut earlier = self.nodes[..node].iter().zip(&self.stages);
        earlier.all(|(other, stage)| *stage != Stage::Pending || !other.shares_a_kind_with(&self.nodes[node]))
    }

    /// Takes in all that a node desires. It returns each object that the node gets, and an error for each other.
    pub fn claim<'a, T: AsRef<Key> + PartialEq>(
        &mut self,
        node: usize,
        cluster: ClusterId,
        kind: &Kind,
        desired: &'a [T],
    ) -> Vec<anyhow::Result<&'a T>> {
        self.claim_at(node, desired, |object| Address::new(cluster, kind, object.as_ref()))
    }

    /// The same for objects of several kinds.
    pub fn claim_at<'a, T: PartialEq>(
        &mut self,
        node: usize,
        desired: &'a [T],
        address_of: impl Fn(&T) -> Address,
    ) -> Vec<anyhow::Result<&'a T>> {
        self.stages[node] = Stage::Computed;
        let mut claimed = Vec::new();
        for (position, object) in desired.iter().enumerate() {
            let address = address_of(object);
            let twice = |how: &str| Err(Retry::never(anyhow!("{address} is desired twice, {how}")));
            match self.claims.entry(address.clone()) {
                Entry::Vacant(free) => {
                    free.insert(Claim { node, position });
                    claimed.push(Ok(object));
                }
                Entry::Occupied(taken) if taken.get().node != node => {
                    claimed.push(twice(&format!("also by node {}", self.nodes[taken.get().node].name)));
                }
                Entry::Occupied(taken) if desired.get(taken.get().position) == Some(object) => {}
                Entry::Occupied(_) => claimed.push(twice("with different content")),
            }
        }
        claimed
    }

    /// Takes note that a node desires more than it has claimed, so that nothing of its kinds is surplus.
    pub fn leave_undecided(&mut self, node: usize) {
        self.stages[node] = Stage::HeldBack;
    }

    /// Takes note that a node has ended. Unless it is ready, none of its descendants will run.
    pub fn end(&mut self, node: usize, ending: Ending) {
        if ending == Ending::Ready {
            self.endings[node] = Some(ending);
            return;
        }
        for held in self.descendants(node).into_iter().chain([node]) {
            if self.stages[held] == Stage::Pending {
                self.stages[held] = Stage::HeldBack;
            }
            if ending == Ending::Excluded || !matches!(self.endings[held], Some(Ending::Excluded | Ending::Inactive)) {
                self.endings[held] = Some(ending);
            }
        }
    }

    /// Takes note that a node and its descendants are left alone. This must come before any node runs.
    pub fn deactivate(&mut self, node: usize) {
        for inactive in self.descendants(node).into_iter().chain([node]) {
            if self.endings[inactive] != Some(Ending::Excluded) {
                (self.stages[inactive], self.endings[inactive]) = (Stage::Inactive, Some(Ending::Inactive));
            }
        }
    }

    pub fn is_inactive(&self, node: usize) -> bool {
        self.endings[node] == Some(Ending::Inactive)
    }

    /// Whether an object of this kind that no node claims may be an inactive node's.
    pub fn may_be_left_alone(&self, kind: &Kind) -> bool {
        (0..self.nodes.len()).any(|node| self.is_inactive(node) && self.nodes[node].may_make(kind))
    }

    pub fn note_holding(&mut self, node: usize) {
        self.holding.push(node);
    }

    /// Whether a node that has ended is not yet as the spec asks. It may be ready with a value that is held back.
    pub fn is_behind(&self, node: usize) -> bool {
        let has_old_value = || self.holding.iter().any(|&held| held == node || self.descendants(held).contains(&node));
        self.endings[node] == Some(Ending::NotReady) || self.endings[node] == Some(Ending::Ready) && has_old_value()
    }

    pub fn ending(&self, node: usize) -> Option<Ending> {
        self.endings[node]
    }

    fn descendants(&self, node: usize) -> Vec<usize> {
        let mut found = Vec::new();
        for later in node + 1..self.nodes.len() {
            if self.nodes[later].parents.iter().any(|parent| *parent == node || found.contains(parent)) {
                found.push(later);
            }
        }
        found
    }

    /// Takes note that a quota has refused an object, so that a surplus one of its kind is in its way.
    pub fn note_full_quota(&mut self, refused: &Address) {
        self.over_quota.insert(refused.collection());
    }

    /// A node whose Pods may still use a surplus object, because it is `unsettled` and comes after the object's node,
    /// or is that node and mixed.
    pub fn consumer(&self, owned: &Owned, unsettled: &[bool]) -> Option<&str> {
        const CONSUMED: [&str; 4] = ["ConfigMap", "Secret", "PersistentVolumeClaim", "ServiceAccount"];
        let kind = &owned.address.kind;
        if !CONSUMED.iter().any(|name| kind.is("", name))
            || owned.object.deleting
            || self.over_quota.contains(&owned.address.collection())
        {
            return None;
        }
        // The objects of a node that was renamed are now those of some node of their kind.
        let own = self.nodes.iter().position(|node| node.name == owned.marker.node);
        let is_maker = |node: &usize| own.map_or(self.nodes[*node].may_make(kind), |own| own == *node);
        let users_of =
            |node: usize| self.descendants(node).into_iter().chain(self.nodes[node].is_mixed.then_some(node));
        (0..self.nodes.len())
            .filter(is_maker)
            .flat_map(users_of)
            .find(|&node| unsettled[node])
            .map(|node| &*self.nodes[node].name)
    }

    pub fn is_claimed(&self, address: &Address) -> bool {
        self.claims.contains_key(address)
    }

    /// A node of this kind that is not `leaving` and has not said what it desires. An object may be moving to it.
    pub fn undecided(&self, kind: &Kind, leaving: &[bool]) -> Option<&str> {
        let is_undecided = |&node: &usize| {
            !leaving[node]
                && matches!(self.stages[node], Stage::Pending | Stage::HeldBack)
                && self.nodes[node].may_make(kind)
        };
        (0..self.nodes.len()).find(is_undecided).map(|node| &*self.nodes[node].name)
    }

    /// Whether a node has said all that it desires, or is excluded.
    pub fn has_decided(&self, node: usize) -> bool {
        self.stages[node] == Stage::Computed || self.endings[node] == Some(Ending::Excluded)
    }

    /// The kinds that are claimed in a cluster, as in `Deployment.apps`.
    pub fn claimed_kinds(&self, cluster: ClusterId) -> BTreeSet<String> {
        let mut kinds = Vec::from_iter(self.claims.keys().filter(|it| it.cluster == cluster).map(|it| &it.kind));
        kinds.dedup();
        kinds.into_iter().map(Kind::qualified).collect()
    }

    /// Whether a mixed node that is not excluded may want objects of a kind such as `Deployment.apps`, and has not said so.
    ///
    /// One that has failed may have done so for a kind that it is no longer allowed.
    pub fn may_yet_want(&self, qualified: &str) -> bool {
        let mut mixed = (0..self.nodes.len()).filter(|&node| self.nodes[node].is_mixed);
        mixed.any(|node| match self.stages[node] {
            _ if self.endings[node] == Some(Ending::Excluded) => false,
            Stage::Pending => self.nodes[node].makes.as_ref().is_some_and(|makes| makes.allows_qualified(qualified)),
            Stage::HeldBack | Stage::Inactive => true,
            Stage::Computed => false,
        })
    }

    /// Whether an object is a Namespace or a CRD whose deletion would take a claimed object along.
    fn holds_a_claim(&self, Address { cluster, kind, key }: &Address) -> bool {
        let claimed = || self.claims.keys().filter(|claimed| claimed.cluster == *cluster);
        let group = key.name().split_once('.').map(|(_, group)| group);
        let is_of_crd =
            |it: &Kind| Some(it.group()) == group && (it.plural().is_empty() || it.resource() == key.name());
        kind.is_crd() && claimed().any(|claimed| is_of_crd(&claimed.kind))
            || kind.is("", "Namespace") && claimed().any(|claimed| claimed.key.namespace() == Some(key.name()))
    }

    /// Whether pruning removes an object. The objects of an `excluded` node go in the graph's order instead.
    ///
    /// No node lists the claims of a StatefulSet, so they stay for as long as any node stands for such claims.
    pub fn is_surplus(&self, owned: &Owned, excluded: &[bool]) -> bool {
        let node = self.nodes.iter().position(|node| node.name == owned.marker.node);
        let is_kept = owned.marker.stateful_set.is_some() && self.nodes.iter().any(|node| node.keeps_claims);
        let is_wanted_by_mixed = node.filter(|&node| self.nodes[node].is_mixed).is_some_and(|node| {
            self.stages[node] != Stage::Computed || !owned.marker.retain && self.holds_a_claim(&owned.address)
        });
        let is_left_alone = node.map_or_else(|| self.may_be_left_alone(&owned.address.kind), |it| self.is_inactive(it));
        !self.is_claimed(&owned.address)
            && !is_left_alone
            && !is_kept
            && !is_wanted_by_mixed
            && node.is_none_or(|node| !excluded[node])
            && self.undecided(&owned.address.kind, excluded).is_none()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plan::fixtures::{address, marker, owned};

    const PARENT: usize = 0;
    const MAPS: usize = 1;
    const LATER: usize = 2;

    /// Two nodes of ConfigMaps, of which the first comes after an observed node.
    fn plan() -> Plan {
        let node = |name: &str, parents, makes| PlannedNode {
            name: name.into(),
            parents,
            makes,
            is_mixed: false,
            keeps_claims: false,
        };
        let maps = || Some(Allowance::only([address("").kind]));
        Plan::new(
            [node("parent", vec![], None), node("maps", vec![PARENT], maps()), node("later", vec![], maps())].into(),
        )
    }

    /// A key, and what stands for the content.
    #[derive(PartialEq)]
    struct Item(Key, &'static str);

    impl AsRef<Key> for Item {
        fn as_ref(&self) -> &Key {
            &self.0
        }
    }

    fn desired(name: &str, content: &'static str) -> Item {
        Item(address(name).key, content)
    }

    fn claim(plan: &mut Plan, node: usize, desired: &[Item]) -> Vec<String> {
        let claimed = plan.claim(node, ClusterId::HOME, &address("").kind, desired).into_iter();
        claimed.map(|it| it.map_or_else(|error| error.to_string(), |item| format!("ConfigMap {}", item.0))).collect()
    }

    #[test]
    fn a_node_claims_only_after_the_earlier_nodes_of_its_kind_and_loses_to_them() {
        let mut plan = plan();
        assert!(plan.may_claim(MAPS) && !plan.may_claim(LATER));
        assert_eq!(claim(&mut plan, MAPS, &[desired("a", "1")]), ["ConfigMap home/a"]);
        assert!(plan.may_claim(LATER));
        assert_eq!(
            claim(&mut plan, LATER, &[desired("a", "1"), desired("b", "1")]),
            ["ConfigMap home/a is desired twice, also by node maps", "ConfigMap home/b"]
        );
    }

    #[test]
    fn a_node_does_not_wait_for_one_that_its_parent_holds_back() {
        let mut plan = plan();
        plan.end(PARENT, Ending::NotReady);
        assert!(plan.may_claim(LATER));
    }

    #[test]
    fn one_node_may_list_an_object_twice_only_alike() {
        assert_eq!(
            claim(&mut plan(), MAPS, &[desired("a", "1"), desired("a", "1"), desired("a", "2")]),
            ["ConfigMap home/a", "ConfigMap home/a is desired twice, with different content"]
        );
    }

    #[test]
    fn nothing_is_surplus_while_a_node_of_its_kind_may_want_it() {
        let (mut plan, none) = (plan(), [false; 3]);
        let (kept, dropped) = (owned(marker("a"), json!({})), owned(marker("b"), json!({})));
        claim(&mut plan, MAPS, &[desired("a", "1")]);
        plan.end(LATER, Ending::NotReady);
        assert!(!plan.is_surplus(&dropped, &none));
        assert!(plan.is_surplus(&dropped, &[false, false, true]));
        assert!(!plan.is_surplus(&dropped, &[false, true, true]));
        claim(&mut plan, LATER, &[]);
        assert!(plan.is_surplus(&dropped, &none) && !plan.is_surplus(&kept, &none));
    }
}
