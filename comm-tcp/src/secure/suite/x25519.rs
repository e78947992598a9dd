//! X25519 from `ring`, which `snow` would take from crates in pure Rust that are slow in a debug
//! build.
//!
//! `ring` offers only keys that serve once, and our pattern needs no others.

use std::sync::Mutex;

use ring::{
    agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral},
    rand::SystemRandom,
};
use snow::{
    Error,
    types::{Dh, Random},
};

use super::PUBLIC_KEY;

#[derive(Default)]
pub(super) struct Ephemeral {
    private: Mutex<Option<EphemeralPrivateKey>>,
    public: [u8; PUBLIC_KEY],
}

impl Dh for Ephemeral {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        PUBLIC_KEY
    }

    fn priv_len(&self) -> usize {
        PUBLIC_KEY
    }

    /// A key cannot be imported. This leaves none, so a pattern with static keys would fail.
    fn set(&mut self, _: &[u8]) {
        *self = Self::default();
    }

    fn generate(&mut self, _: &mut dyn Random) -> Result<(), Error> {
        let private =
            EphemeralPrivateKey::generate(&X25519, &SystemRandom::new()).map_err(|_| Error::Rng)?;
        self.public.copy_from_slice(private.compute_public_key().map_err(|_| Error::Dh)?.as_ref());
        self.private = Mutex::new(Some(private));
        Ok(())
    }

    fn pubkey(&self) -> &[u8] {
        &self.public
    }

    /// `ring` does not export a private key either.
    fn privkey(&self) -> &[u8] {
        &[]
    }

    fn dh(&self, theirs: &[u8], out: &mut [u8]) -> Result<(), Error> {
        let private = self.private.lock().ok().and_then(|mut key| key.take()).ok_or(Error::Dh)?;
        let theirs = UnparsedPublicKey::new(&X25519, theirs.get(..PUBLIC_KEY).ok_or(Error::Dh)?);
        let out = out.get_mut(..PUBLIC_KEY).ok_or(Error::Dh)?;
        agree_ephemeral(private, &theirs, |shared| out.copy_from_slice(shared))
            .map_err(|_| Error::Dh)
    }
}
