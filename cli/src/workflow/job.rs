//! What a workflow asks for, found by following its links back from each image that it saves.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use whipcrack_engine::diffusion::{Files, Recipe};

use super::nodes::{self, Node, Nodes};

/// The folders under ComfyUI's `models` that may hold the transformer, the text encoder and the VAE.
pub const FOLDERS: [&[&str]; 3] =
    [&["diffusion_models", "unet"], &["text_encoders", "clip"], &["vae"]];
/// The most nodes in a row that each change one thing, such as a model's shift.
const MAX_CHAIN: usize = 64;
const MAX_IMAGES: usize = 64;
/// The pixels along each side of a latent's cell. ComfyUI rounds a size down to a multiple of it.
const LATENT_SCALE: usize = 8;

/// One image.
pub struct Job {
    /// The names of the three networks' files, each within its folder.
    pub networks: [String; 3],
    pub recipe: Recipe,
    /// Whether the caption of the prompt, and that of the negative one, are replaced by zeros.
    pub zeroed: [bool; 2],
    /// How its file's name begins, within the output folder.
    pub prefix: String,
}

impl Job {
    pub fn files(&self, models: &Path) -> Result<Files> {
        let mut files = Files::in_folder(models);
        let parts = [&mut files.transformer, &mut files.text_encoder, &mut files.vae];
        for ((file, name), folders) in parts.into_iter().zip(&self.networks).zip(FOLDERS) {
            let found =
                folders.iter().map(|folder| models.join(folder).join(name)).find(|it| it.is_file());
            let expected = models.join(folders[0]);
            *file = found.with_context(|| {
                format!(
                    "{name:?} is not in {}; name ComfyUI's folder of models with --models-dir",
                    expected.display()
                )
            })?;
        }
        Ok(files)
    }

    /// The first free name, numbered as ComfyUI does.
    pub fn output(&self, folder: &Path) -> PathBuf {
        let mut names = (1_u64..).map(|n| folder.join(format!("{}_{n:05}_.png", self.prefix)));
        names.find(|path| path.symlink_metadata().is_err()).expect("there is no end to numbers")
    }
}

pub fn all(nodes: &Nodes) -> Result<Vec<Job>> {
    let classes = BTreeSet::from_iter(nodes.values().map(|node| &node.class_type));
    let unknown = Vec::from_iter(
        classes.into_iter().filter(|it| nodes::widgets(it).is_none()).map(|it| format!("{it:?}")),
    );
    ensure!(
        unknown.is_empty(),
        "these nodes are not known: {}; bypass or remove them",
        unknown.join(", ")
    );
    // A preview is saved only if nothing else is.
    let of_class = |start: &str| {
        let found = nodes.iter().filter(|(_, node)| node.class_type.starts_with(start));
        Vec::from_iter(found.map(|(id, node)| Cursor { nodes, id, node }))
    };
    let ends =
        [of_class("SaveImage"), of_class("PreviewImage")].into_iter().find(|ends| !ends.is_empty());
    let ends = ends.context("it saves no image")?;
    ensure!(ends.len() <= MAX_IMAGES, "it saves over {MAX_IMAGES} images");
    ends.into_iter().map(job).collect()
}

fn job(save: Cursor) -> Result<Job> {
    let format = save.optional::<String>("format")?;
    ensure!(format.is_none_or(|it| it == "png"), save.fault("format", "must be png"));
    let decode = save.source("images", &["VAEDecode"])?;
    let sampler = decode.source("samples", &["KSampler"])?;
    let empty = sampler.source("latent_image", &["EmptySD3LatentImage", "EmptyLatentImage"])?;
    ensure!(sampler.value::<f64>("denoise")? == 1.0, sampler.fault("denoise", "must be 1"));
    ensure!(empty.value::<u64>("batch_size")? == 1, empty.fault("batch_size", "must be 1"));

    let caption = |name: &str| {
        sampler.chain(name, ("ConditioningZeroOut", "conditioning"), &["CLIPTextEncode"])
    };
    let [(positive_zero, positive), (negative_zero, negative)] =
        [caption("positive")?, caption("negative")?];
    let encoder = |text: Cursor| text.source("clip", &["CLIPLoader"])?.file("clip_name");
    ensure!(
        encoder(positive)? == encoder(negative)?,
        sampler.fault("negative", "must use the positive's text encoder")
    );
    let (sampling, loader) = sampler.chain(
        "model",
        ("ModelSamplingAuraFlow", "model"),
        &["UNETLoader", "UnetLoaderGGUF"],
    )?;

    let mut recipe = Recipe::new(positive.value::<String>("text")?);
    recipe.negative_prompt = negative.value("text")?;
    recipe.size = [empty.value::<usize>("width")?, empty.value("height")?]
        .map(|side| side - side % LATENT_SCALE);
    (recipe.seed, recipe.steps, recipe.guidance) =
        (sampler.value("seed")?, sampler.value("steps")?, sampler.value("cfg")?);
    recipe.sampler = sampler.value::<String>("sampler_name")?.parse()?;
    recipe.schedule = sampler.value::<String>("scheduler")?.parse()?;
    recipe.shift = sampling.map_or(Ok(recipe.shift), |it| it.value("shift"))?;
    recipe.sigmas()?;
    let vae = decode.source("vae", &["VAELoader"])?.file("vae_name")?;
    Ok(Job {
        networks: [loader.file("unet_name")?, encoder(positive)?, vae],
        recipe,
        zeroed: [positive_zero.is_some(), negative_zero.is_some()],
        prefix: if save.node.class_type == "PreviewImage" {
            "preview".into()
        } else {
            save.file("filename_prefix")?
        },
    })
}

