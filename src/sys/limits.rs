//! How much of the machine this process may use: the least of the hardware, its cgroups and its resource limits.

use std::fs;
use std::path::{Path, PathBuf};

pub struct Limits {
    /// A fractional quota is rounded down, since one thread too many gets them all throttled.
    pub cpus: usize,
    pub memory_bytes: usize,
    pub open_files: usize,
}

impl Limits {
    pub fn detect() -> Self {
        Self::read(Path::new("/"), std::thread::available_parallelism().map_or(1, usize::from))
    }

    fn read(root: &Path, mut cpus: usize) -> Self {
        let numbers = |path: PathBuf| -> Vec<usize> {
            let text = fs::read_to_string(path).unwrap_or_default();
            text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
        };
        let mut memory_bytes =
            numbers(root.join("proc/meminfo")).first().map_or(usize::MAX, |kibibytes| kibibytes << 10);
        for group in cgroups(root) {
            // "No limit" is `max` in version 2 and -1 in version 1, and neither parses.
            let version_1 =
                [numbers(group.join("cpu.cfs_quota_us")), numbers(group.join("cpu.cfs_period_us"))].concat();
            for quota in [numbers(group.join("cpu.max")), version_1] {
                if let [quota, period @ (1..)] = quota[..] {
                    cpus = cpus.min(quota / period).max(1);
                }
            }
            // Past `memory.high` the process is not killed, but is throttled almost to a stop.
            let files = ["memory.max", "memory.high", "memory.limit_in_bytes"];
            memory_bytes =
                files.iter().flat_map(|file| numbers(group.join(file))).fold(memory_bytes, usize::min);
        }
        Self { cpus, memory_bytes, open_files: open_files() }
    }
}

/// The soft limit.
fn open_files() -> usize {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: it writes only `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    limit.rlim_cur as usize
}

/// The folders of this process's cgroups and of their ancestors, whose limits bind it too.
fn cgroups(root: &Path) -> Vec<PathBuf> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let groups = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    // Controllers that share a mount may be listed in another order than its name's, but each has a link to it.
    let groups = groups.flat_map(|(all, path)| all.split(',').chain([all]).map(move |name| (name, path)));
    let folders = groups.flat_map(|(controllers, path)| {
        let mount = root.join("sys/fs/cgroup").join(controllers);
        Path::new(path.trim_start_matches('/')).ancestors().map(move |group| mount.join(group))
    });
    folders.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits_with(files: &[(&str, &str)]) -> Limits {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal: 8388608 kB\nMemFree: 1 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Limits::read(root.path(), 16)
    }

    #[test]
    fn a_quota_of_two_and_a_half_cpus_on_sixteen_cores_gives_two_threads() {
        let limits = limits_with(&[
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/cpu.max", "250000 100000\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/cpu.max", "max 100000\n"),
            ("sys/fs/cgroup/pod/memory.max", "1048576\n"),
        ]);
        assert_eq!((limits.cpus, limits.memory_bytes), (2, 1 << 20));
    }

    #[test]
    fn version_1_limits_are_found_at_a_containers_mount_point() {
        let limits = limits_with(&[
            ("proc/self/cgroup", "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
        ]);
        assert_eq!((limits.cpus, limits.memory_bytes), (1, 8 << 30));
    }

    #[test]
    fn version_1_controllers_are_found_by_their_own_names() {
        let limits = limits_with(&[
            ("proc/self/cgroup", "4:cpuacct,cpu:/\n"),
            ("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n"),
            ("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"),
        ]);
        assert_eq!(limits.cpus, 3);
    }

    #[test]
    fn a_throttling_limit_on_memory_counts() {
        let limits = limits_with(&[("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.high", "4096\n")]);
        assert_eq!(limits.memory_bytes, 4096);
    }

    #[test]
    fn without_cgroups_the_hardware_is_the_limit() {
        let limits = limits_with(&[]);
        assert_eq!((limits.cpus, limits.memory_bytes), (16, 8 << 30));
    }

    #[test]
    fn open_files_are_the_shells_soft_limit() {
        let printed = std::process::Command::new("sh").args(["-c", "ulimit -Sn"]).output().unwrap().stdout;
        assert_eq!(format!("{}\n", open_files()).as_bytes(), printed);
    }
}
