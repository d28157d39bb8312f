//! Shares a device among models by the time that their steps take.

use std::time::Duration;

/// Gives the next step to the model that has had the least device time.
#[derive(Debug, Default)]
pub struct FairShare {
    /// The time of the model that stepped last. Idle models catch up to it, so rest earns no credit.
    floor: Duration,
}

/// The device time that one model has had.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceTime(Duration);

impl FairShare {
    /// Chooses among the models that can step.
    pub fn pick<K>(&self, candidates: impl Iterator<Item = (DeviceTime, K)>) -> Option<K> {
        candidates.min_by_key(|&(used, _)| used).map(|(_, key)| key)
    }

    pub fn charge(&mut self, used: &mut DeviceTime, step_time: Duration) {
        self.floor = self.floor.max(used.0);
        used.0 = self.floor + step_time;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Steps the models that are `busy`, and counts each one's steps.
    fn run(
        fair_share: &mut FairShare,
        used: &mut [DeviceTime; 2],
        costs: [u64; 2],
        busy: &[usize],
        steps: u32,
    ) -> [u32; 2] {
        let mut counts = [0; 2];
        for _ in 0..steps {
            let model = fair_share.pick(busy.iter().map(|&model| (used[model], model))).unwrap();
            fair_share.charge(&mut used[model], Duration::from_millis(costs[model]));
            counts[model] += 1;
        }
        counts
    }

    #[test]
    fn busy_models_get_equal_time_whatever_a_step_costs() {
        assert_eq!(
            run(&mut FairShare::default(), &mut Default::default(), [1, 10], &[0, 1], 1100),
            [1000, 100]
        );
    }

    #[test]
    fn a_model_that_was_idle_does_not_take_over() {
        let (mut fair_share, mut used) = (FairShare::default(), Default::default());
        run(&mut fair_share, &mut used, [1, 1], &[0], 1000);
        assert_eq!(run(&mut fair_share, &mut used, [1, 1], &[0, 1], 10), [5, 5]);
    }
}
