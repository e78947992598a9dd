use super::{Stream, Transport};
use crate::{Batch, Group, Message, Request};

/// The side channel of a layered transport: the group, over another transport, that it was started
/// from and passes some of its transfers down to. Both transports number ranks as the job does.
#[derive(Clone, Debug)]
pub struct Side(Group);

impl Side {
    /// The side channel under `group`.
    pub fn new(group: &Group) -> Self {
        Self(group.clone())
    }

    /// The group itself, which keeps the job's failure.
    pub fn group(&self) -> &Group {
        &self.0
    }

    /// Its transport.
    pub fn transport(&self) -> &dyn Transport {
        self.0.transport()
    }

    /// Posts messages of the upper transport's own, in order with the transfers on `stream`.
    pub fn post(&self, stream: Stream, batch: Batch) -> Request<Vec<Message>> {
        self.0.start_on(Some(stream), batch, Ok)
    }

    /// A [duplicate](Group::duplicate) of the group, over the upper `transport`.
    pub fn cover(&self, transport: impl Transport) -> Group {
        self.0.layered(transport)
    }
}
