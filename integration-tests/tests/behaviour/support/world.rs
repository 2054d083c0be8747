//! One test's corner of the shared cluster.

use std::{
    io::{Read, Write},
    path::PathBuf,
    process::{Command, Stdio},
    sync::OnceLock,
};

use reconcilia_test::{Cluster, Proxy, Request, RunningKubelet};

use super::*;

pub fn example(name: &str) -> PathBuf {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT
        .get_or_init(|| {
            tools::build(&[
                "mirror",
                "webpage",
                "postgres-schema",
                "sidecar",
                "reaper",
                "valkey",
                "addon",
                "demo",
                "programs",
            ])
            .unwrap()
        })
        .join(name)
}

/// The shared cluster, with the CRDs installed before the garbage collector starts.
pub async fn cluster() -> &'static Cluster {
    static PREPARED: tokio::sync::OnceCell<()> = tokio::sync::OnceCell::const_new();
    let cluster = Cluster::shared().unwrap();
    PREPARED.get_or_init(|| prepare(cluster)).await;
    cluster
}

pub async fn prepare(cluster: &Cluster) {
    let mut crds = operator(Script::<Widget>::new(&Journal::default())).crds();
    let gizmos =
        Operator::new("a").crd::<Gizmo>().crd::<v2::Gizmo>().reconcile(Script::<Gizmo>::new(&Journal::default()));
    crds.push(kube::core::crd::merge_crds(gizmos.crds(), "v1").unwrap());
    crds.extend(
        ["mirror", "webpage", "postgres-schema", "addon"].iter().flat_map(|name| tools::crds(&example(name)).unwrap()),
    );
    cluster.install(&crds).await.unwrap();
    cluster.start_controllers().unwrap();
    let _ = tracing_subscriber::fmt().with_env_filter("reconcilia=debug").with_test_writer().try_init();
}

pub struct World<'a> {
    pub cluster: &'a Cluster,
    pub client: kube::Client,
    /// Operators go through this.
    pub proxy: Proxy,
    /// The primaries' namespace, and another.
    pub home: String,
    pub away: String,
    pub journal: Journal,
}

impl<'a> World<'a> {
    pub async fn new() -> Self {
        Self::in_cluster(cluster().await).await
    }

    pub async fn in_cluster(cluster: &'a Cluster) -> Self {
        let client = cluster.client().await.unwrap();
        let (home, away) = (cluster.namespace().await.unwrap(), cluster.namespace().await.unwrap());
        Self {
            cluster,
            proxy: Proxy::start(client.clone()).await.unwrap(),
            client,
            home,
            away,
            journal: Journal::default(),
        }
    }

    pub async fn namespace(&self) -> String {
        self.cluster.namespace().await.unwrap()
    }

    pub fn at(&self, kind: (&str, &str, &str), namespace: &str, name: &str) -> Obj {
        Obj::new(&self.client, kind, namespace, name)
    }

    pub fn here(&self, kind: (&str, &str, &str), name: &str) -> Obj {
        self.at(kind, &self.home, name)
    }

    /// A ConfigMap in the other namespace.
    pub fn copy(&self, name: &str) -> Obj {
        self.at(CONFIG_MAP, &self.away, name)
    }

    pub async fn widget(&self, name: &str, spec: Value) -> Obj {
        self.here(WIDGET, name).create(json!({"spec": spec})).await
    }

    /// A Widget or a Mirror with one copy, in the other namespace, once it is ready.
    pub async fn copied(&self, kind: Type, name: &str) -> (Obj, Obj) {
        let primary = self.here(kind, name).create(json!({"spec": {"targets": [self.away], "data": {"k": "v"}}})).await;
        primary.ready().await;
        (primary, self.copy(name))
    }

    /// Runs an operator with the rights of its manifests, and not through the proxy.
    pub async fn run_as_installed(&self, reconciler: impl Reconciler) -> Running {
        self.cluster.run(operator(reconciler), &self.home).await.unwrap()
    }

    /// A stand-in kubelet under which Pods that end wait while the switch `slow` is on, and fail while `failing` is.
    pub fn kubelet(&self) -> RunningKubelet {
        let journal = self.journal.clone();
        let fate = move |pod: &Pod| match PodFate::usual(pod) {
            PodFate::Ready => PodFate::Ready,
            _ if journal.is("slow") => PodFate::Wait,
            _ if journal.is("failing") => PodFate::Fail("no luck".into()),
            _ => PodFate::Succeed("all done".into()),
        };
        Kubelet::new().pods(fate).start(self.client.clone(), &self.home)
    }

