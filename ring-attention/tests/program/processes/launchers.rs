//! Jobs under launchers. The tests that need one installed are ignored unless asked for.

use std::fs;

use super::free_port;
use crate::sandbox::{Finished, Sandbox};

#[track_caller]
fn assert_formed(done: Finished, launcher: &str) {
    let report = done.succeeded().stdout;
    assert!(report.contains(&format!("{launcher}: rank 0 of 3")), "{report}");
    assert_eq!(report.matches("3 ranks over shm").count(), 1, "{report}");
}

#[test]
fn slurm_and_kubernetes_jobs_form_from_their_variables() {
    let [slurm, port] = ["127.0.0.1", "127.0.0.84"].map(free_port);
    let srun = format!(
        "SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=127.0.0.[1-2,7] \
         SLURM_JOB_ID=41 SLURM_STEP_ID=0 COMM_SECRET=s MASTER_PORT={slurm} SLURM_PROCID="
    );
    let pod =
        format!("WORLD_SIZE=3 MASTER_ADDR=127.0.0.84 MASTER_PORT={port} JOB_COMPLETION_INDEX=");
    let sandbox = Sandbox::new();
    for (variables, launcher) in [(&srun, "Slurm"), (&pod, "Kubernetes")] {
        let [two, one, zero] =
            [2, 1, 0].map(|rank| sandbox.start(&format!("doctor {variables}{rank}")));
        assert_formed(zero.finish(), launcher);
        assert_eq!([one, two].map(|rank| rank.finish().succeeded().stdout), ["", ""]);
    }
}

#[test]
fn a_command_in_the_shell_of_srun_pty_runs_alone_and_says_how_to_run_a_job() {
    let shell = "SLURM_PTY_PORT=7 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1 \
                 SLURM_STEP_NODELIST=n1";
    let words = format!("bench --tokens 64 --timeout 5 {shell}");
    let done = Sandbox::new().start(&words).finish().succeeded();
    assert!(done.stderr.contains("srun --overlap -n 4"), "{done:?}");
}

#[test]
fn jobs_with_one_address_and_secret_do_not_mix_if_their_launcher_tells_them_apart() {
    let sandbox = Sandbox::new();
    let master = format!("MASTER_ADDR=127.0.0.88 MASTER_PORT={}", free_port("127.0.0.88"));
    for (launcher, job, rank) in [
        ("OMPI_COMM_WORLD_SIZE=2", "PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK"),
        ("WORLD_SIZE=2", "TORCHELASTIC_RUN_ID", "RANK"),
        ("WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0", "SLURM_JOB_ID", "RANK"),
    ] {
        let start = |id: u32, own: u32| {
            let own = format!("{launcher} {job}={id} {rank}={own}");
            sandbox.start(&format!("doctor COMM_SECRET=s {master} {own}"))
        };
        let root = start(1, 0);
        start(2, 1).finish().failed(1, &format!("belongs to another job, with {job}=1"));
        start(1, 1).finish().succeeded();
        root.finish().succeeded();
    }
}

#[test]
fn an_old_notice_is_ignored_even_if_another_job_has_its_port() {
    let (sandbox, port) = (Sandbox::new(), free_port("127.0.0.85"));
    let other = |rank| {
        sandbox.start(&format!(
            "doctor WORLD_SIZE=3 MASTER_ADDR=127.0.0.85 MASTER_PORT={port} RANK={rank}"
        ))
    };
    let other_root = other(0);
    fs::write(sandbox.path("comm-tcp-job"), format!("12@127.0.0.85:{port}")).unwrap();
    let own = |rank| {
        sandbox.start(&format!(
            "doctor OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=job \
             PMIX_SERVER_TMPDIR=. OMPI_COMM_WORLD_RANK={rank}"
        ))
    };
    let _guests = [1, 2].map(own);
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_formed(own(0).finish(), "Open MPI");
    assert!(sandbox.names().is_empty());

    let _guests = [1, 2].map(other);
    let done = other_root.finish();
    assert!(done.stderr.contains("this port belongs to another job"), "{done:?}");
    assert_formed(done, "plain variables");
}

#[test]
#[ignore = "needs Open MPI"]
fn a_job_forms_under_mpirun_with_no_variables() {
    let mpirun =
        "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 3";
    assert_formed(under(&Sandbox::new(), mpirun), "Open MPI");
}

#[test]
#[ignore = "needs MPICH"]
fn a_job_forms_under_mpiexec_with_no_variables() {
    assert_formed(under(&Sandbox::new(), "mpiexec.mpich -localhost 127.0.0.1 -n 3"), "MPICH");
}

#[test]
#[ignore = "needs MPICH"]
fn under_mpiexec_with_a_port_no_process_does_the_whole_job() {
    let done = under(&Sandbox::new(), "mpiexec.mpich -localhost 127.0.0.1 -pmi-port -n 2");
    assert!(done.code != Some(0) && done.stderr.contains("leave that flag out"), "{done:?}");
    assert!(!done.stdout.contains("kernel"), "{done:?}");
}

#[test]
#[ignore = "needs torchrun"]
fn a_job_forms_under_torchrun_and_again_after_a_restart() {
    // The first attempt forms and then fails. In the second, rank 0 is late, so the others find the
    // first attempt's address in the store.
    let script = r#"
        if [ "$TORCHELASTIC_RESTART_COUNT" = 0 ]; then "$@" > "first-$RANK"; sleep 2; exit 1; fi
        if [ "$RANK" = 0 ]; then sleep 2; fi
        [ "$TORCHELASTIC_USE_AGENT_STORE" = True ] && exec "$@""#;
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("twice"), script).unwrap();
    let port = free_port("127.0.0.1");
    let torchrun = format!(
        "torchrun --nproc-per-node 3 --max-restarts 1 --master-addr 127.0.0.1 --master-port {port} \
         --no-python sh twice"
    );
    assert_formed(under(&sandbox, &torchrun), "torchrun");
    assert!(fs::read_to_string(sandbox.path("first-0")).unwrap().contains("3 tested"));
}

fn under(sandbox: &Sandbox, launcher: &str) -> Finished {
    sandbox.start_under(&launcher.split_whitespace().collect::<Vec<_>>(), "doctor").finish()
}
