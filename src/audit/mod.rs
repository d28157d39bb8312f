//! Audits a model.
