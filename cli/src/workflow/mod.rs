//! ComfyUI's text-to-image workflows. Either form becomes the API's [nodes](nodes), those become a
//! [`Job`] for each image, and a job is run or [printed](write_scheme).

mod editor;
mod job;
mod nodes;
mod scheme;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use whipcrack_engine::diffusion::png_text;
use whipcrack_engine::read_text;

pub use self::job::Job;
pub use self::scheme::write_scheme;

/// Of a workflow's JSON, and of the start of a PNG, where ComfyUI puts that.
const MAX_BYTES: usize = 16 << 20;

pub fn read(path: &Path) -> Result<Vec<Job>> {
    let jobs = || {
        let json: Value = serde_json::from_str(&text(path)?)?;
        let nodes = match json.get("nodes") {
            Some(_) => editor::flatten(&json)?,
            // A request to ComfyUI's server has the nodes under this name.
            None => serde_path_to_error::deserialize(json.get("prompt").unwrap_or(&json))?,
        };
        job::all(&nodes)
    };
    jobs().map_err(|cause| anyhow!("cannot use the workflow {}: {cause}", path.display()))
}

fn text(path: &Path) -> Result<String> {
    if path.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("png")) {
        let text = read_text(path)?;
        ensure!(text.len() <= MAX_BYTES, "it is over {} MiB", MAX_BYTES >> 20);
        return Ok(text);
    }
    let mut start = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64).read_to_end(&mut start)?;
    let texts = png_text(&start).context("it is not a PNG file")?;
    let under = |keyword: &str| Some(texts.iter().find(|(own, _)| own == keyword)?.1.clone());
    under("prompt").or_else(|| under("workflow")).context("the image holds none")
}
