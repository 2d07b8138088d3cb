//! A Hugging Face checkpoint, as the metadata and the weights of a GGUF file.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use whipcrack_core::gguf::Metadata;
use whipcrack_core::safetensors;
use whipcrack_core::tensor::Tensor;

use super::config::Config;
use super::dialect::Dialect;
use super::experts::Experts;
use super::tensors::{Renamer, Tensors};
use super::{Error, Keys, Weight, bert, pooling, vocabulary};
use crate::families::{self, Family};
use crate::forward::Pattern;
use whipcrack_text::read_text;

/// The folder that describes a checkpoint.
#[derive(Clone, Copy)]
pub struct Folder<'a>(pub &'a Path);

/// Reads the checkpoint in `folder`, taking its tensors from `src`: that folder, or a file in it.
pub fn read(folder: &Path, src: &Path) -> Result<(Metadata, Vec<Weight>), Error> {
    let is_shard = src.file_name().is_some_and(|name| {
        let shards = safetensors::shards(&folder.join(safetensors::INDEX));
        shards.is_ok_and(|shards| shards.iter().any(|shard| name == shard.as_str()))
    });
    let (src, folder) = (if is_shard { folder } else { src }, Folder(folder));
    let json: Value = folder.required("config.json")?;
    family(&json)?;
    describe(folder, &json, safetensors::open(src)?)
}

/// The same for tensors and a configuration at hand. The folder has the rest.
pub fn describe(
    folder: Folder,
    json: &Value,
    tensors: Vec<Tensor>,
) -> Result<(Metadata, Vec<Weight>), Error> {
    let (family, dialect) = family(json)?;
    let mut metadata = Metadata::default();
    metadata.insert("general.architecture", family.architecture);
    if let Some(name) = folder.model_name() {
        metadata.insert("general.name", name);
    }
    let keys = &mut Keys { family: family.architecture, metadata: &mut metadata };
    if matches!(family.pattern, Pattern::Encoder) {
        let weights = bert::read(folder, tensors, keys)?;
        return Ok((metadata, weights));
    }

    let mut json = language_model(json, (dialect.defaults)());
    // A decoder can still generate, whatever else its folder makes of it.
    let is_embedder = pooling::describe(folder, keys).unwrap_or(false);
    let unused = Tensors::new(tensors)?;
    if is_embedder && !unused.has("lm_head") {
        json["tie_word_embeddings"] = true.into();
    }
    let config = Config::deserialize(&json).map_err(|e| folder.fault("config.json", e))?;
    (dialect.check)(&config)?;
    let experts = dialect.mixture.map_or(Ok(None), |mixture| Experts::read(mixture, &config))?;
    let experts = experts.as_ref();
    let mut weights = Vec::new();
    for weight in (Renamer { family, dialect, config: &config, experts, unused }).weights()? {
        weights.extend((dialect.split)(&config, weight)?);
    }

    config.describe(dialect.activation, experts, keys)?;
    let rotated = (dialect.finish)(&config, &mut weights, keys)?;
    let divisors = config.rope().describe(rotated, rotated < config.head_size(), keys)?;
    vocabulary::describe(folder, &json, weights[0].rows(), &mut metadata)?;
    if is_embedder {
        vocabulary::end_as_template(folder, &mut metadata)?;
    }
    for (name, divisors) in divisors {
        weights.push(Tensor::from_f32(name, &[divisors.len()], &divisors).into());
    }
    Ok((metadata, weights))
}

/// Fails unless the `config.json` in `folder` is that of a family that can be converted.
pub fn check_family(folder: &Path) -> Result<(), Error> {
    family(&Folder(folder).required("config.json")?).map(drop)
}

fn family(config: &Value) -> Result<(&'static Family, &'static Dialect), Error> {
    let class = config["architectures"][0].as_str().unwrap_or("an unnamed architecture");
    let Some(family) = families::all().find(|family| family.classes.contains(&class)) else {
        let known = Vec::from_iter(families::all().flat_map(|family| family.classes).copied());
        return Err(Error::Unsupported(format!("{class}, only {}", known.join(", "))));
    };
    let (dialect, quantization) = (Dialect::of(family, class), &config["quantization_config"]);
    let method = quantization["quant_method"].as_str().unwrap_or("an unnamed method");
    if !quantization.is_null() && method != "fp8" && dialect.quantization != Some(method) {
        let what = format!("a checkpoint that is already quantized ({method})");
        return Err(Error::Unsupported(what));
    }
    Ok((family, dialect))
}

/// The settings of the language model, which are nested if the checkpoint also sees or hears.
fn language_model(config: &Value, mut defaults: Value) -> Value {
    let stated = [config, &config["text_config"]].into_iter().filter_map(Value::as_object);
    for (name, value) in stated.flatten().filter(|(_, value)| !value.is_null()) {
        defaults[name] = value.clone();
    }
    defaults
}

impl Folder<'_> {
    /// The text of a file that may be absent.
    pub fn text(self, name: &str) -> Result<Option<String>, Error> {
        let path = self.0.join(name);
        Ok(path.exists().then(|| read_text(&path)).transpose()?)
    }

    /// The contents of a JSON file that may be absent.
    pub fn optional<T: DeserializeOwned>(self, name: &str) -> Result<Option<T>, Error> {
        let parsed = self.text(name)?.map(|text| serde_json::from_str(&text));
        parsed.transpose().map_err(|e| self.fault(name, e))
    }

    /// The contents of a JSON file.
    pub fn required<T: DeserializeOwned>(self, name: &str) -> Result<T, Error> {
        self.optional(name)?.ok_or_else(|| self.fault(name, "no such file"))
    }

    fn fault(self, name: &str, fault: impl ToString) -> Error {
        Error::Description { path: self.0.join(name), fault: fault.to_string() }
    }

    /// The folder's name; in the Hugging Face cache, its repository's.
    fn model_name(self) -> Option<String> {
        let path = self.0.canonicalize().ok()?;
        let names = Vec::from_iter(path.iter().filter_map(|name| name.to_str()));
        match names[..] {
            [.., repository, "snapshots", _] => repository.rsplit("--").next().map(String::from),
            _ => names.last().map(|&name| name.into()),
        }
    }
}
