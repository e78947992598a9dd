use ring::hmac;

/// Where a secret comes from. Each end tells the other, so that a refusal can say what to change.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Origin {
    Secret = 0,
    KeyFile = 1,
    /// The user has chosen to do without, so the secret is empty and anyone can derive the key.
    Insecure = 2,
}

/// The pre-shared key of the handshake.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub(super) bytes: [u8; 32],
    pub(super) origin: Origin,
}

impl Key {
    /// Noise wants exactly 32 bytes, which the extraction step of HKDF makes of any secret.
    pub(crate) fn derive(secret: &[u8], origin: Origin) -> Self {
        let salt = hmac::Key::new(hmac::HMAC_SHA256, b"comm-tcp");
        let mut bytes = [0; 32];
        bytes.copy_from_slice(hmac::sign(&salt, secret).as_ref());
        Self { bytes, origin }
    }

    /// Why a peer that names this origin, by its code, may have failed to prove the same key.
    pub(super) fn explain_mismatch(&self, theirs: u8) -> String {
        let ends_with = |origin: Origin| {
            usize::from(self.origin == origin) + usize::from(theirs == origin as u8)
        };
        let cause = match (ends_with(Origin::Secret), ends_with(Origin::Insecure)) {
            (2, _) => "the two ends differ in COMM_SECRET",
            (1, _) => "only one of the two ends has a COMM_SECRET",
            (_, 2) => return "the handshake was changed on its way".into(),
            (_, 1) => "only one of the two ends has COMM_INSECURE=1",
            _ => {
                return "the two ends have different key files, as other users do, and hosts that \
                        share no home folder: set COMM_SECRET to the same long random text on \
                        every rank"
                    .into();
            }
        };
        format!("{cause}, or the handshake was changed on its way")
    }
}
