//! Settings that libtorch's libraries take only from environment variables.

use std::env;

unsafe extern "C" {
    /// Whether the user has said how OpenMP's threads wait. If not, spin_count.cpp does.
    #[link_name = "stepserve_spinning_is_set_by_user"]
    pub safe fn spinning_is_set_by_user() -> bool;
}

/// The dynamic linker calls it while there is one thread, in the binary and in unit tests alike.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: unsafe extern "C" fn() = check_package_inputs;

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
