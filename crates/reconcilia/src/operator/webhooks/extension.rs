//! Puts the declared webhooks and versions to work for the rest of the operator.

use std::{convert::Infallible, sync::Arc};

use anyhow::{Context, ensure};
use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceConversion, CustomResourceDefinition, WebhookConversion,
};
use serde_json::Value;
use tracing::instrument::WithSubscriber;

use super::{
    declared::DeclaredWebhooks,
    hooks::Hook,
    keeper::Keeper,
    manifests::{client_config, install_migration, install_webhooks},
    migration::Migration,
    named::{CONVERSION_PATH, SERVICE, Watched, configuration_kind, crd_kind, service_name},
    registration::Registration,
    removal::{remove_admission, remove_conversion},
    reviews::convert_one,
    server::Server,
    source::{Origin, Source},
    versions::Versions,
};
use crate::{
    cluster::{Cluster, Clusters, Permit, Protocol, connect},
    object::{Key, Kind, Namespaces},
    operator::{
        definition::Definition,
        error::Error,
        extension::{Connection, Extension, Removal, WebhookServer},
        listener::bind,
        options::WebhookUrl,
        reserved_thread::ReservedThread,
        site::Site,
    },
};

struct Webhooks {
    hooks: Vec<Hook>,
    versions: Vec<Arc<Versions>>,
    leaves_conversion: bool,
}

pub(in crate::operator) fn extension(operator: &Definition) -> anyhow::Result<Arc<dyn Extension>> {
    Ok(Arc::new(Webhooks::of(operator)?))
}

pub(in crate::operator) fn convert(operator: &Definition, object: Value, api_version: &str) -> anyhow::Result<Value> {
    convert_one(&Webhooks::of(operator)?.versions, object, api_version)
}

/// An operator that does nothing but convert for this one, which then leaves its CRDs alone.
pub(in crate::operator) fn take_conversion(operator: &mut Definition) -> Option<Definition> {
    let converted = Vec::from_iter(Webhooks::of(operator).ok()?.converted().map(|versions| versions.stored.clone()));
    operator.webhooks.leaves_conversion = true;
    let conversions = operator.webhooks.conversions.clone();
    (!converted.is_empty()).then(|| Definition {
        name: operator.name.clone(),
        crds: operator.crds_with_status(),
        webhooks: DeclaredWebhooks { conversions, stored: converted, ..DeclaredWebhooks::default() },
        extension: operator.extension,
        ..Definition::default()
    })
}

impl Webhooks {
    fn of(operator: &Definition) -> anyhow::Result<Self> {
        ensure!(!operator.observer, "an observer sends no write, so it can have neither webhooks nor a stored version");
        let (declared, crds) = (&operator.webhooks, operator.crds_with_status());
        let primaries = Vec::from_iter(operator.blueprints.iter().map(|blueprint| &blueprint.kind));
        let versions = Versions::all(declared, &crds, &primaries)?;
        let hooks = Hook::all(&declared.admissions, &versions, &crds, &primaries)?;
        Ok(Self { hooks, versions, leaves_conversion: declared.leaves_conversion })
    }

    fn converted(&self) -> impl Iterator<Item = &Arc<Versions>> {
        self.versions.iter().filter(|versions| versions.converter.is_needed())
    }

