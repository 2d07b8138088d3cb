//! `whip models`: the models on this machine.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;
use serde::Serialize;
use whipcrack_core::gguf::Gguf;
use whipcrack_engine::hub::{self, Local};
use whipcrack_engine::{Blueprint, Model, Options};

use crate::args::{self, Hardware};

#[derive(clap::Subcommand)]
pub enum Models {
    /// List them, with those of llama.cpp, Ollama and LM Studio
    #[command(alias = "ls")]
    List {
        /// Print JSON in place of the table
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        hardware: Hardware,
    },
    /// Download one from the Hugging Face Hub, and print its name
    Pull {
        /// A repository, as -hf takes it
        #[arg(value_name = "REPO[:QUANT]")]
        repo: String,
    },
    /// Remove one that Whipcrack downloaded or converted
    Rm {
        /// Its name in the list
        name: String,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Serialize)]
struct Row {
    name: String,
    bytes: u64,
    family: Option<String>,
    origin: &'static str,
    path: String,
    /// If it runs: the bytes that it takes of the device, and of host memory beside.
    device_bytes: Option<usize>,
    host_bytes: Option<usize>,
    /// Why it does not.
    error: Option<String>,
}

impl Models {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        match self {
            Self::List { json, hardware } => list(out, json, &hardware.options()),
            Self::Pull { repo } => {
                let path = args::fetch(&repo)?.canonicalize()?;
                let is_it = |model: &Local| {
                    let mut files = model.own_files.iter().chain([&model.path]);
                    files.any(|file| file.canonicalize().is_ok_and(|it| it == path))
                };
                let name = hub::local()?.into_iter().find(is_it).map(|model| model.name);
                Ok(writeln!(out, "{}", name.unwrap_or_else(|| path.display().to_string()))?)
            }
            Self::Rm { name, yes } => remove(&name, yes),
        }
    }
}

fn list(out: &mut dyn Write, json: bool, options: &Options) -> Result<()> {
    let rows = Vec::from_iter(hub::local()?.into_iter().map(|model| Row::new(model, options)));
    if json {
        return Ok(writeln!(out, "{}", serde_json::to_string_pretty(&rows)?)?);
    }
    if rows.is_empty() {
        eprintln!("there is no model on this machine; get one with `whip models pull OWNER/NAME`");
        return Ok(());
    }
    let heading = ["name", "size", "family", "from", "runs"].map(String::from);
    let lines = Vec::from_iter([heading].into_iter().chain(rows.iter().map(Row::cells)));
    let [a, b, c, d] =
        [0, 1, 2, 3].map(|n| lines.iter().map(|line| line[n].chars().count()).max().unwrap_or(0));
    for [name, size, family, origin, runs] in lines {
        writeln!(out, "{name:a$}  {size:>b$}  {family:c$}  {origin:d$}  {runs}")?;
    }
    Ok(())
}

impl Row {
    fn new(Local { name, path, bytes, origin, .. }: Local, options: &Options) -> Self {
        let mut family = None;
        let mut plan = |path: &Path| -> Result<Blueprint> {
            let gguf = Gguf::open(path)?;
            family = gguf.metadata.get::<&str>("general.architecture").ok().map(String::from);
            Ok(Blueprint::new(&Model::new(gguf)?, options)?)
        };
        let needs = plan(&path).map(|blueprint| blueprint.footprint());
        let (device_bytes, host_bytes) = needs.as_ref().ok().map(|it| (it.total, it.host)).unzip();
        let (path, error) = (path.display().to_string(), needs.err().map(|it| it.to_string()));
        Self { name, bytes, family, origin, path, device_bytes, host_bytes, error }
    }

    fn cells(&self) -> [String; 5] {
        let size = |bytes: usize| HumanBytes(bytes as u64);
        let runs = match (self.device_bytes, self.host_bytes) {
            (Some(device), Some(0)) => format!("yes, in {}", size(device)),
            (Some(_), Some(host)) => format!("yes, with {} in host memory", size(host)),
            _ => format!("no: {}", self.error.as_deref().unwrap_or_default()),
        };
        let (bytes, family) = (HumanBytes(self.bytes), self.family.as_deref().unwrap_or("?"));
        [&self.name, &bytes.to_string(), family, self.origin, &runs]
            .map(|cell| cell.replace(char::is_control, " "))
    }
}

fn remove(name: &str, yes: bool) -> Result<()> {
    let model = hub::local()?.into_iter().find(|model| model.name == name);
    let model =
        model.with_context(|| format!("there is no {name}; `whip models list` has the names"))?;
    if model.own_files.is_empty() {
        let (origin, path) = (model.origin, model.path.display());
        bail!("{name} is not Whipcrack's to remove; it is from {origin}, at {path}");
    }
    // Hard links in several snapshots have one name and size, and count once.
    let sized =
        |file: &PathBuf| Some((file.file_name()?.to_owned(), file.symlink_metadata().ok()?.len()));
    let sizes = BTreeSet::from_iter(model.own_files.iter().filter_map(sized));
    let size = HumanBytes(sizes.iter().map(|(_, bytes)| bytes).sum());
    if !yes {
        eprint!("remove {name} and free {size}? [y/N] ");
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        ensure!(
            ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
            "nothing was removed"
        );
    }
    model.remove()?;
    eprintln!("removed {name}, and freed {size}");
    Ok(())
}