    pub fn script(&self) -> Script {
        Script::new(&self.journal)
    }

    /// Copies a Widget's data to its targets.
    pub fn copier(&self) -> Script {
        self.script().flow(|flow| _ = flow.many("copies", copies))
    }

    /// Keeps to this test's primaries. The grace is long, so that the sweep cannot mend what a test means to catch.
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        (options.watch_namespaces, options.instance) = (vec![self.home.clone()], self.home.clone());
        options
    }

    pub async fn run(&self, reconciler: impl Reconciler) -> Running {
        self.start(operator(reconciler), |_| {}).await
    }

    /// The same, with a sweep that hardly waits.
    pub async fn run_sweeping(&self, reconciler: impl Reconciler) -> Running {
        self.start(operator(reconciler), |options| options.orphan_grace = MS * 50).await
    }

    /// Why an operator does not start.
    pub async fn refusal(&self, operator: Operator) -> String {
        Running::start(operator, self.client.clone(), self.options()).ended().await.unwrap_err().to_string()
    }

    /// Returns once the operator has begun to watch.
    pub async fn start(&self, operator: Operator, adjust: impl FnOnce(&mut Options)) -> Running {
        let (mut options, known) = (self.options(), self.proxy.requests().len());
        adjust(&mut options);
        let running = Running::start(operator, self.proxy.client().await.unwrap(), options);
        until("the operator lists", async || {
            self.proxy.requests()[known..].iter().any(|request| request.verb == "list")
        })
        .await;
        running
    }

    /// An example's binary, with the scope of this test.
    pub fn command(&self, name: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(example(name));
        command.args(arguments).env("KUBECONFIG", self.proxy.kubeconfig()).env("RECONCILIA_LISTEN", "127.0.0.1:0");
        command.env("RECONCILIA_WATCH_NAMESPACE", &self.home).env("RECONCILIA_INSTANCE", &self.home);
        command
    }

    pub async fn spawn(&self, name: &str, flags: &[&str]) -> Binary {
        Binary::ready(self.command(name, &["run"]).args(flags)).await
    }

    pub async fn kubectl(&self, arguments: &[&str], input: &str) -> Output {
        output(self.cluster.kubectl().unwrap().args(arguments), input).await
    }

    /// Writes that the server accepted, without Events and Leases.
    pub fn accepted(&self) -> Vec<Request> {
        self.proxy.writes().into_iter().filter(|write| write.succeeded() && write.write_number.is_some()).collect()
    }

    /// A verb or a resource that does not exist is refused, since its count would always be zero.
    pub fn count(&self, verb: &str, resource: &str) -> usize {
        assert!(["get", "list", "watch", "create", "update", "patch", "delete"].contains(&verb), "{verb} is no verb");
        assert!(TYPES.iter().any(|(_, _, plural)| *plural == resource), "{resource} is not among the TYPES");
        self.proxy.requests().iter().filter(|request| request.is(verb, resource)).count()
    }

    /// The messages of the Events that an operator has published about a primary.
    pub async fn events(&self, name: &str) -> Vec<String> {
        let events = self.here(EVENT, "").siblings("").await;
        let ours = |event: &&Value| {
            event["involvedObject"]["name"] == name
                && event["metadata"]["name"]
                    .as_str()
                    .unwrap()
                    .starts_with(&format!("{}.", event["source"]["component"].as_str().unwrap_or("?")))
        };
        events
            .iter()
            .filter(ours)
            .map(|event| format!("{} {}", event["type"].as_str().unwrap(), event["message"].as_str().unwrap()))
            .collect()
    }

    pub async fn warned(&self, name: &str, text: &str) {
        let is_it = |event: &String| event.starts_with("Warning") && event.contains(text);
        until(&format!("an Event says {text:?}"), async || self.events(name).await.iter().any(is_it)).await;
    }

    /// Ends once the operator has handled all that happened to Widgets and ConfigMaps before, by sending one through.
    pub async fn flush(&self) {
        let name = format!("flush-{}", fastrand::u32(..));
        let (widget, copy) = self.copied(WIDGET, &name).await;
        if copy.exists().await {
            copy.delete().await;
            copy.present().await;
        }
        widget.delete().await;
        widget.gone().await;
    }

    /// Ends once the sweep has passed, by leaving it an orphan: `model` for an owner that never existed.
    pub async fn swept(&self, model: &Value) {
        let (name, mut orphan, mut mark) = (format!("orphan-{}", fastrand::u32(..)), model.clone(), marker(model));
        mark["object"] = json!({"group": "", "kind": "ConfigMap", "namespace": self.away, "name": name});
        (mark["owner"]["name"], mark["retain"]) = (json!(name), json!(false));
        orphan["metadata"]["annotations"][MARKER] = json!(mark.to_string());
        self.copy(&name).restore(&orphan).await;
        self.copy(&name).gone().await;
    }
}

