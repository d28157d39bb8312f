//! How much of the machine this process may use: the least of the hardware and its limits.

use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use crate::api::units::show_size;
use crate::memory::HostBudget;
use crate::torch::{Device, resident_bytes};

const DEFAULT_CONNECTIONS: usize = 4096;
/// Open files for all but the connections of `--max-connections`: probes, metrics, models and recordings.
const OTHER_FILES: usize = 256;
/// What the first steps add to the process: libtorch's code as it is read in, and its threads.
const WARM_UP_BYTES: usize = 64 << 20;
/// For what nothing counts: stacks, HTTP/2's buffers, and the heap's own waste.
const MARGIN_BYTES: usize = 32 << 20;
/// The host budget that takes one message of the default `--max-message`.
const ONE_MESSAGE_BYTES: usize = HostBudget::limit_for(257 << 20);

#[derive(Debug, PartialEq, Eq)]
pub struct Host {
    /// A fractional quota is rounded down: one thread more than it pays for gets them all throttled.
    pub cpus: usize,
    pub memory_bytes: usize,
    /// What the process takes before it holds any model or request.
    base_bytes: usize,
    open_files: usize,
}

impl Host {
    pub fn detect() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { base_bytes: resident_bytes() + WARM_UP_BYTES, ..Self::read(Path::new("/"), cores) }
    }

    /// The default of `--memory`: 60% of the limit, or less where that would leave too little for messages.
    pub fn tensor_share(&self) -> usize {
        (self.memory_bytes / 100 * 60).min(self.usable_bytes() - self.least_host_budget())
    }

    /// Gives the host budget what the limit leaves beside tensors and the base, which it measures as it goes.
    pub fn limit(&self, budget: &HostBudget, cpu: Option<Device>) {
        let tensor_bytes = cpu.map_or(0, |cpu| cpu.memory().limit_bytes);
        // A `--memory` that leaves too little is the user's to choose, and does not stop all serving.
        let planned = self.usable_bytes().saturating_sub(tensor_bytes).max(self.least_host_budget());
        let (least, base_bytes) = (self.least_host_budget() / 4, self.base_bytes);
        budget.set_limit(move |held_bytes| {
            mimalloc::collect(true);
            let reserved_bytes = cpu.map_or(0, |cpu| cpu.memory().reserved_bytes.min(tensor_bytes));
            let measured = resident_bytes().saturating_sub(reserved_bytes + held_bytes);
            planned.saturating_sub(measured.saturating_sub(base_bytes)).max(least)
        });
        let (limit, base) = (show_size(self.memory_bytes), show_size(base_bytes));
        tracing::info!(limit, base, budget = show_size(budget.limit_bytes()), "host memory");
    }

    /// For tensors and the host budget together. A limit that is hardly above the base still leaves some.
    fn usable_bytes(&self) -> usize {
        self.memory_bytes.saturating_sub(self.base_bytes + MARGIN_BYTES).max(self.memory_bytes / 4)
    }

    fn least_host_budget(&self) -> usize {
        ONE_MESSAGE_BYTES.min(self.usable_bytes() / 5 * 2)
    }

    /// The default of `--max-queue`.
    pub fn queue_share(&self) -> usize {
        self.memory_bytes / 100 * 15
    }

    /// `--max-connections`. Were the open files to run out first, probes and loads would fail.
    pub fn connections(&self, wanted: Option<NonZeroUsize>) -> Result<usize, String> {
        let (files, half) = (self.open_files, self.open_files / 2);
        let most = files.saturating_sub(OTHER_FILES).max(half);
        match wanted.map_or(DEFAULT_CONNECTIONS.min(half), usize::from) {
            wanted if wanted > most => Err(format!(
                "--max-connections: a limit of {files} open files allows {most}, not {wanted}; raise `ulimit -n`"
            )),
            wanted => Ok(wanted),
        }
    }

    fn read(root: &Path, cores: usize) -> Self {
        let numbers = |path: PathBuf| -> Vec<usize> {
            fs::read_to_string(path)
                .unwrap_or_default()
                .split_whitespace()
                .filter_map(|word| word.parse().ok())
                .collect()
        };
        let installed =
            numbers(root.join("proc/meminfo")).first().map_or(usize::MAX, |kibibytes| kibibytes << 10);
        let mut host = Self {
            cpus: cores,
            memory_bytes: installed,
            base_bytes: 0,
            open_files: open_files(root).unwrap_or(usize::MAX),
        };
        for group in cgroups(root) {
            // "No limit" is `max` in version 2 and -1 in version 1, and neither parses.
            let version_1 =
                [numbers(group.join("cpu.cfs_quota_us")), numbers(group.join("cpu.cfs_period_us"))].concat();
            for quota in [numbers(group.join("cpu.max")), version_1] {
                if let [quota, period @ (1..)] = quota[..] {
                    host.cpus = host.cpus.min(quota / period).max(1);
                }
            }
            // Past `memory.high` the process is not killed, but is throttled almost to a stop.
            let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"]
                .into_iter()
                .flat_map(|file| numbers(group.join(file)));
            host.memory_bytes = limits.fold(host.memory_bytes, usize::min);
        }
        host
    }
}

