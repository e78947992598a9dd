use std::ops::Range;

use burn::tensor::Bytes;
use bytemuck::{cast_slice, cast_slice_mut};

use super::partial;
use crate::kernel::Storage;

/// Only memory that was allocated as f32 values is cleared, added to and merged into.
impl Storage for Bytes {
    fn clear(&mut self, bytes: usize) {
        self[..bytes].fill(0);
    }

    fn add(&mut self, spans: impl Iterator<Item = Range<usize>>, source: &Self) {
        let (target, mut source): (&mut [f32], &[f32]) = (cast_slice_mut(self), cast_slice(source));
        for span in spans {
            let terms;
            (terms, source) = source.split_at(span.len() / 4);
            target[span.start / 4..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    }

    fn merge(&mut self, spans: &[Range<usize>], source: &Self, columns: usize) {
        let (target, source): (&mut [f32], &[f32]) = (cast_slice_mut(self), cast_slice(source));
        let mut others = source.chunks_exact(columns);
        for span in spans {
            let rows = target[span.start / 4..span.end / 4].chunks_exact_mut(columns);
            rows.zip(&mut others).for_each(|(own, other)| partial::merge(own, other));
        }
    }

    fn copy(&mut self, to: &[Range<usize>], source: &Self, from: &[Range<usize>]) {
        let (target, source): (&mut [u8], &[u8]) = (self, source);
        let mut parts = from.iter().map(|span| &source[span.clone()]);
        let mut part: &[u8] = &[];
        for mut room in to.iter().cloned() {
            while !room.is_empty() {
                if part.is_empty() {
                    let Some(next) = parts.next() else { return };
                    part = next;
                }
                let head;
                (head, part) = part.split_at(part.len().min(room.len()));
                target[room.start..][..head.len()].copy_from_slice(head);
                room.start += head.len();
            }
        }
    }
}
