//! Authors' functions that block their thread.

use std::{collections::BTreeSet, net::SocketAddr};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    runtime::{Builder, Handle},
    sync::oneshot,
};

use crate::support::*;

const LEASE_DURATION: Duration = Duration::from_secs(5);

/// Keeps [`block`] from returning until this is dropped, as it is also when a test fails.
struct Blockade(Journal);

impl Blockade {
    fn new(journal: &Journal) -> Self {
        journal.set("blockade", true);
        Self(journal.clone())
    }
}

impl Drop for Blockade {
    fn drop(&mut self) {
        self.0.set("blockade", false);
    }
}

/// Blocks the thread if the object is named `slow`.
fn block(journal: &Journal, object: &impl kube::Resource) {
    if object.name_any() == "slow" {
        journal.note("blocks");
        while journal.is("blockade") {
            std::thread::sleep(MS * 10);
        }
    }
}

/// An operator and its client on a runtime of their own, so that they cannot block the test or the proxy.
struct Embedded {
    runtime: Handle,
    shutdown: oneshot::Sender<()>,
    ended: oneshot::Receiver<Result<(), reconcilia::Error>>,
}

impl Embedded {
    fn start(t: &World, runtime: &mut Builder, operator: Operator, options: Options) -> Self {
        let kubeconfig = kube::config::Kubeconfig::read_from(t.proxy.kubeconfig()).unwrap();
        let runtime = runtime.enable_all().build().unwrap();
        let ((shutdown, told), (end, ended)) = (oneshot::channel(), oneshot::channel());
        let embedded = Self { runtime: runtime.handle().clone(), shutdown, ended };
        let run = async move {
            let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
            config.default_retry = false;
            operator.run(config.try_into().unwrap(), options, async { _ = told.await }).await
        };
        std::thread::spawn(move || end.send(runtime.block_on(run)));
        embedded
    }

    /// Whether the journal has this line.
    ///
    /// When the worker that polled for I/O blocks, tokio lets the others sleep until a task is spawned.
    fn has_noted(&self, journal: &Journal, line: &str) -> bool {
        self.runtime.spawn(async {});
        journal.count(line) > 0
    }

    async fn notes(&self, journal: &Journal, line: &str) {
        until(&format!("the journal says {line:?}"), async || self.has_noted(journal, line)).await;
    }

    async fn stop(self) {
        drop(self.shutdown);
        self.ended.await.unwrap().unwrap();
    }
}

/// Waits until the Lease has been renewed several times, over more than its duration.
async fn keeps_being_renewed(lease: &Obj) {
    let times = parking_lot::Mutex::new(BTreeSet::new());
    lease
        .until("renewed for longer than its duration", |lease| {
            let times = &mut *times.lock();
            times.insert(MicroTime::deserialize(&lease["spec"]["renewTime"]).unwrap().0);
            let span = times.last().unwrap().duration_since(*times.first().unwrap());
            times.len() > 3 && span.unsigned_abs() > LEASE_DURATION
        })
        .await;
}

async fn is_healthy(answer: impl Future<Output = String>) {
    let answer = tokio::time::timeout(Duration::from_secs(60), answer).await.expect("/healthz does not answer");
    assert_has(&answer, &["200 OK"]);
}

async fn fetch_health(address: SocketAddr) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
    stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    answer
}

async fn term(lease: &Obj) -> [Value; 2] {
    let spec = &lease.present().await["spec"];
    [spec["holderIdentity"].clone(), spec["acquireTime"].clone()]
}

#[tokio::test]
async fn a_handler_that_blocks_delays_neither_the_lease_nor_healthz_of_a_binary() {
    let t = World::new().await;
    let duration = format!("--lease-duration={}s", LEASE_DURATION.as_secs());
    let arguments = ["run", "--leader-elect", &duration, "--lease-namespace", &t.home, "--watch-namespace", &t.home];
    let binary = Binary::ready(&mut t.fixture(&arguments)).await;
    let (lease, blockade) = (t.here(LEASE, &format!("fixture-{}", t.home)), tempfile::NamedTempFile::new().unwrap());
    let body = json!({"metadata": {"annotations": {"block-while": blockade.path()}}, "spec": {}});
    let slow = t.here(WIDGET, "slow").create(body).await;
    binary.logs("the handler blocks").await;
    let before = term(&lease).await;
    keeps_being_renewed(&lease).await;
    is_healthy(binary.fetch("/healthz")).await;

    drop(blockade);
    slow.ready().await;
    t.copied(WIDGET, "later").await;
    assert_eq!((term(&lease).await, binary.process.status()), (before, None));
}

