//! Ranks that are processes, and die, freeze or break NCCL's rules; and the real library's exports.
//!
//! The test binary starts itself as each rank.
#![cfg(test)]
#![cfg(target_os = "linux")]
#![allow(unsafe_code, clippy::print_stdout)]

mod fixture;

use std::{
    env,
    io::{BufRead, BufReader, Read},
    net::TcpListener,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use comm_core::{CommResult, Communicator, conformance::on_each_rank};
use comm_tcp::{Launch, TcpComm};
use rustix::process::{Pid, Signal, kill_process};

const RANKS: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(4);
const WATCHDOG: Duration = Duration::from_secs(120);

/// Passes device buffers round the ring until that fails, and says when it is under way.
#[test]
#[ignore = "the other tests run it, as a process of its own"]
fn rank() {
    let Ok(place) = env::var("PLACE") else { return };
    let (builder, tcp) = (fixture::builder(), TcpComm::builder().timeout(TIMEOUT));
    let side = match place.split_once(' ') {
        Some((rank, root)) => tcp.join(&Launch::new(rank.parse().unwrap(), RANKS, root)),
        None => {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            println!("\n> {}", listener.local_addr().unwrap());
            tcp.host(listener, RANKS)
        }
    };
    let comm = builder.over(&side.unwrap()).unwrap();
    let (next, previous) = ((comm.rank() + 1) % RANKS, (comm.rank() + RANKS - 1) % RANKS);
    let turn = |number: usize| -> CommResult<()> {
        let values = |rank: usize| vec![(number * RANKS + rank) as u32; 10_000];
        let own = || fixture::upload(comm.context(), &values(comm.rank()));
        let received = comm.calls().send(next, own()).recv(previous, own()).end().wait()?;
        assert!(fixture::download(&received[0]) == values(previous));
        if number == 5 {
            println!("\n> running");
        }
        Ok(())
    };
    println!("\n> {}", (0..).try_for_each(turn).unwrap_err());
}

struct Rank {
    child: Child,
    lines: Receiver<String>,
}

fn own_test(name: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", name, "--ignored", "--nocapture"]).stdout(Stdio::piped());
    command.env("STAND_IN_LIBRARY", fixture::stand_in());
    command
}

impl Rank {
    fn start(place: &str, fault: &str) -> Self {
        let mut child =
            own_test("rank").env("PLACE", place).env("STAND_IN", fault).spawn().unwrap();
        let (output, (sender, lines)) =
            (BufReader::new(child.stdout.take().unwrap()), mpsc::channel());
        let said = output
            .lines()
            .map_while(Result::ok)
            .filter_map(|line| Some(line.strip_prefix("> ")?.to_owned()));
        thread::spawn(move || said.for_each(|line| drop(sender.send(line))));
        Self { child, lines }
    }

    fn says(&self) -> String {
        self.lines.recv_timeout(WATCHDOG).unwrap()
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

fn job(faults: [&str; RANKS]) -> [Rank; RANKS] {
    let root = Rank::start("0", faults[0]);
    let address = root.says();
    let [one, two] = [1, 2].map(|rank| Rank::start(&format!("{rank} {address}"), faults[rank]));
    [root, one, two]
}

/// Signals rank 1 mid-exchange, and checks that the others name it in time, and then exit.
fn strike(signal: Signal, fault: &str, text: &str, within: Duration) {
    let [zero, victim, two] = job([fault; RANKS]);
    assert_eq!([&zero, &victim, &two].map(Rank::says), ["running"; RANKS]);
    kill_process(Pid::from_child(&victim.child), signal).unwrap();
    let start = Instant::now();
    for error in [&zero, &two].map(Rank::says) {
        assert!(error.starts_with("rank 1 ") && error.contains(text), "{error}");
    }
    assert!(start.elapsed() < within, "{:?}", start.elapsed());
    on_each_rank(vec![zero, two], |mut rank| assert!(rank.child.wait().unwrap().success()));
}

#[test]
fn a_killed_rank_is_named_within_a_second_even_if_the_abort_hangs() {
    for fault in ["", "abort-hangs"] {
        strike(Signal::KILL, fault, "died", Duration::from_secs(1));
    }
}

#[test]
fn a_frozen_rank_is_named_at_the_timeout() {
    strike(Signal::STOP, "", "stopped answering", TIMEOUT + Duration::from_millis(500));
}

#[test]
fn an_error_within_nccl_reaches_every_rank() {
    for error in job(["", "network-fails", ""]).each_ref().map(Rank::says) {
        assert!(error.starts_with("rank 1 gave up: NCCL failed with remote process"), "{error}");
    }
}

/// Each of two ranks calls `ncclSend`, with no group, which real NCCL would hang on.
#[test]
#[ignore = "another test runs it, as a process of its own"]
fn ungrouped() {
    use comm_nccl::cudarc::{driver::DevicePtr, nccl::sys::ncclUniqueId};
    type Init = extern "C" fn(*mut usize, i32, ncclUniqueId, i32, *const [u32; 12]) -> i32;
    type Send = extern "C" fn(u64, usize, i32, i32, usize, usize) -> i32;

    let Some(library) = env::var_os("STAND_IN_LIBRARY").and_then(|_| fixture::loaded()) else {
        return;
    };
    on_each_rank(vec![0, 1], move |rank| {
        let buffer = fixture::upload(&fixture::context(rank as usize), &[0u8]);
        let (mut comm, config) = (0, [48, 0, 0xcafe_beef, 21_800, 0, 0, 0, 0, 0, 0, 0, 0]);
        // SAFETY: those are their types.
        let (init, state, send) = unsafe {
            let state = library.get::<extern "C" fn(usize, *mut i32)>("ncclCommGetAsyncError");
            (
                library.get::<Init>("ncclCommInitRankConfig"),
                state.unwrap(),
                library.get::<Send>("ncclSend"),
            )
        };
        let id = ncclUniqueId {
            internal: std::array::from_fn(|at| (std::process::id() >> (at % 4 * 8)) as _),
        };
        let mut code = init.unwrap()(&mut comm, 2, id, rank, &config);
        while code != 0 {
            state(comm, &mut code);
        }
        send.unwrap()(buffer.device_ptr(buffer.stream()).0, 1, 0, 1 - rank, comm, 0);
        thread::sleep(WATCHDOG / 2);
    });
}

#[test]
fn the_stand_ins_catch_an_ungrouped_exchange() {
    let (mut child, mut complaint) =
        (own_test("ungrouped").stderr(Stdio::piped()).spawn().unwrap(), String::new());
    child.stderr.take().unwrap().read_to_string(&mut complaint).unwrap();
    assert!(!child.wait().unwrap().success());
    assert!(complaint.contains("each send before they receive, outside a group"), "{complaint}");
}

#[test]
#[ignore = "needs NVIDIA's libnccl.so.2, named by REAL_NCCL"]
fn the_real_library_has_every_function_that_is_declared() {
    let found = fixture::builder().library(env::var_os("REAL_NCCL").unwrap()).probe().unwrap();
    assert!(found.starts_with("NCCL 2."), "{found}");
}
