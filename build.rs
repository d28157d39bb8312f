//! Compiles the .proto files and the C++ shim, and ties the binary to the libtorch it was built for.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use prost::Message;

const RECORDING: &str = "stepserve/v1/recording.proto";
const SHIM: [&str; 5] = [
    "src/torch/shim.cpp",
    "src/torch/aliasing.cpp",
    "src/torch/gpu.cpp",
    "src/torch/memcheck.cpp",
    "src/sys/spin_count.cpp",
];

fn main() -> Result<(), Box<dyn Error>> {
    compile_protos()?;
    // Resolved, so that the binary outlives the link that `make` keeps in `target/`.
    let libraries = Path::new(&env::var("DEP_TCH_LIBTORCH_LIB")?).canonicalize()?;
    // Clippy links nothing, and libtorch's headers take half a minute to compile.
    if !cfg!(clippy) {
        compile_shim(&libraries);
    }
    link(&libraries);
    Ok(())
}

fn compile_protos() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let descriptors = protox::compile(
        ["inference/inference.proto", "stepserve/v1/admin.proto", "stepserve/v1/generation.proto", RECORDING],
        ["proto"],
    )?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    // Each recording embeds these, so they go without their comments.
    let schemas = protox::Compiler::new(["proto"])?
        .include_imports(true)
        .open_file(RECORDING)?
        .encode_file_descriptor_set();
    fs::write(out.join("recording.bin"), schemas)?;
    // `Bytes` lets tensor data pass through without a copy, and the maps are too small to hash.
    let builder = tonic_prost_build::configure().bytes(".").btree_map(".");
    // `stepserve status --json` prints these as they come.
    let printed = ["StatusResponse", "DeviceStatus", "ModelStatus", "VersionStatus", "Problem"]
        .map(|name| format!(".stepserve.v1.{name}"));
    printed
        .iter()
        .fold(builder, |builder, name| builder.type_attribute(name, "#[derive(serde::Serialize)]"))
        .compile_fds(descriptors)?;
    Ok(())
}

fn compile_shim(libraries: &Path) {
    for source in SHIM.into_iter().chain(["src/torch/shim.h"]) {
        println!("cargo:rerun-if-changed={source}");
    }
    println!("cargo:rerun-if-env-changed=LIBTORCH_INCLUDE");
    let root = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| libraries.join(".."), PathBuf::from);
    let abi = env::var("LIBTORCH_CXX11_ABI").unwrap_or_else(|_| "1".into());
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .define("_GLIBCXX_USE_CXX11_ABI", abi.as_str())
        // libtorch is built with NDEBUG. Without it, its headers give some classes another layout than the
        // library's. torch-sys does not define it, but uses none of those classes.
        .define("NDEBUG", None)
        // As system headers, libtorch's warnings stay out of ours.
        .flag(format!("-isystem{}", root.join("include").display()))
        .files(SHIM)
        .compile("stepserve_shim");
}

fn link(libraries: &Path) {
    // An RPATH, unlike a RUNPATH, also serves what is loaded later: packages and custom operators.
    println!("cargo:rustc-link-arg=-Wl,--disable-new-dtags,-rpath,{}", libraries.display());
    // AOTInductor packages ask for libtorch.so, an empty library that drags in every CUDA library.
    // Answering to its name spares a CPU server their memory and start-up time. `torch::cuda` loads
    // them when there is a GPU to use.
    println!("cargo:rustc-link-arg=-Wl,-soname,libtorch.so");
    // libtorch then calls the `sgemm_` of `kernels::blas` in place of its own. docs/kernels.md says why.
    println!("cargo:rustc-link-arg-bins=-Wl,--export-dynamic-symbol=sgemm_");
}
