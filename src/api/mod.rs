//! Plain data that every other module speaks: tensors as bytes, requests, responses and errors.

pub mod date;
mod dtype;
pub mod encoding;
mod error;
mod expression;
mod fingerprint;
mod model;
pub mod npy;
mod range;
mod request;
mod tensor;
pub mod units;

pub use dtype::{DType, Number};
pub(crate) use error::invalid;
pub use error::{Error, Reason, Result, quoted, unknown_name};
pub use expression::{Expression, OverMembers, OverSteps, Selection};
pub use fingerprint::Fingerprint;
pub use model::{Advertise, ModelInfo, TensorInfo};
pub use request::{Delivery, Message, Request, SequenceId, SequenceStatus, StepOptions, draw_seed};
pub use tensor::{Shape, Tensor, element_count};
