//! Has the worker poll one executor, from any thread.

use std::sync::Arc;

#[derive(Clone, Default)]
pub struct Wakeup(Option<Arc<dyn Fn() + Send + Sync>>);

impl Wakeup {
    pub(super) fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(wake)))
    }

    pub fn wake(&self) {
        self.0.iter().for_each(|wake| wake());
    }
}