    /// The server and the keeper have a thread and a client of their own, which no reconciler can hold up.
    async fn start(&self, site: Site, connection: Connection) -> Result<Option<WebhookServer>, Error> {
        let Some(address) = site.options.webhook_listen.filter(|_| !self.hooks.is_empty()) else {
            if !self.hooks.is_empty() {
                tracing::info!("the webhooks are not served; outside a cluster that takes --webhook-url");
            }
            return Ok(None);
        };
        let thread = ReservedThread::start("webhooks").await?;
        let on_thread = thread.runtime.enter();
        let client = connection.server.map_or(Ok(connection.client), |server| connect(&server, Protocol::Http1));
        let client = client.map_err(|error| Error::Connect(format!("{error:#}")))?;
        let (listener, address) = bind(address, "--webhook-listen")?;
        tracing::info!("serving webhooks on {address}");
        let url = site.options.webhook_url.as_deref().map(WebhookUrl::parse).transpose().map_err(Error::Setup)?;

        let server = Arc::new(Server::new(
            &self.hooks,
            self.versions.clone(),
            client.clone(),
            connection.settings.metrics.clone(),
        ));
        let clusters = Clusters::new(client, connection.settings);
        let watch = |kind: Kind, key: Key| Watched::new(&clusters.home(), &kind, key);
        let origin = site.options.webhook_certs.clone().map(Origin::Folder).unwrap_or_else(|| {
            let (name, namespace) = (service_name(&site), &site.namespace);
            let host = url.as_ref().map_or_else(|| format!("{name}.{namespace}.svc"), |url| url.host.clone());
            Origin::Secret { secret: watch(Kind::secrets(), Key::new(namespace, &name)), host }
        });
        let phases =
            [true, false].into_iter().filter(|&mutates| self.hooks.iter().any(|it| it.admission.mutates == mutates));
        let configurations = phases.map(|mutates| watch(configuration_kind(mutates), Key::named(&site.name())));
        let crds =
            self.converted().filter(|_| !self.leaves_conversion).map(|versions| watch(crd_kind(), versions.key()));
        let registrations = configurations.chain(crds).map(Registration::new).collect();

        let (url, state) = (url.map(|url| url.for_port(address.port())), server.state.clone());
        let keeper = Keeper { site, url, clusters, source: Source::new(origin), registrations, server: server.clone() };
        tokio::spawn(server.serve(listener).with_current_subscriber());
        tokio::spawn(keeper.run().with_current_subscriber());
        drop(on_thread);
        Ok(Some(WebhookServer { state, _thread: thread }))
    }
}

impl Extension for Webhooks {
    fn crds(&self, site: &Site) -> Vec<CustomResourceDefinition> {
        let installed = |versions: &Arc<Versions>| {
            let mut crd = versions.crd.clone();
            let client_config = serde_json::from_value(client_config(site, CONVERSION_PATH)).ok();
            let webhook = Some(WebhookConversion { client_config, conversion_review_versions: vec!["v1".into()] });
            let conversion = CustomResourceConversion { strategy: "Webhook".into(), webhook };
            crd.spec.conversion = versions.converter.is_needed().then_some(conversion);
            if crd.spec.conversion.is_some() {
                crd.metadata.annotations.get_or_insert_default().insert(SERVICE.into(), service_name(site));
            }
            crd
        };
        self.versions.iter().map(installed).collect()
    }

    fn install(&self, site: &Site, manifests: &mut Vec<Value>) -> anyhow::Result<()> {
        install_migration(site, &self.versions, manifests);
        if self.hooks.is_empty() { Ok(()) } else { install_webhooks(site, &self.hooks, manifests) }
    }

    fn convert_input(&self, object: &mut Value) -> anyhow::Result<()> {
        let Some(versions) = self.converted().find(|versions| versions.converter.is_for(object)) else { return Ok(()) };
        if let Some(reconciled) = versions.reconciled.as_ref().filter(|kind| object["apiVersion"] != kind.api_version())
        {
            let converted = versions.converter.convert(object.clone(), reconciled.api_version())?;
            versions.converter.check_fits(object)?;
            *object = converted;
        }
        Ok(())
    }

    fn serve(&self, site: Site, connection: Connection) -> BoxFuture<'_, Result<Option<WebhookServer>, Error>> {
        self.start(site, connection).boxed()
    }

    fn migrate(&self, site: Site, connection: Connection, permit: Permit) -> BoxFuture<'static, Infallible> {
        let versions = self.versions.clone();
        Box::pin(async move {
            // Its failures are no part of the operator's readiness, so it keeps apart from the controllers' caches.
            let clusters = Clusters::new(connection.client, connection.settings);
            clusters.follow(&Namespaces::All);
            let keep = |versions: Arc<Versions>| {
                let labels = [("kind", versions.stored.qualified())];
                let remaining = clusters.settings.metrics.webhooks.unmigrated.get_or_create(&labels).clone();
                Migration::new(&site, versions, clusters.home(), permit.clone(), remaining)
                    .keep(clusters.settings.environment.clone())
            };
            join_all(versions.into_iter().map(keep)).await;
            std::future::pending().await
        })
    }

    fn removal(&self, site: Site, cluster: Arc<Cluster>, permit: Permit) -> BoxFuture<'_, anyhow::Result<Removal>> {
        let find = async move {
            let mut removal = Removal::default();
            for mutates in [false, true] {
                removal.first.extend(remove_admission(&site, mutates, cluster.clone(), permit.clone()).await?);
            }
            for versions in self.converted() {
                removal.last.extend(remove_conversion(&site, versions.clone(), cluster.clone(), permit.clone()).await?);
            }
            anyhow::Ok(removal)
        };
        find.map(|found| found.context("cannot tell which webhooks are installed")).boxed()
    }
}
