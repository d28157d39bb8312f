//! `stepserve check`: finds out how a step model would behave if it were served.
//!
//! The `survey` starts a `process` for each autograd mode, and one more for everything else. Each is a
//! `probe`, which runs `samples` through the server's own steps in a `lab` and writes what it finds to a
//! `journal` as it goes, so that a crash loses nothing. The journals become a `report`, shown as a `page`.

mod compare;
mod defects;
mod journal;
mod lab;
mod naive;
mod page;
mod probe;
mod process;
mod report;
mod samples;
mod subject;
mod survey;
mod sweep;

pub use probe::Probe;
pub use subject::Subject;
pub use survey::survey;
