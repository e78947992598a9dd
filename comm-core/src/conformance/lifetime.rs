//! Cases for what ends a job and what must not: caught panics, closing, and long waits.
#![allow(missing_docs)]

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Barrier},
    thread,
    time::{Duration, Instant},
};

use super::{Factory, messages::block_on, on_each_rank, succeed};
use crate::{Batch, CommError, Communicator, Descriptor, Group, Limits, Memory, Message, Slices};

const DEADLINE: Duration = Duration::from_millis(1500);

fn impatient() -> Limits {
    Limits { deadline: DEADLINE, ..Limits::default() }
}

/// Unwinds without a report on stderr.
fn fall() -> ! {
    panic::resume_unwind(Box::new("on purpose"))
}

/// Memory that panics when a call asks for its bytes.
struct Faulty;

impl Memory for Faulty {
    fn size(&self) -> usize {
        0
    }

    fn host(&self) -> Option<&[u8]> {
        fall()
    }
}

/// Reports progress for so long, or until the job fails.
fn work(comm: &Group, length: Duration) {
    let start = Instant::now();
    while start.elapsed() < length && comm.check().is_ok() {
        comm.report_progress();
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn a_caught_panic_ends_the_job_if_it_cuts_a_call_short(factory: Factory) {
    let calls: [fn(&Group); 3] = [
        |comm| {
            let message = Message::new(Descriptor::of_bytes(0), Arc::new(Faulty), []);
            drop(comm.post(Batch::new().send(0, message.expect("it is empty"))));
        },
        |comm| drop(comm.start::<()>(Batch::new(), |_| fall()).wait()),
        |comm| {
            let _unfinished = comm.irecv(0);
            fall()
        },
    ];
    for call in calls {
        // The test keeps every rank's group, so none leaves.
        let groups = factory(3, Limits { deadline: 10 * DEADLINE, ..Limits::default() });
        on_each_rank(groups.clone(), move |comm| {
            comm.barrier().ok();
            let start = Instant::now();
            if comm.rank() == 1 {
                return drop(panic::catch_unwind(AssertUnwindSafe(|| call(&comm))));
            }
            let error = comm.recv_from(1).expect_err("rank 1 sends nothing");
            assert_eq!(error.to_string(), "rank 1 gave up: it panicked");
            assert!(start.elapsed() < Duration::from_secs(1), "{:?}", start.elapsed());
        });
    }
    succeed(factory(2, Limits::default()), |comm| {
        let between_calls = || comm.barrier().map(|()| fall());
        panic::catch_unwind(AssertUnwindSafe(between_calls)).expect_err("it panics");
        comm.barrier()
    });
}

pub fn a_rank_that_closes_leaves_while_its_clones_live(factory: Factory) {
    let groups = factory(3, Limits { deadline: 10 * DEADLINE, ..Limits::default() });
    let turns = Arc::new(Barrier::new(3));
    succeed(groups.clone(), move |comm| {
        let (rank, hosts, mut received) = (comm.rank(), comm.hosts(), vec![0u8; 1 << 20]);
        if rank == 2 {
            comm.send_slice(0, &vec![7u8; received.len()])?;
            comm.duplicate().close()?;
            comm.close()?;
            let error = comm.barrier().expect_err("it has closed");
            assert_eq!(error.to_string(), "rank 2 has closed");
            assert_eq!(comm.hosts(), hosts);
        }
        turns.wait();
        if rank < 2 {
            comm.send_recv_slices(1 - rank, &[rank as u8], 1 - rank, &mut received[..1])?;
            assert_eq!(usize::from(received[0]), 1 - rank);
        }
        turns.wait();
        if rank == 0 {
            comm.recv_slice(2, &mut received)?;
            assert!(received.iter().all(|&byte| byte == 7));
            let error = comm.recv_from(2).expect_err("rank 2 has left");
            assert!(matches!(error, CommError::Disconnected { peer: 2, .. }), "{error}");
            assert_eq!(comm.close().expect_err("the job failed").to_string(), error.to_string());
        }
        Ok(())
    });
}

pub fn closing_during_a_call_ends_the_job(factory: Factory) {
    on_each_rank(factory(2, Limits::default()), |comm| {
        let reason = "rank 0 gave up: it closed while one of its calls was under way";
        if comm.rank() == 1 {
            // The call of rank 0 gets no answer, and may have lent its slice to this rank.
            let error = comm.duplicate().recv_from(0).expect_err("rank 0 closes");
            return assert_eq!(error.to_string(), reason);
        }
        thread::scope(|scope| {
            let call = scope.spawn(|| comm.send_recv_slices(1, &vec![0u8; 1 << 20], 1, &mut [0]));
            while comm.statistics().total.steps == 0 {
                thread::yield_now();
            }
            assert_eq!(comm.close().expect_err("a call is under way").to_string(), reason);
            assert!(call.join().is_ok_and(|outcome| outcome.is_err()));
        });
    });
}

pub fn a_rank_that_makes_progress_may_be_waited_for_through_a_chain(factory: Factory) {
    succeed(factory(6, impatient()), |comm| {
        let rank = comm.rank();
        match rank {
            0 => work(&comm.duplicate(), 3 * DEADLINE),
            2 => block_on(comm.irecv_vec(1, vec![0u8])).map(drop)?,
            // Rank 5 goes straight to the barrier.
            5 => return comm.barrier(),
            _ => comm.recv_slice(rank - 1, &mut [0u8])?,
        }
        if rank < 4 {
            comm.send_slice(rank + 1, &[0u8])?;
        }
        comm.barrier()
    });
}

pub fn ranks_that_wait_on_each_other_fail_while_another_makes_progress(factory: Factory) {
    on_each_rank(factory(4, impatient()), |comm| {
        if comm.rank() == 3 {
            work(&comm, 20 * DEADLINE);
            return assert!(comm.check().is_err(), "the circle of waits outlasted the work");
        }
        // Their own progress must not go round the circle for ever.
        comm.report_progress();
        let error = comm.recv_from((comm.rank() + 1) % 3).expect_err("nobody sends");
        assert!(matches!(error, CommError::Timeout { peer: 0..3, .. }), "{error}");
    });
}

pub fn the_deadline_runs_from_the_end_of_progress(factory: Factory) {
    let (groups, start) = (factory(2, impatient()), Instant::now());
    on_each_rank(groups.clone(), move |comm| {
        if comm.rank() == 1 {
            return work(&comm, DEADLINE);
        }
        let error = comm.recv_from(1).expect_err("rank 1 stalls");
        assert!(matches!(error, CommError::Timeout { peer: 1, .. }), "{error}");
        assert!(start.elapsed() > DEADLINE * 3 / 2, "{:?}", start.elapsed());
    });
}
