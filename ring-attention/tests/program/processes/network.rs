//! Jobs across two hosts, which are network namespaces joined by a cable. These tests need root and
//! iproute2, and are ignored unless asked for.

mod privacy;

use std::{
    fs,
    process::{self, Command},
    time::{Duration, Instant},
};

use safetensors::Dtype::F32;

use crate::sandbox::{Running, Sandbox, eventually, qkv};

/// Each host gets its own names, and a `/dev/shm` too small for anything.
const SETTLE: &str =
    r#"mount --bind "$0" /etc/hosts && mount -t tmpfs -o size=4k none /dev/shm && exec "$@""#;

struct Cluster {
    hosts: [String; 2],
    sandbox: Sandbox,
}

fn ip(words: &str) -> String {
    let output = Command::new("ip").args(words.split(' ')).output().unwrap();
    assert!(output.status.success(), "ip {words}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

impl Cluster {
    fn new(name: &str) -> Self {
        let hosts = ["a", "b"].map(|host| format!("ring-{}-{name}-{host}", process::id()));
        hosts.iter().for_each(|host| drop(ip(&format!("netns add {host}"))));
        let cluster = Self { hosts, sandbox: Sandbox::new() };
        let [a, b] = &cluster.hosts;
        ip(&format!("-n {a} link add cable type veth peer name cable netns {b}"));
        for (number, host) in (1..).zip([a, b]) {
            ip(&format!("-n {host} address add 10.9.0.{number}/24 dev cable"));
            ["lo", "cable"]
                .iter()
                .for_each(|link| drop(ip(&format!("-n {host} link set {link} up"))));
        }
        // As on Debian, the first host takes its own name for 127.0.1.1. The second also has an IPv6
        // address for it, at which nothing listens.
        fs::write(cluster.sandbox.path("hosts-0"), "127.0.1.1 first\n").unwrap();
        fs::write(cluster.sandbox.path("hosts-1"), "::1 first\n10.9.0.1 first\n").unwrap();
        cluster
    }

    /// Ranks 0 and 2 on the first host, 1 and 3 on the second.
    fn start(&self, words: &str) -> [Running; 4] {
        [0, 1, 2, 3].map(|rank| self.start_rank(rank, words))
    }

    fn start_rank(&self, rank: usize, words: &str) -> Running {
        let job = format!("WORLD_SIZE=4 MASTER_ADDR=first MASTER_PORT=29500 RANK={rank}");
        self.start_on(rank % 2, &[], &format!("{job} {words}"))
    }

    fn start_on(&self, host: usize, launcher: &[&str], words: &str) -> Running {
        let names = format!("hosts-{host}");
        let enter = ["ip", "netns", "exec", &self.hosts[host], "sh", "-c", SETTLE, &names];
        self.sandbox.start_under(&[&enter, launcher].concat(), words)
    }

    /// Rank 0's report.
    fn run(&self, words: &str) -> String {
        self.start(words).map(|rank| rank.finish().succeeded().stdout).concat()
    }

    fn bytes_on_the_cable(&self) -> u64 {
        let count = ip(&format!(
            "netns exec {} cat /sys/class/net/cable/statistics/tx_bytes",
            self.hosts[0]
        ));
        count.trim().parse().unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.hosts.iter().for_each(|host| drop(ip(&format!("netns delete {host}"))));
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_job_on_two_hosts_shares_memory_within_each_and_gives_the_right_answer() {
    let cluster = Cluster::new("answer");
    let sandbox = &cluster.sandbox;
    sandbox.save(&qkv(F32));
    let run = "run in -o out --causal --check --layout zigzag --strategy ring";
    sandbox.start(&format!("{run} --ranks 4")).finish().succeeded();
    let expected = sandbox.load("out");
    for (settings, backend) in [
        ("COMM_SECRET=s", "shm+tcp"),
        ("COMM_INSECURE=1 COMM_INTERFACE=cable --backend tcp", "tcp"),
    ] {
        fs::remove_file(sandbox.path("out")).unwrap();
        let report = cluster.run(&format!("{run} {settings}"));
        assert!(report.contains(&format!("4 ranks over {backend}")), "{report}");
        assert_eq!(sandbox.load("out"), expected);
    }

    let links = cluster.run("doctor COMM_SECRET=s");
    assert_eq!(
        ["within a host", "between hosts"].map(|place| links.matches(place).count()),
        [2, 4]
    );
    cluster.run("bench-comm --op all-reduce,all-to-all --bytes 20MiB --seconds 0.01 COMM_SECRET=s");
    for rank in cluster.start("doctor --backend shm COMM_SECRET=s") {
        rank.finish().failed(2, "all ranks on one host");
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn cutting_the_cable_is_an_error_on_every_rank() {
    let cluster = Cluster::new("cut");
    let ranks = cluster
        .start("bench-comm --op all-reduce --bytes 1MiB --seconds 1000 --timeout 5 COMM_SECRET=s");
    eventually("data to flow", || (cluster.bytes_on_the_cable() > 10 << 20).then_some(()));
    ip(&format!("-n {} link set cable down", cluster.hosts[1]));
    let cut = Instant::now();
    ranks.into_iter().for_each(|rank| rank.finish().failed(1, "stopped answering"));
    // The timeout, and a second in which a rank tries to pass the news on.
    assert!(cut.elapsed() < Duration::from_secs(8), "{:?}", cut.elapsed());
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_slurm_step_forms_whose_rank_0_is_not_on_its_first_host() {
    let cluster = Cluster::new("slurm");
    let step = "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=first,second \
                SLURM_JOB_ID=41 SLURM_STEP_ID=0 COMM_SECRET=s";
    let ranks = [0, 1, 2, 3].map(|rank| {
        let (host, local) = (1 - rank % 2, rank / 2);
        let name = ["first", "second"][host];
        let own = format!("SLURM_PROCID={rank} SLURM_LOCALID={local} SLURMD_NODENAME={name}");
        cluster.start_on(host, &[], &format!("doctor --timeout 20 {step} {own}"))
    });
    let report = ranks.map(|rank| rank.finish().succeeded().stdout).concat();
    assert!(report.contains("4 ranks over shm+tcp; hosts: 2"), "{report}");
}

#[test]
#[ignore = "needs root, iproute2 and torchrun"]
fn under_torchrun_on_hosts_with_different_key_files_every_rank_says_to_set_a_secret() {
    // A rank that fails stays for a while, since torchrun then kills the others on its host.
    let cluster = Cluster::new("torchrun");
    fs::write(cluster.sandbox.path("keep"), r#""$@" 2> "error-$RANK" || { sleep 2; exit 1; }"#)
        .unwrap();
    let agents = [0, 1].map(|host| {
        let torchrun = format!(
            "torchrun --nnodes 2 --node-rank {host} --nproc-per-node 2 --master-addr 10.9.0.1 \
             --master-port 29500 --no-python sh keep"
        );
        let words = format!("bench --timeout 10 COMM_KEY_FILE=key-{host}");
        cluster.start_on(host, &torchrun.split(' ').collect::<Vec<_>>(), &words)
    });
    agents.into_iter().for_each(|agent| assert_eq!(agent.finish().code, Some(1)));
    for rank in 0..4 {
        let text = fs::read_to_string(cluster.sandbox.path(&format!("error-{rank}"))).unwrap();
        let error = text.lines().find(|line| line.starts_with("error: "));
        assert!(error.is_some_and(|line| line.contains("set COMM_SECRET")), "rank {rank}: {text}");
    }
}
