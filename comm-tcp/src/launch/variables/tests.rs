use super::*;

const MASTER: &str = "MASTER_ADDR=a MASTER_PORT=7";
const SRUN: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=2 SLURM_STEP_ID=1 \
                    SLURM_STEP_NODELIST=n[01-04,07]";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4";

fn launch(variables: &str) -> Outcome<Option<Launch>> {
    let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
    read(&|name| Some(pairs().find(|(n, _)| *n == name)?.1.to_owned()))
}

fn describe(variables: &str) -> String {
    match launch(variables) {
        Ok(launch) => launch.map_or("alone".into(), |launch| launch.to_string()),
        Err(error) => error,
    }
}

#[test]
fn the_innermost_launcher_names_the_job() {
    let torchrun = format!("{SRUN} {MASTER} TORCHELASTIC_RUN_ID=x RANK=5 WORLD_SIZE=16");
    let local = "OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_SERVER_TMPDIR=/t PMIX_NAMESPACE=j/@1";
    for (variables, expected) in [
        (
            "RANK=2 WORLD_SIZE=4 MASTER_ADDR=::1 MASTER_PORT=9".into(),
            "plain variables: rank 2 of 4, with rank 0 at [::1]:9",
        ),
        (
            format!("{MASTER} JOB_COMPLETION_INDEX=1 WORLD_SIZE=2"),
            "Kubernetes: rank 1 of 2, with rank 0 at a:7",
        ),
        (format!("{SRUN} PMI_RANK=3 PMI_SIZE=8"), "Slurm: rank 3 of 8, with rank 0 at n01:20063"),
        (
            format!("{SRUN} SLURM_STEP_NUM_NODES=1"),
            "Slurm: rank 3 of 8, with rank 0 at 127.0.0.1:20063",
        ),
        (format!("{SRUN} {MASTER} WORLD_SIZE=8"), "Slurm: rank 3 of 8, with rank 0 at a:7"),
        (
            format!("{SRUN} {MASTER} MPI_LOCALRANKID=0 PMI_RANK=1 PMI_SIZE=2"),
            "MPICH: rank 1 of 2, with rank 0 at a:7",
        ),
        (
            format!("{SRUN} {MPIRUN} {MASTER} RANK=0 WORLD_SIZE=1"),
            "Open MPI: rank 1 of 4, with rank 0 at a:7",
        ),
        (
            format!("{MPIRUN} {local}"),
            "Open MPI: rank 1 of 4, with rank 0 at an address kept in /t/comm-tcp-j--1",
        ),
        (torchrun.clone(), "torchrun: rank 5 of 16, with rank 0 at a:7"),
        (
            torchrun + " TORCHELASTIC_USE_AGENT_STORE=True",
            "torchrun: rank 5 of 16, with rank 0 at an address kept by torchrun on a:7",
        ),
    ] {
        assert_eq!(describe(&variables), expected);
    }
}

#[test]
fn one_rank_or_a_batch_script_runs_alone() {
    let nested = format!("{SRUN} TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=1");
    for alone in [
        "",
        "WORLD_SIZE=1",
        "WORLD_SIZE=",
        "PMI_RANK=0 PMI_SIZE=1",
        "SLURM_PROCID=0 SLURM_NTASKS=8",
        &nested,
    ] {
        assert_eq!(describe(alone), "alone", "{alone}");
    }
}

#[test]
fn a_job_that_cannot_be_joined_is_an_error_that_names_the_variable() {
    for (variables, start) in [
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "MASTER_ADDR is not set"),
        ("RANK=x WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1", "RANK is \"x\""),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT is \"70000\""),
        ("WORLD_SIZE=2", "WORLD_SIZE is set, but RANK is not"),
        ("RANK=1", "RANK is above 0"),
        ("PMI_PORT=a:7 PMI_ID=1 MPI_LOCALRANKID=1", "PMI_PORT is set"),
        ("PMI_PORT=a:7 PMI_ID=1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "PMI_PORT is set"),
        (MPIRUN, "MASTER_ADDR is not set"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_NODELIST is \"\""),
    ] {
        assert!(describe(variables).starts_with(start), "{}", describe(variables));
    }
}

#[test]
fn a_slurm_step_meets_at_one_task_which_is_on_its_first_host() {
    for chosen in ["", "MASTER_ADDR=n01"] {
        let tasks = [("n02", 0), ("n01", 0), ("n01", 1), ("n03", 0)].into_iter().enumerate();
        let is_server = tasks.map(|(rank, (node, local))| {
            let own = format!("SLURM_PROCID={rank} SLURMD_NODENAME={node} SLURM_LOCALID={local}");
            launch(&format!("{own} {chosen} {SRUN}")).unwrap().unwrap().is_server()
        });
        assert!(is_server.eq([false, true, false, false]));
    }
    let elsewhere = format!("SLURM_PROCID=0 SLURMD_NODENAME=n02 SLURM_LOCALID=0 {MASTER} {SRUN}");
    assert!(launch(&elsewhere).unwrap().unwrap().is_server());
}

#[test]
#[cfg(target_os = "linux")]
fn only_a_command_in_the_shell_of_srun_pty_runs_alone() {
    use std::process::{self, Command, Stdio};

    let step = |own: &str| describe(&format!("{own} SLURM_PTY_PORT=7 SLURM_PROCID=0 {SRUN}"));
    assert_eq!(step(""), "alone");
    assert!(step("SLURM_PROCID=1").starts_with("Slurm: rank 1 of 8"));
    assert!(step(&format!("SLURM_TASK_PID={}", process::id())).starts_with("Slurm: rank 0 of 8"));

    // The task of a step that such a shell has started, which is a wrapper script.
    let mut script = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    assert!(step(&format!("SLURM_TASK_PID={}", script.id())).starts_with("Slurm: rank 0 of 8"));
    script.wait().unwrap();
}

#[test]
fn a_job_is_told_apart_by_the_launcher_that_started_all_its_ranks() {
    let step = Some("SLURM_JOB_ID=2 SLURM_STEP_ID=1");
    for (variables, job) in [
        (SRUN.into(), step),
        (format!("{SRUN} RANK=3 WORLD_SIZE=8"), step),
        (format!("{SRUN} RANK=3 WORLD_SIZE=16"), None),
        (format!("{SRUN} {MPIRUN} PMIX_NAMESPACE=j"), Some("PMIX_NAMESPACE=j")),
        ("TORCHELASTIC_RUN_ID=x RANK=1 WORLD_SIZE=2".into(), Some("TORCHELASTIC_RUN_ID=x")),
    ] {
        let launch = launch(&format!("{variables} {MASTER}")).unwrap().unwrap();
        assert_eq!(launch.job.as_deref(), job, "{variables}");
    }
}
