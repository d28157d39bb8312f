//! Plays a request stream.
