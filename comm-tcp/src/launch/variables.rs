//! Recognising the launcher by the environment variables that it sets.

#[cfg(test)]
mod tests;

use std::{path::Path, str::FromStr};

use super::{Launch, Rendezvous, slurm, store::Store};
use crate::address;

pub(super) const PLAIN: &str = "plain variables";
pub(super) const LOOPBACK: &str = "127.0.0.1";
const SLURM: &str = "Slurm";

pub(super) type Outcome<T> = Result<T, String>;

pub(super) struct Place {
    pub(super) rendezvous: Rendezvous,
    /// Whether all ranks are known to be on one host.
    pub(super) one_host: bool,
}

struct Launcher {
    name: &'static str,
    /// The variable that shows that this launcher has started the process, if the next two are set
    /// too.
    marker: &'static str,
    /// The variable with the process's rank.
    rank: &'static str,
    /// The variable with the world size.
    size: &'static str,
    /// The variables that tell its jobs apart.
    job: &'static [&'static str],
    place: fn(&Variables, usize) -> Outcome<Place>,
}

/// The innermost come first: torchrun and wrapper scripts run under the MPI launchers, and those
/// under srun. Slurm is recognised by the size of its step, because a batch script outside srun has
/// `SLURM_PROCID` too.
const LAUNCHERS: [Launcher; 7] = [
    Launcher {
        name: "torchrun",
        marker: "TORCHELASTIC_RUN_ID",
        rank: "RANK",
        size: "WORLD_SIZE",
        job: &["TORCHELASTIC_RUN_ID"],
        place: torchrun,
    },
    Launcher {
        name: PLAIN,
        marker: "RANK",
        rank: "RANK",
        size: "WORLD_SIZE",
        job: &[],
        place: plain,
    },
    Launcher {
        name: "Open MPI",
        marker: "OMPI_COMM_WORLD_RANK",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        job: &["PMIX_NAMESPACE"],
        place: open_mpi,
    },
    Launcher {
        name: "MPICH",
        marker: "MPI_LOCALRANKID",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        job: &[],
        place: mpich,
    },
    Launcher {
        name: SLURM,
        marker: "SLURM_PROCID",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        place: slurm::place,
    },
    // srun sets these too, with some of its MPI plugins.
    Launcher {
        name: "MPICH",
        marker: "PMI_RANK",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        job: &[],
        place: mpich,
    },
    Launcher {
        name: "Kubernetes",
        marker: "JOB_COMPLETION_INDEX",
        rank: "JOB_COMPLETION_INDEX",
        size: "WORLD_SIZE",
        job: &[],
        place: plain,
    },
];

pub(super) struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub(super) fn get(&self, name: &str) -> Option<String> {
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

    pub(super) fn number<N: FromStr>(&self, name: &str) -> Outcome<N> {
        let value = self.need(name)?;
        value.parse().map_err(|_| format!("{name} is {value:?}, not a whole number in its range"))
    }

    /// Whether the variable, if it is set, is this number.
    pub(super) fn equals(&self, name: &str, number: usize) -> Option<bool> {
        self.number(name).ok().map(|value: usize| value == number)
    }

    fn master(&self) -> Outcome<String> {
        Ok(address::join(&self.need("MASTER_ADDR")?, self.number("MASTER_PORT")?))
    }

    /// The rendezvous address that the user has set, which overrides a launcher's own.
    fn chosen(&self) -> Option<Outcome<Place>> {
        self.get("MASTER_ADDR").and(self.get("MASTER_PORT")).map(|_| plain(self, 0))
    }

    fn launchers(&self) -> impl Iterator<Item = &'static Launcher> {
        LAUNCHERS.iter().filter(|Launcher { marker, rank, size, .. }| {
            [marker, rank, size].iter().all(|name| self.get(name).is_some())
        })
    }

    /// The variables that tell this job from others, taken from the innermost launcher that has
    /// started all its ranks. So they are found even where a wrapper script has set `RANK` from
    /// that launcher's variables.
    fn job(&self, size: usize) -> Option<String> {
        let has_all = |launcher: &&Launcher| self.equals(launcher.size, size) == Some(true);
        self.launchers().filter(has_all).find_map(|launcher| {
            let setting = |name: &&str| Some(format!("{name}={}", self.get(name)?));
            let settings: Vec<_> = launcher.job.iter().filter_map(setting).collect();
            (!settings.is_empty()).then(|| settings.join(" "))
        })
    }

    /// With the flag `-pmi-port`, mpiexec gives each process its number, but none the size of the
    /// job.
    fn refuse_pmi_port(&self) -> Outcome<()> {
        match self.get("PMI_PORT").and(self.get("PMI_ID")) {
            Some(_) => {
                Err("PMI_PORT is set, as by `mpiexec -pmi-port`, which does not say how many \
                            ranks there are: leave that flag out, or set RANK, WORLD_SIZE, \
                            MASTER_ADDR and MASTER_PORT"
                    .into())
            }
            None => Ok(()),
        }
    }
}

