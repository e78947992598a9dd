//! Faults that need a real process, on each backend that joins processes.
//!
//! The test binary starts itself as that process. The other ranks are threads of the test.
#![cfg(test)]
#![cfg(target_os = "linux")]

use std::{
    env, fs,
    net::TcpListener,
    process::{self, Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use comm_core::{
    CommError, Communicator, Group, Limits, Slices, TensorData, conformance::on_each_rank,
};
use comm_shm::SharedMemoryComm;
use comm_tcp::{Launch, TcpComm};
use rustix::process::{Pid, Signal, kill_process};

const RANKS: usize = 8;
const VICTIM: usize = 5;
const BACKENDS: [&str; 2] = ["tcp", "shm"];
const SECRET: &str = "test";
const LONG: Duration = Duration::from_secs(60);

fn over(backend: &str, tcp: &TcpComm) -> Group {
    let group = match backend {
        "shm" => SharedMemoryComm::over(tcp).unwrap().group().clone(),
        _ => tcp.group().clone(),
    };
    assert_eq!(group.backend(), backend);
    group.barrier().unwrap();
    group
}

/// News of progress has to cross TCP's liveness links, also from ranks that share memory.
fn shm_over_tcp(ranks: usize, limits: Limits) -> Vec<Group> {
    on_each_rank(TcpComm::builder().limits(limits).loopback(ranks).unwrap(), |tcp| {
        over("shm", &tcp)
    })
}

comm_core::conformance_suite!(progress: shm_over_tcp);

struct Victim(Child);

impl Victim {
    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// The time that all its threads have spent on a core.
    fn cpu_time(&self) -> Duration {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id())).unwrap();
        let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        Duration::from_millis(10 * ticks.map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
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
    let (backend, script) = script.split_once(' ').unwrap();
    let launch = Launch::from_environment().unwrap().unwrap();
    let tcp = TcpComm::builder().join(&launch).unwrap();
    let comm = over(backend, &tcp);
    let large = || TensorData::new(vec![3u8; 32 << 20], [32 << 20]);
    match script {
        "stream" => (0..10_000).try_for_each(|_| comm.send_to(4, &large())).unwrap(),
        "send" => comm.send_to(4, &large()).unwrap(),
        "panic" => {
            comm.recv_from(4).unwrap();
            let _unfinished = comm.isend(4, large());
            panic!("on purpose");
        }
        "exit" => {
            comm.send_to(4, &large()).unwrap();
            process::exit(0);
        }
        "leak" => {
            comm.send_to(4, &large()).unwrap();
            std::mem::forget(comm);
        }
        "close" => {
            comm.send_to(4, &large()).unwrap();
            comm.close().unwrap();
            process::exit(3);
        }
        "fail" => {
            comm.recv_from(4).unwrap();
            process::exit(3);
        }
        "wait" => comm.barrier().unwrap(),
        "dawdle" => {
            thread::sleep(Duration::from_secs(3));
            comm.barrier().unwrap();
        }
        other => panic!("no script {other}"),
    }
}

/// Forms a job in which the victim follows `script`, and returns it with the other ranks.
fn job(backend: &'static str, script: &str, timeout: Duration) -> (Victim, Vec<Group>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let root = listener.local_addr().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "victim", "--ignored"]).stdout(Stdio::null()).stderr(Stdio::null());
    command.env("VICTIM_SCRIPT", format!("{backend} {script}")).env("RANK", VICTIM.to_string());
    command.env("WORLD_SIZE", RANKS.to_string()).env("MASTER_ADDR", "127.0.0.1");
    command.env("COMM_SECRET", SECRET);
    let victim = Victim(command.env("MASTER_PORT", root.port().to_string()).spawn().unwrap());

    let mut listener = Some(listener);
    let seats = (0..RANKS).filter(|&rank| rank != VICTIM).map(|rank| (rank, listener.take()));
    let comms = on_each_rank(seats.collect(), move |(rank, listener)| {
        let builder = TcpComm::builder().timeout(timeout).secret(SECRET);
        let comm = match listener {
            Some(listener) => builder.host(listener, RANKS),
            None => builder.join(&Launch::new(rank, RANKS, root.to_string())),
        };
        over(backend, &comm.unwrap())
    });
    (victim, comms)
}

/// Signals the victim mid-transfer. Returns each rank's error and how long it took to come.
fn strike(signal: Signal, timeout: Duration) -> impl Iterator<Item = (CommError, Duration)> {
    BACKENDS.into_iter().flat_map(move |backend| {
        let (victim, comms) = job(backend, "stream", timeout);
        let mut buffer = vec![0u8; 32 << 20];
        comms[4].recv_slice(VICTIM, &mut buffer).unwrap();
        let buffers = comms.iter().map(|_| vec![0u8; buffer.len()]).collect::<Vec<_>>();
        victim.signal(signal);
        let start = Instant::now();
        on_each_rank(comms.into_iter().zip(buffers).collect(), move |(comm, mut buffer)| {
            // Only rank 4 waits on the victim; the others wait on rank 4.
            let from = if comm.rank() == 4 { VICTIM } else { 4 };
            let mut receives = std::iter::repeat_with(|| comm.recv_slice(from, &mut buffer));
            (receives.find_map(Result::err).unwrap(), start.elapsed())
        })
    })
}

#[test]
fn a_killed_rank_is_named_on_every_rank_within_a_second() {
    for (error, delay) in strike(Signal::KILL, LONG) {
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
fn a_process_that_panics_is_named_on_every_rank() {
    for backend in BACKENDS {
        let (_victim, comms) = job(backend, "panic", LONG);
        comms[4].send_to(VICTIM, &TensorData::from([1])).unwrap();
        for error in on_each_rank(comms, |comm| comm.barrier().unwrap_err()) {
            assert_eq!(error.to_string(), "rank 5 gave up: it panicked");
        }
    }
}

#[test]
fn a_rank_that_is_busy_for_longer_than_the_timeout_is_no_error() {
    for backend in BACKENDS {
        let (_victim, comms) = job(backend, "dawdle", Duration::from_millis(1500));
        let results = on_each_rank(comms, |comm| comm.barrier());
        assert!(results.iter().all(Result::is_ok), "{results:?}");
    }
}

#[test]
fn a_rank_that_waits_sleeps() {
    for backend in BACKENDS {
        let (victim, comms) = job(backend, "wait", LONG);
        let before = victim.cpu_time();
        thread::sleep(Duration::from_secs(2));
        let spent = victim.cpu_time() - before;
        on_each_rank(comms, |comm| comm.barrier().unwrap());
        assert!(spent < Duration::from_millis(200), "{backend}: {spent:?}");
    }
}

#[test]
fn a_process_that_sends_and_exits_is_no_error() {
    // It drops its groups, exits or returns from main with them alive, or closes and then fails.
    for (script, status) in [("send", 0), ("exit", 0), ("leak", 0), ("close", 3)] {
        for backend in BACKENDS {
            let (victim, comms) = job(backend, script, LONG);
            let exited = on_each_rank(vec![victim], |mut victim| victim.0.wait().unwrap());
            assert_eq!(exited[0].code(), Some(status));
            // A death would be known by now.
            thread::sleep(Duration::from_millis(500));
            assert!(comms[4].recv_from(VICTIM).unwrap().as_bytes() == vec![3; 32 << 20]);
            comms[4].send_to(6, &TensorData::from([1])).unwrap();
            assert_eq!(comms[5].recv_from(4).unwrap(), TensorData::from([1]));
        }
    }
}

#[test]
#[cfg(target_env = "gnu")]
fn a_process_that_exits_with_a_failure_has_died() {
    for backend in BACKENDS {
        let (_victim, comms) = job(backend, "fail", LONG);
        comms[4].send_to(VICTIM, &TensorData::from([1])).unwrap();
        // Nobody waits on the victim, so a departure would go unnoticed.
        for error in on_each_rank(comms, |comm| comm.recv_from(comm.rank()).unwrap_err()) {
            assert!(matches!(error, CommError::Disconnected { peer: VICTIM, .. }), "{error}");
        }
    }
}

#[test]
fn the_program_gives_up_on_an_idle_rank_at_its_deadline() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut program = Command::new(env!("CARGO_BIN_EXE_ring-attention"));
    program.args("bench --tokens 64 --deadline 0.5".split(' ')).env("COMM_SECRET", SECRET);
    program.env("RANK", "1").env("WORLD_SIZE", "2").env("MASTER_ADDR", "127.0.0.1");
    program.env("MASTER_PORT", listener.local_addr().unwrap().port().to_string());
    let program = program.stderr(Stdio::piped()).spawn().unwrap();
    let _idle = TcpComm::builder().secret(SECRET).host(listener, 2).unwrap();
    let output = on_each_rank(vec![program], |program| program.wait_with_output().unwrap());
    let text = String::from_utf8_lossy(&output[0].stderr);
    assert!(text.contains("rank 1 waited 0.5 s for rank 0"), "{text}");
}
