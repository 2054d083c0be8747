//! ValidatingAdmissionPolicies, which Kubernetes 1.29 has only as a beta that is turned off.

use reconcilia_test::Cluster;

use super::*;

async fn has_only_the_beta() -> bool {
    cluster().await.client().await.unwrap().apiserver_version().await.unwrap().minor == "29"
}

/// A control plane of the test's own, with no CRD and no controller.
pub async fn bare_cluster_with_policies() -> Cluster {
    let flags = [
        "--feature-gates=ValidatingAdmissionPolicy=true",
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
    ];
    Cluster::start(&if has_only_the_beta().await { flags.map(String::from).to_vec() } else { Vec::new() })
        .await
        .unwrap()
}

/// The same, with all that the shared cluster has.
pub async fn cluster_with_policies() -> Cluster {
    let cluster = bare_cluster_with_policies().await;
    prepare(&cluster).await;
    cluster
}

impl World<'_> {
    /// Makes a policy that denies, and returns its binding. It is in force a little later.
    pub async fn policy(&self, spec: Value) -> Obj {
        let version =
            format!("admissionregistration.k8s.io/{}", if has_only_the_beta().await { "v1beta1" } else { "v1" });
        let kind = (&*version, "ValidatingAdmissionPolicy", "validatingadmissionpolicies");
        self.at(kind, "", &self.home).create(json!({"spec": spec})).await;
        let kind = (&*version, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings");
        self.at(kind, "", &self.home)
            .create(json!({"spec": {"policyName": self.home, "validationActions": ["Deny"]}}))
            .await
    }
}
