//! stepserve runs the loop of autoregressive PyTorch models behind gRPC.
//!
//! The library is the command line and nothing more: the public contract is the flags, the wire and
//! the model folder. ARCHITECTURE.md maps the modules.

// Without `main`, a fuzzer's build compiles only what its target reaches.
#![cfg_attr(fuzzing, allow(unused))]

mod api;
mod audit;
mod cli;
mod client;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gguf;
mod grpc;
mod http;
mod kernels;
mod llm;
mod memory;
mod net;
mod program;
mod recording;
mod registry;
mod replay;
mod schedule;
mod service;
mod store;
mod sys;
mod telemetry;
mod text;
mod torch;
mod wire;
mod worker;

#[cfg(not(fuzzing))]
pub use cli::main;