pub(super) fn read(lookup: &dyn Fn(&str) -> Option<String>) -> Outcome<Option<Launch>> {
    let variables = Variables(lookup);
    for &Launcher { name, rank, size, place, .. } in variables.launchers() {
        let (rank, world_size) = (variables.number(rank)?, variables.number(size)?);
        if name == SLURM {
            // In an allocation, mpiexec starts its helpers through srun.
            variables.refuse_pmi_port()?;
        }
        match world_size {
            // Containers often set `RANK=0` and `WORLD_SIZE=1`, even if an MPI launcher then runs
            // in them.
            1 if name == PLAIN => continue,
            1 => return Ok(None),
            _ if name == SLURM && slurm::is_in_a_shell(&variables) => {
                tracing::warn!(
                    "running alone, in the shell of `srun --pty`: for a job of {world_size} ranks, \
                     start the command with `srun --overlap -n {world_size}`"
                );
                return Ok(None);
            }
            _ => {}
        }
        let Place { rendezvous, one_host } = place(&variables, world_size)?;
        let job = variables.job(world_size);
        return Ok(Some(Launch { rank, world_size, launcher: name, rendezvous, one_host, job }));
    }
    // No launcher was recognised. If there are signs of one all the same, that is an error, since
    // each process would otherwise do the whole job as rank 0.
    variables.refuse_pmi_port()?;
    if variables.get("WORLD_SIZE").is_some_and(|size| size != "1") {
        return Err("WORLD_SIZE is set, but RANK is not: give each process its own, from 0".into());
    }
    if variables.get("RANK").is_some_and(|rank| rank.parse().is_ok_and(|rank: usize| rank > 0)) {
        return Err("RANK is above 0, but WORLD_SIZE is not set to the number of ranks".into());
    }
    Ok(None)
}

fn plain(variables: &Variables, _: usize) -> Outcome<Place> {
    Ok(Place { rendezvous: Rendezvous::At(variables.master()?), one_host: false })
}

fn torchrun(variables: &Variables, size: usize) -> Outcome<Place> {
    let one_host = variables.equals("LOCAL_WORLD_SIZE", size) == Some(true);
    let host = if one_host { LOOPBACK.into() } else { variables.need("MASTER_ADDR")? };
    if variables.get("TORCHELASTIC_USE_AGENT_STORE").is_none_or(|value| value != "True") {
        let rendezvous = Rendezvous::At(address::join(&host, variables.number("MASTER_PORT")?));
        return Ok(Place { rendezvous, one_host });
    }
    // The key has no restart count, because agents on different hosts may count differently. A rank
    // that reads an old address fails to join there, and reads the key again until rank 0 has
    // replaced it.
    let key = format!("/comm-tcp/{}", variables.need("TORCHELASTIC_RUN_ID")?);
    let store = Store::Torchrun { address: variables.master()?, key };
    Ok(Place { rendezvous: Rendezvous::Published { store, host }, one_host })
}

fn open_mpi(variables: &Variables, size: usize) -> Outcome<Place> {
    let one_host = variables.equals("OMPI_COMM_WORLD_LOCAL_SIZE", size) == Some(true);
    variables.chosen().unwrap_or_else(|| {
        let Some(folder) = variables.get("PMIX_SERVER_TMPDIR").filter(|_| one_host) else {
            return plain(variables, size);
        };
        let job = variables.need("PMIX_NAMESPACE")?.replace(|c: char| !c.is_alphanumeric(), "-");
        let store = Store::File(Path::new(&folder).join(format!("comm-tcp-{job}")));
        Ok(Place { rendezvous: Rendezvous::Published { store, host: LOOPBACK.into() }, one_host })
    })
}

fn mpich(variables: &Variables, size: usize) -> Outcome<Place> {
    #[cfg(unix)]
    if let (None, Ok(descriptor)) = (variables.chosen(), variables.number("PMI_FD")) {
        let one_host = variables.equals("MPI_LOCALNRANKS", size) == Some(true);
        let own = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host = if one_host { LOOPBACK.into() } else { own() };
        let rendezvous = Rendezvous::Published { store: Store::Pmi(descriptor), host };
        return Ok(Place { rendezvous, one_host });
    }
    plain(variables, size)
}
