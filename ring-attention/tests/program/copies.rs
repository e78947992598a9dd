//! An input that changes, or that differs between the ranks.
#![cfg(target_os = "linux")]

use std::{
    fs::{self, File},
    net::{TcpListener, TcpStream},
    time::SystemTime,
};

use safetensors::Dtype::F32;

use crate::sandbox::{Sandbox, eventually, qkv};

/// A folder whose input differs from the usual one in its last value, if it is `changed`.
fn with_input(changed: bool) -> Sandbox {
    let (sandbox, mut tensors) = (Sandbox::new(), qkv(F32));
    *tensors[2].1.values.last_mut().unwrap() += f64::from(changed);
    sandbox.save(&tensors);
    sandbox
}

/// A free port on a loopback address that only the calling test uses.
fn address(host: &str) -> String {
    TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string()
}

fn rank(root: &str, rank: usize) -> String {
    format!("run in -o out --peers {root},127.0.0.1:0 --rank {rank}")
}

#[test]
fn ranks_may_have_their_own_copies_only_if_those_are_equal() {
    for changed in [false, true] {
        let (sandboxes, root) = ([false, changed].map(with_input), address("127.0.0.71"));
        let ranks = [0, 1].map(|number| sandboxes[number].start(&rank(&root, number)));
        for done in ranks.map(|rank| rank.finish()) {
            let told = done.stderr.contains("ranks 0 and 1 have different copies of in");
            assert_eq!([told, done.code != Some(0)], [changed; 2], "{done:?}");
        }
        assert_eq!(sandboxes[0].path("out").exists(), !changed);
    }
}

#[test]
fn an_input_that_is_replaced_or_rewritten_after_it_was_opened_is_an_error() {
    for in_place in [false, true] {
        let ([sandbox, other], root) = ([false, true].map(with_input), address("127.0.0.72"));
        let input = sandbox.path("in");
        // A rewrite then shows even where the clock is coarse.
        File::open(&input).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        // Rank 0 has read the header by the time that it listens.
        let first = sandbox.start(&rank(&root, 0));
        eventually("rank 0 to listen", || TcpStream::connect(&root).ok());
        match in_place {
            true => fs::write(&input, fs::read(other.path("in")).unwrap()).unwrap(),
            false => fs::rename(other.path("in"), &input).unwrap(),
        }
        let second = sandbox.start(&rank(&root, 1));
        first.finish().failed(2, "in changed while it was being read");
        assert_ne!(second.finish().code, Some(0));
        assert_eq!(sandbox.names(), ["in"]);
    }
}
