//! What happens while a job forms.
#![cfg(test)]

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use comm_core::{
    CommError, CommResult, Communicator, Descriptor, ElementType, TensorData,
    conformance::on_each_rank,
    transport::Stream,
    wire::{Header, Kind},
};
use comm_tcp::{KeySource, Launch, TcpBuilder, TcpComm};

const LONG: Duration = Duration::from_secs(60);

/// With a secret, so that no test makes a key file in the user's home folder.
fn builder() -> TcpBuilder {
    TcpComm::builder().secret("test")
}

fn listener() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// What one process believes about the job, and how long it waits for it.
#[derive(Clone, Copy)]
struct Claim {
    rank: usize,
    size: usize,
    timeout: Duration,
}

fn rank_of(rank: usize, size: usize, timeout: Duration) -> Claim {
    Claim { rank, size, timeout }
}

/// Starts rank 0 with the claim of the `server`, and a rank for each of the `clients`.
fn form(
    (listener, root): (TcpListener, String),
    server: Claim,
    clients: &[Claim],
) -> Vec<CommResult<()>> {
    let clients = clients.iter().map(|&claim| (None, claim));
    let all = [(Some(listener), server)].into_iter().chain(clients).collect();
    on_each_rank(all, move |(listener, Claim { rank, size, timeout })| {
        let builder = builder().timeout(timeout);
        match listener {
            Some(listener) => builder.host(listener, size),
            None => builder.join(&Launch::new(rank, size, &root)),
        }?
        .barrier()
    })
}

fn texts(results: Vec<CommResult<()>>) -> Vec<String> {
    results.into_iter().map(|result| result.unwrap_err().to_string()).collect()
}

#[test]
#[cfg(target_os = "linux")]
fn ranks_start_in_any_order_and_a_restart_binds_at_once() {
    // No other test uses this loopback address, so the ports stay free once they are let go.
    let free = [(); 3].map(|()| TcpListener::bind("127.0.0.77:0").unwrap());
    let addresses = free.map(|listener| listener.local_addr().unwrap().to_string()).to_vec();
    for delays in [[200, 100, 0], [0, 200, 100]] {
        let addresses = addresses.clone();
        let received = on_each_rank(vec![0, 1, 2], move |rank| {
            thread::sleep(Duration::from_millis(delays[rank]));
            let comm = builder().connect(&addresses, rank).unwrap();
            comm.send_recv(&TensorData::from([rank as i32])).unwrap()
        });
        assert_eq!(received, [2, 0, 1].map(|rank| TensorData::from([rank])));
    }
}

#[test]
fn every_rank_lists_the_missing_whoever_times_out_first() {
    let short = Duration::from_secs(1);
    for (at_root, at_client) in [(short, LONG), (LONG, short)] {
        let results = form(
            listener(),
            rank_of(0, 5, at_root),
            &[rank_of(1, 5, at_client), rank_of(3, 5, LONG)],
        );
        assert_eq!(texts(results), ["2 of 5 ranks did not join within 1 s: [2, 4]"; 3]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_missing_rank_0_is_named_with_its_address() {
    let root = TcpListener::bind("127.0.0.78:0").unwrap().local_addr().unwrap().to_string();
    let builder = builder().timeout(Duration::from_millis(100));
    let error = builder.join(&Launch::new(1, 2, &root)).unwrap_err().to_string();
    assert!(error.starts_with(&format!("cannot connect to rank 0 at {root}")), "{error}");
}

#[test]
fn a_duplicate_rank_or_another_world_size_fails_at_once() {
    let start = Instant::now();
    let results =
        form(listener(), rank_of(0, 3, LONG), &[rank_of(1, 3, LONG), rank_of(1, 3, LONG)]);
    assert_eq!(texts(results), ["two processes claim rank 1"; 3]);
    let results = form(listener(), rank_of(0, 3, LONG), &[rank_of(1, 4, LONG)]);
    let sizes = "rank 0 expected a world size of 3, but rank 1 gave a world size of 4";
    assert_eq!(texts(results), [sizes; 2]);
    assert!(start.elapsed() < LONG);
}

#[test]
fn a_port_in_use_is_named() {
    let (_holder, address) = listener();
    let error = TcpComm::connect(vec![address.clone()], 0).unwrap_err().to_string();
    assert!(error.starts_with(&format!("cannot listen on {address}")), "{error}");
}

#[test]
fn bad_settings_are_refused_before_anything_is_opened() {
    let local = || "127.0.0.1:0".to_string();
    let attempts = [
        TcpComm::connect(vec![], 0),
        TcpComm::connect(vec![local()], 1),
        TcpComm::connect(vec![local(), "no-port".into()], 0),
        TcpComm::connect(vec![local(), "localhost:70000".into()], 0),
        builder().timeout(Duration::ZERO).connect(&[local()], 0),
        builder().timeout(Duration::MAX).connect(&[local()], 0),
    ];
    for attempt in attempts {
        assert!(matches!(attempt, Err(CommError::InvalidConfig(_))), "{attempt:?}");
    }
}

#[test]
fn strangers_delay_nobody_and_another_version_is_told_why() {
    let (listener, root) = listener();
    let stranger = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(&root).unwrap();
        stream.set_read_timeout(Some(LONG)).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    };
    let _others = [stranger(b""), stranger(b"CO"), stranger(b"GET /health HTTP/1.1\r\n\r\n")];
    let mut older = stranger(b"COMM\x01\x00");

    let results = form((listener, root), rank_of(0, 2, LONG), &[rank_of(1, 2, LONG)]);
    assert!(results.iter().all(Result::is_ok), "{results:?}");
    let mut reply = Vec::new();
    older.read_to_end(&mut reply).unwrap();
    // Every version reads these six bytes, and names both versions if they are not its own.
    assert!(reply.starts_with(b"COMM\x02\x00"), "{reply:?}");
}

#[test]
fn a_root_with_another_version_is_refused() {
    let (listener, root) = listener();
    let answer = thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(b"COMM\x01\x00").unwrap();
        stream
    });
    let error = builder().join(&Launch::new(1, 2, root)).unwrap_err().to_string();
    assert!(error.contains("wire version 1 and this build uses 2"), "{error}");
    answer.join().unwrap();
}

