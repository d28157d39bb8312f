//! The code that `build.rs` generates from `proto/`.

#![allow(clippy::all, dead_code)]

pub mod inference {
    tonic::include_proto!("inference");
}

// As deep as its package, since the generated code finds `inference` by a relative path.
pub mod stepserve {
    pub mod v1 {
        tonic::include_proto!("stepserve.v1");
    }
}

pub use stepserve::v1;

pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
