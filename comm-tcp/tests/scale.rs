//! A large job. It is alone in its process, whose sockets it counts.
#![cfg(test)]
#![cfg(target_os = "linux")]

use std::fs;

use comm_core::{Collectives, Communicator, Reduction, Slices, conformance::on_each_rank};
use comm_tcp::TcpComm;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn sockets() -> usize {
    let files = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = files.filter_map(|file| fs::read_link(file.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

#[test]
fn sockets_per_rank_grow_as_the_logarithm_up_to_128_ranks() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let before = sockets();
    for ranks in [8usize, 32, 128] {
        let comms = on_each_rank(TcpComm::builder().loopback(ranks).unwrap(), move |comm| {
            let (rank, mut previous) = (comm.rank(), [0]);
            comm.send_recv_slices(
                (rank + 1) % ranks,
                &[rank as u32],
                (rank + ranks - 1) % ranks,
                &mut previous,
            )
            .unwrap();
            let mut sums = [previous[0]; 200];
            comm.all_reduce(&mut sums, Reduction::Sum).unwrap();
            assert_eq!(sums, [(ranks * (ranks - 1) / 2) as u32; 200]);
            let parts = comm.all_to_all((0..ranks).map(|to| vec![rank as u8, to as u8]).collect());
            assert!(parts.unwrap().into_iter().eq((0..ranks).map(|from| [from as u8, rank as u8])));
            assert_eq!(comm.broadcast(vec![rank as u8], 5).unwrap(), [5]);
            comm.barrier().unwrap();
            comm
        });
        // A listener, and for each power of two, liveness and data in each direction.
        let (each, bound) = ((sockets() - before).div_ceil(ranks), 1 + 4 * ranks.ilog2() as usize);
        assert!((bound - 2..=bound).contains(&each), "{ranks} ranks have {each} sockets each");
        on_each_rank(comms, drop);
    }
}
