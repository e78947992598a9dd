//! The queue and the bell under loom, which tries every interleaving and every stale value that the
//! memory orderings allow, and fails on a data race or on a sleeper that nobody wakes.

use std::{io::IoSlice, sync::atomic::Ordering, time::Duration};

use loom::{
    cell::UnsafeCell,
    sync::{
        Arc, Condvar, Mutex,
        atomic::{AtomicBool, AtomicU64, fence},
    },
    thread,
};

use super::queue::{Bell, QueueMemory, Reader, Writer};

const CAPACITY: usize = 64;

/// Each word, both as an atomic and as plain bytes.
struct RingBuffer(Vec<(AtomicU64, UnsafeCell<[u8; 8]>)>);

#[allow(unsafe_code)]
impl QueueMemory for RingBuffer {
    const LINE: usize = 16;

    fn capacity(&self) -> usize {
        CAPACITY
    }

    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.0[at / 8].0.load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        // It overwrites whatever bytes lay here.
        self.0[at / 8].1.with_mut(|_| ());
        self.0[at / 8].0.store(value, order);
    }

    fn read(&self, at: usize, bytes: &mut [u8]) {
        for (at, byte) in (at..).zip(bytes) {
            // SAFETY: loom fails the test before it gives out a pointer that races.
            *byte = self.0[at / 8].1.with(|word| unsafe { (*word)[at % 8] });
        }
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        for (at, &byte) in (at..).zip(bytes) {
            // SAFETY: loom fails the test before it gives out a pointer that races.
            self.0[at / 8].1.with_mut(|word| unsafe { (*word)[at % 8] = byte });
            if at % Self::LINE == 0 {
                // A record may start here on the next lap, and must not take this for its length.
                self.0[at / 8].0.store(u64::MAX, Ordering::Relaxed);
            }
        }
    }
}

#[derive(Default)]
struct Futex {
    set: AtomicBool,
    kernel: Mutex<()>,
    sleepers: Condvar,
}

impl Bell for Futex {
    fn is_set(&self) -> bool {
        self.set.load(Ordering::Relaxed)
    }

    fn replace(&self, set: bool) -> bool {
        self.set.swap(set, Ordering::Relaxed)
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    fn wait(&self, _: Duration) {
        let kernel = self.kernel.lock().unwrap();
        if self.is_set() {
            drop(self.sleepers.wait(kernel));
        }
    }

    fn wake(&self) {
        let _kernel = self.kernel.lock().unwrap();
        self.sleepers.notify_one();
    }
}

/// Repeats `step` until it has moved `total` bytes. With bells it does as the pump does: it sleeps
/// after an idle try with its own bell set, and rings the other after a busy one.
fn drive(bells: Option<[&Futex; 2]>, total: usize, mut step: impl FnMut(usize) -> usize) {
    let (mut done, mut idle) = (0, false);
    while done < total {
        bells.iter().filter(|_| idle).for_each(|[own, _]| own.set());
        let moved = step(done);
        match bells {
            Some([_, other]) if moved > 0 => other.ring(),
            Some([own, _]) if idle => own.sleep(Duration::MAX),
            None if moved == 0 => thread::yield_now(),
            _ => {}
        }
        (done, idle) = (done + moved, moved == 0);
    }
}

// This test has no bells, because their fences would hide a missing ordering in the queue itself.
#[test]
fn bytes_arrive_in_order_round_the_circle() {
    pass_messages(false);
}

#[test]
fn no_sleeper_is_forgotten() {
    pass_messages(true);
}

fn pass_messages(sleepy: bool) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let ring_buffer = RingBuffer((0..=CAPACITY / 8).map(|_| Default::default()).collect());
        let shared = Arc::new((ring_buffer, Futex::default(), Futex::default()));
        // The first record takes two lines, and each other one takes one. So after the wrap, a
        // record starts where payload lay before.
        let messages: [&[u8]; 5] = [&[1; 9], &[2], &[3], &[4], &[5]];
        let expected = messages.concat();

        let theirs = shared.clone();
        let writing = thread::spawn(move || {
            let ((ring_buffer, own, other), mut writer) = (&*theirs, Writer::default());
            for message in messages {
                drive(sleepy.then_some([own, other]), message.len(), |done| {
                    writer.write(ring_buffer, &[IoSlice::new(&message[done..])])
                });
            }
        });
        let ((ring_buffer, other, own), mut reader) = (&*shared, Reader::default());
        let mut received = vec![0; expected.len()];
        drive(sleepy.then_some([own, other]), expected.len(), |done| {
            reader.read(ring_buffer, &mut received[done..]).unwrap()
        });
        writing.join().unwrap();
        assert_eq!(received, expected);
    });
}
