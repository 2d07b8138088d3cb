//! `whip`: results go to standard output, progress and logs to standard error.

#[macro_use]
mod log;

mod answer;
mod args;
mod commands;
mod output;
mod progress;
mod sampling;
mod speculation;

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

fn main() -> ExitCode {
    let cli = Cli::parse_from(args::respelled(std::env::args_os()));
    let level = if cli.verbose { Level::DEBUG } else { Level::WARN };
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(level)
        .log_internal_errors(false)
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