#[tokio::test]
async fn a_handler_that_blocks_delays_neither_the_lease_nor_healthz_of_an_embedded_operator() {
    let t = World::new().await;
    // This socket never listens. It keeps other tests off the port, which the operator can still bind.
    let reserved = TcpSocket::new_v4().unwrap();
    reserved.set_reuseaddr(true).unwrap();
    reserved.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (address, mut options) = (reserved.local_addr().unwrap(), t.options());
    (options.leader_elect, options.lease_namespace) = (true, Some(t.home.clone()));
    (options.lease_duration, options.listen) = (LEASE_DURATION, Some(address));
    let script = t.copier().pass(|journal, widget, _| {
        Box::pin(async move {
            block(journal, widget);
            Ok(Outcome::done())
        })
    });
    let embedded = Embedded::start(&t, &mut Builder::new_current_thread(), operator(script), options);
    let (lease, blockade) = (t.here(LEASE, &format!("widgets-{}", t.home)), Blockade::new(&t.journal));
    let slow = t.widget("slow", json!({})).await;
    t.journal.reaches("blocks", 1).await;
    let before = term(&lease).await;
    keeps_being_renewed(&lease).await;
    is_healthy(fetch_health(address)).await;

    drop(blockade);
    slow.ready().await;
    t.copied(WIDGET, "later").await;
    assert_eq!(term(&lease).await, before);
    embedded.stop().await;
}

/// While a function that `setup` declares blocks for one `K`, a running handler sees a later `K` and writes to it.
async fn the_cache_goes_on<K: reconcilia::KubeObject>(
    (kind, body): (Type, Value),
    setup: fn(&mut Setup<Script>, Watch, Journal),
) {
    let t = World::new().await;
    let (watch, journal) = (Watch::new().namespace(&t.home), t.journal.clone());
    let script = t.script().with(move |given| setup(given, watch.clone(), journal.clone()));
    let script = script.pass(|journal, widget, cx| {
        Box::pin(async move {
            let key = Key::new(&widget.namespace().unwrap(), "later");
            while widget.name_any() == "reader" && journal.is("blockade") {
                if let Some(later) = cx.cache().get::<K>(&key)? {
                    journal.note("saw the later object");
                    cx.patch(&later, json!({"metadata": {"labels": {"seen": "yes"}}})).await?;
                    journal.note("wrote to the later object");
                    break;
                }
                tokio::time::sleep(MS * 10).await;
            }
            Ok(Outcome::done())
        })
    });
    let embedded = Embedded::start(&t, Builder::new_multi_thread().worker_threads(4), operator(script), t.options());
    let blockade = Blockade::new(&t.journal);
    let reader = t.widget("reader", json!({})).await;
    embedded.notes(&t.journal, "pass reader").await;
    let slow = t.here(kind, "slow").create(body.clone()).await;
    // A trigger test is only asked about a change to a primary that the operator already knows.
    until("the function blocks", async || {
        slow.annotate("changed", fastrand::u64(..).to_string()).await;
        embedded.has_noted(&t.journal, "blocks")
    })
    .await;
    t.here(kind, "later").create(body).await;
    embedded.notes(&t.journal, "saw the later object").await;
    embedded.notes(&t.journal, "wrote to the later object").await;
    drop(blockade);
    reader.ready().await;
    embedded.stop().await;
}

#[tokio::test]
async fn an_index_function_that_blocks_does_not_stop_the_cache() {
    the_cache_goes_on::<Secret>((SECRET, json!({})), |setup, watch, journal| {
        // The function runs when the index is read.
        setup.watch::<Secret>(watch, |_, _, cache| cache.indexed::<Secret>("name", "slow").map(|_| Vec::new()));
        setup.index::<Secret>("name", move |secret| {
            block(&journal, secret);
            vec![secret.name_any()]
        });
    })
    .await;
}

#[tokio::test]
async fn a_mapper_that_blocks_does_not_stop_the_cache() {
    the_cache_goes_on::<Secret>((SECRET, json!({})), |setup, watch, journal| {
        setup.watch::<Secret>(watch, move |_, new, _| {
            new.into_iter().for_each(|secret| block(&journal, secret));
            Ok(Vec::new())
        });
    })
    .await;
}

#[tokio::test]
async fn a_filter_that_blocks_does_not_stop_the_cache() {
    the_cache_goes_on::<Widget>((WIDGET, json!({"spec": {}})), |setup, _, _| {
        setup.filter(|this, widget| {
            block(&this.journal, widget);
            true
        });
    })
    .await;
}

#[tokio::test]
async fn a_trigger_test_that_blocks_does_not_stop_the_cache() {
    the_cache_goes_on::<Widget>((WIDGET, json!({"spec": {}})), |setup, _, journal| {
        setup.also_trigger_if(move |_, new| {
            block(&journal, new);
            false
        });
    })
    .await;
}
