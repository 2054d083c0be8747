//! The operator under check, and how to start and kill it.

use std::{
    ffi::{OsStr, OsString},
    process::Command,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use reconcilia::{Operator, Options};
use tokio_util::task::AbortOnDropHandle;

use super::Stage;
use crate::{Process, Proxy};

const GRACE: Duration = Duration::from_millis(200);

type Start = Box<dyn Fn(kube::Client, Stage) -> BoxFuture<'static, ()> + Send + Sync>;

/// An operator that the checker can start again and again.
pub struct Subject(Form);

enum Form {
    Program(Vec<OsString>),
    Task(Start),
}

pub(super) enum Instance {
    Process(Process),
    Task(AbortOnDropHandle<()>),
}

impl Subject {
    /// A binary built on `Operator::main`, which is killed with SIGKILL. `arguments` start with `run`.
    pub fn program(path: impl AsRef<OsStr>, arguments: &[&str]) -> Self {
        Self(Form::Program([path.as_ref().into()].into_iter().chain(arguments.iter().map(Into::into)).collect()))
    }

    /// An operator that runs in the test's process.
    pub fn operator(build: impl Fn() -> Operator + Send + Sync + 'static) -> Self {
        Self::task(move |client, stage| {
            let mut options = Options::default();
            (options.watch_namespaces, options.selector) = stage.scope();
            (options.instance, options.orphan_grace) = (stage.namespace(0), GRACE);
            build().run(client, options, std::future::pending()).map(|ended| eprintln!("the operator ended: {ended:?}"))
        })
    }

    /// Any other controller, as a future that is dropped to kill it. It must keep to the stage's primaries.
    pub fn task<F: Future<Output = ()> + Send + 'static>(
        start: impl Fn(kube::Client, Stage) -> F + Send + Sync + 'static,
    ) -> Self {
        Self(Form::Task(Box::new(move |client, stage| start(client, stage).boxed())))
    }

    pub(super) async fn start(&self, proxy: &Proxy, stage: &Stage) -> anyhow::Result<Instance> {
        Ok(match &self.0 {
            Form::Task(start) => {
                Instance::Task(AbortOnDropHandle::new(tokio::spawn(start(proxy.client().await?, stage.clone()))))
            }
            Form::Program(words) => {
                let (mut command, (namespaces, selector)) = (Command::new(&words[0]), stage.scope());
                command
                    .args(&words[1..])
                    .args(namespaces.iter().map(|namespace| format!("--watch-namespace={namespace}")));
                command.args([format!("--selector={selector}"), format!("--instance={}", stage.namespace(0))]);
                command.args([format!("--orphan-grace={}ms", GRACE.as_millis()), "--listen=127.0.0.1:0".into()]);
                Instance::Process(Process::start(command.env("KUBECONFIG", proxy.kubeconfig()))?)
            }
        })
    }
}

impl Instance {
    /// Returns what it logged, if that can be known.
    pub async fn kill(self) -> String {
        match self {
            Self::Process(process) => process.stderr(),
            Self::Task(task) => {
                task.abort();
                let _ = task.await;
                String::new()
            }
        }
    }
}
