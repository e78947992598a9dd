//! Ranks that are started apart, and ranks that die.
#![cfg(target_os = "linux")]

mod access;
mod comm;
mod launchers;
mod nccl;
mod network;

use std::{collections::BTreeSet, fs, net::TcpListener};

use rustix::process::{Pid, Signal, kill_process};
use safetensors::Dtype::F32;

use crate::sandbox::{Running, Sandbox, Tensor, eventually, qkv};

/// A free port on a loopback address that only the calling test uses.
fn free_port(host: &str) -> u16 {
    TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().port()
}

#[test]
fn ranks_join_by_address_or_by_variables_and_only_rank_0_reports() {
    let sandbox = Sandbox::new();
    sandbox.save(&qkv(F32));
    sandbox.run("--ranks 3").succeeded();
    let expected = sandbox.load("out");

    let port = free_port("127.0.0.81");
    let peers =
        format!("\u{feff}# the job\r\n127.0.0.81:{port}\r\n\r\n 127.0.0.81:0\r\n127.0.0.1:0");
    fs::write(sandbox.path("peers"), peers).unwrap();
    let variables = format!("WORLD_SIZE=3 MASTER_ADDR=127.0.0.81 MASTER_PORT={port} RANK=");
    for way in ["--peers @peers --rank ", &variables] {
        fs::remove_file(sandbox.path("out")).unwrap();
        let ranks = [2, 1, 0].map(|rank| sandbox.start(&format!("run in -o out {way}{rank}")));
        let reports =
            ranks.map(|rank| rank.finish().succeeded().stdout.contains("3 ranks over shm"));
        assert_eq!(reports, [false, false, true]);
        assert_eq!(sandbox.load("out"), expected);
    }
}

#[test]
fn ranks_with_different_flags_all_fail_and_write_nothing() {
    let sandbox = Sandbox::new();
    sandbox.save(&qkv(F32));
    let peers = format!("run in -o out --peers 127.0.0.82:{},127.0.0.1:0", free_port("127.0.0.82"));
    let ranks =
        ["--rank 0", "--rank 1 --causal"].map(|own| sandbox.start(&format!("{peers} {own}")));
    ranks.into_iter().for_each(|rank| rank.finish().failed(1, "9 keys, causal"));
    assert_eq!(sandbox.names(), ["in"]);
}

/// The fields of `/proc/PID/stat` from the state on, while the process runs.
fn stat(pid: i32) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').map(String::from).collect();
    (fields[0] != "Z").then_some(fields)
}

/// A long job on three processes, once it is under way, with the ids of ranks 1 and 2.
fn long_job(sandbox: &Sandbox, words: &str, backend: &str) -> (Running, [i32; 2]) {
    let job = sandbox.start(&format!("{words} --ranks 3 --backend {backend}"));
    let parent = job.child.id().to_string();
    let busy_child = |pid: &i32| stat(*pid).is_some_and(|s| s[1] == parent && s[11].len() >= 2);
    let children = eventually("the children to compute", || {
        let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        let pids = names.filter_map(|name| name.to_str()?.parse().ok());
        pids.filter(busy_child).collect::<Vec<_>>().try_into().ok()
    });
    (job, children)
}

const BENCH: &str = "bench --tokens 2000 --repeat 1000000";

#[test]
fn a_killed_rank_ends_the_job_with_one_error() {
    for backend in ["tcp", "shm"] {
        let sandbox = Sandbox::new();
        let (job, children) = long_job(&sandbox, BENCH, backend);
        kill_process(Pid::from_raw(children[0]).unwrap(), Signal::KILL).unwrap();
        let done = job.finish();
        assert_eq!(done.stderr.lines().count(), 1, "{done:?}");
        done.failed(1, "died");
        assert_eq!(children.map(stat), [None, None]);
    }
}

/// A script starts its background jobs with SIGINT ignored, and their children inherit that.
fn interrupt() -> Signal {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap();
    let ignored = u64::from_str_radix(ignored.trim(), 16).unwrap();
    if ignored >> (Signal::INT.as_raw() - 1) & 1 == 0 { Signal::INT } else { Signal::TERM }
}

#[test]
fn an_interrupted_or_killed_parent_leaves_no_process_memory_or_file() {
    let sandbox = Sandbox::new();
    let long = || Tensor::waves(F32, &[1, 1, 400_000, 2], 0);
    sandbox.save(&[("q", long()), ("k", long()), ("v", long())]);
    for (signal, backend) in [(interrupt(), "shm"), (Signal::KILL, "shm"), (Signal::KILL, "tcp")] {
        let (job, children) = long_job(&sandbox, "run in -o out", backend);
        // Shared mappings are of deleted files only, which go with the last process.
        let maps = fs::read_to_string(format!("/proc/{}/maps", children[0])).unwrap();
        let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
        assert!(shared.iter().all(|line| line.ends_with("(deleted)")), "{shared:?}");
        assert_eq!(shared.is_empty(), backend == "tcp");

        kill_process(Pid::from_child(&job.child), signal).unwrap();
        assert_eq!(job.finish().code, None);
        eventually("the children to end", || (children.map(stat) == [None, None]).then_some(()));
        assert_eq!(sandbox.names(), ["in"]);
    }
}

#[test]
fn ranks_started_together_listen_on_loopback_only() {
    let sandbox = Sandbox::new();
    let words = format!("COMM_SECRET=s COMM_INTERFACE=0.0.0.0 {BENCH}");
    let (job, children) = long_job(&sandbox, &words, "tcp");
    let sockets = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/net/{table}")));
    let sockets: String = sockets.into_iter().flatten().collect();
    for pid in children.into_iter().chain([job.child.id() as i32]) {
        let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        let files: Vec<_> = files.filter_map(|file| fs::read_link(file.path()).ok()).collect();
        let rows = sockets.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let listens = |row: &Vec<&str>| {
            row[3] == "0A" && files.contains(&format!("socket:[{}]", row[9]).into())
        };
        let hosts: BTreeSet<_> = rows.filter(listens).map(|row| row[1].split(':').next()).collect();
        assert_eq!(hosts, [Some("0100007F")].into());
    }
}

#[test]
fn a_wrong_secret_is_logged_and_different_backends_are_named() {
    let sandbox = Sandbox::new();
    let port = free_port("127.0.0.83");
    let start =
        |own: &str| sandbox.start(&format!("doctor --peers 127.0.0.83:{port},127.0.0.1:0 {own}"));
    let root = start("--rank 0 COMM_SECRET=right");
    start("--rank 1 COMM_SECRET=wrong").finish().failed(1, "differ in COMM_SECRET");
    let other = start("--rank 1 COMM_SECRET=right --backend tcp").finish();
    other.failed(1, "the backends tcp, then shm");
    let root = root.finish();
    assert!(
        root.stderr.contains("refused a connection")
            && root.stderr.contains("differ in COMM_SECRET"),
        "{root:?}"
    );
    root.failed(1, "the backends tcp, then shm");
}

#[test]
fn too_few_open_files_are_one_error_that_names_the_limit() {
    let limited = ["sh", "-c", r#"ulimit -n 20 && exec "$0" "$@""#];
    let done = Sandbox::new().start_under(&limited, "bench --ranks 20 --backend tcp").finish();
    assert_eq!(done.stderr.lines().count(), 1, "{done:?}");
    done.failed(1, "the limit of 20 open files");
}
