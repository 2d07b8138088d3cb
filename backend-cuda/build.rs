//! Compiles the skeletons to LLVM bitcode, and the bridge to the parts of MLIR that have no C API.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const SKELETONS: [&str; 19] = [
    "admit",
    "argmax",
    "batch",
    "cutoff",
    "delta_chunks",
    "delta_scan",
    "delta_steps",
    "fetch_blocks",
    "flash",
    "gather",
    "group_pairs",
    "largest",
    "mmq",
    "mmvq",
    "rows",
    "multistage",
    "splits",
    "top_k",
    "wgmma",
];

fn main() {
    println!("cargo:rerun-if-changed=kernels\ncargo:rerun-if-changed=src/mlir/bridge.cpp");
    println!("cargo:rerun-if-env-changed=MLIR_SYS_220_PREFIX");
    let llvm =
        PathBuf::from(env::var_os("MLIR_SYS_220_PREFIX").unwrap_or("/usr/lib/llvm-22".into()));
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let clang = llvm.join("bin/clang++");
    for name in SKELETONS {
        // Optimizing waits until the sizes are known: before that, accumulators end up on the stack.
        let status = Command::new(&clang)
            .args([
                "-x",
                "cuda",
                "--cuda-device-only",
                "--cuda-gpu-arch=sm_75",
                "--cuda-feature=+ptx80",
            ])
            .args([
                "-nocudainc",
                "-nocudalib",
                "-fgpu-rdc",
                "-std=c++20",
                "-Wall",
                "-Werror",
                "-Wno-unknown-cuda-version",
            ])
            .args([
                "-O3",
                "-Xclang",
                "-disable-llvm-passes",
                "-ffp-contract=off",
                "-fno-strict-aliasing",
                "-emit-llvm",
                "-c",
            ])
            .arg(format!("kernels/{name}.cu"))
            .arg("-o")
            .arg(out.join(format!("{name}.bc")))
            .status()
            .unwrap_or_else(|error| {
                panic!("the feature `cuda` needs {} ({error}); see the README", clang.display())
            });
        assert!(status.success(), "cannot compile kernels/{name}.cu");
    }
    let entry = |name: &str| {
        format!(r#"("{name}", include_bytes!(concat!(env!("OUT_DIR"), "/{name}.bc")))"#)
    };
    fs::write(out.join("skeletons.rs"), format!("&[{}]", SKELETONS.map(entry).join(", ")))
        .expect("OUT_DIR is writable");
    let mut bridge = cc::Build::new();
    bridge
        .cpp(true)
        .compiler(clang)
        .std("c++17")
        .opt_level(1)
        .warnings(false)
        .define("NDEBUG", None);
    bridge.include(llvm.join("include")).file("src/mlir/bridge.cpp").compile("bridge");
}
