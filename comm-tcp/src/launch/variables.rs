//! Telling the launcher from the variables that it sets.

use std::{path::Path, str::FromStr};

use super::{Launch, Meeting, board::Board, slurm};
use crate::address;

pub(super) const PLAIN: &str = "plain variables";
const LOOPBACK: &str = "127.0.0.1";

type Outcome<T> = Result<T, String>;
/// The meeting, and whether all ranks are on one host.
type Place = (Meeting, Option<bool>);

struct Launcher {
    name: &'static str,
    /// It is at work if the first variable is set, with those for the rank and the size.
    variables: [&'static str; 3],
    place: fn(&Variables, usize) -> Outcome<Place>,
}

/// Innermost first: torchrun and wrapper scripts run under the MPI launchers, and those under srun.
/// A batch script outside srun has `SLURM_PROCID`, but no step.
const LAUNCHERS: [Launcher; 7] = [
    Launcher {
        name: "torchrun",
        variables: ["TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"],
        place: torchrun,
    },
    Launcher { name: PLAIN, variables: ["RANK", "RANK", "WORLD_SIZE"], place: plain },
    Launcher {
        name: "Open MPI",
        variables: ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        place: open_mpi,
    },
    Launcher {
        name: "MPICH",
        variables: ["MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE"],
        place: mpich,
    },
    Launcher {
        name: "Slurm",
        variables: ["SLURM_PROCID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
        place: srun,
    },
    // srun sets these too, with some of its MPI plugins.
    Launcher { name: "MPICH", variables: ["PMI_RANK", "PMI_RANK", "PMI_SIZE"], place: mpich },
    Launcher {
        name: "Kubernetes",
        variables: ["JOB_COMPLETION_INDEX", "JOB_COMPLETION_INDEX", "WORLD_SIZE"],
        place: plain,
    },
];

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn get(&self, name: &str) -> Option<String> {
        Some(self.0(name)?.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn need(&self, name: &str) -> Outcome<String> {
        self.get(name).ok_or_else(|| match name {
            "MASTER_ADDR" | "MASTER_PORT" => format!(
                "{name} is not set: on every rank, set MASTER_ADDR to the host of rank 0 and \
                 MASTER_PORT to a port that is free there"
            ),
            _ => format!("{name} is not set"),
        })
    }

    fn number<N: FromStr>(&self, name: &str) -> Outcome<N> {
        let value = self.need(name)?;
        value.parse().map_err(|_| format!("{name} is {value:?}, not a whole number in its range"))
    }

    /// Whether the variable, if it is set, is this number.
    fn equals(&self, name: &str, number: usize) -> Option<bool> {
        self.number(name).ok().map(|value: usize| value == number)
    }

    fn master(&self) -> Outcome<String> {
        Ok(address::join(&self.need("MASTER_ADDR")?, self.number("MASTER_PORT")?))
    }

    /// The meeting that the user has named, which overrides a launcher's own.
    fn chosen(&self) -> Option<Outcome<Place>> {
        self.get("MASTER_ADDR").and(self.get("MASTER_PORT")).map(|_| plain(self, 0))
    }
}

pub(super) fn read(lookup: &dyn Fn(&str) -> Option<String>) -> Outcome<Option<Launch>> {
    let variables = Variables(lookup);
    let at_work =
        |launcher: &&Launcher| launcher.variables.iter().all(|v| variables.get(v).is_some());
    for &Launcher { name, variables: [_, rank, size], place } in LAUNCHERS.iter().filter(at_work) {
        let (rank, world_size) = (variables.number(rank)?, variables.number(size)?);
        match world_size {
            // Containers often come with these two set, and an MPI launcher then runs in them.
            1 if name == PLAIN => continue,
            1 => return Ok(None),
            _ => {}
        }
        let (meeting, one_host) = place(&variables, world_size)?;
        return Ok(Some(Launch { rank, world_size, launcher: name, meeting, one_host }));
    }
    // Otherwise each process would do the whole job, as rank 0.
    if variables.get("WORLD_SIZE").is_some_and(|size| size != "1") {
        return Err("WORLD_SIZE is set, but RANK is not: give each process its own, from 0".into());
    }
    if variables.get("RANK").is_some_and(|rank| rank.parse().is_ok_and(|rank: usize| rank > 0)) {
        return Err("RANK is above 0, but WORLD_SIZE is not set to the number of ranks".into());
    }
    Ok(None)
}

fn plain(variables: &Variables, _: usize) -> Outcome<Place> {
    Ok((Meeting::at(variables.master()?), None))
}

fn torchrun(variables: &Variables, size: usize) -> Outcome<Place> {
    let one_host = variables.equals("LOCAL_WORLD_SIZE", size).filter(|&one| one);
    let host = if one_host.is_some() { LOOPBACK.into() } else { variables.need("MASTER_ADDR")? };
    if variables.get("TORCHELASTIC_USE_AGENT_STORE").is_none_or(|value| value != "True") {
        return Ok((Meeting::at(address::join(&host, variables.number("MASTER_PORT")?)), one_host));
    }
    // The key has no restart count, because agents on different hosts may count differently. An old
    // notice leads nowhere, and is read again until rank 0 has replaced it.
    let key = format!("/comm-tcp/{}", variables.need("TORCHELASTIC_RUN_ID")?);
    Ok((
        Meeting::Posted { board: Board::Store { address: variables.master()?, key }, host },
        one_host,
    ))
}

fn open_mpi(variables: &Variables, size: usize) -> Outcome<Place> {
    let one_host = variables.equals("OMPI_COMM_WORLD_LOCAL_SIZE", size);
    variables.chosen().unwrap_or_else(|| {
        let (Some(true), Some(folder)) = (one_host, variables.get("PMIX_SERVER_TMPDIR")) else {
            return plain(variables, size);
        };
        let job = variables.need("PMIX_NAMESPACE")?.replace(|c: char| !c.is_alphanumeric(), "-");
        let board = Board::File(Path::new(&folder).join(format!("comm-tcp-{job}")));
        Ok((Meeting::Posted { board, host: LOOPBACK.into() }, one_host))
    })
}

fn mpich(variables: &Variables, size: usize) -> Outcome<Place> {
    #[cfg(unix)]
    if let (None, Ok(descriptor)) = (variables.chosen(), variables.number("PMI_FD")) {
        let one_host = variables.equals("MPI_LOCALNRANKS", size);
        let own = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host = if one_host == Some(true) { LOOPBACK.into() } else { own() };
        return Ok((Meeting::Posted { board: Board::Pmi(descriptor), host }, one_host));
    }
    plain(variables, size)
}

fn srun(variables: &Variables, _: usize) -> Outcome<Place> {
    let list = variables.get("SLURM_STEP_NODELIST").unwrap_or_default();
    let first = slurm::first_host(&list);
    let one_host =
        variables.equals("SLURM_STEP_NUM_NODES", 1).or(Some(first.as_ref() == Some(&list)));
    let (host, one_host) = match (variables.get("MASTER_ADDR"), first) {
        (Some(chosen), _) => (chosen, None),
        (None, _) if one_host == Some(true) => (LOOPBACK.into(), one_host),
        (None, Some(first)) => (first, one_host),
        (None, None) => {
            return Err(format!("SLURM_STEP_NODELIST is {list:?}, not a list of hosts"));
        }
    };
    let [job, step] =
        ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|v| variables.number::<u32>(v).unwrap_or(0));
    let ticket = u64::from(job) << 32 | u64::from(step);
    let port = match variables.get("MASTER_PORT") {
        Some(_) => variables.number("MASTER_PORT")?,
        // Below the ports that Linux hands out by itself, and apart for steps that share a node.
        None => 20_000 + ((u64::from(job) * 31 + u64::from(step)) % 9973) as u16,
    };
    Ok((Meeting::At { address: address::join(&host, port), ticket }, one_host))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MASTER: &str = "MASTER_ADDR=a MASTER_PORT=7";
    const SRUN: &str = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=8 SLURM_JOB_ID=2 SLURM_STEP_ID=1 \
                        SLURM_STEP_NODELIST=n[01-04,07]";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4";

    fn describe(variables: &str) -> String {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        match read(&|name| Some(pairs().find(|(n, _)| *n == name)?.1.to_owned())) {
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
            (
                format!("{SRUN} PMI_RANK=3 PMI_SIZE=8"),
                "Slurm: rank 3 of 8, with rank 0 at n01:20063",
            ),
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
            (MPIRUN, "MASTER_ADDR is not set"),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_NODELIST is \"\""),
        ] {
            assert!(describe(variables).starts_with(start), "{}", describe(variables));
        }
    }
}
