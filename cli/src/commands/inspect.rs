//! `whip inspect`.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use indicatif::HumanBytes;
use whipcrack_engine::Blueprint;

use crate::args::Setup;
use crate::vision::{self, VisionFlags};

#[derive(clap::Args)]
pub struct Inspect {
    /// List every tensor
    #[arg(long)]
    tensors: bool,
    #[command(flatten)]
    setup: Setup,
    #[command(flatten)]
    vision: VisionFlags,
}

impl Inspect {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        let (name, gguf) = self.setup.source.header()?;
        writeln!(out, "{name}: GGUF version {}\n", gguf.version)?;
        for (key, value) in gguf.metadata.iter() {
            writeln!(out, "{} = {value}", key.escape_debug())?;
        }
        writeln!(out)?;
        let mut formats: BTreeMap<&str, [usize; 3]> = BTreeMap::new();
        for tensor in gguf.tensors() {
            if self.tensors {
                writeln!(
                    out,
                    "{:<40} {:<6} {:?}",
                    tensor.name.escape_debug().to_string(),
                    tensor.format.name,
                    tensor.shape
                )?;
            }
            let [count, weights, bytes] = formats.entry(tensor.format.name).or_default();
            *count += 1;
            *weights += tensor.rows() * tensor.width();
            *bytes += tensor.data.len();
        }
        for (name, [count, weights, bytes]) in formats {
            writeln!(
                out,
                "{name:<6} {count:>5} tensors {:>10.2}M weights {:>12}",
                weights as f64 / 1e6,
                size(bytes)
            )?;
        }

        let planned = self.setup.source.model_of(gguf).and_then(|model| {
            let projector = self.vision.open(&model, || Ok(None))?;
            let model = vision::with(model, projector)?;
            Ok(Blueprint::new(&model, &self.setup.options(&model))?)
        });
        match planned {
            Ok(blueprint) => {
                let needs = blueprint.footprint();
                writeln!(
                    out,
                    "\nOn {}\nwith a context of {} it needs {}:",
                    blueprint.device(),
                    blueprint.context(),
                    size(needs.total)
                )?;
                writeln!(
                    out,
                    "{} of weights, {} of KV cache and the rest for activations",
                    size(needs.weights),
                    size(needs.cache)
                )?;
                if needs.host > 0 {
                    writeln!(out, "\nIt also pins {} of host memory:", size(needs.host))?;
                }
                blueprint.placement().iter().try_for_each(|line| writeln!(out, "  {line}"))?;
            }
            Err(error) => writeln!(out, "\nIt cannot run: {error}")?,
        }
        Ok(())
    }
}

fn size(bytes: usize) -> String {
    HumanBytes(bytes as u64).to_string()
}
