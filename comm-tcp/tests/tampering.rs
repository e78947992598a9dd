//! A job whose links pass through a relay that changes them.
#![cfg(test)]

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use comm_core::{CommResult, Communicator, Slices, conformance::on_each_rank};
use comm_tcp::{Launch, TcpBuilder, TcpComm};

/// The connections that rank 1 makes to rank 0, in their order.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    Forming,
    Liveness,
    Data,
}

/// The one bit that the relay flips.
#[derive(Clone, Copy, Debug)]
struct Flip {
    link: Link,
    sender: usize,
    offset: usize,
}

/// What each end sends in the handshake.
const HANDSHAKE: [usize; 2] = [58 + 16, 58];

fn carry(mut from: TcpStream, mut to: TcpStream, flip: Option<usize>) {
    let (mut bytes, mut carried) = (vec![0; 1 << 16], 0);
    while let Ok(length @ 1..) = from.read(&mut bytes) {
        if let Some(offset) = flip.filter(|offset| (carried..carried + length).contains(offset)) {
            bytes[offset - carried] ^= 0x10;
        }
        carried += length;
        if to.write_all(&bytes[..length]).is_err() {
            return;
        }
    }
    to.shutdown(Shutdown::Write).ok();
}

/// Rank 1 takes the address by which it has joined for rank 0's, so its later links come here too.
fn relay(root: SocketAddr, flip: Flip) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for link in [Link::Forming, Link::Liveness, Link::Data] {
            let dialler = listener.accept().unwrap().0;
            let Ok(dialled) = TcpStream::connect(root) else { return };
            let ends = [dialled, dialler];
            for sender in [0, 1] {
                let [from, to] = [sender, 1 - sender].map(|end| ends[end].try_clone().unwrap());
                let offset = (flip.link == link && flip.sender == sender).then_some(flip.offset);
                thread::spawn(move || carry(from, to, offset));
            }
        }
    });
    address
}

/// Rank 1 sends rank 0 a message, and gets it back, until there is an error or a difference.
fn echo(comm: &TcpComm) -> CommResult<()> {
    let (sent, mut received) = (vec![7u8; 1 << 20], vec![0u8; 1 << 20]);
    loop {
        if comm.rank() == 1 {
            comm.send_slice(0, &sent)?;
        }
        comm.recv_slice(1 - comm.rank(), &mut received)?;
        if received != sent {
            return Ok(());
        }
        if comm.rank() == 0 {
            comm.send_slice(1, &received)?;
        }
        thread::sleep(Duration::from_millis(20));
    }
}

fn run(builder: TcpBuilder, flip: Flip) -> Vec<CommResult<()>> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let relay = relay(listener.local_addr().unwrap(), flip);
    on_each_rank(vec![Some(listener), None], move |listener| {
        let builder = builder.clone().secret("test");
        echo(&match listener {
            Some(listener) => builder.host(listener, 2)?,
            None => builder.join(&Launch::new(1, 2, &relay))?,
        })
    })
}

#[test]
fn a_flipped_bit_on_a_link_of_the_job_is_named_on_every_rank() {
    for sender in [0, 1] {
        // The first length, the first message, and then heartbeats or payload.
        for (link, later) in [(Link::Liveness, 200), (Link::Data, 500_000)] {
            for offset in [0, 30, later].map(|offset| HANDSHAKE[sender] + offset) {
                let flip = Flip { link, sender, offset };
                for outcome in run(TcpComm::builder(), flip) {
                    let error = outcome.unwrap_err().to_string();
                    let start = format!("replayed or reordered on the link from rank {sender} (");
                    let end = format!(") to rank {}", 1 - sender);
                    assert!(error.contains(&start) && error.ends_with(&end), "{flip:?}: {error}");
                }
            }
        }
    }
}

/// Rank 1 loses its only link, and so can tell rank 0 only once that has dialled. Which comes first is up to
/// the scheduler, so many jobs compete for the cores.
#[test]
fn a_rank_that_fails_before_it_is_watched_is_not_taken_to_have_left() {
    let flip = Flip { link: Link::Liveness, sender: 1, offset: HANDSHAKE[1] };
    on_each_rank(vec![(); 8], move |()| {
        for outcome in (0..25).flat_map(|_| run(TcpComm::builder(), flip)) {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains("reordered on the link from rank 1"), "{error}");
        }
    });
}

#[test]
fn a_flipped_bit_in_the_handshake_of_a_link_is_an_error_on_every_rank() {
    for (link, sender) in [(Link::Liveness, 1), (Link::Data, 0)] {
        for outcome in run(TcpComm::builder(), Flip { link, sender, offset: 50 }) {
            let error = outcome.unwrap_err().to_string();
            assert!(error.starts_with("cannot connect to rank 0 at 127.0.0.1:"), "{error}");
            assert!(error.ends_with("the handshake was changed on its way"), "{error}");
        }
    }
}

#[test]
fn a_flipped_bit_while_the_job_forms_is_an_error_on_every_rank() {
    for sender in [0, 1] {
        let flip = Flip { link: Link::Forming, sender, offset: HANDSHAKE[sender] + 30 };
        let outcomes = run(TcpComm::builder().timeout(Duration::from_secs(3)), flip);
        let errors: Vec<_> = outcomes.into_iter().map(|o| o.unwrap_err().to_string()).collect();
        assert!(errors[1].contains(&format!("on the link from rank {sender} (")), "{errors:?}");
    }
}

#[test]
fn with_encryption_off_a_flipped_bit_reaches_the_receiver() {
    let flip = Flip { link: Link::Data, sender: 1, offset: 500_000 };
    assert!(run(TcpComm::builder().plaintext(), flip)[0].is_ok());
}
