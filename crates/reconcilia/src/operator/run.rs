//! An operator from start to stop.

use std::{convert::Infallible, future::pending, pin::pin, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all, select_all},
};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;
use tracing::instrument::WithSubscriber;

use super::{
    binding_keeper::BindingKeeper,
    controllers::Controllers,
    definition::Definition,
    election::Election,
    error::Error,
    extension::{Connection, Serving},
    host::Host,
    listener::bind,
    namespaces::NamespaceFollower,
    options::Options,
    probes::Probes,
    reserved_thread::ReservedThread,
    site::Site,
    teardown_binding::TeardownBinding,
};
use crate::{
    cluster::{NOT_LEADER, Permit, Protocol, Term, connect},
    runtime,
};

type Shutdown = BoxFuture<'static, ()>;
/// Work beside the controllers' that only the leader does.
type Duty = Box<dyn FnOnce(Permit) -> BoxFuture<'static, Infallible> + Send>;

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
    let term = match (operator.observer, options.leader_elect) {
        (true, true) => return Err(Error::Setup("an observer sends no write, so it cannot hold a lease".into())),
        (true, false) => Term::Refused("this operator is an observer"),
        (false, true) => Term::Refused(NOT_LEADER),
        (false, false) => Term::Unlimited,
    };
    let extension = operator.extension()?;
    let site = Site::new(&operator.name, client.default_namespace(), &options);
    let may_have_bindings = !operator.finalizes_under_roles(&options).is_empty();
    let (binding, finalized) = (TeardownBinding::new(&operator.name, &options), operator.finalized_kinds());
    let sets = operator.namespaces.take();
    let needs_thread = options.listen.is_some() || matches!(host, Host::Program(_));
    let reserved = if needs_thread { Some(ReservedThread::start("lease-and-probes").await?) } else { None };
    let controllers = tokio::select! {
        biased;
        () = &mut shutdown => return Ok(()),
        controllers = Controllers::connect(operator, client.clone(), &options, term, &host) => controllers?,
    };
    let candidate =
        options.leader_elect.then(|| Candidate::new(&controllers, &client, &host, reserved.as_ref(), &options));
    let candidate = candidate.transpose()?;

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
        duties.push(Box::new(move |permit| extension.migrate(site, connection, permit)));
    }
    let serving = webhooks.as_ref().map(|webhooks| webhooks.state.clone());
    if let Some(serving) = serving.clone() {
        shutdown = shutdown.map(move |()| serving.change(Serving::begin_drain)).boxed();
    }

    let namespaces = NamespaceFollower::new(&controllers, client, &options, sets)?;
    if let Some((address, reserved)) = options.listen.zip(reserved.as_ref()) {
        let extra = candidate.iter().map(|it| it.election.cluster()).chain(namespaces.cluster()).collect();
        let _on_reserved_thread = reserved.runtime.enter();
        let (listener, address) = bind(address, "--listen")?;
        tracing::info!("listening on {address}");
        tokio::spawn(Probes::new(&controllers, extra, serving).serve(listener));
    }
    let result = reconcile(&controllers, namespaces, candidate, duties, &options, shutdown).await;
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
    candidate: Option<Candidate>,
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
        match &candidate {
            Some(candidate) => candidate.lead(controllers, duties, options, &mut shutdown).await,
            None => {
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

/// Runs the controllers until `shutdown`, and then lets them finish.
async fn work(
    controllers: &Controllers,
    duties: Vec<Duty>,
    permit: &Permit,
    options: &Options,
    shutdown: &mut Shutdown,
) {
    let run = |controller: &Arc<_>| runtime::run(Arc::clone(controller), permit.clone()).boxed();
    let mut running = pin!(join_all(controllers.all.iter().map(run)));
    let duties = select_all(duties.into_iter().map(|duty| duty(permit.clone())).chain([pending().boxed()]));
    tokio::select! {
        biased;
        () = shutdown => {}
        _ = &mut running, if !controllers.all.is_empty() => return,
        (never, ..) = duties => match never {},
    }
    tracing::info!("shutting down");
    controllers.stop();
    if tokio::time::timeout(options.shutdown_deadline, running).await.is_err() {
        tracing::warn!("handlers that were still running at the deadline are aborted");
    }
}

/// An election, and the tokio runtime that it runs on, where no handler can hold it up.
struct Candidate {
    election: Arc<Election>,
    runtime: Handle,
}

impl Candidate {
    fn new(
        controllers: &Controllers,
        shared: &kube::Client,
        host: &Host,
        reserved: Option<&ReservedThread>,
        options: &Options,
    ) -> Result<Self, Error> {
        let own = if let Host::Program(server) = host { reserved.map(|reserved| (server, reserved)) } else { None };
        let runtime = own.map_or_else(Handle::current, |(_, reserved)| reserved.runtime.clone());
        let _entered = runtime.enter();
        let client = match own {
            // A Lease cannot wait for HTTP/2's pings to find a dead connection.
            Some((server, _)) => {
                connect(server, Protocol::Http1).map_err(|error| Error::Connect(format!("{error:#}")))?
            }
            None => shared.clone(),
        };
        Ok(Self { election: Arc::new(Election::new(client, &controllers.shared, options)), runtime: runtime.clone() })
    }

    fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
        AbortOnDropHandle::new(self.runtime.spawn(task.with_current_subscriber()))
    }

    /// Waits for the Lease, works while it is ours, and hands it on at `shutdown`.
    async fn lead(
        &self,
        controllers: &Controllers,
        duties: Vec<Duty>,
        options: &Options,
        shutdown: &mut Shutdown,
    ) -> Result<(), Error> {
        let (acquired, on_acquired) = tokio::sync::oneshot::channel();
        let (election, permit) = (self.election.clone(), controllers.permit.clone());
        let mut holding = self.spawn(async move {
            election.acquire(&permit).await;
            let _ = acquired.send(());
            election.keep(&permit).await
        });
        tokio::select! {
            biased;
            // If the task has ended instead, that is reported below.
            _ = on_acquired => {}
            () = &mut *shutdown => return Ok(()),
        }
        let work = async {
            let permit = controllers.permit.granted_in(controllers.shared.clusters.relist().await);
            work(controllers, duties, &permit, options, shutdown).await;
        };
        let lost = tokio::select! {
            biased;
            why = &mut holding => Some(why.unwrap_or_else(|error| error.to_string())),
            () = work => None,
        };
        controllers.permit.set_term(Term::Revoked(NOT_LEADER));
        controllers.stop();
        let _ = tokio::time::timeout(self.election.margin(), controllers.wait_for_daemons()).await;
        controllers.abort();
        if let Some(why) = lost {
            return Err(Error::LostLease(why));
        }
        // The renewals end with the permit. None may overtake the release.
        let _ = holding.await;
        let election = self.election.clone();
        let _ = self.spawn(async move { election.release().await }).await;
        Ok(())
    }
}
