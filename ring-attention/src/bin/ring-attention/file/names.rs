//! What the tensors of a file may be called.

use safetensors::{Dtype, tensor::TensorInfo};

use crate::problem::Operand;

const INTEGERS: [&str; 7] = [
    "cu_seqlens",
    "cu_seqlens_k",
    "key_lengths",
    "query_offset",
    "key_ranges",
    "position_ids",
    "token_ranks",
];
const ALIASES: [(&str, &str); 4] =
    [("query", "q"), ("key", "k"), ("value", "v"), ("cu_seqlens_q", "cu_seqlens")];

/// PyTorch's name for a mask or a bias, whichever its dtype makes it.
const ATTN_MASK: &str = "attn_mask";
/// The name in `transformers`: the same with four axes, and otherwise the keys that are not padding.
const ATTENTION_MASK: &str = "attention_mask";

fn own_names() -> impl Iterator<Item = &'static str> {
    Operand::ALL.map(Operand::name).into_iter().chain(INTEGERS)
}

/// Every name, in words.
pub(super) fn known() -> String {
    let aliases = ALIASES.map(|(alias, _)| alias).into_iter().chain([ATTN_MASK, ATTENTION_MASK]);
    own_names().chain(aliases).collect::<Vec<_>>().join(", ")
}

/// The program's own name for a tensor.
pub(super) fn proper(name: &str, info: &TensorInfo) -> Option<&'static str> {
    let is_float = matches!(info.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16 | Dtype::F64);
    let mask = if is_float && !is_padding(name, &info.shape) { "bias" } else { "visible" };
    let masks = [(ATTN_MASK, mask), (ATTENTION_MASK, mask)];
    let mut spellings = own_names().map(|name| (name, name)).chain(ALIASES).chain(masks);
    spellings.find(|(spelling, _)| name.eq_ignore_ascii_case(spelling)).map(|(_, proper)| proper)
}

/// Whether a tensor says which keys of each entry are not padding.
pub(super) fn is_padding(name: &str, shape: &[usize]) -> bool {
    name.eq_ignore_ascii_case(ATTENTION_MASK) && shape.len() != 4
}
