//! Either end of a TCP handshake, with a peer that sends anything and does not know the secret; and
//! the control messages that follow a handshake.
#![no_main]

#[path = "../../../../comm-tcp/src/handshake.rs"]
mod handshake;
#[path = "../../../../comm-tcp/src/protocol.rs"]
mod protocol;

use comm_core::wire::control;
use handshake::{Handshake, Secret};
use protocol::Control;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(message) = control::decode::<Control>(input) {
        assert!(
            control::encode(&message).is_ok_and(|bytes| control::decode::<Control>(&bytes).is_ok())
        );
    }

    let secret = || Secret(Some(b"not in the input"[..].into()));
    for mut end in [Handshake::dialler(secret(), [1; 16]), Handshake::listener(secret(), [2; 16]).0]
    {
        // Each message follows a byte for its length.
        let mut rest = input;
        while let Some(&length) = rest.split_off_first()
            && let Some(message) = rest.split_off(..usize::from(length))
            && end.hear(message).is_ok()
        {}
        assert!(!end.is_done(), "a stranger has passed the handshake");
    }
});
