//! The stream of bytes between two links, with a payload that is copied once.

use super::*;

const HEADER: &[u8] = b"header";
const SPAN: usize = 600_000;

fn links() -> [Link; 2] {
    let segment = Arc::new(Segment::map(Segment::create(2).unwrap(), 2).unwrap());
    [0, 1].map(|own| Link::new(segment.clone(), own, 1 - own, Session::default()))
}

fn stream(link: &mut Link) -> QueueStream<'_> {
    let queues = &mut link.queues;
    QueueStream {
        queues,
        offers_payloads: true,
        may_copy: true,
        saw_an_offer: false,
        moved: 0,
        limit: usize::MAX,
    }
}

fn payload() -> Vec<u8> {
    (0..3 * SPAN).map(|at| (at % 251) as u8).collect()
}

/// Offers the header with the first and the last third of `payload`. Returns that write.
fn offer<'a>(sender: &mut Link, payload: &'a [u8]) -> [IoSlice<'a>; 3] {
    let slices = [HEADER, &payload[..SPAN], &payload[2 * SPAN..]].map(IoSlice::new);
    assert!(stream(sender).write_vectored(&slices).is_err());
    slices
}

fn read(receiver: &mut Link, most: usize) -> Vec<u8> {
    let mut buffer = vec![0; most];
    let bytes = stream(receiver).read(&mut buffer).unwrap_or(0);
    buffer[..bytes].to_vec()
}

#[test]
fn a_payload_longer_than_the_queue_arrives_with_no_help_from_its_sender() {
    let ([mut sender, mut receiver], payload) = (links(), payload());
    let write = offer(&mut sender, &payload);
    assert_eq!(read(&mut receiver, SPAN), HEADER);
    assert!(read(&mut receiver, 100) == payload[..100]);
    assert!(stream(&mut sender).write_vectored(&write).is_err());
    assert!(read(&mut receiver, 3 * SPAN) == [&payload[100..SPAN], &payload[2 * SPAN..]].concat());
    assert_eq!(stream(&mut sender).write_vectored(&write).unwrap(), HEADER.len() + 2 * SPAN);
}

#[test]
fn nothing_is_taken_from_a_sender_that_has_let_go_of_its_memory() {
    let ([mut sender, mut receiver], payload) = (links(), payload());
    offer(&mut sender, &payload);
    assert_eq!(read(&mut receiver, SPAN), HEADER);
    let segment = receiver.queues.segment.clone();
    let slot = segment.slot(0, 1).unwrap();
    assert!(slot.is_offered());
    // The receiver has seen the offer, and copies just after the sender has failed. The sender's
    // token lives on, as it would in freed memory.
    let _token = std::mem::replace(&mut sender.queues.sender, Sender::new());
    drop(sender);
    assert_eq!(
        receiver.queues.receiver.read_payload(slot, segment.presence(0), &mut vec![0; SPAN]),
        0
    );
}

#[test]
fn when_the_process_is_no_longer_the_sender_the_queue_takes_over_where_the_copy_ended() {
    let ([mut sender, mut receiver], payload) = (links(), payload());
    let write = offer(&mut sender, &payload);
    assert_eq!(read(&mut receiver, SPAN), HEADER);
    assert!(read(&mut receiver, 100) == payload[..100]);
    sender.queues.sender.lose_token();
    assert!(read(&mut receiver, SPAN).is_empty());
    assert_eq!(stream(&mut sender).write_vectored(&write).unwrap(), HEADER.len() + 100);
    let rest = [&[], &payload[100..SPAN]].map(IoSlice::new);
    let written = stream(&mut sender).write_vectored(&rest).unwrap();
    assert!(read(&mut receiver, SPAN) == payload[100..][..written]);
}
