//! `whip`: results go to standard output, progress and logs to standard error.

#[macro_use]
mod log;

mod answer;
mod args;
mod commands;
mod diffusion;
mod embedding;
mod llama_cpp;
mod output;
mod overrides;
mod placement;
mod progress;
mod sampling;
mod speculation;
mod text;
mod vision;
mod workflow;

use std::env;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use commands::Command;
use llama_cpp::Translation;

/// Runs quantized language models (GGUF) on one GPU or the CPU.
#[derive(Parser)]
#[command(name = "whip", version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log what is being tried
    #[arg(short, long, global = true)]
    verbose: bool,
}

fn main() -> ExitCode {
    let line = Translation::new(Cli::command(), env::args_os(), |name| env::var_os(name))
        .unwrap_or_else(|error| error.exit());
    let cli = Cli::parse_from(&line.words);
    for (name, value) in &line.settings {
        // SAFETY: there is no other thread yet.
        unsafe { env::set_var(name, value) };
    }
    log::start(cli.verbose, !matches!(&cli.command, Command::Serve(it) if it.log_disable));
    line.report();
    let status = match cli.command.run(&mut io::stdout().lock()) {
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
    };
    _ = log::Log.flush();
    status
}
