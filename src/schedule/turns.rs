//! Shares a device among models by the time that their steps take.

use std::time::Duration;

/// Gives the next step to the model that has had the least device time.
#[derive(Debug, Default)]
pub struct Turns {
    /// The account of the model that stepped last. Idle models catch up to it, so rest earns no credit.
    floor: Duration,
}

/// The device time that one model has had.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Account(Duration);

impl Turns {
    /// Chooses among the models that can step.
    pub fn pick<K>(&self, candidates: impl Iterator<Item = (Account, K)>) -> Option<K> {
        candidates.min_by_key(|&(account, _)| account).map(|(_, key)| key)
    }

    pub fn charge(&mut self, account: &mut Account, step_time: Duration) {
        self.floor = self.floor.max(account.0);
        account.0 = self.floor + step_time;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Steps the models that are `busy`, and counts each one's steps.
    fn run(
        turns: &mut Turns,
        accounts: &mut [Account; 2],
        costs: [u64; 2],
        busy: &[usize],
        steps: u32,
    ) -> [u32; 2] {
        let mut counts = [0; 2];
        for _ in 0..steps {
            let model = turns.pick(busy.iter().map(|&model| (accounts[model], model))).unwrap();
            turns.charge(&mut accounts[model], Duration::from_millis(costs[model]));
            counts[model] += 1;
        }
        counts
    }

    #[test]
    fn busy_models_get_equal_time_whatever_a_step_costs() {
        assert_eq!(run(&mut Turns::default(), &mut Default::default(), [1, 10], &[0, 1], 1100), [1000, 100]);
    }

    #[test]
    fn a_model_that_was_idle_does_not_take_over() {
        let (mut turns, mut accounts) = (Turns::default(), Default::default());
        run(&mut turns, &mut accounts, [1, 1], &[0], 1000);
        assert_eq!(run(&mut turns, &mut accounts, [1, 1], &[0, 1], 10), [5, 5]);
    }
}
