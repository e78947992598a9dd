//! The launcher for one host.
//!
//! A child runs its parent's whole command line again. So each test starts this binary as a parent
//! that runs only the ignored test `program`, and the variable `SCRIPT` says what that does.
#![cfg(test)]

use std::{
    env,
    process::{self, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use comm_core::{Collectives, Communicator};
use comm_tcp::{Launch, LocalProcesses, StartError, TcpComm};

/// Longer than the watchdog allows, so a test fails if a rank waits it out.
const NEVER: Duration = Duration::from_secs(120);
const WATCHDOG: Duration = Duration::from_secs(60);
const RANKS: usize = 3;

/// Returns the parent's exit code. The children share its output, so that ends only with them all.
fn run(script: &str) -> Option<i32> {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "program", "--ignored", "--nocapture"]).env("SCRIPT", script);
    command.stderr(Stdio::inherit());
    let (sender, finished) = mpsc::channel();
    thread::spawn(move || sender.send(command.output()));
    finished.recv_timeout(WATCHDOG).unwrap().unwrap().status.code()
}

fn child(script: &str) {
    LocalProcesses::exit_with_parent().unwrap();
    #[cfg(unix)]
    assert_eq!(std::io::read_to_string(std::io::stdin()).unwrap(), "");
    let launch = Launch::from_environment().unwrap().unwrap();
    if script == "fails early" && launch.rank == 2 {
        process::exit(7);
    }
    let comm = TcpComm::builder().timeout(NEVER).join(&launch).unwrap();
    comm.all_gather(vec![comm.rank() as u8]).unwrap();
    if script == "orphans" {
        thread::sleep(NEVER);
    }
}

fn parent(script: &str) {
    let host =
        |listener, secret| TcpComm::builder().timeout(NEVER).secret(secret).host(listener, RANKS);
    let started = LocalProcesses::start(RANKS, host);
    if script == "fails early" {
        let Err(StartError::Children(failures)) = started else { panic!("{started:?}") };
        let failures: Vec<_> = failures.iter().map(|f| (f.rank, f.status.code())).collect();
        return assert_eq!(failures, [(2, Some(7))]);
    }
    let (mut children, comm) = started.unwrap();
    let comm = comm.unwrap();
    assert_eq!(comm.all_gather(vec![0u8]).unwrap(), [[0], [1], [2]]);
    if script == "orphans" {
        // This runs no destructor, so nothing kills the children.
        process::exit(9);
    }
    children.wait(NEVER);
    assert_eq!(children.failures(), []);
}

#[test]
#[ignore = "the other tests run it, in processes of its own"]
fn program() {
    let Ok(script) = env::var("SCRIPT") else { return };
    if LocalProcesses::is_child() { child(&script) } else { parent(&script) }
}

#[test]
fn the_children_join_their_parent_and_end_well() {
    assert_eq!(run("succeeds"), Some(0));
}

#[test]
fn a_child_that_fails_while_the_job_forms_is_named_before_the_timeout() {
    assert_eq!(run("fails early"), Some(0));
}

#[test]
fn the_children_end_with_their_parent() {
    assert_eq!(run("orphans"), Some(9));
}

#[test]
fn a_job_of_no_ranks_is_refused() {
    let error = LocalProcesses::start(0, |_, _| ()).unwrap_err();
    assert_eq!(error.to_string(), "a job has 1 to 65536 ranks, not 0");
}
