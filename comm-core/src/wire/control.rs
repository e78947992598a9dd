//! Control messages, the only use of serde and bincode. Payloads never pass through here.

use bincode::config::{self, Config};
use serde::{Serialize, de::DeserializeOwned};

use crate::{CommError, CommResult};

/// Bytes in the largest control message.
pub const LIMIT: usize = 4 << 20;

fn format() -> impl Config {
    // bincode counts decoded sizes, and a byte can decode to a 64-bit number.
    config::standard().with_limit::<{ 8 * LIMIT }>()
}

fn within_limit(bytes: &[u8]) -> CommResult<()> {
    if bytes.len() > LIMIT {
        return Err(malformed(format!("it has {} bytes; the limit is {LIMIT}", bytes.len())));
    }
    Ok(())
}

fn malformed(reason: impl std::fmt::Display) -> CommError {
    CommError::Serialization(format!("bad control message: {reason}"))
}

/// The bytes of a control message.
pub fn encode<T: Serialize>(value: &T) -> CommResult<Vec<u8>> {
    let bytes = bincode::serde::encode_to_vec(value, format()).map_err(malformed)?;
    within_limit(&bytes)?;
    Ok(bytes)
}

/// The control message that `bytes` hold, with nothing after it.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> CommResult<T> {
    within_limit(bytes)?;
    let (value, used) = bincode::serde::decode_from_slice(bytes, format()).map_err(malformed)?;
    if used != bytes.len() {
        return Err(malformed(format!("{} bytes follow its end", bytes.len() - used)));
    }
    Ok(value)
}
