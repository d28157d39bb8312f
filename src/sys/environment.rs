//! Settings that libtorch's libraries take only from environment variables.
//!
//! The dynamic linker calls both hooks before `main`, when there is one thread, in the binary and in unit tests alike.

use std::env;
use std::ffi::{c_char, c_int};
use std::time::{Duration, Instant};

/// How long an OpenMP thread looks for work before it sleeps. This covers the gaps within and between small steps,
/// since waking a thread can cost as much as a step. libgomp's default lasts for whole time slices, which is ruinous
/// when threads share a core.
const SPIN_TIME: Duration = Duration::from_micros(400);
const FEWEST_SPINS: u128 = 2_000;
const MOST_SPINS: u128 = 100_000;

/// A copy of `GOMP_SPINCOUNT` that marks it as ours, and not the user's.
const OWN_SPIN_COUNT: &str = "STEPSERVE_OWN_SPINCOUNT";

type Strings = *const *const c_char;

/// Runs before any library's constructor. A fuzzer's sanitizer would not be ready by then.
#[cfg(not(fuzzing))]
#[used]
#[unsafe(link_section = ".preinit_array")]
static BEFORE_LIBRARIES: unsafe extern "C" fn(c_int, Strings, Strings) = restart_with_spin_count;

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: unsafe extern "C" fn() = check_package_inputs;

/// Whether the user has said how OpenMP's threads wait.
pub fn spinning_is_set_by_user() -> bool {
    env::var_os("OMP_WAIT_POLICY").is_some() || env::var_os("GOMP_SPINCOUNT") != env::var_os(OWN_SPIN_COUNT)
}

/// libgomp reads its spin count in its constructor. Setting the variable here is not enough, since libc's own
/// constructor comes in between and restores the first environment. So the program is executed again, which is cheap
/// this early: libtorch has been linked, but has not begun its slow initialisation.
unsafe extern "C" fn restart_with_spin_count(_: c_int, arguments: Strings, variables: Strings) {
    unsafe extern "C" {
        static mut environ: Strings;
    }
    // SAFETY: there is one thread, and the strings are those that started this process.
    unsafe {
        // libc has not set this yet.
        environ = variables;
        // `env::var` would allocate before mimalloc has read its options.
        let is_set =
            [c"GOMP_SPINCOUNT", c"OMP_WAIT_POLICY"].iter().any(|name| !libc::getenv(name.as_ptr()).is_null());
        // A restart would lose the options in `ld.so OPTIONS stepserve`.
        let has_explicit_linker = libc::getauxval(libc::AT_BASE) == 0;
        if is_set || has_explicit_linker {
            return;
        }
        let count = spins_in(SPIN_TIME).to_string();
        env::set_var("GOMP_SPINCOUNT", &count);
        env::set_var(OWN_SPIN_COUNT, &count);
        // If it fails, the process goes on with libgomp's default.
        libc::execv(libc::getauxval(libc::AT_EXECFN) as *const c_char, arguments);
    }
}

/// libgomp counts pause instructions, and one lasts ten times as long on some processors as on others.
fn spins_in(time: Duration) -> u128 {
    const SAMPLE_SPINS: u128 = 200;
    let sample = |_| {
        let began = Instant::now();
        // On other processors, libgomp spins without pausing.
        #[cfg(target_arch = "x86_64")]
        (0..SAMPLE_SPINS).for_each(|_| std::hint::spin_loop());
        began.elapsed()
    };
    let shortest = (0..5).map(sample).fold(time, Duration::min);
    (time.as_nanos() * SAMPLE_SPINS / (shortest.as_nanos() + 1)).clamp(FEWEST_SPINS, MOST_SPINS)
}

/// Without its checks, an AOTInductor package that is given the wrong shape or type reads out of bounds.
unsafe extern "C" fn check_package_inputs() {
    // SAFETY: no thread has started that could be reading the environment.
    unsafe { env::set_var("AOTI_RUNTIME_CHECK_INPUTS", "1") };
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    #[ignore = "the test below runs it, in a process with an environment of its own"]
    fn print_settings() {
        let (by_user, checks) = (spinning_is_set_by_user(), env::var("AOTI_RUNTIME_CHECK_INPUTS").unwrap());
        println!("set by user: {by_user}, checks: {checks}");
    }

    #[test]
    fn only_the_users_own_setting_counts_as_theirs_and_packages_always_check_their_inputs() {
        for (variable, by_user) in
            [("AOTI_RUNTIME_CHECK_INPUTS", false), ("GOMP_SPINCOUNT", true), ("OMP_WAIT_POLICY", true)]
        {
            let mut child = Command::new(env::current_exe().unwrap());
            child.args(["--ignored", "--nocapture", "print_settings"]).env_clear().env(variable, "0");
            let printed = String::from_utf8(child.output().unwrap().stdout).unwrap();
            assert!(printed.contains(&format!("set by user: {by_user}, checks: 1")), "{variable}: {printed}");
        }
    }
}
