//! `libwhipcrack.so`: the engine behind a C interface.
//!
//! `include/whipcrack.h` is generated from these files, comments included, and its head states the
//! rules that make the pointers here valid. An `Option<&T>` is a pointer that may be null.

#![expect(non_camel_case_types, reason = "types have their C names")]

mod devices;
mod diffusion;
mod embedder;
mod generator;
mod log;
mod model;
mod operators;
mod options;
mod pointers;
mod request;
mod runtime;
mod scheduler;
mod session;
mod status;
mod stream;
mod tensor;
mod text;
mod weights;
mod worker;
