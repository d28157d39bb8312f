//! `stepserve check`: finds out how a step model would behave if it were served.
//!
//! The `auditor` starts a child `process` for each autograd mode, and one more for all the other tests. In each child a
//! `runner` puts `samples` through the server's own steps with a `harness`. It writes each result to a `journal` at
//! once, so that a crash loses nothing. The auditor turns the journals into a `report`.

mod auditor;
mod compare;
mod defects;
mod harness;
mod journal;
mod model;
mod naive_loop;
mod process;
mod render;
mod report;
mod runner;
mod samples;
mod sweep;

pub use auditor::run;
pub use model::AuditedModel;
pub use runner::JobRunner;
