//! Why a model didn't load or a step didn't run.

use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    /// A file is missing, damaged, or asks for something that isn't supported.
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    /// The segments break [`Segment`](super::Segment)'s rules or the step's limits. Nothing ran.
    #[error("invalid step: {0}")]
    Step(String),
    #[error("the system refused memory or threads for the model: {0}")]
    System(#[source] std::io::Error),
    #[error(transparent)]
    Torch(#[from] tch::TchError),
}

impl ModelError {
    pub(super) fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }
}
