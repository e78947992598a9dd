//! What only a whole process can meet: being stopped, and its limit on open files.
//!
//! The test binary starts itself for each rank.
#![cfg(test)]
#![cfg(target_os = "linux")]

use std::{
    env, fs,
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    sync::{Arc, Once},
    thread,
    time::{Duration, Instant},
};

use comm_core::{Batch, Communicator, Descriptor, ElementType, Memory, Message, Slices};
use comm_tcp::{Launch, TcpBuilder, TcpComm};
use rustix::process::{Pid, Resource, Rlimit, Signal, getpid, kill_process, setrlimit};

const SHORT: Duration = Duration::from_secs(3);
/// Longer than the watchdog allows, so a test fails if a rank waits it out.
const NEVER: Duration = Duration::from_secs(600);
const WATCHDOG: Duration = Duration::from_secs(60);
/// Long enough for another process to take a step, and far from the timeout.
const MOMENT: Duration = Duration::from_millis(300);

fn builder(timeout: Duration) -> TcpBuilder {
    TcpComm::builder().secret("test").timeout(timeout)
}

/// A free port on a loopback address that only the calling test uses.
fn free_address(host: &str) -> String {
    TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string()
}

struct Rank(Child);

impl Rank {
    fn start(script: &str, rank: usize, root: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "rank", "--ignored", "--nocapture"]).stdout(Stdio::null());
        Self(command.env("RANK_SCRIPT", format!("{script} {rank} {root}")).spawn().unwrap())
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn wait_until_stopped(&self) {
        let stat = || fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap();
        eventually(|| stat().contains(") T ").then_some(()));
    }

    #[track_caller]
    fn succeeds(mut self) {
        assert!(eventually(|| self.0.try_wait().unwrap()).success());
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[track_caller]
fn eventually<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < WATCHDOG, "the watchdog ran out");
        thread::sleep(Duration::from_millis(5));
    }
}

fn stop() {
    kill_process(getpid(), Signal::STOP).unwrap();
    // Another thread may take the signal, and stop this one a little later.
    thread::sleep(Duration::from_millis(50));
}

fn stop_in_a_moment() {
    thread::spawn(|| {
        thread::sleep(MOMENT);
        stop();
    });
}

/// Stops the process when the rank's own thread reads it, which that does in the middle of a turn.
struct Tripwire {
    bytes: Vec<u8>,
    tripped: Once,
}

impl Memory for Tripwire {
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn host(&self) -> Option<&[u8]> {
        if thread::current().name().is_some_and(|name| name.starts_with("comm-tcp")) {
            self.tripped.call_once(stop);
        }
        Some(&self.bytes)
    }
}

fn limit_open_files(limit: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum: Some(limit) }).unwrap();
}

#[test]
#[ignore = "the other tests run it, as a process of its own"]
fn rank() {
    let Ok(arguments) = env::var("RANK_SCRIPT") else { return };
    let [script, rank, root] = arguments.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{arguments}")
    };
    let rank: usize = rank.parse().unwrap();
    let join = |ranks, timeout| builder(timeout).join(&Launch::new(rank, ranks, root));
    match script {
        "working" => {
            let (comm, bytes) = (join(2, SHORT).unwrap(), vec![7u8; 1 << 20]);
            if rank == 0 {
                let descriptor = Descriptor::new(ElementType::U8, [bytes.len()]).unwrap();
                let memory = Arc::new(Tripwire { bytes, tripped: Once::new() });
                let all = std::iter::once(0..memory.size());
                let message = Message::new(descriptor, memory.clone(), all).unwrap();
                let send = comm.post(Batch::new().send(1, message));
                eventually(|| memory.tripped.is_completed().then_some(()));
                send.wait().unwrap();
            } else {
                assert!(comm.irecv_vec(0, vec![0u8; bytes.len()]).wait().unwrap() == bytes);
            }
            comm.barrier().unwrap();
        }
        "forming" => {
            if rank < 2 {
                stop_in_a_moment();
            }
            join(3, SHORT).unwrap().barrier().unwrap();
        }
        "leaving" => {
            let comm = join(2, SHORT).unwrap();
            comm.barrier().unwrap();
            if rank == 0 {
                // Rank 1 has stopped by then, and cannot confirm that it has the message.
                thread::sleep(MOMENT);
                comm.send_slice(1, &[7u8]).unwrap();
                stop_in_a_moment();
            } else {
                stop();
                comm.recv_slice(0, &mut [0u8]).unwrap();
                thread::sleep(2 * MOMENT);
                comm.group().check().unwrap();
            }
        }
        "crowded" => {
            limit_open_files(24);
            let error = join(32, NEVER).unwrap_err().to_string();
            assert!(error.contains("limit of 24 open files"), "{error}");
        }
        "all-in-one" => {
            limit_open_files(64);
            let error = builder(NEVER).loopback(32).unwrap_err().to_string();
            assert!(error.contains("limit of 64 open files"), "{error}");
        }
        "besieged" => {
            limit_open_files(24);
            join(2, NEVER).unwrap().barrier().unwrap();
        }
        other => panic!("no script {other}"),
    }
}

/// Keeps the ranks stopped for longer than the timeout, and lets them go on one after the other.
fn resume_late(ranks: &[Rank]) {
    ranks.iter().for_each(Rank::wait_until_stopped);
    thread::sleep(SHORT + MOMENT);
    for rank in ranks {
        rank.signal(Signal::CONT);
        thread::sleep(MOMENT);
    }
}

#[test]
fn a_job_that_is_stopped_in_the_middle_of_a_turn_goes_on() {
    let root = free_address("127.0.0.71");
    let ranks = [0, 1].map(|rank| Rank::start("working", rank, &root));
    ranks[0].wait_until_stopped();
    ranks[1].signal(Signal::STOP);
    resume_late(&ranks);
    ranks.into_iter().for_each(Rank::succeeds);
}

#[test]
fn a_job_that_is_stopped_while_it_forms_goes_on() {
    let root = free_address("127.0.0.72");
    let ranks = [0, 1].map(|rank| Rank::start("forming", rank, &root));
    resume_late(&ranks);
    Rank::start("forming", 2, &root).succeeds();
    ranks.into_iter().for_each(Rank::succeeds);
}

#[test]
fn a_rank_that_is_stopped_while_it_leaves_has_not_died() {
    let root = free_address("127.0.0.73");
    let ranks = [0, 1].map(|rank| Rank::start("leaving", rank, &root));
    resume_late(&ranks);
    ranks.into_iter().for_each(Rank::succeeds);
}

#[test]
fn every_rank_names_the_limit_on_open_files_that_rank_0_has_reached() {
    let root = free_address("127.0.0.74");
    let limited = Rank::start("crowded", 0, &root);
    let errors = comm_core::conformance::on_each_rank((1..32).collect(), move |rank| {
        builder(NEVER).join(&Launch::new(rank, 32, &root)).unwrap_err().to_string()
    });
    assert!(errors.iter().all(|error| error.contains("limit of 24 open files")), "{errors:?}");
    limited.succeeds();
}

#[test]
fn a_job_within_one_process_names_the_limit_on_open_files() {
    Rank::start("all-in-one", 0, "nowhere").succeeds();
}

#[test]
fn silent_clients_that_use_up_the_open_files_are_dropped() {
    let root = free_address("127.0.0.75");
    let limited = Rank::start("besieged", 0, &root);
    let _silent: Vec<_> = (0..40).map(|_| eventually(|| TcpStream::connect(&root).ok())).collect();
    builder(WATCHDOG).join(&Launch::new(1, 2, &root)).unwrap().barrier().unwrap();
    limited.succeeds();
}
