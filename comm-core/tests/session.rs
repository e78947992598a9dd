//! Two sessions, over streams that move bytes in arbitrary pieces.
#![cfg(test)]

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    sync::{Arc, Mutex},
};

use comm_core::{
    Batch, CommError, Communicator, Group, Limits, Message,
    transport::{Transfer, Transport},
    wire::{Fault, Session, VERSION},
};
use proptest::{prelude::*, test_runner::RngSeed};

/// Hands whatever is posted to a session that the test drives.
struct ByHand(usize, Arc<Mutex<Session>>);

impl Transport for ByHand {
    fn name(&self) -> &'static str {
        "by hand"
    }

    fn rank(&self) -> usize {
        self.0
    }

    fn world_size(&self) -> usize {
        2
    }

    fn post(&self, batch: Vec<Transfer>) {
        batch.into_iter().for_each(|transfer| self.1.lock().unwrap().post(transfer).unwrap());
    }

    fn abort(&self, _: CommError) {}

    fn failure(&self) -> Option<CommError> {
        None
    }
}

fn end(rank: usize, buffering: usize) -> (Group, Arc<Mutex<Session>>) {
    let (mut limits, session) = (Limits::default(), Arc::<Mutex<Session>>::default());
    (limits.buffering, limits.message) = (buffering, 4 << 20);
    session.lock().unwrap().open(rank, 1 - rank, &limits);
    (Group::new(ByHand(rank, session.clone()), limits), session)
}

/// A stream that blocks after so many bytes.
struct Pipe<'a>(&'a mut VecDeque<u8>, usize);

impl Pipe<'_> {
    fn spend(&mut self, bytes: usize) -> io::Result<usize> {
        self.1 -= bytes;
        if bytes == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(bytes) }
    }
}

impl Read for Pipe<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let allowed = buffer.len().min(self.1);
        self.0.read(&mut buffer[..allowed]).and_then(|bytes| self.spend(bytes))
    }
}

impl Write for Pipe<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(&bytes[..bytes.len().min(self.1)]).and_then(|bytes| self.spend(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn payload(number: usize, bytes: usize) -> Vec<u8> {
    let mut payload =
        (0..=250).map(|at| (at + number) as u8).collect::<Vec<_>>().repeat(bytes / 251 + 1);
    payload.truncate(bytes);
    payload
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn messages_arrive_whole_however_the_bytes_are_cut_and_whenever_they_are_received(
        sizes in prop::collection::vec(prop_oneof![0..40usize, 1000..1100usize, 262_100..262_200usize, 1_048_500..1_200_000usize], 1..14),
        cuts in prop::collection::vec(prop_oneof![1..60usize, 60..9000usize], 1..9),
        buffering in prop_oneof![Just(0usize), Just(1 << 20), Just(1 << 30)],
        turns_between_receives in 1..12usize,
    ) {
        let (ends, mut pipes) = ([0, 1].map(|rank| end(rank, buffering)), [VecDeque::new(), VecDeque::new()]);
        let sends = [0, 1].map(|rank| {
            let add = |batch: Batch, (number, &bytes)| batch.send(1 - rank, Message::from_vec(payload(number, bytes)));
            ends[rank].0.post(sizes.iter().enumerate().fold(Batch::new(), add))
        });
        let (mut receives, mut cuts) = (Vec::new(), cuts.iter().chain(&[300_000; 2]).cycle());
        for turn in 0..20_000 {
            if turn % turns_between_receives == 0 && receives.len() < 2 * sizes.len() {
                let rank = receives.len() % 2;
                receives.push(ends[rank].0.post(Batch::new().recv(1 - rank, 0)));
            } else if receives.len() == 2 * sizes.len() && receives.iter().all(|r| r.is_finished()) {
                break;
            }
            for (rank, (_, session)) in ends.iter().enumerate() {
                let (mut session, cut) = (session.lock().unwrap(), *cuts.next().unwrap());
                session.write(&mut Pipe(&mut pipes[rank], cut)).unwrap();
                session.read(&mut Pipe(&mut pipes[1 - rank], cut + 7)).unwrap();
            }
        }
        prop_assert!(receives.iter().chain(&sends).all(|request| request.is_finished()));
        for (index, receive) in receives.into_iter().enumerate() {
            let received: Vec<u8> = receive.wait().unwrap().remove(0).into_vec().unwrap();
            prop_assert!(received == payload(index / 2, sizes[index / 2]));
        }
    }
}

#[test]
fn frames_out_of_turn_or_past_a_limit_are_refused() {
    let frame = |kind: u8, bytes: u64| {
        let words = [0, 0, bytes, 1, bytes].map(u64::to_le_bytes).concat();
        [&b"COMM"[..], &VERSION.to_le_bytes(), &[kind, 0], &words].concat()
    };
    for (bytes, reason) in [
        (frame(4, 10), "a payload out of turn"),
        (frame(5, 0), "a fetch out of turn"),
        (frame(1, 3 << 20), "more than its window"),
        (frame(2, 5 << 20), "the limit is 4194304"),
    ] {
        let outcome = end(0, 0).1.lock().unwrap().read(&mut Pipe(&mut bytes.into(), usize::MAX));
        assert!(
            matches!(&outcome, Err(Fault::Protocol(text)) if text.contains(reason)),
            "{outcome:?}"
        );
    }
}
