//! The barrier, which also checks that all ranks mean the same call.
//!
//! Every collective starts with it. Its pattern of messages is the same whatever the call, so ranks
//! in different calls meet here, where ranks in different algorithms could wait for ever.

use crate::{Batch, CommError, CommResult, Communicator, Group, Message};

const TAG: u64 = u64::MAX;
const MAX_INTENT: usize = 64 << 10;

/// A dissemination barrier. After the round at distance d a rank has heard, at first or second
/// hand, from the 2d ranks that end with itself, so nobody finishes unless all agree.
pub(crate) fn agree(group: &Group, intent: &str) -> CommResult<()> {
    group.check()?;
    if intent.len() > MAX_INTENT {
        let text = format!("an intent has {} bytes; the limit is {MAX_INTENT}", intent.len());
        return Err(group.fail(CommError::InvalidConfig(text)));
    }
    let message = Message::from_vec(intent.as_bytes().to_vec()).tagged(TAG);
    let mut distance = 1;
    while distance < group.world_size() {
        let (to, from) = group.ring(distance);
        let batch = Batch::new().recv(from, TAG).send(to, message.clone());
        for heard in group.post(batch.about(format!("its part of {intent}"))).wait()? {
            let heard: Vec<u8> = heard.into_vec().map_err(|error| group.fail(error))?;
            if heard != intent.as_bytes() {
                return Err(group.fail(CommError::Mismatch {
                    rank: group.rank(),
                    expected: intent.into(),
                    peer: from,
                    found: String::from_utf8_lossy(&heard[..heard.len().min(MAX_INTENT)]).into(),
                }));
            }
        }
        distance *= 2;
    }
    Ok(())
}
