//! Names the library for the dynamic linker.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // The library's threads outlive `dlclose`, so it must stay mapped.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libwhipcrack.so.1,-z,nodelete");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
