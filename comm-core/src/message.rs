use std::{
    any::Any,
    fmt,
    ops::{Deref, Range},
    sync::Arc,
};

use crate::{
    CommError, CommResult, Descriptor, Element, Memory, element::with_storage, loan::Loan,
    memory::Spans,
};

/// Memory that a transfer owns through the pointer `P`, or has on loan from a caller who waits.
enum Held<P> {
    Owned(P),
    Lent(Loan),
}

impl<P: Deref<Target = dyn Memory>> Held<P> {
    fn get(&self) -> &dyn Memory {
        match self {
            Self::Owned(memory) => &**memory,
            Self::Lent(loan) => loan,
        }
    }
}

impl Clone for Held<Arc<dyn Memory>> {
    fn clone(&self) -> Self {
        match self {
            Self::Owned(memory) => Self::Owned(memory.clone()),
            Self::Lent(loan) => Self::Lent(loan.share()),
        }
    }
}

/// A payload to send, or one that was received. Cloning it copies no data.
#[derive(Clone)]
pub struct Message {
    descriptor: Descriptor,
    memory: Held<Arc<dyn Memory>>,
    pub(crate) spans: Spans,
}

impl Message {
    /// A message whose payload is the `spans` of `memory`: byte ranges, in rising order.
    pub fn new(
        descriptor: Descriptor,
        memory: Arc<dyn Memory>,
        spans: impl IntoIterator<Item = Range<usize>>,
    ) -> CommResult<Self> {
        let spans = Spans::new(spans, memory.size(), descriptor.bytes())?;
        Ok(Self { descriptor, memory: Held::Owned(memory), spans })
    }

    /// A message of one axis, with tag 0.
    pub fn from_vec<T: Element>(values: Vec<T>) -> Self {
        Self::from_shared(Arc::new(values))
    }

    pub(crate) fn from_shared<T: Element>(values: Arc<Vec<T>>) -> Self {
        let (descriptor, spans) = (Descriptor::of(&values), Spans::first(values.size()));
        Self { descriptor, memory: Held::Owned(values), spans }
    }

    pub(crate) fn lent(descriptor: Descriptor, loan: Loan) -> Self {
        Self { descriptor, spans: Spans::first(loan.size()), memory: Held::Lent(loan) }
    }

    /// Copies the payload if it is on loan, so that the message may outlive its send.
    pub(crate) fn own(&mut self) -> CommResult<()> {
        if matches!(self.memory, Held::Lent(_)) {
            *self = Landing::allocate(self.descriptor.clone())?.fill_from(self)?;
        }
        Ok(())
    }

    /// Sets the tag.
    #[must_use]
    pub fn tagged(mut self, tag: u64) -> Self {
        self.descriptor = self.descriptor.tagged(tag);
        self
    }

    /// The tag, element type and shape.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// The memory that holds the payload.
    pub fn memory(&self) -> &dyn Memory {
        self.memory.get()
    }

    /// Where the payload lies in the memory, in bytes.
    pub fn spans(&self) -> &[Range<usize>] {
        self.spans.ranges()
    }

