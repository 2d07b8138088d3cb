//! Gives the main thread, which plans, the stack on Windows that it has on Linux.

const STACK_BYTES: usize = 8 << 20;

fn main() {
    let target = std::env::var("TARGET").unwrap_or_default();
    if target.ends_with("windows-gnu") {
        println!("cargo::rustc-link-arg-bins=-Wl,--stack,{STACK_BYTES}");
    } else if target.ends_with("windows-msvc") {
        println!("cargo::rustc-link-arg-bins=/STACK:{STACK_BYTES}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
