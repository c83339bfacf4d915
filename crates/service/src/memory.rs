//! The memory that the operating system allows this process to use.

use std::{env, fs, os::unix::process::CommandExt, path::Path, process::Command};

use rustix::process::{Resource, getrlimit};

const ARENA_VARIABLE: &str = "MALLOC_ARENA_MAX";

/// Returns the smallest of the physical memory, the cgroup's limit and the resource limits, in bytes.
pub fn read_memory_limit() -> u64 {
    let resource_limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroup_limit = read_cgroup_limit(Path::new("/sys/fs/cgroup"), &memberships);
    resource_limits
        .into_iter()
        .chain([cgroup_limit, read_physical_memory()])
        .flatten()
        .min()
        .unwrap_or(u64::MAX)
}

fn read_physical_memory() -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes: u64 = text.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}

/// `memberships` is the content of `/proc/self/cgroup`. The limits of a cgroup's ancestors apply too.
fn read_cgroup_limit(mount_point: &Path, memberships: &str) -> Option<u64> {
    let read_membership_limit = |line: &str| {
        let (controllers, cgroup) = line.split_once(':')?.1.split_once(':')?;
        let (directory, file_name) = match controllers {
            "" => (mount_point.to_owned(), "memory.max"),
            "memory" => (mount_point.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read_limit = |ancestor: &Path| {
            fs::read_to_string(directory.join(ancestor).join(file_name)).ok()?.trim().parse::<u64>().ok()
        };
        Path::new(cgroup.trim_start_matches('/')).ancestors().filter_map(read_limit).min()
    };
    memberships.lines().filter_map(read_membership_limit).min()
}

/// glibc maps 64 MiB for the arena of each thread, which can exhaust an address space limit while little memory
/// is in use. It reads the number of arenas only at startup, so under such a limit the program is executed again.
pub(crate) fn limit_allocator_arenas() {
    if cfg!(target_env = "gnu")
        && getrlimit(Resource::As).current.is_some()
        && env::var_os(ARENA_VARIABLE).is_none()
        && let Ok(program) = env::current_exe()
    {
        // If this fails, the process continues with the default.
        let _ = Command::new(program).args(env::args_os().skip(1)).env(ARENA_VARIABLE, "2").exec();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cgroup_limit_is_the_smallest_of_the_ancestors_in_both_versions() {
        let mount_point = tempfile::tempdir().unwrap();
        for (path, limit) in [
            ("system/tidemill/memory.max", "max\n"),
            ("system/memory.max", "1000\n"),
            ("memory/memory.limit_in_bytes", "2000\n"),
        ] {
            let path = mount_point.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        assert_eq!(read_cgroup_limit(mount_point.path(), "0::/system/tidemill\n"), Some(1000));
        assert_eq!(read_cgroup_limit(mount_point.path(), "4:memory:/docker/a\n3:cpu:/\n"), Some(2000));
        assert_eq!(read_cgroup_limit(mount_point.path(), "0::/user\n"), None);
    }
}