    /// The memory, such as that of the [`Landing`] which the message filled, if it is an `M`.
    pub fn into_memory<M: Memory>(self) -> Option<Arc<M>> {
        let Held::Owned(memory) = self.memory else { return None };
        (memory as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// The elements. They are not copied if the message alone holds them, as a whole `Vec<T>`.
    pub fn into_vec<T: Element>(self) -> CommResult<Vec<T>> {
        if self.descriptor.element() != T::TYPE {
            let text = format!("the message holds {}, not {}", self.descriptor, T::TYPE);
            return Err(CommError::Serialization(text));
        }
        self.into_storage()
    }

    /// The payload as elements of `T`, which must have the size of the message's elements.
    pub(crate) fn into_storage<T: Element>(self) -> CommResult<Vec<T>> {
        if let Some(values) = self.whole::<Vec<T>>() {
            drop(self);
            return Ok(Arc::unwrap_or_clone(values));
        }
        let mut values = zeroed::<T>(&self.descriptor)?;
        let source = self.memory().host().ok_or_else(not_on_the_host)?;
        self.spans.copy(
            source,
            Spans::first(values.size()).ranges(),
            bytemuck::cast_slice_mut(&mut values),
        )?;
        Ok(values)
    }

    /// The memory, if it is an `M` and the payload is all of it.
    pub(crate) fn whole<M: Memory>(&self) -> Option<Arc<M>> {
        let is_whole = self.descriptor.bytes() == self.memory().size();
        is_whole.then(|| self.clone().into_memory()).flatten()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Message({})", self.descriptor)
    }
}

/// Memory that awaits one exact message. The receive holds it alone until it completes.
pub struct Landing {
    descriptor: Descriptor,
    memory: Held<Box<dyn Memory>>,
    spans: Spans,
}

impl Landing {
    /// Awaits `descriptor` in the `spans` of `memory`: byte ranges, in rising order.
    pub fn new(
        descriptor: Descriptor,
        memory: impl Memory,
        spans: impl IntoIterator<Item = Range<usize>>,
    ) -> CommResult<Self> {
        let spans = Spans::new(spans, memory.size(), descriptor.bytes())?;
        Ok(Self { descriptor, memory: Held::Owned(Box::new(memory)), spans })
    }

    /// Awaits a message of one axis, with tag 0, that fills `buffer`.
    pub fn from_vec<T: Element>(buffer: Vec<T>) -> Self {
        let (descriptor, spans) = (Descriptor::of(&buffer), Spans::first(buffer.size()));
        Self { descriptor, memory: Held::Owned(Box::new(buffer)), spans }
    }

    pub(crate) fn lent(descriptor: Descriptor, loan: Loan) -> Self {
        Self { descriptor, spans: Spans::first(loan.size()), memory: Held::Lent(loan) }
    }

    /// Awaits `descriptor` in new host memory.
    pub fn allocate(descriptor: Descriptor) -> CommResult<Self> {
        let memory: Box<dyn Memory> =
            with_storage!(descriptor.element(), T => Box::new(zeroed::<T>(&descriptor)?));
        Ok(Self {
            spans: Spans::first(descriptor.bytes()),
            descriptor,
            memory: Held::Owned(memory),
        })
    }

    /// The message that is awaited.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// Where the payload goes in the memory, in bytes.
    pub fn spans(&self) -> &[Range<usize>] {
        self.spans.ranges()
    }

    /// The memory that awaits it.
    pub fn memory(&self) -> &dyn Memory {
        self.memory.get()
    }

    /// For a transport: the memory to fill, and the byte ranges of it that the payload goes to.
    ///
    /// Whoever held the landing before may have replaced the memory through this call. So check the
    /// ranges against its size before any `unsafe` use of them.
    pub fn target(&mut self) -> (&mut dyn Memory, &[Range<usize>]) {
        let memory: &mut dyn Memory = match &mut self.memory {
            Held::Owned(memory) => &mut **memory,
            Held::Lent(loan) => loan,
        };
        (memory, self.spans.ranges())
    }

    /// For a transport: the message, once it has filled the [`target`](Self::target).
    pub fn filled(self) -> Message {
        let memory = match self.memory {
            Held::Owned(memory) => Held::Owned(memory.into()),
            Held::Lent(loan) => Held::Lent(loan.frozen()),
        };
        Message { descriptor: self.descriptor, memory, spans: self.spans }
    }

    pub(crate) fn fill_from(mut self, message: &Message) -> CommResult<Message> {
        let source = message.memory().host().ok_or_else(not_on_the_host)?;
        let (target, spans) = self.target();
        message.spans.copy(source, spans, target.host_mut().ok_or_else(not_on_the_host)?)?;
        Ok(self.filled())
    }
}

impl fmt::Debug for Landing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Landing({})", self.descriptor)
    }
}

/// The message of a batch with one receive.
pub(crate) fn only(mut received: Vec<Message>) -> CommResult<Message> {
    received.pop().ok_or_else(|| CommError::Serialization("no message was delivered".into()))
}

fn zeroed<T: Element>(descriptor: &Descriptor) -> CommResult<Vec<T>> {
    bytemuck::try_zeroed_vec(descriptor.bytes() / size_of::<T>())
        .map_err(|()| CommError::Serialization(format!("there is no memory for {descriptor}")))
}

fn not_on_the_host() -> CommError {
    CommError::InvalidConfig("the host cannot reach this message's memory".into())
}
