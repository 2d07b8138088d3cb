//! Tests of the whole system, through `whip` and through the engine's API.
//!
//! A test whose device, tool or model is missing is reported as ignored, with the reason.

mod bench;
mod chat;
mod commands;
mod conformance;
mod devices;
mod diffusion;
mod embeddings;
mod files;
mod images;
mod kernels;
mod llama_cpp;
mod local;
mod models;
mod page;
mod ptx;
mod released;
mod serve;
mod subgroups;
mod support;
mod trials;

use std::process::ExitCode;

fn main() -> ExitCode {
    let trials = [
        conformance::trials,
        subgroups::trials,
        kernels::trials,
        devices::trials,
        ptx::trials,
        models::trials,
        commands::trials,
        files::trials,
        released::trials,
        bench::trials,
        chat::trials,
        embeddings::trials,
        diffusion::trials,
        images::trials,
        llama_cpp::trials,
        local::trials,
        serve::trials,
        page::trials,
        conformance::last_trials,
    ];
    let trials = trials.into_iter().flat_map(|trials| trials()).collect();
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials).exit_code()
}
