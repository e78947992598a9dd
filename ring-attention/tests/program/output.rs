//! The file that `run` writes.
#![cfg(unix)]

use std::{
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
};

use safetensors::Dtype::F32;

use crate::sandbox::{Sandbox, Tensor, qkv};

fn with_old_output(name: &str, mode: u32) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.save(&qkv(F32));
    fs::write(sandbox.path(name), "old").unwrap();
    fs::set_permissions(sandbox.path(name), Permissions::from_mode(mode)).unwrap();
    sandbox
}

#[test]
fn a_replaced_output_keeps_its_mode_and_a_link_to_it_stays() {
    for mode in [0o600, 0o666] {
        let sandbox = with_old_output("real", mode);
        symlink("real", sandbox.path("out")).unwrap();
        sandbox.run("").succeeded();
        assert_eq!(sandbox.load("lse").shape, [2, 4, 9]);
        assert!(sandbox.path("out").is_symlink());
        assert_eq!(fs::metadata(sandbox.path("real")).unwrap().permissions().mode() & 0o777, mode);
    }
}

#[test]
fn an_output_that_cannot_be_written_or_would_destroy_something_is_refused() {
    let sandbox = with_old_output("kept", 0o444);
    let before = fs::read(sandbox.path("in")).unwrap();
    fs::create_dir(sandbox.path("folder")).unwrap();
    symlink("nowhere", sandbox.path("dangling")).unwrap();
    symlink("loop", sandbox.path("loop")).unwrap();
    for (output, text) in [
        ("./in", "is the input file"),
        ("folder", "is not a regular file"),
        ("new/.", "is not a regular file"),
        ("missing/out", "cannot write missing/out"),
        ("kept", "is read-only"),
        ("dangling", "is a link to a file that does not exist"),
        ("loop", "cannot write loop"),
        (&"x".repeat(300), "cannot write xxx"),
    ] {
        for backend in ["threads", "tcp"] {
            // A failure after the work would have status 1.
            let words = format!("run in --output {output} --ranks 3 --backend {backend}");
            sandbox.start(&words).finish().failed(2, text);
        }
    }
    assert_eq!(fs::read(sandbox.path("in")).unwrap(), before);
    assert_eq!(fs::read(sandbox.path("kept")).unwrap(), b"old");
    assert_eq!(sandbox.names(), ["dangling", "folder", "in", "kept", "loop"]);
}

#[test]
#[cfg(target_os = "linux")]
fn an_output_with_no_room_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.save(&["q", "k", "v"].map(|name| (name, Tensor::waves(F32, &[1, 1, 128, 64], 0))));
    let capped = ["sh", "-c", "ulimit -f 16 && exec \"$0\" \"$@\""];
    sandbox.start_under(&capped, "run in -o out").finish().failed(2, "it needs 34.5 KiB, but");
    assert_eq!(sandbox.names(), ["in"]);
}
