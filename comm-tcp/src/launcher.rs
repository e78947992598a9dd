use comm_core::{CommError, CommResult};

/// A process's place in a job, and where that job meets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// This process's rank.
    pub rank: usize,
    /// How many ranks there are.
    pub world_size: usize,
    /// Rank 0's `host:port`.
    pub root: String,
}

/// The job's size under launchers that do not say where to meet.
const OTHER_SIZES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
const ADVICE: &str = "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each process";

impl Launch {
    /// Rank `rank` of `world_size`, with rank 0 at `root`.
    pub fn new(rank: usize, world_size: usize, root: impl Into<String>) -> Self {
        Self { rank, world_size, root: root.into() }
    }

    /// Reads `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`, or gives `None` if the process
    /// runs alone. Under a launcher that does not set them it fails, rather than let each process
    /// do the whole job.
    pub fn from_environment() -> CommResult<Option<Self>> {
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        Self::from_variables(variable).map_err(CommError::InvalidConfig)
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, String> {
        let get = |name: &str| Some(variable(name)?.trim().to_owned()).filter(|v| !v.is_empty());
        let need = |name: &str| get(name).ok_or_else(|| format!("{name} is not set: {ADVICE}"));
        let number = |name: &str| {
            let value = need(name)?;
            value.parse::<usize>().map_err(|_| format!("{name} is {value:?}, not a whole number"))
        };

        if get("WORLD_SIZE").is_none() {
            return match OTHER_SIZES.iter().find(|name| number(name).is_ok_and(|size| size > 1)) {
                Some(name) => Err(format!("{name} shows a launcher that is not known: {ADVICE}")),
                None => Ok(None),
            };
        }
        let world_size = number("WORLD_SIZE")?;
        if world_size == 1 {
            return Ok(None);
        }
        if get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True") {
            return Err(
                "torchrun's agent holds MASTER_PORT: give each process another port there, \
                        and unset TORCHELASTIC_USE_AGENT_STORE"
                    .into(),
            );
        }
        let (host, port) = (need("MASTER_ADDR")?, number("MASTER_PORT")?);
        let bare_ipv6 = host.contains(':') && !host.starts_with('[');
        let root = if bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        Ok(Some(Self::new(number("RANK")?, world_size, root)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<Launch>, String> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        Launch::from_variables(|name| Some(pairs().find(|(n, _)| *n == name)?.1.to_owned()))
    }

    #[test]
    fn plain_variables_name_the_job() {
        let launch = read("RANK=2 WORLD_SIZE=4 MASTER_ADDR=::1 MASTER_PORT=29500");
        assert_eq!(launch, Ok(Some(Launch::new(2, 4, "[::1]:29500"))));
        for alone in ["", "WORLD_SIZE=1", "WORLD_SIZE=", "PMI_SIZE=1"] {
            assert_eq!(read(alone), Ok(None));
        }
    }

    #[test]
    fn a_job_that_cannot_be_joined_is_an_error_that_names_the_variable() {
        for (variables, name) in [
            ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "MASTER_ADDR is not set"),
            ("RANK=x WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1", "RANK is \"x\""),
            ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_SIZE"),
            ("WORLD_SIZE=2 TORCHELASTIC_USE_AGENT_STORE=True", "torchrun"),
        ] {
            assert!(read(variables).unwrap_err().starts_with(name), "{variables}");
        }
    }
}
