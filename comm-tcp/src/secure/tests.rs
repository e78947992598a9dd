use std::{
    collections::VecDeque,
    io::{self, IoSlice, Read, Write},
};

use super::{Key, Origin, Secure, Security, is_tampering};

/// One end's view of a cable, whose bytes the test carries to the other end.
struct Port {
    incoming: VecDeque<u8>,
    outgoing: Vec<u8>,
    /// A write would block when so many bytes wait to be carried.
    capacity: usize,
}

impl Read for Port {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let blocked = self.incoming.is_empty();
        if blocked { Err(io::ErrorKind::WouldBlock.into()) } else { self.incoming.read(target) }
    }
}

impl Write for Port {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match bytes.len().min(self.capacity - self.outgoing.len()) {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            room => self.outgoing.write(&bytes[..room]),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

type End = Secure<Port>;

fn security(secret: &str, origin: Origin, encrypted: bool) -> Security {
    Security { key: Key::derive(secret.as_bytes(), origin), encrypted }
}

fn usual() -> Security {
    security("a", Origin::Secret, true)
}

fn port() -> Port {
    Port { incoming: VecDeque::new(), outgoing: Vec::new(), capacity: usize::MAX }
}

fn ends(dialler: Security, listener: Security) -> [End; 2] {
    [Secure::dialler(port(), dialler).unwrap(), Secure::listener(port(), listener).unwrap()]
}

/// Runs the handshake, and lets `meddle` change each byte on the cable, which it gets with its
/// number. Returns what each end made of it.
fn shake(ends: &mut [End; 2], mut meddle: impl FnMut(usize, &mut u8)) -> [Result<bool, String>; 2] {
    let (mut outcomes, mut count) = ([Ok(false), Ok(false)], 0);
    for side in [0, 1, 0, 1, 0] {
        outcomes[side] = ends[side].establish().map_err(|fault| fault.to_string());
        for mut byte in std::mem::take(&mut ends[side].socket.outgoing) {
            meddle(count, &mut byte);
            ends[1 - side].socket.incoming.push_back(byte);
            count += 1;
        }
    }
    outcomes
}

fn established(security: Security) -> [End; 2] {
    let mut ends = ends(security, security);
    assert_eq!(shake(&mut ends, |_, _| ()), [Ok(true), Ok(true)]);
    ends
}

/// What goes on the cable for these bytes.
fn sealed(end: &mut End, bytes: &[u8]) -> Vec<u8> {
    end.write_all(bytes).unwrap();
    std::mem::take(&mut end.socket.outgoing)
}

/// What an end delivers of these bytes from the cable, and the error at which it stops.
fn opened(end: &mut End, cable: &[u8]) -> (Vec<u8>, io::Error) {
    end.socket.incoming.extend(cable);
    let mut delivered = Vec::new();
    let error = end.read_to_end(&mut delivered).unwrap_err();
    (delivered, error)
}

#[test]
fn ends_that_differ_in_their_key_or_in_encrypting_are_both_told_how() {
    use Origin::{Insecure, KeyFile, Secret};
    for (one, other, reason) in [
        (usual(), security("b", Secret, true), "differ in COMM_SECRET"),
        (usual(), security("b", KeyFile, true), "only one of the two ends has a COMM_SECRET"),
        (usual(), security("", Insecure, true), "only one of the two ends has a COMM_SECRET"),
        (security("a", KeyFile, true), security("b", KeyFile, true), "different key files"),
        (security("a", KeyFile, true), security("", Insecure, true), "has COMM_INSECURE=1"),
        (usual(), security("a", Secret, false), "COMM_PLAINTEXT=1 on every rank"),
        (security("a", Secret, false), security("b", Secret, false), "differ in COMM_SECRET"),
    ] {
        for mut ends in [ends(one, other), ends(other, one)] {
            for outcome in shake(&mut ends, |_, _| ()) {
                assert!(outcome.as_ref().is_err_and(|text| text.contains(reason)), "{outcome:?}");
            }
        }
    }
    let mut copied = ends(usual(), security("a", KeyFile, true));
    assert_eq!(shake(&mut copied, |_, _| ()), [Ok(true), Ok(true)]);
}

#[test]
fn a_change_to_any_byte_of_the_handshake_fails_it() {
    for changed in 0..58 + 58 + 16 {
        let flip = |number, byte: &mut u8| *byte ^= u8::from(number == changed);
        let outcomes = shake(&mut ends(usual(), usual()), flip);
        assert!(outcomes.iter().any(Result::is_err) && outcomes[0] != Ok(true), "byte {changed}");
    }
}

#[test]
fn a_recorded_handshake_convinces_neither_end() {
    let mut recording = Vec::new();
    let outcomes = shake(&mut ends(usual(), usual()), |_, byte| recording.push(*byte));
    assert_eq!((outcomes, recording.len()), ([Ok(true), Ok(true)], 58 + 58 + 16));
    let of_dialler = [&recording[..6], &recording[64..116]].concat();
    let of_listener = [&recording[6..64], &recording[116..]].concat();
    for (mut end, replay) in ends(usual(), usual()).into_iter().zip([of_listener, of_dialler]) {
        end.socket.incoming.extend(replay);
        assert!(end.establish().unwrap_err().to_string().contains("COMM_SECRET"));
    }
}

#[test]
fn bytes_show_on_the_cable_only_with_encryption_off() {
    for encrypted in [true, false] {
        let [mut one, mut other] = established(security("a", Origin::Secret, encrypted));
        let cable = sealed(&mut one, b"a marker in v");
        assert_eq!(cable.windows(6).any(|bytes| bytes == b"marker"), !encrypted);
        assert_eq!(opened(&mut other, &cable).0, b"a marker in v");
    }
}

#[test]
fn nothing_is_delivered_from_a_changed_replayed_reordered_or_reflected_record_on() {
    type Attack = Box<dyn Fn([Vec<u8>; 2], Vec<u8>) -> Vec<u8>>;
    let mut attacks: Vec<Attack> = vec![
        Box::new(|[_, second], _| second),
        Box::new(|[first, second], _| [second, first].concat()),
        Box::new(|[first, second], _| [&first[..18], &second[18..]].concat()),
        Box::new(|[first, second], _| [&first[1..], &second].concat()),
        Box::new(|_, reflected| reflected),
    ];
    attacks.extend((0..18 + 3 + 16).map(|changed| -> Attack {
        Box::new(move |[mut first, _], _| {
            first[changed] ^= 0x80;
            first
        })
    }));
    for attack in attacks {
        let [mut one, mut other] = established(usual());
        let records = [b"one", b"two"].map(|bytes| sealed(&mut one, bytes));
        let cable = attack(records.clone(), sealed(&mut other, b"own"));
        for cable in [cable, records.concat()] {
            let (delivered, error) = opened(&mut other, &cable);
            assert!(delivered.is_empty() && is_tampering(&error), "{delivered:?}, {error}");
        }
    }
    let [mut one, mut other] = established(usual());
    let (delivered, error) = opened(&mut other, &sealed(&mut one, b"once").repeat(2));
    assert!(delivered == b"once" && is_tampering(&error));
}

#[test]
fn slices_of_any_size_arrive_whole_through_any_socket_and_target() {
    let sizes = [0, 1, 40, 8191, 8192, 65_471, 65_472, 65_473, 300_000].into_iter();
    let sizes: Vec<usize> = sizes.chain([5000; 40]).collect();
    let all: Vec<u8> = (0..sizes.iter().sum::<usize>()).map(|at| (at % 251) as u8).collect();
    for (capacity, target) in [(usize::MAX, 1 << 20), (1000, 65_472), (70_001, 17)] {
        let [mut one, mut other] = established(usual());
        one.socket.capacity = capacity;
        let mut rest = &all[..];
        let mut slices: Vec<_> =
            sizes.iter().map(|&size| IoSlice::new(rest.split_off(..size).unwrap())).collect();
        let (mut slices, mut target, mut arrived) = (&mut slices[..], vec![0; target], Vec::new());
        while !slices.is_empty() {
            match one.write_vectored(slices) {
                Ok(bytes) => IoSlice::advance_slices(&mut slices, bytes),
                Err(error) => assert_eq!(error.kind(), io::ErrorKind::WouldBlock),
            }
            other.socket.incoming.extend(&std::mem::take(&mut one.socket.outgoing));
            while let Ok(bytes) = other.read(&mut target) {
                arrived.extend_from_slice(&target[..bytes]);
            }
        }
        assert!(arrived == all);
    }
}
