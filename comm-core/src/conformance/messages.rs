//! Cases for sends and receives that succeed.
#![allow(missing_docs)]

use std::{
    pin::pin,
    sync::{Arc, Mutex, mpsc},
    task::{Context, Poll, Wake, Waker},
    thread,
    time::Duration,
};

use super::{Factory, succeed};
use crate::{
    Batch, Communicator, Descriptor, ElementType, Group, Landing, Limits, Message, Slices,
    TensorData, group::Neighbours, tensor::burn_dtype,
};

const MIB: usize = 1 << 20;

/// Bytes with no short period, so that a misplaced piece shows.
pub(super) fn pattern(seed: usize, bytes: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..4099).map(|index| (index * index / 7 + index + seed) as u8).collect();
    let mut pattern = period.repeat(bytes.div_ceil(period.len()));
    pattern.truncate(bytes);
    pattern
}

fn blob(seed: usize, bytes: usize) -> TensorData {
    TensorData::new(pattern(seed, bytes), [bytes])
}

/// Polls a future on this thread, and only when its waker says so.
pub(super) fn block_on<F: Future>(future: F) -> F::Output {
    struct Signal(mpsc::Sender<()>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            self.0.send(()).ok();
        }
    }
    let (sender, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(Signal(sender)));
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        woken.recv().expect("the waker is alive");
    }
}

pub fn the_ring_passes_tensors_on(factory: Factory) {
    for ranks in [1, 2, 3, 8] {
        succeed(factory(ranks, Limits::default()), move |comm| {
            let from = |back: usize| blob((comm.rank() + 2 * ranks - back) % ranks, 100);
            comm.send(&from(0))?;
            let received = comm.recv()?;
            assert_eq!(received, from(1));
            comm.barrier()?;
            assert_eq!(comm.send_recv(&received)?, from(2));
            Ok(())
        });
    }
}

pub fn every_dtype_and_shape_travels_bit_for_bit(factory: Factory) {
    succeed(factory(2, Limits::default()), |comm| {
        let shapes: [&[usize]; 5] = [&[], &[0], &[3, 0, 2], &[5, 7], &[1, 2, 1, 2, 1, 2, 1, 2, 3]];
        for (element, shape) in ElementType::ALL.iter().flat_map(|&e| shapes.map(|s| (e, s))) {
            let tensor = |rank: usize| {
                let bytes = pattern(rank, shape.iter().product::<usize>() * element.size());
                TensorData::from_bytes_vec(bytes, shape.to_vec(), burn_dtype(element))
            };
            let (got, sent) = (comm.send_recv(&tensor(comm.rank()))?, tensor(1 - comm.rank()));
            assert_eq!((got.dtype(), got.shape()), (sent.dtype(), sent.shape()));
            assert_eq!(got.as_bytes(), sent.as_bytes());
        }
        Ok(())
    });
}

pub fn any_two_ranks_keep_their_order(factory: Factory) {
    succeed(factory(4, Limits::default()), |comm| {
        let sizes = [3 * MIB, 1, 0, 70_000, 2 * MIB, 5, MIB / 2, MIB / 2, 9].into_iter();
        let all = || (0..4).flat_map(|peer| sizes.clone().map(move |size| (peer, size)));
        let sends: Vec<_> =
            all().map(|(to, size)| comm.isend(to, blob(comm.rank() * 4 + to, size))).collect();
        for (from, size) in all() {
            assert!(comm.recv_from(from)? == blob(from * 4 + comm.rank(), size));
        }
        sends.into_iter().try_for_each(|send| send.wait())
    });
}

