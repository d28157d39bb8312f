//! The loads with which a server starts, and waiting for a load only while it makes progress.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::discover::ModelSource;
use super::load::Versions;
use super::state::Registry;
use crate::api::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(super) enum Progress {
    Ended(Result<()>),
    /// It goes on in this thread.
    Stuck(JoinHandle<Result<()>>),
}

impl Registry {
    /// Blocks until every model is warm, or one fails.
    pub fn load_all(self: &Arc<Self>) -> Result<()> {
        self.load_at_start(Versions::All)
    }

    /// For a server that watches its folders, and so may have been serving beside a broken version before it was
    /// restarted. It fails only if nothing loads, or if a model that is not watched does not.
    pub fn load_all_that_load(self: &Arc<Self>) -> Result<()> {
        self.load_at_start(Versions::ThoseThatLoad)
    }

    fn load_at_start(self: &Arc<Self>, wanted: Versions) -> Result<()> {
        let mut models: Vec<_> = self.paths.models()?.into_iter().collect();
        // Folders go first, so that no download holds them up.
        models.sort_by_key(|(_, source)| matches!(source, ModelSource::Hub(_)));
        let (mut stuck, mut first_error) = (Vec::new(), None);
        for (name, source) in models {
            let wanted = if matches!(source, ModelSource::Hub(_)) { Versions::All } else { wanted };
            let load = move |registry: &Self, on_stuck: &dyn Fn()| {
                match registry.load_from(&name, &source, wanted, on_stuck) {
                    // A later load or unload has overtaken it.
                    Err(Error::Aborted(_)) => Ok(()),
                    loaded => loaded,
                }
            };
            match self.unless_stuck(load) {
                Progress::Ended(Ok(())) => {}
                Progress::Ended(Err(error)) if wanted == Versions::All || self.workers.has_failed() => {
                    return Err(error);
                }
                Progress::Ended(Err(error)) => _ = first_error.get_or_insert(error),
                Progress::Stuck(thread) => stuck.push((thread, wanted)),
            }
        }
        let serves_nothing = || self.models().next().is_none();
        let (needed, others): (Vec<_>, Vec<_>) =
            stuck.into_iter().partition(|(_, wanted)| *wanted == Versions::All);
        needed.into_iter().try_for_each(|(thread, _)| join(thread))?;
        // Any of them may come to serve a version, even one that never ends.
        while serves_nothing() && others.iter().any(|(thread, _)| !thread.is_finished()) {
            thread::sleep(POLL_INTERVAL);
        }
        let ended = others.into_iter().filter(|(thread, _)| thread.is_finished());
        let first_error = first_error.or(ended.filter_map(|(thread, _)| join(thread).err()).next());
        first_error.filter(|_| serves_nothing()).map_or(Ok(()), Err)
    }

    /// Runs `load` on another thread, and waits until it has ended or has called the function that it is given.
    pub(super) fn unless_stuck(
        self: &Arc<Self>,
        load: impl FnOnce(&Self, &dyn Fn()) -> Result<()> + Send + 'static,
    ) -> Progress {
        let (registry, (stuck, is_stuck)) = (self.clone(), channel());
        match thread::Builder::new().spawn(move || load(&registry, &|| _ = stuck.send(()))) {
            Ok(thread) if is_stuck.recv().is_ok() => Progress::Stuck(thread),
            Ok(thread) => Progress::Ended(join(thread)),
            Err(error) => {
                tracing::error!(%error, "cannot start a thread for a load");
                Progress::Ended(Err(Error::Internal(format!("cannot start a thread for a load: {error}"))))
            }
        }
    }
}

fn join(thread: JoinHandle<Result<()>>) -> Result<()> {
    thread.join().unwrap_or_else(|_| Err(Error::Internal("a load failed; see the log".into())))
}
