//! What someone who is on the cable can read and change.

use std::{
    fs::File,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    num::NonZero,
    os::fd::AsFd,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use rustix::{
    net::{self, AddressFamily, Protocol, RecvFlags, SocketType, sockopt},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};
use safetensors::Dtype::F32;

use super::Cluster;
use crate::sandbox::Tensor;

impl Cluster {
    /// Runs `work` on a thread in a host's namespace, where the sockets that it makes then stay.
    fn on_host<T: Send>(&self, host: usize, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/run/netns/{}", self.hosts[host])).unwrap();
        let enter = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    /// Every packet that the first host sends or gets while a job runs.
    fn record(&self, words: &str) -> Vec<u8> {
        let every_protocol = Protocol::from_raw(NonZero::new(3u16.to_be().into()).unwrap());
        let open = || net::socket(AddressFamily::PACKET, SocketType::RAW, Some(every_protocol));
        let tap = self.on_host(0, open).unwrap();
        sockopt::set_socket_recv_buffer_size_force(&tap, 64 << 20).unwrap();
        self.run(words);
        let (mut packet, mut all) = (vec![0; 1 << 17], Vec::new());
        while let Ok((length, _)) = net::recv(&tap, &mut packet[..], RecvFlags::DONTWAIT) {
            all.extend_from_slice(&packet[..length]);
            // Otherwise the zeros that start a packet on loopback could complete what is sought.
            all.push(0xff);
        }
        all
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn the_cable_shows_no_payload_and_no_frame_unless_encryption_is_off() {
    let (cluster, shape, marker) = (Cluster::new("read"), [1, 2, 256, 16], 1234.5f32);
    let v = Tensor::new(F32, &shape, &[marker.into(); 2 * 256 * 16]);
    let [q, k] = [0, 1].map(|seed| Tensor::waves(F32, &shape, seed));
    cluster.sandbox.save(&[("q", q), ("k", k), ("v", v)]);
    let payload = marker.to_le_bytes().repeat(4);
    // The headers of control messages and of data, which a greeting's first bytes are not.
    let frames = [b"COMM\x02\x00\x00\x00\0\0\0\0\0\0\0\0".as_slice(), b"COMM\x02\x00\x01\x0a"];
    for (settings, shows) in [("", false), ("COMM_SECRET=s", false), ("COMM_PLAINTEXT=1", true)] {
        let cable = cluster.record(&format!("run in -o out --strategy ring {settings}"));
        assert!(cable.len() > 2 * 256 * 16 * 4, "{} bytes were recorded", cable.len());
        for sought in frames.into_iter().chain([&payload[..]]) {
            let is_there = cable.windows(sought.len()).any(|bytes| bytes == sought);
            assert_eq!(is_there, shows, "{sought:?} with {settings:?}");
        }
    }
}

/// Passes bytes on, and flips one bit past the first MiB unless that has been done.
fn carry(mut from: &TcpStream, mut to: &TcpStream, flipped: &AtomicBool) {
    let (mut bytes, mut carried) = (vec![0; 1 << 16], 0);
    while let Ok(length @ 1..) = from.read(&mut bytes) {
        carried += length;
        if carried > 1 << 20 && !flipped.swap(true, Relaxed) {
            bytes[length / 2] ^= 1;
        }
        if to.write_all(&bytes[..length]).is_err() {
            break;
        }
    }
    to.shutdown(Shutdown::Write).ok();
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_flipped_bit_on_the_cable_is_an_error_on_every_rank() {
    static FLIPPED: AtomicBool = AtomicBool::new(false);
    // TCP's own checksum catches noise, so the second host reaches rank 0 through a relay, whose
    // packets have sound checksums.
    let cluster = Cluster::new("flip");
    cluster.on_host(1, || {
        let relay = TcpListener::bind("10.9.0.2:29500").unwrap();
        thread::spawn(move || {
            for near in relay.incoming().flatten() {
                let root = "10.9.0.1:29500".parse().unwrap();
                let Ok(far) = TcpStream::connect_timeout(&root, Duration::from_secs(5)) else {
                    continue;
                };
                let back = [&far, &near].map(|end| end.try_clone().unwrap());
                thread::spawn(move || carry(&near, &far, &FLIPPED));
                thread::spawn(move || carry(&back[0], &back[1], &FLIPPED));
            }
        });
    });
    // In this ring, rank 3 sends first to rank 0, and so dials it.
    let words = "bench-comm --op send-recv --bytes 1MiB --seconds 1000 --backend tcp";
    let ranks = [0, 1, 2, 3].map(|rank| {
        cluster.start_rank(rank, &format!("{words} MASTER_ADDR=10.9.0.{}", 1 + rank % 2))
    });
    for rank in ranks {
        rank.finish().failed(1, "bytes were changed, replayed or reordered on the link from rank");
    }
}
