//! Which of a repository's GGUF files a request means.

use std::collections::BTreeSet;

use whipcrack_core::gguf::parts;

use super::Error;

/// What is taken when nothing is asked for, in this order.
const DEFAULTS: [&str; 3] = ["Q4_K_M", "Q4_K_XL", "Q8_0"];
/// How the names start of models that only draft for the one beside them.
const DRAFTERS: [&str; 3] = ["mtp-", "dflash-", "eagle3-"];

/// The parts of the file that `quant` names, or `None` if no file is a GGUF model at all.
pub fn gguf(id: &str, files: &[String], quant: Option<&str>) -> Result<Option<Vec<String>>, Error> {
    let models =
        BTreeSet::from_iter(files.iter().filter(|file| is_model(file)).map(|file| parts(file)));
    let wanted = if quant.is_some() { quant.as_slice() } else { &DEFAULTS };
    let best = |wanted: &&str| {
        let matches = models.iter().filter(|parts| mentions(&parts[0], wanted));
        matches.min_by_key(|parts| (parts.len(), parts[0].len()))
    };
    // A drafter is had by its whole name.
    let named = quant
        .filter(|name| name.ends_with(".gguf") && files.iter().any(|it| it == name))
        .map(parts);
    let only = models.first().filter(|_| quant.is_none() && models.len() == 1);
    match named.as_ref().or(wanted.iter().find_map(best)).or(only) {
        Some(parts) => match parts.iter().find(|part| !files.contains(part)) {
            Some(part) => Err(Error::MissingPart { id: id.into(), part: part.clone() }),
            None => Ok(Some(parts.clone())),
        },
        None if models.is_empty() => Ok(None),
        None => {
            let choices = BTreeSet::from_iter(models.iter().map(|parts| label(&parts[0])));
            Err(Error::NoMatch {
                id: id.into(),
                quant: wanted[0].into(),
                choices: Vec::from_iter(choices),
            })
        }
    }
}

/// Whether a file's name is that of a model. Vision projectors, drafters and importance matrices are
/// GGUF files too.
pub fn is_model(file: &str) -> bool {
    let file = file.to_lowercase();
    let name = file.rsplit('/').next().unwrap_or_default();
    let is_drafter = DRAFTERS.iter().any(|start| name.starts_with(start));
    file.ends_with(".gguf")
        && !is_drafter
        && !file.contains("mmproj")
        && !file.ends_with("imatrix.gguf")
}

/// Whether a file's name holds all of `quant` and no more: Q6_K is not Q6_K_L, nor F16 BF16.
fn mentions(file: &str, quant: &str) -> bool {
    let (file, quant) = (file.to_lowercase(), quant.to_lowercase());
    file.match_indices(&quant).any(|(at, _)| {
        !file[..at].ends_with(char::is_alphanumeric)
            && !file[at + quant.len()..].starts_with(|c: char| c.is_alphanumeric() || c == '_')
    })
}

/// The `QUANT` that selects a file: by convention, the last word of its name.
pub fn label(file: &str) -> String {
    stem(file).rsplit(['-', '.', '/']).next().unwrap_or(file).into()
}

/// A model's file or its first part, without the ending.
pub fn stem(file: &str) -> &str {
    let name = file.strip_suffix(".gguf").unwrap_or(file);
    name.rsplit_once("-00001-of-").map_or(name, |(name, _)| name)
}

/// The vision projector among some files, in the smallest type that loses nothing.
pub fn projector(files: &[String]) -> Option<&String> {
    const TYPES: [&str; 4] = ["F16", "BF16", "F32", "Q8_0"];
    let rank =
        |file: &&String| TYPES.iter().position(|it| mentions(file, it)).unwrap_or(TYPES.len());
    files.iter().filter(|file| is_projector(file)).min_by_key(|file| (rank(file), *file))
}

pub fn is_projector(file: &str) -> bool {
    file.ends_with(".gguf") && file.to_lowercase().contains("mmproj")
}
