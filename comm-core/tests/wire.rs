//! The wire format: its exact bytes, and what it refuses.
#![cfg(test)]

use comm_core::{
    Descriptor, ElementType,
    transport::Stream,
    wire::{Header, Kind, control},
};
use proptest::{prelude::*, test_runner::RngSeed};

fn header() -> Header {
    let descriptor = Descriptor::new(ElementType::F32, [2, 3]).unwrap().tagged(7);
    Header::new(Kind::Eager, Stream(5), descriptor)
}

fn refusal(offset: usize, patch: &[u8]) -> String {
    let mut bytes = header().encode();
    bytes[offset..][..patch.len()].copy_from_slice(patch);
    Header::decode(&bytes, 1000).unwrap_err().to_string()
}

#[test]
fn version_two_has_these_bytes() {
    let words = [5u64, 7, 24, 2, 2, 3].map(u64::to_le_bytes).concat();
    assert_eq!(header().encode(), [b"COMM\x02\x00\x01\x0a", &words[..]].concat());
}

#[test]
fn a_header_is_read_only_when_it_is_whole() {
    let bytes = header().encode();
    for cut in 0..bytes.len() {
        assert_eq!(Header::decode(&bytes[..cut], 1000).unwrap(), None);
    }
    assert_eq!(Header::decode(&bytes, 1000).unwrap(), Some((header(), 56)));
}

#[test]
fn each_bad_field_is_refused_by_name() {
    assert!(refusal(0, b"GET ").contains("magic number"));
    assert!(refusal(4, &[1]).contains("wire version 1 and this build uses 2"));
    assert!(refusal(6, &[9]).contains("unknown kind 9"));
    assert!(refusal(7, &[99]).contains("unknown element type 99"));
    assert!(refusal(24, &[0, 4]).contains("claims 1024 bytes; the limit is 1000"));
    assert!(refusal(24, &[25]).contains("claims 25 bytes for f32 [2, 3]"));
    assert!(refusal(32, &[33]).contains("claims 33 axes"));
    assert!(refusal(40, &[0xff; 8]).contains("overflows"));
}

#[test]
fn a_control_message_cannot_claim_more_than_the_limit() {
    let huge_length = [&[253][..], &(1u64 << 40).to_le_bytes()].concat();
    assert!(control::decode::<String>(&huge_length).is_err());
    assert!(control::decode::<Vec<u64>>(&huge_length).is_err());
    assert!(control::encode(&"x".repeat(control::LIMIT)).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_header_is_refused_or_means_exactly_its_bytes(
        damage in prop::collection::vec((0..56usize, any::<u8>()), 1..4),
    ) {
        let mut bytes = header().encode();
        damage.into_iter().for_each(|(offset, byte)| bytes[offset] = byte);
        if let Ok(Some((header, length))) = Header::decode(&bytes, 1000) {
            prop_assert_eq!(header.encode(), &bytes[..length]);
        }
    }
}
