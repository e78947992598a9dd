//! Gives `snow` every primitive from `ring`.
//!
//! `snow` has `ring`'s ciphers and hashes, but takes X25519 from crates in pure Rust, which are slow
//! in a debug build. `ring` offers only keys that serve once, and our pattern needs no others.

use std::sync::Mutex;

use ring::{
    agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral},
    rand::SystemRandom,
};
use snow::{
    Error,
    params::{CipherChoice, DHChoice, HashChoice},
    resolvers::{CryptoResolver, RingResolver},
    types::{Cipher, Dh, Hash, Random},
};

pub(super) const KEY_BYTES: usize = 32;

pub(super) struct Resolver;

impl CryptoResolver for Resolver {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        RingResolver.resolve_rng()
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        (*choice == DHChoice::Curve25519).then(|| Box::<Ephemeral>::default() as _)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        RingResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        RingResolver.resolve_cipher(choice)
    }
}

#[derive(Default)]
struct Ephemeral {
    private: Mutex<Option<EphemeralPrivateKey>>,
    public: [u8; KEY_BYTES],
}

impl Dh for Ephemeral {
    fn name(&self) -> &'static str {
        "25519"
    }

    fn pub_len(&self) -> usize {
        KEY_BYTES
    }

    fn priv_len(&self) -> usize {
        KEY_BYTES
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

    /// Nor can one be exported.
    fn privkey(&self) -> &[u8] {
        &[]
    }

    fn dh(&self, theirs: &[u8], out: &mut [u8]) -> Result<(), Error> {
        let private = self.private.lock().ok().and_then(|mut key| key.take()).ok_or(Error::Dh)?;
        let theirs = UnparsedPublicKey::new(&X25519, theirs.get(..KEY_BYTES).ok_or(Error::Dh)?);
        let out = out.get_mut(..KEY_BYTES).ok_or(Error::Dh)?;
        agree_ephemeral(private, &theirs, |shared| out.copy_from_slice(shared))
            .map_err(|_| Error::Dh)
    }
}