pub struct Output {
    pub ok: bool,
    pub out: String,
    pub err: String,
}

impl Output {
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.ok, "{}\n{}", self.out, self.err);
        self.out
    }

    #[track_caller]
    pub fn failure(self) -> String {
        assert!(!self.ok && !self.err.contains("panicked"), "{}\n{}", self.out, self.err);
        self.err
    }
}

/// Runs a command without blocking the proxy, which shares the test's thread.
pub async fn output(command: &mut Command, input: &str) -> Output {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let input = input.to_owned();
    let wait = move || {
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        child.wait_with_output().unwrap()
    };
    let ended = tokio::task::spawn_blocking(wait).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output { ok: ended.status.success(), out: text(ended.stdout), err: text(ended.stderr) }
}

/// A running example.
pub struct Binary {
    pub process: Process,
    pub address: String,
}

impl Binary {
    pub async fn start(command: &mut Command) -> Self {
        let process = Process::start(command).unwrap();
        let address = || Some(process.stderr().split_once("listening on ")?.1.split_once(['\n', '"'])?.0.to_owned());
        until("it listens", async || address().is_some() || process.status().is_some()).await;
        Self { address: address().unwrap_or_else(|| panic!("{}", process.stderr())), process }
    }

    pub async fn ready(command: &mut Command) -> Self {
        let binary = Self::start(command).await;
        binary.readiness("200 OK").await;
        binary
    }

    /// The whole HTTP answer.
    pub async fn fetch(&self, path: &str) -> String {
        let (address, request) = (self.address.clone(), format!("GET {path} HTTP/1.0\r\n\r\n"));
        let fetch = move || {
            let (mut stream, mut answer) = (std::net::TcpStream::connect(address)?, String::new());
            stream.write_all(request.as_bytes())?;
            stream.read_to_string(&mut answer).map(|_| answer)
        };
        tokio::task::spawn_blocking(fetch).await.unwrap().unwrap()
    }

    pub async fn readiness(&self, text: &str) {
        until(&format!("/readyz says {text:?}"), async || self.fetch("/readyz").await.contains(text)).await;
    }

    pub async fn logs(&self, text: &str) {
        until(&format!("the log says {text:?}"), async || self.process.stderr().contains(text)).await;
    }

    /// The sum of the samples of the metric `name` whose labels contain `label`, or `None` if there is no such sample.
    pub async fn find_metric(&self, name: &str, label: &str) -> Option<f64> {
        let metrics = self.fetch("/metrics").await;
        assert_has(&metrics, &["200 OK"]);
        let value = |line: &str| {
            let (labels, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
            let is_wanted = (labels.is_empty() || labels.starts_with('{')) && labels.contains(label);
            is_wanted.then(|| value.parse::<f64>().unwrap())
        };
        metrics.lines().filter_map(value).reduce(|sum, value| sum + value)
    }

    /// The same for a metric that must have such a sample.
    pub async fn metric(&self, name: &str, label: &str) -> f64 {
        self.find_metric(name, label).await.unwrap_or_else(|| panic!("{name} has no sample with labels {label:?}"))
    }

    /// Waits until the metric has such samples, and their sum is at least `least`.
    pub async fn metric_reaches(&self, name: &str, label: &str, least: f64) {
        until(&format!("{name} with labels {label:?} reaches {least}"), async || {
            self.find_metric(name, label).await.is_some_and(|sum| sum >= least)
        })
        .await;
    }

    pub async fn passes(&self, count: u32) {
        self.metric_reaches("controller_runtime_reconcile_total", "", count.into()).await;
    }
}

impl Drop for Binary {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.process.stderr());
        }
    }
}
