//! Conversion of a Hugging Face checkpoint, or of a GGUF file, to a GGUF file of a chosen type.
//!
//! Either source becomes metadata and a list of [`Weight`]s. [`FileType`] picks a format for each,
//! and their rows stream from the mapped source to the output, a batch at a time.

mod checkpoint;
mod config;
mod dialect;
mod error;
mod file_type;
mod rope;
mod vocabulary;
mod weight;

use std::fs::{self, Permissions};
use std::io::{self, BufWriter};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use whipcrack_core::gguf::{Entry, Gguf, Metadata, Writer};

pub(crate) use self::checkpoint::check_family;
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
    if fs::canonicalize(src).is_ok_and(|src| fs::canonicalize(out).is_ok_and(|out| src == out)) {
        return Err(Error::SameFile(out.into()));
    }
    let cannot_write = |cause| Error::Write { path: out.into(), cause };
    if out.exists() && !out.is_file() {
        return Err(cannot_write(io::Error::other("it is not a regular file")));
    }
    let (mut metadata, weights) = read(src)?;
    metadata.insert("general.file_type", kind.id());
    metadata.insert("general.quantization_version", 2_u32);
    let entries = weights.iter().zip(kind.formats(&weights));
    let entries = Vec::from_iter(entries.map(|(Weight { tensor, .. }, format)| Entry {
        name: &tensor.name,
        format,
        shape: &tensor.shape,
    }));

    let file = tempfile::Builder::new()
        .prefix("converting-")
        .suffix(".partial")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder_of(out))
        .map_err(|cause| cannot_write(cause.kind().into()))?;
    let stream = BufWriter::new(file.as_file());
    let mut writer = Writer::new(stream, &metadata, &entries).map_err(cannot_write)?;
    let size = |entry: &Entry| entry.format.size_of(entry.shape.iter().product()) as u64;
    let (mut done, total) = (0, entries.iter().map(size).sum());
    for (weight, entry) in weights.iter().zip(&entries) {
        let (rows, step) = (weight.tensor.rows(), BATCH.div_ceil(weight.tensor.width()));
        for start in (0..rows).step_by(step) {
            let data = weight.encode(start..rows.min(start + step), entry.format)?;
            writer.append(&data).map_err(cannot_write)?;
            done += data.len() as u64;
            progress(done, total);
        }
    }
    writer.finish().and_then(|stream| stream.get_ref().sync_all()).map_err(cannot_write)?;
    file.persist(out).map(drop).map_err(|failure| cannot_write(failure.error))
}

fn read(src: &Path) -> Result<(Metadata, Vec<Weight>), Error> {
    if src.is_dir() {
        return checkpoint::read(src, src);
    }
    if src.is_file() && src.extension().is_some_and(|extension| extension == "safetensors") {
        return checkpoint::read(folder_of(src), src);
    }
    let gguf = Gguf::open(src)?;
    gguf.require_supported()?;
    let weights = gguf.tensors().iter().map(|t| Weight { tensor: t.clone(), interleave: None });
    let weights = weights.collect();
    Ok((gguf.metadata, weights))
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
