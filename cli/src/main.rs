//! `whip`: results go to standard output, progress and logs to standard error.

mod answer;
mod args;
mod commands;
mod progress;
mod sampling;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::Parser;
use tracing::Level;

use commands::Command;

/// Runs quantized language models (GGUF) on one GPU or the CPU.
#[derive(Parser)]
#[command(name = "whip", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log what is being tried
    #[arg(short, long, global = true)]
    verbose: bool,
}

// KNOB{
fn sweep(list: &str) -> ExitCode {
    for variant in list.split(';') {
        let pairs: Vec<(&str, &str)> =
            variant.split(',').filter_map(|p| p.split_once('=')).collect();
        pairs.iter().for_each(|(k, v)| unsafe { std::env::set_var(format!("K_{k}"), v) });
        println!("@@ {variant}");
        let cli = Cli::parse_from(args::respelled(std::env::args_os()));
        if let Err(error) = cli.command.run(&mut io::stdout().lock()) {
            println!("error: {error}");
        }
        pairs.iter().for_each(|(k, _)| unsafe { std::env::remove_var(format!("K_{k}")) });
    }
    ExitCode::SUCCESS
}
// }KNOB
fn main() -> ExitCode {
    // KNOB{
    if let Ok(list) = std::env::var("K_SWEEP") {
        return sweep(&list);
    }
    // }KNOB
    let cli = Cli::parse_from(args::respelled(std::env::args_os()));
    let level = if cli.verbose { Level::DEBUG } else { Level::WARN };
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(level)
        .without_time()
        .with_target(false)
        .init();
    match cli.command.run(&mut io::stdout().lock()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|e| e.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
