//! Who can join a job that was given no secret.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use super::free_port;
use crate::sandbox::Sandbox;

/// The sandbox is the home folder, and has the temporary one.
const AT_HOME: &str = "COMM_KEY_FILE= HOME=. TMPDIR=tmp";

fn home() -> Sandbox {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("tmp")).unwrap();
    for (folder, mode) in [(".", 0o755), ("tmp", 0o1777)] {
        fs::set_permissions(sandbox.path(folder), Permissions::from_mode(mode)).unwrap();
    }
    sandbox
}

fn doctor_on(host: &str) -> String {
    format!("doctor --peers {host}:{},127.0.0.1:0 {AT_HOME}", free_port(host))
}

#[test]
fn the_first_job_makes_a_key_file_at_home_or_else_in_the_temporary_folder() {
    let (sandbox, job) = (home(), doctor_on("127.0.0.86"));
    sandbox.start(&format!("doctor {AT_HOME}")).finish().succeeded();
    assert_eq!(sandbox.names(), ["tmp"]);

    for (home, file) in [("HOME=.", "./.comm-tcp-key"), ("HOME=missing", "tmp/.comm-tcp-key-")] {
        let ranks = [0, 1].map(|rank| sandbox.start(&format!("{job} {home} --rank {rank}")));
        let report = ranks.map(|rank| rank.finish().succeeded().stdout).concat();
        assert!(report.contains(&format!("the key file {file}")), "{report}");
    }
    assert_eq!(sandbox.names(), [".comm-tcp-key", "tmp"]);
    assert_eq!(fs::read_dir(sandbox.path("tmp")).unwrap().count(), 1);

    let text = fs::read_to_string(sandbox.path(".comm-tcp-key")).unwrap();
    let _copied = sandbox.start(&format!("{job} --rank 1 COMM_SECRET={text}"));
    sandbox.start(&format!("{job} --rank 0")).finish().succeeded();
}

#[test]
#[ignore = "needs root and util-linux"]
fn a_process_of_another_user_is_refused_on_loopback() {
    // That user may have no way into the program's folder, so it is given the open file.
    let script = r#"exec 3< "$0" &&
        exec setpriv --reuid 65534 --regid 65534 --clear-groups /proc/self/fd/3 "$@""#;
    let (sandbox, job) = (home(), doctor_on("127.0.0.87"));
    let root = sandbox.start(&format!("{job} --rank 0"));
    for (attempt, code, reason) in [
        ("", 1, "different key files"),
        ("COMM_INSECURE=1", 1, "only one of the two ends has COMM_INSECURE=1"),
        ("COMM_KEY_FILE=.comm-tcp-key", 2, "cannot be read"),
    ] {
        let words = format!("{job} --rank 1 {attempt}");
        sandbox.start_under(&["sh", "-c", script], &words).finish().failed(code, reason);
    }
    sandbox.start(&format!("{job} --rank 1")).finish().succeeded();
    assert!(root.finish().succeeded().stderr.contains("refused a connection"));

    // Nor is a key accepted that the other user has made.
    let planted = format!("{job} --rank 0 COMM_KEY_FILE=tmp/.comm-tcp-key-65534");
    sandbox.start(&planted).finish().failed(2, "is not a file of this user's");
}
