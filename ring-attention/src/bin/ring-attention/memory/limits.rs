//! How much more memory this process can take, as far as Linux tells. Elsewhere no limit is known.

use std::{
    fs,
    hash::{BuildHasher, RandomState},
    path::{Path, PathBuf},
    sync::LazyLock,
};

/// Kept back under an address limit, because the allocator sets so many aside at a time for a thread.
const ARENA: f64 = (64 << 20) as f64;

/// Process ids repeat between the containers of a host, so they cannot tell processes apart.
static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

pub(super) struct Limit {
    pub(super) name: &'static str,
    /// Bytes.
    pub(super) free: f64,
    /// The same for all on a host that share the limit.
    pub(super) scope: u64,
}

/// The tightest first.
pub(super) fn limits() -> Vec<Limit> {
    limits_under(Path::new("/"))
}

/// The most memory that this process has held.
pub(crate) fn peak_rss() -> Option<u64> {
    Some(field(&read("/proc/self/status"), "VmHWM:")? as u64 * 1024)
}

fn limits_under(root: &Path) -> Vec<Limit> {
    let proc = |name| read(root.join("proc").join(name));
    let (machine, status, rlimits) = (proc("meminfo"), proc("self/status"), proc("self/limits"));
    let kib = |text, name| field(text, name).map(|kib| kib * 1024.0);
    let swap = kib(&machine, "SwapFree:").unwrap_or(0.0);

    let mut limits = Vec::new();
    let mut add = |name, free: Option<f64>, scope| {
        limits.extend(free.map(|free| Limit { name, free: free.max(0.0), scope }));
    };
    add("the machine", kib(&machine, "MemAvailable:").map(|free| free + swap), 0);
    let left = |limit, used| Some(field(&rlimits, limit)? - kib(&status, used)?);
    let addresses = left("Max address space", "VmSize:").map(|free| free - ARENA);
    add("the address limit (ulimit -v)", addresses, *PROCESS);
    add("the data limit (ulimit -d)", left("Max data size", "VmData:"), *PROCESS);
    for folder in cgroups(root, &proc("self/cgroup"), &proc("self/mountinfo")) {
        add("the cgroup's limit", cgroup_free(&folder, swap), identity(&folder));
    }
    limits.sort_by(|a, b| a.free.total_cmp(&b.free));
    limits
}

/// The folders of the process's memory cgroup and of those above it, in both versions of cgroups.
fn cgroups(root: &Path, memberships: &str, mounts: &str) -> Vec<PathBuf> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let folders = |mount: &str| {
        let (place, kind) = mount.split_once(" - ")?;
        let [shown, point] = [3, 4].map(|field| place.split(' ').nth(field));
        let unified = match kind.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => true,
            ["cgroup", _, options] if has_memory(options) => false,
            _ => return None,
        };
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            (if unified { controllers.is_empty() } else { has_memory(controllers) }).then_some(path)
        })?;
        // A container's mount may show only a part of the hierarchy.
        let own = Path::new(own).strip_prefix(shown?).ok()?;
        let point = root.join(point?.trim_start_matches('/'));
        Some(own.ancestors().map(|path| point.join(path)).collect::<Vec<_>>())
    };
    mounts.lines().filter_map(folders).flatten().collect()
}

/// None if it has no limit. Cached files count as free, because the kernel gives them up first, and so
/// does as much of the machine's free `swap` as the cgroup may use.
fn cgroup_free(folder: &Path, swap: f64) -> Option<f64> {
    let number = |name| field(&read(folder.join(name)), "");
    let left = |limit, used| Some(number(limit)? - number(used)?);
    let stat = read(folder.join("memory.stat"));
    let cached = |names: [&str; 2]| names.iter().filter_map(|name| field(&stat, name)).sum::<f64>();
    if let Some(free) = left("memory.max", "memory.current") {
        let swap = left("memory.swap.max", "memory.swap.current").map_or(swap, |own| own.min(swap));
        return Some(free + swap + cached(["active_file ", "inactive_file "]));
    }
    let free = left("memory.limit_in_bytes", "memory.usage_in_bytes")? + swap;
    let with_swap = left("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes");
    Some(
        free.min(with_swap.unwrap_or(free))
            + cached(["total_active_file ", "total_inactive_file "]),
    )
}

/// Containers that all call their own cgroup `/` still see different inodes.
fn identity(_folder: &Path) -> u64 {
    #[cfg(unix)]
    if let Ok(facts) = fs::metadata(_folder) {
        return std::os::unix::fs::MetadataExt::ino(&facts);
    }
    *PROCESS
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number that follows `name` at the start of a line. None for `max` and `unlimited`.
fn field(text: &str, name: &str) -> Option<f64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(rest.split_whitespace().next()?.parse::<u64>().ok()? as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The name and the free bytes of each limit, on a machine with these files.
    fn seen(files: &[(&str, &str)]) -> Vec<(&'static str, f64)> {
        let root = tempfile::TempDir::new().unwrap();
        for (name, text) in
            [("proc/meminfo", "MemAvailable:  100 kB\nSwapFree: 1 kB")].iter().chain(files)
        {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        limits_under(root.path()).iter().map(|limit| (limit.name, limit.free)).collect()
    }

    #[test]
    fn a_limit_on_a_cgroup_above_the_process_counts_less_what_cannot_be_given_up() {
        let limits = seen(&[
            ("proc/self/cgroup", "0::/job/task\n"),
            ("proc/self/mountinfo", "30 23 0:26 / /sys/cg rw shared:4 - cgroup2 cgroup2 rw\n"),
            ("sys/cg/job/task/memory.max", "max\n"),
            ("sys/cg/job/task/memory.current", "10\n"),
            ("sys/cg/job/memory.max", "9000\n"),
            ("sys/cg/job/memory.current", "5000\n"),
            ("sys/cg/job/memory.swap.max", "0\n"),
            ("sys/cg/job/memory.swap.current", "0\n"),
            ("sys/cg/job/memory.stat", "anon 4700\ninactive_file 200\nactive_file 100\n"),
        ]);
        assert_eq!(limits, [("the cgroup's limit", 4300.0), ("the machine", 101.0 * 1024.0)]);
    }

    #[test]
    fn a_container_finds_its_limit_in_the_first_version_of_cgroups() {
        let limits = seen(&[
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/box/a\n"),
            ("proc/self/mountinfo", "40 36 0:36 /box/a /sys/cg rw - cgroup cgroup rw,memory\n"),
            ("sys/cg/memory.limit_in_bytes", "9000\n"),
            ("sys/cg/memory.usage_in_bytes", "5000\n"),
            ("sys/cg/memory.stat", "inactive_file 7\ntotal_inactive_file 200\n"),
        ]);
        assert_eq!(limits[0], ("the cgroup's limit", 4000.0 + 200.0 + 1024.0));
    }
}
