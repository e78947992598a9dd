//! Faults that need a real process: one that is killed, frozen, or exits.
//!
//! The test binary starts itself as that process. The other ranks are threads of the test.
#![cfg(test)]
#![cfg(unix)]

use std::{
    env,
    net::TcpListener,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use comm_core::{CommError, Communicator, TensorData, conformance::on_each_rank};
use comm_tcp::{Launch, TcpComm};
use rustix::process::{Pid, Signal, kill_process};

const RANKS: usize = 8;
const VICTIM: usize = 5;

struct Victim(Child);

impl Victim {
    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
#[ignore = "the other tests run it, as a process of its own"]
fn victim() {
    let Ok(script) = env::var("VICTIM_SCRIPT") else { return };
    let comm = TcpComm::builder().join(&Launch::from_environment().unwrap().unwrap()).unwrap();
    comm.barrier().unwrap();
    let large = TensorData::new(vec![3u8; 32 << 20], [32 << 20]);
    match script.as_str() {
        "stream" => (0..10_000).try_for_each(|_| comm.send_to(4, &large)).unwrap(),
        "send" => comm.send_to(4, &large).unwrap(),
        "dawdle" => {
            thread::sleep(Duration::from_secs(3));
            comm.barrier().unwrap();
        }
        other => panic!("no script {other}"),
    }
}

/// Forms a job in which the victim follows `script`, and returns it with the other ranks.
fn job(script: &str, timeout: Duration) -> (Victim, Vec<TcpComm>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let root = listener.local_addr().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "victim", "--ignored"]).stdout(Stdio::null()).stderr(Stdio::null());
    command.env("VICTIM_SCRIPT", script).env("RANK", VICTIM.to_string());
    command.env("WORLD_SIZE", RANKS.to_string()).env("MASTER_ADDR", "127.0.0.1");
    let victim = Victim(command.env("MASTER_PORT", root.port().to_string()).spawn().unwrap());

    let mut listener = Some(listener);
    let seats = (0..RANKS).filter(|&rank| rank != VICTIM).map(|rank| (rank, listener.take()));
    let comms = on_each_rank(seats.collect(), move |(rank, listener)| {
        let builder = TcpComm::builder().timeout(timeout);
        let comm = match listener {
            Some(listener) => builder.host(listener, RANKS),
            None => builder.join(&Launch::new(rank, RANKS, root.to_string())),
        };
        comm.inspect(|comm| comm.barrier().unwrap()).unwrap()
    });
    (victim, comms)
}

/// Signals the victim mid-transfer. Returns each rank's error and how long it took to come.
fn strike(signal: Signal, timeout: Duration) -> Vec<(CommError, Duration)> {
    let (victim, comms) = job("stream", timeout);
    comms[4].recv_from(VICTIM).unwrap();
    victim.signal(signal);
    let start = Instant::now();
    on_each_rank(comms, move |comm| {
        // Only rank 4 waits on the victim; the others wait on rank 4.
        let from = if comm.rank() == 4 { VICTIM } else { 4 };
        let error = std::iter::repeat_with(|| comm.recv_from(from)).find_map(Result::err);
        (error.unwrap(), start.elapsed())
    })
}

#[test]
fn a_killed_rank_is_named_on_every_rank_within_a_second() {
    for (error, delay) in strike(Signal::KILL, Duration::from_secs(60)) {
        assert!(matches!(error, CommError::Disconnected { peer: VICTIM, .. }), "{error}");
        assert!(delay < Duration::from_secs(1), "{delay:?}");
    }
}

#[test]
fn a_frozen_rank_is_named_on_every_rank_at_the_timeout() {
    let timeout = Duration::from_secs(2);
    for (error, delay) in strike(Signal::STOP, timeout) {
        assert!(matches!(error, CommError::Timeout { peer: VICTIM, .. }), "{error}");
        assert!(error.to_string().contains("stopped answering"), "{error}");
        assert!(delay < timeout + Duration::from_millis(500), "{delay:?}");
    }
}

#[test]
fn a_rank_that_is_busy_for_longer_than_the_timeout_is_no_error() {
    let (_victim, comms) = job("dawdle", Duration::from_millis(1500));
    let results = on_each_rank(comms, |comm| comm.barrier());
    assert!(results.iter().all(Result::is_ok), "{results:?}");
}

#[test]
fn a_process_that_sends_and_exits_is_no_error() {
    let (mut victim, comms) = job("send", Duration::from_secs(60));
    assert!(victim.0.wait().unwrap().success());
    assert!(comms[4].recv_from(VICTIM).unwrap().as_bytes() == vec![3; 32 << 20]);
    comms[4].send_to(6, &TensorData::from([1])).unwrap();
    assert_eq!(comms[5].recv_from(4).unwrap(), TensorData::from([1]));
}
