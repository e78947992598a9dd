use std::fmt;

use smallvec::SmallVec;

use crate::{CommError, CommResult, Element, ElementType};

pub(crate) type Shape = SmallVec<[usize; 2]>;

/// What a message says about itself: its tag, element type and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descriptor {
    tag: u64,
    element: ElementType,
    shape: Shape,
    bytes: usize,
}

impl Descriptor {
    /// The most axes that a shape may have.
    pub const MAX_AXES: usize = 32;

    /// The tag of a note by which a backend says, among host messages, that the next message is in
    /// device memory. It is not for other use.
    pub const DEVICE_NOTE: u64 = u64::MAX - 1;

    /// Describes an array, with tag 0.
    pub fn new(element: ElementType, shape: impl Into<Vec<usize>>) -> CommResult<Self> {
        Self::with_shape(element, shape.into().into())
    }

    /// One axis of `values`, with tag 0.
    pub(crate) fn of<T: Element>(values: &[T]) -> Self {
        let shape = Shape::from_slice(&[values.len()]);
        Self { tag: 0, element: T::TYPE, shape, bytes: size_of_val(values) }
    }

    /// One axis of bytes, with tag 0.
    pub(crate) fn of_bytes(bytes: usize) -> Self {
        Self { tag: 0, element: ElementType::U8, shape: Shape::from_slice(&[bytes]), bytes }
    }

    pub(crate) fn with_shape(element: ElementType, shape: Shape) -> CommResult<Self> {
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
