//! A session with a peer that sends anything, while transfers are under way.
#![no_main]

use std::{
    io::{self, Read},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use comm_core::{
    CommError, Group, Limits, Slices,
    transport::{Transfer, Transport},
    wire::{Header, Session, control},
};

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Session>>);

impl Shared {
    fn session(&self) -> MutexGuard<'_, Session> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Transport for Shared {
    fn name(&self) -> &'static str {
        "fuzz"
    }

    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        2
    }

    fn post(&self, batch: Vec<Transfer>) {
        batch.into_iter().for_each(|transfer| drop(self.session().post(transfer)));
    }

    fn abort(&self, _: CommError) {}

    fn failure(&self) -> Option<CommError> {
        None
    }
}

/// Some bytes, and then a pause.
struct Piece<'a>(&'a [u8]);

impl Read for Piece<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() { Err(io::ErrorKind::WouldBlock.into()) } else { self.0.read(buffer) }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [cut, script, bytes @ ..] = input else { return };
    if let Ok(Some((header, length))) = Header::decode(bytes, u64::MAX) {
        assert_eq!(header.encode(), bytes[..length]);
    }

    let (shared, mut limits) = (Shared::default(), Limits::default());
    (limits.buffering, limits.message) = (300, 1 << 20);
    shared.session().open(0, 1, &limits);
    let comm = Group::new(shared.clone(), limits);
    drop(comm.isend_vec(1, vec![0u8; 300 << 10]));
    for (number, piece) in bytes.chunks(usize::from(*cut) + 1).enumerate() {
        if script >> (number % 8) & 1 == 1 {
            drop(comm.irecv_vec(1, vec![0u8; 8]));
        }
        let (mut session, mut piece) = (shared.session(), Piece(piece));
        loop {
            match session.read(&mut piece) {
                Ok(Some(message)) => drop(control::decode::<CommError>(&message)),
                Ok(None) => break,
                Err(_) => return,
            }
        }
        assert!(piece.0.is_empty() && session.write(&mut io::sink()).is_ok());
    }
    drop(shared.session().close());
    drop(comm.irecv_vec(1, vec![0u8; 8]));
});
