//! Whether a model's steps are worth sharing among threads on a crowded machine.
//!
//! OpenMP's threads spin between steps, which takes more from a busy front end than it gives a brief step.

use std::time::Duration;

const BRIEF_STEP: Duration = Duration::from_millis(2);
/// One slow step may only have met cold memory, so it takes this much in a row to show a heavy model.
const SLOW_STREAK: Duration = Duration::from_millis(20);

/// The CPU time of a model's steps on one thread, since its last brief step.
#[derive(Default)]
pub(super) struct Heft(Duration);

impl Heft {
    pub fn is_light(&self) -> bool {
        self.0 < SLOW_STREAK
    }

    /// `cpu_time` is that of the worker's own thread.
    pub fn stepped(&mut self, threads: usize, cpu_time: Duration) {
        if cpu_time * (threads as u32) < BRIEF_STEP {
            self.0 = Duration::ZERO;
        } else if threads == 1 {
            // A shared step proves nothing by being slow: it may have spun for a thread that had lost its core.
            self.0 += cpu_time;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_slow_steps_on_one_thread_make_a_model_heavy_and_any_brief_one_makes_it_light() {
        let mut heft = Heft::default();
        heft.stepped(2, SLOW_STREAK * 10);
        heft.stepped(1, SLOW_STREAK / 2);
        assert!(heft.is_light());
        heft.stepped(1, SLOW_STREAK / 2);
        heft.stepped(2, BRIEF_STEP / 2);
        assert!(!heft.is_light());
        heft.stepped(2, BRIEF_STEP / 4);
        assert!(heft.is_light());
    }
}