pub fn spans_are_gathered_and_scattered(factory: Factory) {
    succeed(factory(2, Limits::default()), |comm| {
        let peer = 1 - comm.rank();
        for (rows, row) in [(6, 10), (5000, 700), (8, 300_000)] {
            let descriptor = Descriptor::new(ElementType::U8, [rows, row])?.tagged(9);
            let even_rows = (0..rows).map(|index| 2 * index * row..(2 * index + 1) * row);
            let source = Arc::new(pattern(comm.rank(), 2 * rows * row));
            let message = Message::new(descriptor.clone(), source.clone(), even_rows)?;
            let half = rows * row / 2;
            let halves = [1..half + 1, half + 4..2 * half + 4];
            let landing = Landing::new(descriptor, vec![0u8; 2 * half + 5], halves)?;

            let batch = Batch::new().send_unbuffered(peer, message).recv_into(peer, landing);
            let received = comm.post(batch).wait()?.remove(0);
            assert_eq!(Arc::strong_count(&source), 1, "the sender gets its memory back");

            let theirs = pattern(peer, 2 * rows * row);
            let sent: Vec<u8> = theirs.chunks(row).step_by(2).collect::<Vec<_>>().concat();
            let expected = [&[0], &sent[..half], &[0; 3], &sent[half..], &[0]].concat();
            assert!(received.into_memory::<Vec<u8>>() == Some(Arc::new(expected)));
        }
        Ok(())
    });
}

pub fn groups_and_barriers_overtake_a_waiting_message(factory: Factory) {
    succeed(factory(2, Limits { buffering: MIB, ..Limits::default() }), |comm| {
        let (peer, other) = (1 - comm.rank(), comm.duplicate());
        let too_big_to_buffer = comm.isend(peer, blob(1, 32 * MIB));
        comm.barrier()?;
        assert_eq!(other.send_recv(&blob(2, 10))?, blob(2, 10));
        assert!(comm.recv_from(peer)? == blob(1, 32 * MIB));
        too_big_to_buffer.wait()
    });
}

pub fn all_may_send_before_any_receives(factory: Factory) {
    succeed(factory(3, Limits { buffering: 64 * MIB, ..Limits::default() }), |comm| {
        // Receiving must give the room back, after one large message or many small ones.
        for (count, bytes) in [(1, 64 * MIB), (2000, 32 << 10), (1, 64 * MIB)] {
            let data = blob(0, bytes);
            (0..count).try_for_each(|_| comm.send(&data))?;
            for _ in 0..count {
                assert!(comm.recv()? == data);
            }
            comm.barrier()?;
        }
        Ok(())
    });
}

pub fn senders_wait_past_the_buffering_limit(factory: Factory) {
    succeed(factory(2, Limits { buffering: 20 * MIB, ..Limits::default() }), |comm| {
        if comm.rank() == 0 {
            comm.send(&blob(1, 16 * MIB))?;
            let second = comm.isend(1, blob(2, 16 * MIB));
            thread::sleep(Duration::from_millis(200));
            assert!(!second.is_finished());
            comm.barrier()?;
            // Receiving the first makes room for the second.
            second.wait()?;
            comm.barrier()
        } else {
            comm.barrier()?;
            assert!(comm.recv()? == blob(1, 16 * MIB));
            comm.barrier()?;
            assert!(comm.recv()? == blob(2, 16 * MIB));
            Ok(())
        }
    });
}

pub fn transfers_progress_while_nobody_waits(factory: Factory) {
    succeed(factory(2, Limits::default()), |comm| {
        let peer = 1 - comm.rank();
        let (send, receive) = (comm.isend(peer, blob(comm.rank(), 32 * MIB)), comm.irecv(peer));
        while !(send.is_finished() && receive.is_finished()) {
            thread::sleep(Duration::from_millis(1));
        }
        assert!(receive.wait()? == blob(peer, 32 * MIB));
        send.wait()
    });
}

pub fn slices_land_in_the_callers_buffer(factory: Factory) {
    succeed(factory(3, Limits::default()), |comm| {
        let Neighbours { next, previous } = comm.neighbours(1);
        for bytes in [0, 8, 1025, 70_000, 3 * MIB + 1] {
            let (own, theirs) = (Arc::new(pattern(comm.rank(), bytes)), pattern(previous, bytes));
            let mut buffer = vec![0; bytes];
            comm.send_recv_slices(next, &own, previous, &mut buffer)?;
            assert!(buffer == theirs);

            buffer.fill(0);
            let address = buffer.as_ptr();
            let (receive, send) =
                (comm.irecv_vec(previous, buffer), comm.isend_vec(next, own.clone()));
            let buffer = block_on(async { send.await.and(receive.await) })?;
            assert!(buffer == theirs && buffer.as_ptr() == address);
        }
        Ok(())
    });
}

