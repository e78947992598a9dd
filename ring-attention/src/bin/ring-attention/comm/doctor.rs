//! `ring-attention doctor`.

mod links;

use ring_attention_engine::{
    Backend, Rank,
    comm_core::{Communicator, Group},
};

use crate::{
    console,
    device::DeviceName,
    failure::{Failure, Result},
    ranks::{self, RankFlags},
};

pub(super) fn doctor(flags: &RankFlags) -> Result<()> {
    let outcome = ranks::run(flags, &[], |engine| {
        let links = (engine.world_size() > 1).then(|| links::test(engine.group())).transpose()?;
        if engine.rank() > 0 {
            return Ok(());
        }
        console::print(&[machine()?].into_iter().chain(links).collect::<Vec<_>>().join("\n"))
    });
    // What a rank sees is most needed when its job does not form.
    if outcome.as_ref().is_err_and(|failure: &Failure| !failure.quiet) {
        console::note(&machine()?);
    }
    outcome
}

fn machine() -> Result<String> {
    let alone = Rank::builder().communicator(&Group::solo()).build()?;
    let backends = [("threads", Backend::Threads), ("shm", Backend::Shm), ("tcp", Backend::Tcp)];
    let backend = |(name, backend): (&str, Backend)| {
        let built = Rank::builder().backend(backend).threads(1).build_local(2);
        (name.to_owned(), built.map_or_else(|error| format!("no: {error}"), |_| "works".into()))
    };
    let mut facts = vec![
        ("version".to_owned(), env!("CARGO_PKG_VERSION").to_owned()),
        (
            "kernel".into(),
            format!("{}, with {} cores to use", alone.cpu().kernel(), alone.cpu().threads()),
        ),
    ];
    let gpus = [("wgpu", DeviceName::Wgpu), ("cuda", DeviceName::Cuda)];
    facts.extend(gpus.map(|(name, kind)| (name.to_owned(), devices(kind))));
    facts.extend(backends.map(backend));
    facts.push(("/dev/shm".into(), shm_size()));
    facts.push((
        "nccl".into(),
        nccl().unwrap_or_else(|error| format!("no, so auto does without: {error}")),
    ));
    facts.extend(network().into_iter().map(|(name, fact)| (name.to_owned(), fact)));
    Ok(facts.iter().map(|(name, fact)| format!("{name:11}{fact}")).collect::<Vec<_>>().join("\n"))
}

fn devices(kind: DeviceName) -> String {
    kind.describe().unwrap_or_else(|error| format!("no: {error}"))
}

fn nccl() -> Result<String> {
    Backend::Nccl.check()?;
    let found = String::from("the libraries load");
    #[cfg(feature = "nccl")]
    let found = format!("{found}: {}", comm_nccl::NcclComm::builder().probe()?);
    Ok(found)
}

fn shm_size() -> String {
    #[cfg(unix)]
    if let Ok(space) = rustix::fs::statvfs("/dev/shm") {
        let size = indicatif::HumanBytes(space.f_blocks.saturating_mul(space.f_frsize));
        return format!(
            "{size}; any size will do, as the shm backend's memory does not count there"
        );
    }
    "none; no backend needs it".into()
}

#[cfg(feature = "tcp")]
fn network() -> Vec<(&'static str, String)> {
    let launcher = match comm_tcp::Launch::from_environment() {
        Ok(Some(launch)) => launch.to_string(),
        Ok(None) => "none: use --ranks N, or start under torchrun, mpirun or srun".into(),
        Err(error) => format!("unusable: {error}"),
    };
    let tcp = comm_tcp::TcpComm::builder();
    let secret = match tcp.key_source() {
        Ok(comm_tcp::KeySource::File(path)) => format!(
            "the key file {}, made on first use; hosts that do not share it need COMM_SECRET",
            path.display()
        ),
        Ok(comm_tcp::KeySource::Nothing) => {
            "none, by COMM_INSECURE: anyone can join the job".into()
        }
        Ok(_) => "set: peers must prove that they know COMM_SECRET".into(),
        Err(error) => format!("unusable: {error}"),
    };
    let encryption = match tcp.encrypts() {
        true => "on, for every link over TCP; NCCL's own traffic is not covered",
        false => "off, by COMM_PLAINTEXT: whoever is on the network can read and change the data",
    };
    let interfaces = if_addrs::get_if_addrs().map_or_else(
        |error| error.to_string(),
        |all| all.iter().map(|i| format!("{} {}", i.name, i.ip())).collect::<Vec<_>>().join(", "),
    );
    let chosen = std::env::var("COMM_INTERFACE").map_or_else(
        |_| "the address that reaches rank 0; set COMM_INTERFACE to choose another".into(),
        |name| format!("{name}, by COMM_INTERFACE"),
    );
    vec![
        ("launcher", launcher),
        ("secret", secret),
        ("encryption", encryption.into()),
        ("addresses", interfaces),
        ("advertises", chosen),
    ]
}

#[cfg(not(feature = "tcp"))]
fn network() -> Vec<(&'static str, String)> {
    vec![("launcher", "none can be used without the Cargo feature `tcp`".into())]
}
