//! Ranks that are started apart, and ranks that die.
#![cfg(target_os = "linux")]

use std::{fs, net::TcpListener};

use rustix::process::{Pid, Signal, kill_process};
use safetensors::Dtype::F32;

use crate::sandbox::{Running, Sandbox, eventually, qkv};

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
            ranks.map(|rank| rank.finish().succeeded().stdout.contains("3 ranks over tcp"));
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
fn long_job(sandbox: &Sandbox) -> (Running, [i32; 2]) {
    let job = sandbox.start("bench --ranks 3 --backend tcp --tokens 2000 --repeat 1000000");
    let parent = job.child.id().to_string();
    let busy_child = |pid: &i32| stat(*pid).is_some_and(|s| s[1] == parent && s[11].len() >= 2);
    let children = eventually("the children to compute", || {
        let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        let pids = names.filter_map(|name| name.to_str()?.parse().ok());
        pids.filter(busy_child).collect::<Vec<_>>().try_into().ok()
    });
    (job, children)
}

#[test]
fn a_killed_rank_ends_the_job_with_one_error() {
    let sandbox = Sandbox::new();
    let (job, children) = long_job(&sandbox);
    kill_process(Pid::from_raw(children[0]).unwrap(), Signal::KILL).unwrap();
    let done = job.finish();
    assert_eq!(done.stderr.lines().count(), 1, "{done:?}");
    done.failed(1, "died");
    assert_eq!(children.map(stat), [None, None]);
}

#[test]
fn no_rank_outlives_a_killed_parent() {
    let sandbox = Sandbox::new();
    let (job, children) = long_job(&sandbox);
    drop(job);
    eventually("the children to end", || (children.map(stat) == [None, None]).then_some(()));
}
