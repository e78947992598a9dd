//! AEGIS-256X2 (RFC 10032) as the cipher of Noise.
//!
//! With AES-GCM, a large exchange has about half the speed of plaintext. AEGIS needs fewer rounds
//! of AES, and encrypts while it copies, which `ring` cannot do.

use aegis::aegis256x2::Aegis256X2;
use snow::{Error, types::Cipher};

use super::TAG;

pub(super) const NAME: &str = "AEGIS256X2";

#[derive(Default)]
pub(super) struct Aegis {
    key: [u8; 32],
}

impl Aegis {
    /// As Noise does for AES-GCM, the nonce is zeros and then the message's number, big-endian.
    fn for_message(&self, number: u64) -> Aegis256X2<TAG> {
        let mut nonce = [0; 32];
        nonce[24..].copy_from_slice(&number.to_be_bytes());
        Aegis256X2::new(&self.key, &nonce)
    }
}

impl Cipher for Aegis {
    fn name(&self) -> &'static str {
        NAME
    }

    fn set(&mut self, key: &[u8; 32]) {
        self.key = *key;
    }

    /// `snow` has checked that `out` has room.
    fn encrypt(&self, number: u64, associated: &[u8], plaintext: &[u8], out: &mut [u8]) -> usize {
        let (ciphertext, rest) = out.split_at_mut(plaintext.len());
        let mut encryptor = self.for_message(number).encryptor(associated);
        encryptor.update(plaintext, ciphertext);
        rest[..TAG].copy_from_slice(&encryptor.finalize());
        plaintext.len() + TAG
    }

    /// If the tag is wrong, the decryptor wipes what it has written to `out`.
    fn decrypt(
        &self,
        number: u64,
        associated: &[u8],
        message: &[u8],
        out: &mut [u8],
    ) -> Result<usize, Error> {
        let (ciphertext, tag) = message.split_last_chunk().ok_or(Error::Decrypt)?;
        let mut decryptor = self.for_message(number).decryptor(associated, out);
        let plaintext = decryptor.update(ciphertext).and_then(|()| decryptor.finalize(tag));
        plaintext.map(|bytes| bytes.len()).map_err(|_| Error::Decrypt)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_its_ciphertext_and_tag_under_the_documented_nonce() {
        let (mut expected, nonce) = (*b"payload", [&[0; 30][..], &[1, 2]].concat());
        let tag = Aegis256X2::<TAG>::new(&[7; 32], nonce[..].try_into().unwrap())
            .encrypt_in_place(&mut expected, b"hash");
        let (cipher, mut sealed) = (Aegis { key: [7; 32] }, [0; 7 + TAG]);
        assert_eq!(cipher.encrypt(0x0102, b"hash", b"payload", &mut sealed), sealed.len());
        assert_eq!(sealed[..], [&expected[..], &tag].concat());

        let mut opened = [0; 7];
        assert_eq!(cipher.decrypt(0x0102, b"hash", &sealed, &mut opened), Ok(7));
        assert_eq!(&opened, b"payload");
        assert_eq!(cipher.decrypt(0x0102, b"else", &sealed, &mut opened), Err(Error::Decrypt));
        assert_eq!(opened, [0; 7]);
    }
}
