//! The primitives that `snow` runs Noise with: X25519, AEGIS-256X2 and SHA-256.

mod cipher;
mod x25519;

use snow::{
    Builder,
    params::{CipherChoice, DHChoice, HashChoice, NoiseParams},
    resolvers::{CryptoResolver, RingResolver},
    types::{Cipher, Dh, Hash, Random},
};

pub(super) const PUBLIC_KEY: usize = 32;
/// Bytes that sealing adds to a message.
pub(super) const TAG: usize = 16;

/// For a handshake `pattern` that has no static keys.
pub(super) fn builder<'a>(pattern: &str) -> Result<Builder<'a>, snow::Error> {
    // `snow` parses only the names of its own ciphers. It hashes `name`, and asks us for the
    // cipher.
    let name = |cipher: &str| format!("Noise_{pattern}_25519_{cipher}_SHA256");
    let params = NoiseParams { name: name(cipher::NAME), ..name("AESGCM").parse()? };
    Ok(Builder::with_resolver(params, Box::new(Suite)))
}

struct Suite;

impl CryptoResolver for Suite {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        RingResolver.resolve_rng()
    }

    fn resolve_dh(&self, _: &DHChoice) -> Option<Box<dyn Dh>> {
        Some(Box::<x25519::Ephemeral>::default())
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        RingResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, _: &CipherChoice) -> Option<Box<dyn Cipher>> {
        Some(Box::<cipher::Aegis>::default())
    }
}