/// The soft limit.
fn open_files(root: &Path) -> Option<usize> {
    let limits = fs::read_to_string(root.join("proc/self/limits")).ok()?;
    limits.split_once("Max open files")?.1.split_whitespace().next()?.parse().ok()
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

    fn host_with(files: &[(&str, &str)]) -> Host {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal: 8388608 kB\nMemFree: 1 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Host::read(root.path(), 16)
    }

    #[test]
    fn a_quota_of_two_and_a_half_cpus_on_sixteen_cores_gives_two_threads() {
        let host = host_with(&[
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/cpu.max", "250000 100000\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/cpu.max", "max 100000\n"),
            ("sys/fs/cgroup/pod/memory.max", "1048576\n"),
        ]);
        assert_eq!((host.cpus, host.memory_bytes), (2, 1 << 20));
    }

    #[test]
    fn version_1_limits_are_found_at_a_containers_mount_point() {
        let host = host_with(&[
            ("proc/self/cgroup", "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
        ]);
        assert_eq!((host.cpus, host.memory_bytes), (1, 8 << 30));
    }

    #[test]
    fn version_1_controllers_are_found_by_their_own_names() {
        let host = host_with(&[
            ("proc/self/cgroup", "4:cpuacct,cpu:/\n"),
            ("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n"),
            ("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"),
        ]);
        assert_eq!(host.cpus, 3);
    }

    #[test]
    fn a_throttling_limit_on_memory_counts() {
        let host = host_with(&[("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.high", "4096\n")]);
        assert_eq!(host.memory_bytes, 4096);
    }

    #[test]
    fn connections_stay_under_the_soft_limit_on_open_files() {
        let host =
            host_with(&[("proc/self/limits", "Max processes 9 9\nMax open files   1024   524288   files\n")]);
        assert_eq!(host.connections(None), Ok(512));
        assert_eq!(host.connections(NonZeroUsize::new(768)), Ok(768));
        assert!(host.connections(NonZeroUsize::new(769)).unwrap_err().contains("ulimit"));
    }

    #[test]
    fn tensors_get_their_share_unless_the_largest_message_would_not_fit_beside_them() {
        let host = |mebibytes: usize| Host {
            memory_bytes: mebibytes << 20,
            base_bytes: 200 << 20,
            ..host_with(&[])
        };
        assert_eq!(host(2000).tensor_share(), 1200 << 20);
        assert_eq!(host(1024).tensor_share(), (824 << 20) - MARGIN_BYTES - ONE_MESSAGE_BYTES);
        assert_eq!(host(200).tensor_share(), 30 << 20);
    }

    #[test]
    fn without_cgroups_the_hardware_is_the_limit() {
        assert_eq!(
            host_with(&[]),
            Host { cpus: 16, memory_bytes: 8 << 30, base_bytes: 0, open_files: usize::MAX }
        );
    }
}
