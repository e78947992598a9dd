//! Cases for subgroups and statistics. None needs buffering.
#![allow(missing_docs)]

use std::collections::BTreeSet;

use super::{Factory, on_each_rank, succeed};
use crate::{
    Collectives, CommResult, Communicator, Group, Limits, Reduction, Slices, group::Neighbours,
};

pub fn subgroups_are_chosen_by_colour_and_ordered_by_key(factory: Factory) {
    succeed(factory(7, Limits::default()), |job| {
        let own = job.rank();
        let thirds = job.split(own as u64 % 3, -(own as i64))?;
        let members: Vec<_> = (0..7).rev().filter(|rank| rank % 3 == own % 3).collect();
        assert_eq!((thirds.members(), members[thirds.rank()]), (&members[..], own));
        assert!(
            thirds
                .all_gather(vec![own as u8])?
                .concat()
                .into_iter()
                .map(usize::from)
                .eq(members.clone())
        );

        // Equal keys keep their order, and a subgroup can be split again.
        let rest = thirds.split(u64::from(thirds.rank() > 0), 0)?;
        let expected = if thirds.rank() > 0 { &members[1..] } else { &members[..1] };
        assert_eq!(rest.members(), expected);
        let mut sum = [own as u32];
        rest.all_reduce(&mut sum, Reduction::Sum)?;
        assert_eq!(sum[0] as usize, expected.iter().sum::<usize>());
        job.barrier()
    });
}

pub fn every_group_has_an_id_of_its_own(factory: Factory) {
    let ids = on_each_rank(factory(4, Limits::default()), |job| -> CommResult<_> {
        let halves = || job.split(job.rank() as u64 / 2, 0);
        let groups = [job.clone(), job.duplicate(), job.split(0, 0)?, halves()?, halves()?];
        job.barrier()?;
        Ok(groups.each_ref().map(Group::id))
    });
    let ids: Vec<_> = ids.into_iter().map(|ids| ids.expect("the splits succeed")).collect();
    assert_eq!((ids[0], ids[2], &ids[0][..3]), (ids[1], ids[3], &ids[2][..3]));
    assert_eq!(ids.iter().flatten().collect::<BTreeSet<_>>().len(), 7);
}

pub fn an_error_in_a_subgroup_names_ranks_as_the_job_does(factory: Factory) {
    let errors = on_each_rank(factory(4, Limits::default()), |job| {
        let half = job.split(job.rank() as u64 / 2, 0)?;
        half.agree(if job.rank() == 3 { "one thing" } else { "another" })?;
        job.barrier()
    });
    for error in errors {
        let text = error.expect_err("the whole job ends").to_string();
        assert!(text.contains("rank 2") && text.contains("rank 3"), "{text}");
    }
}

pub fn small_calls_take_few_steps_and_large_ones_send_few_bytes(factory: Factory) {
    succeed(factory(8, Limits::default()), |comm| {
        let mut sum = comm.statistics().total.bytes_sent;
        let mut last = || {
            let call = comm.statistics().last.expect("a call has been made");
            assert_eq!(call.transport, comm.backend());
            sum += call.traffic.bytes_sent;
            call
        };
        // Three steps go on agreeing, and some 150 bytes.
        for (length, algorithm, steps) in
            [(4, "dissemination", 3), (4096, "doubling", 9), (1 << 18, "ring", 17)]
        {
            comm.all_reduce(&mut vec![1.0f32; length], Reduction::Sum)?;
            let call = last();
            assert_eq!(
                (call.operation, call.algorithm, call.traffic.steps),
                ("all-reduce", algorithm, steps)
            );
            let least = 2 * 4 * length as u64 * 7 / 8;
            assert!((least..least + 256).contains(&call.traffic.bytes_sent), "{call:?}");
            assert_eq!(call.traffic.bytes_sent, call.traffic.bytes_received);
        }
        let parts = || vec![vec![1u8; 10]; 8];
        let small: [&dyn Fn() -> CommResult<()>; 7] = [
            &|| comm.broadcast(vec![1u8; 10], 3).map(drop),
            &|| comm.gather(vec![1u8; 10], 3).map(drop),
            &|| comm.scatter(parts(), 3).map(drop),
            &|| comm.reduce(vec![1u8; 10], Reduction::Max, 3).map(drop),
            &|| comm.all_gather(vec![1u8; 10]).map(drop),
            &|| comm.reduce_scatter(&mut [1u8; 16], &[2; 8], Reduction::Sum).map(drop),
            &|| comm.all_to_all(parts()).map(drop),
        ];
        for call in small {
            call()?;
            let call = last();
            assert!((4..=6).contains(&call.traffic.steps), "{call:?}");
        }
        comm.broadcast(vec![1u8; 1 << 20], 3)?;
        assert!(last().traffic.bytes_sent < 2 << 20);

        let Neighbours { next, previous } = comm.neighbours(1);
        comm.send_recv_slices(next, &[0u8; 100], previous, &mut [0; 100])?;
        assert_eq!((comm.statistics().calls, comm.statistics().total.bytes_sent), (11, sum + 100));
        Ok(())
    });
}
