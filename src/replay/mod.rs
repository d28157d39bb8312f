//! Plays a request stream.

pub mod summary;
pub mod text;
