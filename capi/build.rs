//! Tells the dynamic linker the library's name, and hides all but its own symbols.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // The library's threads outlive `dlclose`, so it must stay mapped.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libwhipcrack.so.1,-z,nodelete");
        // Rust would also export the C interface of any crate that has one, such as llguidance.
        println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
