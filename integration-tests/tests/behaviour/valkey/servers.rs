//! Stand-ins for the members of a Valkey, each at a loopback address of its own. They hold no data.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::support::*;

#[derive(Clone, Default)]
pub struct Servers {
    by_pod: Arc<Mutex<HashMap<String, IpAddr>>>,
    /// Whom each follows. One that leads has no entry.
    leaders: Arc<Mutex<HashMap<String, String>>>,
}

impl Servers {
    pub fn kubelet(self) -> Kubelet {
        Kubelet::new().addresses(move |pod| {
            pod.labels().get("statefulset.kubernetes.io/pod-name")?;
            Some(*self.by_pod.lock().entry(pod.uid()?).or_insert_with(|| self.start()))
        })
    }

    fn start(&self) -> IpAddr {
        let bind = || std::net::TcpListener::bind((Ipv4Addr::from(fastrand::u32(0x7f01_0000..0x7fff_0000)), 6379)).ok();
        let listener = std::iter::repeat_with(bind).take(100).flatten().next().expect("port 6379 is taken");
        listener.set_nonblocking(true).unwrap();
        let (listener, servers) = (TcpListener::from_std(listener).unwrap(), self.clone());
        let address = listener.local_addr().unwrap().ip();
        self.leaders.lock().insert(address.to_string(), "nobody".into());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(servers.clone().serve(address.to_string(), stream));
            }
        });
        address
    }

    async fn serve(self, own: String, stream: TcpStream) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let (reader, mut writer) = stream.into_split();
        let mut lines = BufReader::new(reader).lines();
        loop {
            let count: usize = lines.next_line().await.ok()??.strip_prefix('*')?.parse().ok()?;
            let mut words = Vec::new();
            for _ in 0..count {
                lines.next_line().await.ok()?;
                words.push(lines.next_line().await.ok()??);
            }
            let answer = self.answer(&own, &Vec::from_iter(words.iter().map(String::as_str)));
            writer.write_all(format!("${}\r\n{answer}\r\n", answer.len()).as_bytes()).await.ok()?;
        }
    }

    fn answer(&self, own: &str, words: &[&str]) -> String {
        let leaders = &mut *self.leaders.lock();
        match *words {
            ["INFO", _] => {
                let role = leaders.get(own).map_or("master".into(), |leader| {
                    let link = if leaders.contains_key(leader) { "down" } else { "up" };
                    format!("slave\r\nmaster_host:{leader}\r\nmaster_link_status:{link}")
                });
                return format!("master_failover_state:no-failover\r\nrole:{role}\r\n");
            }
            ["REPLICAOF", "NO", "ONE"] => _ = leaders.remove(own),
            ["REPLICAOF", leader, _] => _ = leaders.insert(own.into(), leader.into()),
            ["FAILOVER", "TO", successor, ..] => {
                leaders.remove(successor);
                leaders.insert(own.into(), successor.into());
            }
            _ => {}
        }
        "OK".into()
    }
}
