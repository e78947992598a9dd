//! What follows a TCP handshake: records from a peer that has the key and seals anything, bytes that
//! others put between them, and the control messages.
#![no_main]

#[path = "../../../../comm-tcp/src/secure/buffer.rs"]
#[allow(dead_code, reason = "only reading meets a peer's bytes")]
mod buffer;
#[path = "../../../../comm-tcp/src/protocol.rs"]
mod protocol;
#[path = "../../../../comm-tcp/src/secure/records.rs"]
#[allow(dead_code, reason = "only reading meets a peer's bytes")]
mod records;
#[path = "../../../../comm-tcp/src/secure/x25519.rs"]
mod x25519;

use comm_core::wire::control;
use protocol::Control;
use records::{Records, TAG, is_tampering};
use snow::{Builder, TransportState};

/// The two ends of a stream. How they came by their keys does not matter here.
fn ends() -> Result<[TransportState; 2], snow::Error> {
    let pattern = || "Noise_NN_25519_AESGCM_SHA256".parse();
    let builder = || Ok(Builder::with_resolver(pattern()?, Box::new(x25519::Resolver)));
    let mut ends = [builder().and_then(Builder::build_initiator)?, builder()?.build_responder()?];
    let mut message = [0; 64];
    for side in [0, 1] {
        let length = ends[side].write_message(&[], &mut message)?;
        ends[1 - side].read_message(&message[..length], &mut [0; TAG])?;
    }
    let [one, other] = ends;
    Ok([one.into_transport_mode()?, other.into_transport_mode()?])
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(message) = control::decode::<Control>(input) {
        assert!(
            control::encode(&message).is_ok_and(|bytes| control::decode::<Control>(&bytes).is_ok())
        );
    }

    let [room, steps @ ..] = input else { return };
    let (mut steps, [mut peer, own]) = (steps, ends().expect("a handshake"));
    // Each step is a byte for its kind, one for its length, and so many more.
    let (mut cable, mut authentic, mut is_honest) = (Vec::new(), Vec::new(), true);
    while let Some(&[kind, length]) = steps.split_off(..2)
        && let Some(bytes) = steps.split_off(..usize::from(length))
    {
        let mut seal = |message: &[u8]| {
            let mut sealed = vec![0; message.len() + TAG];
            peer.write_message(message, &mut sealed).expect("a short message");
            cable.extend(sealed);
        };
        match kind % 3 {
            0 => [&[length, 0], bytes].into_iter().for_each(seal),
            1 => seal(bytes),
            _ => cable.extend(bytes),
        }
        is_honest &= kind % 3 == 0;
        if is_honest {
            authentic.extend(bytes);
        }
    }

    let (mut records, mut cable) = (Records::new(own), &cable[..]);
    let (mut target, mut delivered) = (vec![0; usize::from(*room) + 1], Vec::new());
    loop {
        match records.open(&mut cable, &mut target) {
            Ok(0) => break,
            Ok(bytes) => delivered.extend_from_slice(&target[..bytes]),
            Err(error) => break assert!(is_tampering(&error) && !is_honest),
        }
    }
    assert!(delivered.starts_with(&authentic) && (!is_honest || delivered == authentic));
});
