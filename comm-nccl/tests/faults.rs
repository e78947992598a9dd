//! Ranks that are processes, and die, freeze or break NCCL's rules; and the real library's exports.
//!
//! The test binary starts itself as each rank.
#![cfg(test)]
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod fixture;

use std::{
    env,
    io::Read,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use comm_core::{CommResult, Communicator, conformance::on_each_rank};
use comm_nccl::DeviceBuffer;
use fixture::processes::{self, Rank, WATCHDOG, own_test, say};
use rustix::process::{Pid, Signal, kill_process};

const RANKS: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(4);

/// Passes device buffers round the ring until that fails, and says when it is under way. If NCCL
/// does not start, it checks that the job goes on.
#[test]
#[ignore = "the other tests run it, as a process of its own"]
fn rank() {
    let Some(side) = processes::join(RANKS, TIMEOUT) else { return };
    let comm = match fixture::builder().over(&side) {
        Ok(comm) => comm,
        Err(error) => {
            side.barrier().unwrap();
            let buffer = DeviceBuffer::new(fixture::upload(&fixture::context(side.rank()), &[0u8]));
            let group = fixture::builder().on_demand(&side);
            assert!(!group.prepare_to_carry(&buffer).unwrap());
            group.barrier().unwrap();
            return say(error);
        }
    };
    let (next, previous) = ((comm.rank() + 1) % RANKS, (comm.rank() + RANKS - 1) % RANKS);
    let turn = |number: usize| -> CommResult<()> {
        let values = |rank: usize| vec![(number * RANKS + rank) as u32; 10_000];
        let own = || fixture::upload(comm.context(), &values(comm.rank()));
        let received = comm.calls().send(next, own()).recv(previous, own()).end().wait()?;
        assert!(fixture::download(&received[0]) == values(previous));
        if number == 5 {
            say("running");
        }
        Ok(())
    };
    say((0..).try_for_each(turn).unwrap_err());
}

fn job(faults: [&str; RANKS]) -> [Rank; RANKS] {
    processes::job(faults.map(|fault| {
        let mut command = own_test("rank");
        command.env("STAND_IN", fault);
        command
    }))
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

#[test]
fn if_nccl_loads_but_fails_to_start_on_one_rank_all_go_on_without_it() {
    for error in job(["", "start-fails", ""]).each_ref().map(Rank::says) {
        assert!(error.starts_with("rank 1 cannot start NCCL: NCCL failed with remote"), "{error}");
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