/// A node in its workflow.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    nodes: &'a Nodes,
    id: &'a str,
    node: &'a Node,
}

impl Cursor<'_> {
    fn fault(self, input: &str, fault: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("in node {:?} ({}), {input} {fault}", self.id, self.node.class_type)
    }

    /// The node that an input is linked to, and the number of its output.
    fn link(self, input: &str) -> Option<(Self, u64)> {
        let link = self.node.inputs.get(input)?;
        let (id, node) = self.nodes.get_key_value(link[0].as_str()?)?;
        Some((Self { id, node, ..self }, link[1].as_u64()?))
    }

    /// The same, whose class must begin with one of these.
    fn source(self, input: &str, classes: &[&str]) -> Result<Self> {
        match self.link(input) {
            Some((it, _)) if classes.iter().any(|class| it.node.class_type.starts_with(class)) => {
                Ok(it)
            }
            _ => Err(self.fault(input, format!("must come from {}", classes.join(" or ")))),
        }
    }

    /// The same behind any number of nodes of one class, of which it also returns the last to act.
    fn chain(
        self,
        input: &str,
        (class, inner): (&str, &str),
        classes: &[&str],
    ) -> Result<(Option<Self>, Self)> {
        let first = self.source(input, &[class]).ok();
        let (mut at, mut input) = (self, input);
        for _ in 0..MAX_CHAIN {
            let Ok(next) = at.source(input, &[class]) else {
                return Ok((first, at.source(input, classes)?));
            };
            (at, input) = (next, inner);
        }
        bail!(at.fault(input, "is in a loop"))
    }

    fn value<T: DeserializeOwned>(self, input: &str) -> Result<T> {
        self.optional(input)?.ok_or_else(|| self.fault(input, "is missing"))
    }

    /// An input's own value, or what a node computes for it.
    fn optional<T: DeserializeOwned>(self, input: &str) -> Result<Option<T>> {
        let value = match self.link(input) {
            Some((selector, slot)) if selector.node.class_type == "ResolutionSelector" => {
                selector.resolution(slot)?
            }
            Some(_) => self.source(input, &["Primitive"])?.own("value"),
            None => self.own(input),
        };
        serde_json::from_value(value)
            .map_err(|cause| self.fault(input, format!("is wrong: {cause}")))
    }

    fn own(self, input: &str) -> Value {
        self.node.inputs.get(input).cloned().unwrap_or_default()
    }

    /// The width or the height for a ratio such as `16:9 (Widescreen)`, and megapixels of 2^20.
    fn resolution(self, slot: u64) -> Result<Value> {
        let side = || {
            let name = self.own("aspect_ratio");
            let (width, height) = name.as_str()?.split(' ').next()?.split_once(':')?;
            let ratio = [width.parse::<f64>().ok()?, height.parse().ok()?];
            let scale = (self.own("megapixels").as_f64()? * f64::from(1 << 20)
                / (ratio[0] * ratio[1]))
                .sqrt();
            let multiple = self.own("multiple").as_f64().unwrap_or(8.0);
            Some(json!(
                ((ratio.get(slot as usize)? * scale / multiple).round_ties_even() * multiple)
                    as u32
            ))
        };
        side().ok_or_else(|| {
            self.fault("aspect_ratio", "and megapixels must be a ratio and a number")
        })
    }

    /// A file's name, which may lead into folders but not out of its own. Windows writes backslashes.
    fn file(self, input: &str) -> Result<String> {
        let name = self.value::<String>(input)?.replace('\\', "/");
        let is_inside = Path::new(&name).components().all(|part| match part {
            Component::Normal(part) => {
                !(cfg!(windows) && is_special_on_windows(&part.to_string_lossy()))
            }
            _ => false,
        });
        let is_plain = !name.is_empty() && !name.contains(char::is_control);
        ensure!(
            is_inside && is_plain,
            self.fault(input, format!("must name a file within its folder, not {name:?}"))
        );
        Ok(name)
    }
}

/// Whether Windows takes a part of a path for something other than a file in its folder: a drive,
/// an alternate data stream, a device, or `..` once it has trimmed the spaces.
fn is_special_on_windows(part: &str) -> bool {
    const DEVICES: [&str; 6] = ["CON", "PRN", "AUX", "NUL", "CONIN$", "CONOUT$"];
    let stem = part.split('.').next().unwrap_or_default().trim_end().to_ascii_uppercase();
    let is_port = stem
        .strip_suffix(|c: char| c.is_ascii_digit() || "¹²³".contains(c))
        .is_some_and(|kind| kind == "COM" || kind == "LPT");
    part.contains(':')
        || part.trim_end_matches(['.', ' ']).is_empty()
        || DEVICES.contains(&stem.as_str())
        || is_port
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drives_streams_and_devices_are_not_files() {
        for part in ["C:", "cat:stream", "nul", "Con .gguf", "COM1.a.b", "lpt²", "CONIN$", ".. "] {
            assert!(is_special_on_windows(part), "{part}");
        }
        for part in ["ComfyUI", "null.gguf", "COM10", "z.con", ".hidden"] {
            assert!(!is_special_on_windows(part), "{part}");
        }
    }
}
