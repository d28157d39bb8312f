//! stepserve runs the loop of autoregressive PyTorch models behind gRPC.
//!
//! The library is the command line and nothing more: the public contract is the flags, the wire and
//! the model folder. ARCHITECTURE.md maps the modules.

mod api;
mod audit;
mod cli;
mod grpc;
mod kernels;
mod llm;
mod program;
mod recording;
mod registry;
mod replay;
mod schedule;
mod telemetry;
mod text;
mod torch;
mod worker;

pub use cli::main;