pub fn a_sent_slice_may_be_overwritten_at_once(factory: Factory) {
    succeed(factory(2, Limits::default()), |comm| {
        for (peer, bytes) in [0, 1].into_iter().flat_map(|peer| [(peer, 10), (peer, MIB)]) {
            // The first receive is posted before its send, and the second after.
            let early = comm.post(Batch::new().recv(peer ^ comm.rank(), 0));
            comm.barrier()?;
            let mut values = pattern(1, bytes);
            comm.send_slice(peer ^ comm.rank(), &values)?;
            values.copy_from_slice(&pattern(2, bytes));
            comm.send_slice(peer ^ comm.rank(), &values)?;
            values.fill(0);
            comm.barrier()?;
            assert!(early.wait()?.remove(0).into_vec::<u8>()? == pattern(1, bytes));
            comm.recv_slice(peer ^ comm.rank(), &mut values)?;
            assert!(values == pattern(2, bytes));
        }
        Ok(())
    });
}

/// Some executors run a task within the call that wakes it.
pub fn a_waker_may_post(factory: Factory) {
    struct Reply(Mutex<Option<Group>>);
    impl Wake for Reply {
        fn wake(self: Arc<Self>) {
            let comm = self.0.lock().ok().and_then(|mut comm| comm.take());
            comm.into_iter().for_each(|comm| drop(comm.isend_vec(0, vec![2u8])));
        }
    }
    succeed(factory(2, Limits::default()), |comm| {
        let mut request = pin!(comm.irecv_vec(1 - comm.rank(), vec![0u8]));
        if comm.rank() == 1 {
            let waker = Waker::from(Arc::new(Reply(Mutex::new(Some(comm.clone())))));
            assert!(request.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        }
        comm.barrier()?;
        if comm.rank() == 0 {
            comm.send_slice(1, &[1u8])?;
            assert_eq!(block_on(request)?, [2]);
        }
        comm.barrier()
    });
}

pub fn a_request_is_a_future(factory: Factory) {
    succeed(factory(2, Limits::default()), |comm| {
        block_on(async {
            if comm.rank() == 0 {
                thread::sleep(Duration::from_millis(50));
                return comm.isend(1, blob(3, 1000)).await;
            }
            assert_eq!(comm.irecv(0).await?, blob(3, 1000));
            Ok(())
        })
    });
}

pub fn a_message_over_4_gib_arrives_whole(factory: Factory) {
    const BYTES: usize = ((4u64 << 30) + 3) as usize;
    const MARKS: [usize; 4] = [0, BYTES / 2, BYTES - 3, BYTES - 1];
    succeed(factory(2, Limits::default()), |comm| {
        let mut bytes = vec![0u8; BYTES];
        if comm.rank() == 0 {
            MARKS.iter().zip(1..).for_each(|(&at, mark)| bytes[at] = mark);
            return comm.send_slice(1, &bytes);
        }
        comm.recv_slice(0, &mut bytes)?;
        assert_eq!(MARKS.map(|at| bytes[at]), [1, 2, 3, 4]);
        Ok(())
    });
}

pub fn many_small_messages_keep_their_order_whichever_way_they_go(factory: Factory) {
    succeed(factory(2, Limits::default()), |comm| {
        // Runs of blocking calls, which may take shortcuts, broken by requests and longer messages.
        let peer = 1 - comm.rank();
        for number in 0..20_000u32 {
            let sent = vec![number; [1, 1, 256, 3, 257][number as usize / 7 % 5]];
            let mut buffer = vec![0; sent.len()];
            match (number + comm.rank() as u32) % 11 {
                0 => {
                    let request = comm.irecv_vec(peer, buffer);
                    comm.send_slice(peer, &sent)?;
                    buffer = request.wait()?;
                }
                5 => comm
                    .isend_vec(peer, sent.clone())
                    .wait()
                    .and(comm.recv_slice(peer, &mut buffer))?,
                _ => comm.send_recv_slices(peer, &sent, peer, &mut buffer)?,
            }
            assert_eq!(buffer, sent);
        }
        Ok(())
    });
}
