//! Either end of a TCP handshake: with a stranger who sends anything, and with a true peer whose
//! bytes are changed on their way.
#![no_main]

#[path = "../../../../comm-tcp/src/secure/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the target `records` covers what follows")]
mod secure;

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
};

use secure::{Key, Origin, Secure, Security};

#[derive(Default)]
struct Port {
    incoming: VecDeque<u8>,
    outgoing: Vec<u8>,
}

impl Read for Port {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let blocked = self.incoming.is_empty();
        if blocked { Err(io::ErrorKind::WouldBlock.into()) } else { self.incoming.read(target) }
    }
}

impl Write for Port {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.outgoing.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A dialler and a listener.
fn ends(encrypted: bool) -> [Secure<Port>; 2] {
    let security = Security { key: Key::derive(b"not in the input", Origin::Secret), encrypted };
    [Secure::dialler, Secure::listener].map(|end| end(Port::default(), security).expect("an end"))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [cut, bytes @ ..] = input else { return };
    let encrypted = cut % 2 == 0;

    for mut end in ends(encrypted) {
        for piece in bytes.chunks(usize::from(*cut) + 1) {
            end.socket.incoming.extend(piece);
            assert!(!matches!(end.establish(), Ok(true)), "a stranger has passed the handshake");
            assert!(end.read(&mut [0]).is_err(), "a stranger's byte has been delivered");
        }
    }

    let (mut ends, mut masks, mut is_changed) = (ends(encrypted), bytes.iter(), false);
    for side in [0, 1, 0, 1, 0] {
        drop(ends[side].establish());
        for byte in std::mem::take(&mut ends[side].socket.outgoing) {
            let mask = *masks.next().unwrap_or(&0);
            is_changed |= mask != 0;
            ends[1 - side].socket.incoming.push_back(byte ^ mask);
        }
    }
    assert_eq!(ends[0].is_established(), !is_changed);
});
