//! Burn's `TensorData` as a message, and back, with no copy either way.

use std::sync::Arc;

use burn_std::{BoolStore, Bytes, DType, Reader, TensorData, Writer};

use crate::{
    CommError, CommResult, Descriptor, ElementType, Memory, Message, element::with_storage,
};

impl Memory for Bytes {
    fn size(&self) -> usize {
        self.len()
    }

    fn host(&self) -> Option<&[u8]> {
        self.read(Reader::new()).ok()
    }

    fn host_mut(&mut self) -> Option<&mut [u8]> {
        self.write(Writer::new()).ok()
    }
}

pub(crate) fn burn_dtype(element: ElementType) -> DType {
    match element {
        ElementType::U8 => DType::U8,
        ElementType::U16 => DType::U16,
        ElementType::U32 => DType::U32,
        ElementType::U64 => DType::U64,
        ElementType::I8 => DType::I8,
        ElementType::I16 => DType::I16,
        ElementType::I32 => DType::I32,
        ElementType::I64 => DType::I64,
        ElementType::F16 => DType::F16,
        ElementType::BF16 => DType::BF16,
        ElementType::F32 => DType::F32,
        ElementType::F64 => DType::F64,
        ElementType::Flex32 => DType::Flex32,
        ElementType::Bool => DType::Bool(BoolStore::Native),
        ElementType::BoolU8 => DType::Bool(BoolStore::U8),
        ElementType::BoolU32 => DType::Bool(BoolStore::U32),
    }
}

impl TryFrom<DType> for ElementType {
    type Error = CommError;

    fn try_from(dtype: DType) -> CommResult<Self> {
        Self::ALL.into_iter().find(|&element| burn_dtype(element) == dtype).ok_or_else(|| {
            CommError::Serialization("quantised data (QFloat) cannot be sent: dequantise it".into())
        })
    }
}

impl TryFrom<TensorData> for Message {
    type Error = CommError;

    fn try_from(data: TensorData) -> CommResult<Self> {
        let (bytes, shape, dtype) = data.into_parts();
        let element = ElementType::try_from(dtype)?;
        let all = 0..bytes.len();
        Message::new(Descriptor::new(element, shape.to_vec())?, Arc::new(bytes), [all])
    }
}

impl TryFrom<Message> for TensorData {
    type Error = CommError;

    fn try_from(message: Message) -> CommResult<Self> {
        let element = message.descriptor().element();
        let shape = message.descriptor().shape().to_vec();
        let bytes = match message.whole::<Bytes>() {
            Some(bytes) => {
                drop(message);
                Arc::unwrap_or_clone(bytes)
            }
            None => with_storage!(element, T => Bytes::from_elems(message.into_storage::<T>()?)),
        };
        TensorData::try_from_bytes(bytes, shape, burn_dtype(element))
            .map_err(|error| CommError::Serialization(error.to_string()))
    }
}

/// The tensor of a batch with one receive.
pub(crate) fn only(received: Vec<Message>) -> CommResult<TensorData> {
    crate::message::only(received)?.try_into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Communicator, Group};

    #[test]
    fn quantised_data_is_refused_by_name() {
        let data = TensorData::from_bytes_vec(vec![0; 8], [4], DType::QFloat(Default::default()));
        let error = Group::solo().send(&data).unwrap_err();
        assert!(error.to_string().contains("QFloat"), "{error}");
    }
}
