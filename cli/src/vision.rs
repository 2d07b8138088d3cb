//! The flags that let a model see, and those that show it images.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use whipcrack_engine::{Image, Message, Model, Projector, hub};

use crate::args::Source;
use crate::progress::Progress;

/// Larger than the file of any image that a projector accepts.
const MAX_FILE_BYTES: u64 = 512 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Images")]
pub struct VisionFlags {
    /// The model's vision projector; also spelled -mm [default: that of the -hf repository]
    #[arg(long, value_name = "FILE", requires = "Source")]
    mmproj: Option<PathBuf>,
    /// Load no projector
    #[arg(long)]
    no_mmproj: bool,
    /// The fewest tokens of an image, for Qwen3.5 [default: 64]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    image_min_tokens: Option<i32>,
    /// The most [default: 1024 for Qwen3.5, 280 for Gemma 4]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    image_max_tokens: Option<i32>,
}

impl VisionFlags {
    /// The projector that the flags name, or else the one that `find` finds. Only a fault in the
    /// first is an error.
    pub fn open(
        &self,
        model: &Model,
        find: impl FnOnce() -> Result<Option<PathBuf>>,
    ) -> Result<Option<Projector>> {
        let [least, most] = [self.image_min_tokens, self.image_max_tokens]
            .map(|count| count.filter(|&count| count > 0).map(|count| count as usize));
        let open = |path: &Path| {
            let projector =
                Projector::open(path).and_then(|it| model.check_projector(&it).map(|()| it));
            projector.map_err(|cause| anyhow!("cannot see with {}: {cause}", path.display()))
        };
        let projector = match &self.mmproj {
            _ if self.no_mmproj => None,
            Some(path) => Some(open(path)?),
            None if !model.can_see() => None,
            None => find().and_then(|found| found.as_deref().map(open).transpose()).unwrap_or_else(
                |error| {
                    tracing::warn!("{error}");
                    None
                },
            ),
        };
        Ok(projector.map(|projector| projector.with_tokens(least, most)).transpose()?)
    }
}

/// The projector of the `-hf` repository, downloaded if need be.
pub fn fetch(source: &Source) -> Result<Option<PathBuf>> {
    let Some(repo) = &source.hf_repo else { return Ok(None) };
    let mut progress = Progress::default();
    Ok(hub::fetch_projector(repo, &mut |stage, done, total| progress.show(stage, done, total))?)
}

pub fn with(model: Model, projector: Option<Projector>) -> Result<Model> {
    Ok(projector.into_iter().try_fold(model, Model::with_projector)?)
}

#[derive(clap::Args)]
pub struct ImageFlags {
    /// Show the model these PNG, JPEG or WebP files before the first message; may be repeated
    #[arg(long, value_name = "FILE,...", value_delimiter = ',', help_heading = "Images")]
    image: Vec<PathBuf>,
    #[command(flatten)]
    vision: VisionFlags,
}

impl ImageFlags {
    /// A model that is to generate, with its projector if there are images for it, and those images.
    pub fn open(&self, source: &Source) -> Result<(Model, Vec<Image>)> {
        let images: Vec<Image> = self.image.iter().map(|path| read(path)).collect::<Result<_>>()?;
        let model = source.open()?;
        ensure!(
            !model.is_encoder(),
            "this model embeds text, and cannot generate; use `whip embed`"
        );
        if images.is_empty() {
            return Ok((model, images));
        }
        let projector = self.vision.open(&model, || fetch(source))?;
        ensure!(
            projector.is_some(),
            "an image needs the model's vision projector; give it with --mmproj"
        );
        Ok((with(model, projector)?, images))
    }
}

fn read(path: &Path) -> Result<Image> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    let size = read.map_err(|cause| anyhow!("cannot read {}: {cause}", path.display()))?;
    ensure!(
        size as u64 <= MAX_FILE_BYTES,
        "{} is over {} MiB",
        path.display(),
        MAX_FILE_BYTES >> 20
    );
    Ok(Image::new(bytes))
}

/// A message of the user, with images before its text.
pub fn question(images: Vec<Image>, text: String) -> Message {
    let mut message = Message::user(text);
    message.images = images.into_iter().map(|image| (0, image)).collect();
    message
}
