//! The subcommands, one to a file.

mod bench;
mod chat;
mod completions;
mod conform;
mod convert;
mod devices;
mod embed;
mod image;
mod inspect;
mod logits;
mod manual;
mod models;
mod perplexity;
mod plan;
mod run;
mod serve;
mod tokenize;
mod tune;

use std::io::Write;

use anyhow::Result;

use crate::llama_cpp;

const OTHER_FLAGS: &str = "llama.cpp's other flags and LLAMA_ARG_* variables are understood too; `whip flags` lists them.";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Answer one prompt
    #[command(after_help = OTHER_FLAGS)]
    Run(run::Run),
    /// Hold a conversation
    #[command(alias = "cli", after_help = OTHER_FLAGS)]
    Chat(chat::Chat),
    /// Offer an OpenAI-compatible HTTP API and a chat page
    #[command(after_help = OTHER_FLAGS)]
    Serve(serve::Serve),
    /// Print the vectors of texts as JSON, or rank texts for a query
    Embed(embed::Embed),
    /// Make an image from a text, or run a ComfyUI workflow
    Image(image::Image),
    /// List, download and remove the models on this machine
    #[command(subcommand)]
    Models(models::Models),
    /// Write a GGUF file from safetensors or from another GGUF file
    Convert(convert::Convert),
    /// Print the token ids of a text as a JSON array
    Tokenize(tokenize::Tokenize),
    /// Save the logits of every token as a NumPy array
    Logits(logits::Logits),
    /// Measure perplexity on a text
    Perplexity(perplexity::Perplexity),
    /// Show what a file holds and needs
    Inspect(inspect::Inspect),
    /// List this machine's devices
    Devices(devices::Devices),
    /// Print a stage of compilation
    Plan(plan::Plan),
    /// Check every backend present against the reference and the others
    Conform(conform::Conform),
    /// Measure speed
    #[command(after_help = OTHER_FLAGS)]
    Bench(bench::Bench),
    /// Find the fastest kernel schedules for a model on this device
    Tune(tune::Tune),
    /// List what becomes of each of llama.cpp's flags and variables
    Flags,
    /// Print a script that completes these commands in a shell
    Completions(completions::Completions),
    /// Write the man pages
    Manual(manual::Manual),
}

impl Command {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        match self {
            Self::Run(command) => command.run(out),
            Self::Chat(command) => command.run(out),
            Self::Serve(command) => command.run(),
            Self::Embed(command) => command.run(out),
            Self::Image(command) => command.run(out),
            Self::Models(command) => command.run(out),
            Self::Convert(command) => command.run(),
            Self::Tokenize(command) => command.run(out),
            Self::Logits(command) => command.run(),
            Self::Perplexity(command) => command.run(out),
            Self::Inspect(command) => command.run(out),
            Self::Devices(command) => command.run(out),
            Self::Plan(command) => command.run(out),
            Self::Conform(command) => command.run(out),
            Self::Bench(command) => command.run(out),
            Self::Tune(command) => command.run(out),
            Self::Flags => Ok(llama_cpp::write_page(out)?),
            Self::Completions(command) => command.run(out),
            Self::Manual(command) => command.run(),
        }
    }
}
