//! Conversion of a Hugging Face checkpoint, or of a GGUF file, to a GGUF file of a chosen type.
//!
//! Either source becomes metadata and a list of weights. [`FileType`] picks a format for each,
//! and their rows stream from the mapped source to the output, a batch at a time.

mod bert;
mod checkpoint;
mod config;
mod deepseek;
mod dialect;
#[doc(hidden)]
pub mod diffusion;
mod error;
mod experts;
mod file_type;
mod gemma;
mod gpt_oss;
mod granite;
mod lfm2;
mod pooling;
mod pre_tokenizer;
mod qwen35;
mod rope;
mod source;
mod tensors;
mod variants;
mod vocabulary;
mod weight;
mod wordpiece;

use std::fs;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use whipcrack_core::draft::Draft;
use whipcrack_core::gguf::{self, Entry, Gguf, Metadata, Writer};

#[doc(hidden)]
pub use self::checkpoint::check_family;
use self::config::Keys;
pub use self::error::Error;
pub use self::file_type::FileType;
use self::weight::Weight;

/// About how many values are converted at once, which bounds the memory in use.
const BATCH: usize = 1 << 22;

/// Writes the model at `src` to `out` as a GGUF file of type `kind`.
///
/// `src` is a Hugging Face model's folder, a `.safetensors` file in one, or a GGUF file. `progress`
/// is told how many bytes of tensor data are written, and how many there will be. They go to a
/// `.partial` file beside `out`, which takes its place once it is whole.
pub fn convert(
    src: &Path,
    out: &Path,
    kind: FileType,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<(), Error> {
    if is_part_of(src, out) {
        return Err(Error::SameFile(out.into()));
    }
    let cannot_write = |cause| Error::Write { path: out.into(), cause };
    let mut file = Draft::new(out).map_err(cannot_write)?;
    let (mut metadata, weights) = read(src)?;
    metadata.insert("general.file_type", kind.id());
    metadata.insert("general.quantization_version", 2_u32);
    let entries = weights.iter().zip(kind.formats(&metadata, &weights));
    let entries = Vec::from_iter(entries.map(|(weight, format)| Entry {
        name: &weight.name,
        format,
        shape: &weight.shape,
    }));

    let stream = BufWriter::new(&mut file);
    let mut writer = Writer::new(stream, &metadata, &entries).map_err(cannot_write)?;
    let size = |entry: &Entry| entry.format.size_of(entry.shape.iter().product()) as u64;
    let (mut done, total) = (0, entries.iter().map(size).sum());
    for (weight, entry) in weights.iter().zip(&entries) {
        let (rows, step) = (weight.rows(), BATCH.div_ceil(weight.width()));
        for start in (0..rows).step_by(step) {
            let data = weight.encode(start..rows.min(start + step), entry.format)?;
            writer.append(&data).map_err(cannot_write)?;
            done += data.len() as u64;
            progress(done, total);
        }
        weight.release();
    }
    writer.finish().map_err(cannot_write)?;
    file.finish().map_err(cannot_write)
}

/// Whether `out` is the source, another part of it, or one of the files of its checkpoint.
fn is_part_of(src: &Path, out: &Path) -> bool {
    let Ok(out) = out.canonicalize() else { return false };
    let files: Vec<PathBuf> = match checkpoint_folder(src) {
        Some(folder) => {
            let is_read = |file: &PathBuf| {
                ["safetensors", "json", "jinja"]
                    .iter()
                    .any(|end| file.extension() == Some(end.as_ref()))
            };
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.map(|entry| entry.path()).filter(is_read).collect()
        }
        None => match src.to_str() {
            Some(name) => gguf::parts(name).into_iter().map(PathBuf::from).collect(),
            None => vec![src.into()],
        },
    };
    files.iter().any(|file| file.canonicalize().is_ok_and(|file| file == out))
}

fn read(src: &Path) -> Result<(Metadata, Vec<Weight>), Error> {
    if let Some(part) = diffusion::convertible(src)? {
        return Ok(part);
    }
    if let Some(folder) = checkpoint_folder(src) {
        return checkpoint::read(folder, src);
    }
    let gguf = Gguf::open(src)?;
    gguf.require_supported()?;
    let weights = gguf.tensors().iter().cloned().map(Weight::from).collect();
    Ok((gguf.metadata, weights))
}

/// The folder of the checkpoint that `src` is, or is a file of.
fn checkpoint_folder(src: &Path) -> Option<&Path> {
    if src.is_file() && src.extension().is_some_and(|extension| extension == "safetensors") {
        return src.parent().filter(|folder| !folder.as_os_str().is_empty()).or(Some(".".as_ref()));
    }
    src.is_dir().then_some(src)
}