#[test]
fn a_peer_with_another_secret_or_no_encryption_is_refused_and_the_job_forms_without_it() {
    let (listener, root) = listener();
    let host = thread::spawn(move || builder().host(listener, 2)?.barrier());
    for (other, reason) in [
        (builder().secret("wrong"), "differ in COMM_SECRET"),
        (TcpComm::builder().insecure(), "only one of the two ends has a COMM_SECRET"),
        (builder().plaintext(), "COMM_PLAINTEXT=1 on every rank"),
    ] {
        let error = other.join(&Launch::new(1, 2, &root)).unwrap_err().to_string();
        assert!(error.contains(reason) && error.contains(&root), "{error}");
    }
    builder().join(&Launch::new(1, 2, &root)).unwrap().barrier().unwrap();
    host.join().unwrap().unwrap();
}

#[test]
fn ranks_that_wait_for_one_that_was_refused_say_why_it_was() {
    let (listener, root) = listener();
    let (short, wrong) = (Duration::from_secs(3), builder().secret("wrong"));
    let launch = Launch::new(2, 3, &root);
    let refused = thread::spawn(move || wrong.join(&launch).map(drop));
    let mut results = form((listener, root), rank_of(0, 3, LONG), &[rank_of(1, 3, short)]);
    results.push(refused.join().unwrap());
    for error in texts(results) {
        assert!(error.contains("the two ends differ in COMM_SECRET"), "{error}");
    }
}

#[test]
fn a_secret_comes_before_the_choice_to_do_without_and_is_never_shown() {
    assert_eq!(builder().insecure().key_source().unwrap(), KeySource::Secret);
    assert_eq!(TcpComm::builder().insecure().key_source().unwrap(), KeySource::Nothing);
    assert!(builder().encrypts() && !builder().plaintext().encrypts());
    let empty = builder().secret("").loopback(2).unwrap_err().to_string();
    assert!(empty.starts_with("COMM_SECRET is empty"), "{empty}");
    let shown = |secret| format!("{:?}", builder().secret(secret));
    assert_eq!(shown("one"), shown("another"));
}

#[test]
fn a_stranger_is_cut_off_after_the_bytes_of_one_greeting() {
    let (listener, root) = listener();
    let descriptor = Descriptor::new(ElementType::U8, [1 << 30]).unwrap();
    let mut claim = Header::new(Kind::Eager, Stream(0), descriptor).encode();
    claim.resize(58, 0);
    let mut stranger = TcpStream::connect(&root).unwrap();
    stranger.set_read_timeout(Some(LONG)).unwrap();
    stranger.write_all(&claim).unwrap();
    assert!(
        form((listener, root), rank_of(0, 2, LONG), &[rank_of(1, 2, LONG)])
            .iter()
            .all(Result::is_ok)
    );
    let mut reply = Vec::new();
    stranger.read_to_end(&mut reply).unwrap();
    assert_eq!(reply[58..], [0; 16], "the verdict is a refusal");
}

#[test]
#[cfg(target_os = "linux")]
fn a_rank_advertises_the_interface_that_it_is_given() {
    let (listener, root) = listener();
    let host = thread::spawn(move || builder().host(listener, 3));
    let error = builder()
        .interface("no-such-card")
        .join(&Launch::new(1, 3, &root))
        .unwrap_err()
        .to_string();
    assert!(error.contains("\"no-such-card\"") && error.contains("\"lo\""), "{error}");

    let clients = on_each_rank(vec![(1, "lo"), (2, "127.0.0.79")], move |(rank, interface)| {
        builder().interface(interface).join(&Launch::new(rank, 3, &root)).unwrap()
    });
    // 127.0.0.79, as the kernel lists it, with the state of a listener.
    let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
    assert!(sockets.lines().any(|line| line.contains(": 4F00007F:") && line.contains(" 0A ")));
    let ranks = clients.into_iter().chain(host.join().unwrap()).collect();
    on_each_rank(ranks, |comm| comm.barrier().unwrap());
}
