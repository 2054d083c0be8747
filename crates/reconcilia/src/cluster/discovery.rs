//! What the server serves.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{
    client::{Call, Client},
    error::{ApiError, Cause},
};
use crate::object::{Kind, TypeName, escape, version_path};

pub(super) async fn ping(client: &Client) -> Result<(), ApiError> {
    let action = "reach the API server".to_owned();
    match document::<IgnoredAny>(client, "/api".into()).await {
        Ok(Some(_)) => Ok(()),
        Err(Cause::Refused(refusal)) if matches!(refusal.code, 403 | 429 | 500..) => Ok(()),
        Ok(None) => Err(ApiError { action, cause: Cause::NotSent("what answers is not Kubernetes".into()) }),
        Err(cause) => Err(ApiError { action, cause }),
    }
}

/// Finds a kind such as `Deployment.apps` at any version. `None` means that the server said it serves none.
pub(super) async fn find_kind(client: &Client, qualified: &str) -> Result<Option<Kind>, ApiError> {
    let (name, group) = qualified.split_once('.').unwrap_or((qualified, ""));
    let find = async {
        let versions = match group {
            "" => vec!["v1".to_owned()],
            group => {
                let served = document::<APIGroup>(client, format!("/apis/{}", escape(group))).await?;
                served.into_iter().flat_map(|group| group.versions).map(|version| version.group_version).collect()
            }
        };
        for version in versions {
            if let Some(found) = find_in(client, &version, name).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    };
    find.await.map_err(|cause| ApiError { action: format!("discover {qualified}"), cause })
}

pub(super) async fn find_version(client: &Client, type_name: &TypeName) -> Result<Option<Kind>, ApiError> {
    let found = find_in(client, type_name.api_version(), type_name.name()).await;
    found.map_err(|cause| ApiError { action: format!("discover {type_name}"), cause })
}

async fn find_in(client: &Client, api_version: &str, name: &str) -> Result<Option<Kind>, Cause> {
    let list = document::<APIResourceList>(client, version_path(api_version)).await?;
    let mut resources = list.into_iter().flat_map(|list| list.resources);
    let found = resources.find(|resource| resource.kind == name && !resource.name.contains('/'));
    Ok(found.map(|found| Kind::new(api_version, name, &found.name, found.namespaced)))
}

pub(super) async fn serves(client: &Client, kind: &Kind, api_version: &str) -> Result<bool, ApiError> {
    let list = document::<APIResourceList>(client, version_path(api_version)).await;
    let list = list.map_err(|cause| ApiError { action: format!("discover {api_version}"), cause })?;
    Ok(list.iter().flat_map(|list| &list.resources).any(|resource| resource.name == kind.plural()))
}

pub(super) async fn document<T: DeserializeOwned>(client: &Client, path: String) -> Result<Option<T>, Cause> {
    match client.fetch(&Call::get(path, None, None)).await {
        Ok(reply) => serde_json::from_slice(reply.body()).map(Some).map_err(|error| Cause::garbled(&error)),
        Err(Cause::NotServed) => Ok(None),
        Err(cause) => Err(cause),
    }
}
