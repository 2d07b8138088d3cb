//! Which of a repository's GGUF files a request means.

use std::collections::BTreeSet;

use super::Error;

const DEFAULT: &str = "Q4_K_M";

/// The file that `quant` names, or `None` if no file is a GGUF model at all.
pub fn gguf<'a>(
    id: &str,
    files: &'a [String],
    quant: Option<&str>,
) -> Result<Option<&'a str>, Error> {
    let models = Vec::from_iter(files.iter().map(String::as_str).filter(|file| is_model(file)));
    let wanted = quant.unwrap_or(DEFAULT);
    let matches = models.iter().filter(|file| mentions(file, wanted));
    let only = models.first().filter(|_| quant.is_none() && models.len() == 1);
    match matches.min_by_key(|file| (whole_name(file).is_some(), file.len())).or(only) {
        Some(&file) if whole_name(file).is_some() => Err(Error::Split(file.into())),
        None if !models.is_empty() => {
            let choices = BTreeSet::from_iter(models.into_iter().map(label));
            Err(Error::NoMatch {
                id: id.into(),
                quant: wanted.into(),
                choices: Vec::from_iter(choices),
            })
        }
        file => Ok(file.copied()),
    }
}

/// Vision projectors and importance matrices are GGUF files too.
fn is_model(file: &str) -> bool {
    let file = file.to_lowercase();
    file.ends_with(".gguf") && !file.contains("mmproj") && !file.ends_with("imatrix.gguf")
}

/// Whether a file's name holds all of `quant` and no more: Q6_K is not Q6_K_L, nor F16 BF16.
fn mentions(file: &str, quant: &str) -> bool {
    let (file, quant) = (file.to_lowercase(), quant.to_lowercase());
    file.match_indices(&quant).any(|(at, _)| {
        !file[..at].ends_with(char::is_alphanumeric)
            && !file[at + quant.len()..].starts_with(|c: char| c.is_alphanumeric() || c == '_')
    })
}

/// The `NAME` of a part called `NAME-00001-of-00003.gguf`.
fn whole_name(file: &str) -> Option<&str> {
    let (name, part) = file.rsplit_once("-of-")?.0.rsplit_once('-')?;
    (part.len() == 5 && part.bytes().all(|byte| byte.is_ascii_digit())).then_some(name)
}

/// What to ask for to get a file: by custom, the last word of its name.
fn label(file: &str) -> String {
    let name = whole_name(file).or(file.strip_suffix(".gguf")).unwrap_or(file);
    name.rsplit(['-', '.', '/']).next().unwrap_or(name).into()
}
