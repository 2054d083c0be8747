//! An operator from start to stop.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};

use super::{
    binding_keeper::BindingKeeper,
    candidate::Candidate,
    controllers::Controllers,
    definition::Definition,
    error::Error,
    extension::{Connection, Serving},
    host::Host,
    lease_runtime::LeaseRuntime,
    listener::bind,
    namespaces::NamespaceFollower,
    options::Options,
    permissions::Permissions,
    probes::Probes,
    reserved_thread::ReservedThread,
    shards::Replica,
    site::Site,
    teardown_binding::TeardownBinding,
    work::{Duty, Shutdown, for_one, work},
};
use crate::cluster::{Cluster, NOT_LEADER, Term};

/// How a replica comes by its permit.
enum Role {
    Alone,
    Candidate(Candidate),
    Shard(Replica),
}

impl Role {
    /// The clusters through which its Leases are watched.
    fn clusters(&self) -> Vec<Arc<Cluster>> {
        match self {
            Self::Alone => Vec::new(),
            Self::Candidate(candidate) => vec![candidate.cluster()],
            Self::Shard(replica) => replica.clusters().into(),
        }
    }
}

/// It is boxed so that it is compiled here once, and not again in each operator's crate.
pub(super) fn run(
    operator: Definition,
    client: kube::Client,
    host: Host,
    options: Options,
    shutdown: Shutdown,
) -> BoxFuture<'static, Result<(), Error>> {
    Box::pin(run_until(operator, client, host, options, shutdown))
}

async fn run_until(
    mut operator: Definition,
    client: kube::Client,
    host: Host,
    options: Options,
    mut shutdown: Shutdown,
) -> Result<(), Error> {
    let term = match (operator.observer, options.has_lease()) {
        (true, true) => return Err(Error::Setup("an observer sends no write, so it cannot hold a lease".into())),
        (true, false) => Term::Refused("this operator is an observer"),
        (false, true) => Term::Refused(NOT_LEADER),
        (false, false) => Term::Unlimited,
    };
    let extension = operator.extension()?;
    let site = Site::new(&operator.name, client.default_namespace(), &options);
    let may_have_bindings = !operator.finalizes_under_roles(&options).is_empty();
    let (binding, finalized) = (TeardownBinding::new(&operator.name, &options), operator.finalized_kinds());
    let own_namespace = options.lease_namespace.as_deref().unwrap_or(client.default_namespace());
    let permissions = || Permissions::of(&operator, Site::new(&operator.name, own_namespace, &options));
    let permissions = options.check_permissions.then(permissions).transpose()?;
    let sets = operator.namespaces.take();
    let needs_thread = options.listen.is_some() || matches!(host, Host::Program(_));
    let reserved = if needs_thread { Some(ReservedThread::start("lease-and-probes").await?) } else { None };
    let connect = async {
        let controllers = Controllers::connect(operator, client.clone(), &options, term, &host).await?;
        if let Some(permissions) = permissions {
            permissions.check(&client).await?;
        }
        Ok::<_, Error>(controllers)
    };
    let controllers = tokio::select! {
        biased;
        () = &mut shutdown => return Ok(()),
        controllers = connect => controllers?,
    };
    let lease_runtime = || LeaseRuntime::new(&client, &host, reserved.as_ref());
    let role = match options {
        Options { shard: true, .. } => Role::Shard(Replica::new(&controllers, lease_runtime()?, &options)),
        Options { leader_elect: true, .. } => Role::Candidate(Candidate::new(&controllers, lease_runtime()?, &options)),
        _ => Role::Alone,
    };

    let (mut duties, mut webhooks) = (Vec::<Duty>::new(), None);
    if may_have_bindings {
        let keeper = Arc::new(BindingKeeper::new(binding, client.clone(), &controllers, &finalized));
        duties.push(Box::new(|permit| keeper.run(permit)));
    }
    if let Some(extension) = extension {
        let server = if let Host::Program(server) = &host { Some((**server).clone()) } else { None };
        let connection =
            Connection { client: client.clone(), server, settings: controllers.shared.clusters.settings.clone() };
        // Filling the caches may take conversion, so this comes first.
        webhooks = extension.serve(site.clone(), connection.clone()).await?;
        let migrate = move |permit| extension.migrate(site.clone(), connection.clone(), permit);
        duties.push(for_one(controllers.shared.share().clone(), migrate));
    }
    let serving = webhooks.as_ref().map(|webhooks| webhooks.state.clone());
    if let Some(serving) = serving.clone() {
        shutdown = shutdown.map(move |()| serving.change(Serving::begin_drain)).boxed();
    }

    let namespaces = NamespaceFollower::new(&controllers, client, &options, sets)?;
    if let Some((address, reserved)) = options.listen.zip(reserved.as_ref()) {
        let extra = role.clusters().into_iter().chain(namespaces.cluster()).collect();
        let _on_reserved_thread = reserved.runtime.enter();
        let (listener, address) = bind(address, "--listen")?;
        tracing::info!("listening on {address}");
        tokio::spawn(Probes::new(&controllers, extra, serving).serve(listener));
    }
    let result = reconcile(&controllers, namespaces, role, duties, &options, shutdown).await;
    drop(controllers);
    if let Some(webhooks) = webhooks {
        webhooks.drain(options.webhook_drain).await;
    }
    result
}

/// Fills the caches, and works for as long as this replica may.
async fn reconcile(
    controllers: &Controllers,
    mut namespaces: NamespaceFollower<'_>,
    role: Role,
    duties: Vec<Duty>,
    options: &Options,
    mut shutdown: Shutdown,
) -> Result<(), Error> {
    tokio::select! {
        biased;
        () = &mut shutdown => return Ok(()),
        () = namespaces.start(), if !options.webhooks_only => {}
    }
    let work = async {
        match &role {
            Role::Shard(replica) => replica.serve(controllers, duties, options, shutdown).await,
            Role::Candidate(candidate) => candidate.lead(controllers, duties, options, shutdown).await,
            Role::Alone => {
                work(controllers, duties, &controllers.permit, options, &mut shutdown).await;
                Ok(())
            }
        }
    };
    tokio::select! {
        biased;
        never = namespaces.follow() => match never {},
        result = work => result,
    }
}
