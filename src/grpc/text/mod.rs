//! Language models on the wire: Triton's text convention and the typed `Generate`, over one `generation`.

mod generation;
pub(crate) mod triton;
pub(crate) mod typed;

pub use triton::{PLATFORM, TextCall, info};
pub use typed::Generator;
