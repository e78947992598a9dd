use std::{any::Any, fmt, ops::Range, sync::Arc};

use crate::{
    CommError, CommResult, Element, ElementType, Memory, element::with_storage, memory::Spans,
};

/// What a message says about itself: its tag, element type and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descriptor {
    tag: u64,
    element: ElementType,
    shape: Vec<usize>,
    bytes: usize,
}

impl Descriptor {
    /// The most axes that a shape may have.
    pub const MAX_AXES: usize = 32;

    /// Describes an array, with tag 0.
    pub fn new(element: ElementType, shape: impl Into<Vec<usize>>) -> CommResult<Self> {
        let shape = shape.into();
        if shape.len() > Self::MAX_AXES {
            let (axes, limit) = (shape.len(), Self::MAX_AXES);
            let text = format!("a shape has {axes} axes; the limit is {limit}");
            return Err(CommError::Serialization(text));
        }
        let bytes = shape.iter().try_fold(element.size(), |bytes, &axis| bytes.checked_mul(axis));
        let bytes = bytes.ok_or_else(|| {
            CommError::Serialization(format!("the size of {element} {shape:?} overflows"))
        })?;
        Ok(Self { tag: 0, element, shape, bytes })
    }

    /// Sets the tag.
    #[must_use]
    pub fn tagged(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }

    /// The tag, which the receiver must expect.
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The type of the elements.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The size of the payload.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} with tag {}", self.element, self.shape, self.tag)
    }
}

/// A payload to send, or one that was received. Cloning it copies no data.
#[derive(Clone)]
pub struct Message {
    descriptor: Descriptor,
    memory: Arc<dyn Memory>,
    pub(crate) spans: Spans,
}

impl Message {
    /// A message whose payload is the `spans` of `memory`: byte ranges, in rising order.
    pub fn new(
        descriptor: Descriptor,
        memory: Arc<dyn Memory>,
        spans: impl IntoIterator<Item = Range<usize>>,
    ) -> CommResult<Self> {
        let spans = Spans::new(spans, memory.size(), descriptor.bytes)?;
        Ok(Self { descriptor, memory, spans })
    }

    /// A message of one axis, with tag 0.
    pub fn from_vec<T: Element>(values: Vec<T>) -> Self {
        let bytes = values.size();
        let descriptor = Descriptor { tag: 0, element: T::TYPE, shape: vec![values.len()], bytes };
        Self { descriptor, memory: Arc::new(values), spans: Spans::first(bytes) }
    }

    /// Sets the tag.
    #[must_use]
    pub fn tagged(mut self, tag: u64) -> Self {
        self.descriptor.tag = tag;
        self
    }

    /// The tag, element type and shape.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    /// The memory that holds the payload.
    pub fn memory(&self) -> &dyn Memory {
        &*self.memory
    }

    /// Where the payload lies in the memory, in bytes.
    pub fn spans(&self) -> &[Range<usize>] {
        self.spans.ranges()
    }

    /// The memory, such as that of the [`Landing`] which the message filled, if it is an `M`.
    pub fn into_memory<M: Memory>(self) -> Option<Arc<M>> {
        (self.memory as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// The elements. They are not copied if the message alone holds them, as a whole `Vec<T>`.
    pub fn into_vec<T: Element>(self) -> CommResult<Vec<T>> {
        if self.descriptor.element != T::TYPE {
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
        let source = self.memory.host().ok_or_else(not_on_the_host)?;
        self.spans.copy(
            source,
            &Spans::first(values.size()),
            bytemuck::cast_slice_mut(&mut values),
        );
        Ok(values)
    }

    /// The memory, if it is an `M` and the payload is all of it.
    pub(crate) fn whole<M: Memory>(&self) -> Option<Arc<M>> {
        let memory: Arc<dyn Any + Send + Sync> = self.memory.clone();
        memory.downcast().ok().filter(|_| self.descriptor.bytes == self.memory.size())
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
    memory: Box<dyn Memory>,
    pub(crate) spans: Spans,
}

impl Landing {
    /// Awaits `descriptor` in the `spans` of `memory`: byte ranges, in rising order.
    pub fn new(
        descriptor: Descriptor,
        memory: impl Memory,
        spans: impl IntoIterator<Item = Range<usize>>,
    ) -> CommResult<Self> {
        let spans = Spans::new(spans, memory.size(), descriptor.bytes)?;
        Ok(Self { descriptor, memory: Box::new(memory), spans })
    }

    /// Awaits `descriptor` in new host memory.
    pub fn allocate(descriptor: Descriptor) -> CommResult<Self> {
        let memory: Box<dyn Memory> =
            with_storage!(descriptor.element, T => Box::new(zeroed::<T>(&descriptor)?));
        Ok(Self { spans: Spans::first(descriptor.bytes), descriptor, memory })
    }

    /// The message that is awaited.
    pub fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }

    pub(crate) fn memory(&self) -> &dyn Memory {
        &*self.memory
    }

    /// For a transport: the memory to fill, and the byte ranges of it that the payload goes to.
    pub fn target(&mut self) -> (&mut dyn Memory, &[Range<usize>]) {
        (&mut *self.memory, self.spans.ranges())
    }

    /// For a transport: the message, once it has filled the [`target`](Self::target).
    pub fn filled(self) -> Message {
        Message { descriptor: self.descriptor, memory: self.memory.into(), spans: self.spans }
    }

    pub(crate) fn fill_from(mut self, message: &Message) -> CommResult<Message> {
        let source = message.memory.host().ok_or_else(not_on_the_host)?;
        let target = self.memory.host_mut().ok_or_else(not_on_the_host)?;
        message.spans.copy(source, &self.spans, target);
        Ok(self.filled())
    }
}

impl fmt::Debug for Landing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Landing({})", self.descriptor)
    }
}

fn zeroed<T: Element>(descriptor: &Descriptor) -> CommResult<Vec<T>> {
    bytemuck::try_zeroed_vec(descriptor.bytes / size_of::<T>())
        .map_err(|()| CommError::Serialization(format!("there is no memory for {descriptor}")))
}

fn not_on_the_host() -> CommError {
    CommError::InvalidConfig("the host cannot reach this message's memory".into())
}
