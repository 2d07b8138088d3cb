//! The nodes that are known, and a workflow in the form of ComfyUI's API.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

/// Each class, with the inputs that the editor keeps as a list of values. An empty name is a control
/// of the editor's own.
const CLASSES: &[(&str, &[&str])] = &[
    ("UNETLoader", &["unet_name", "weight_dtype"]),
    ("UnetLoaderGGUF", &["unet_name"]),
    ("UnetLoaderGGUFAdvanced", &["unet_name"]),
    ("CLIPLoader", &["clip_name", "type"]),
    ("CLIPLoaderGGUF", &["clip_name", "type"]),
    ("VAELoader", &["vae_name"]),
    ("CLIPTextEncode", &["text"]),
    ("ConditioningZeroOut", &[]),
    ("EmptySD3LatentImage", &["width", "height", "batch_size"]),
    ("EmptyLatentImage", &["width", "height", "batch_size"]),
    ("ResolutionSelector", &["aspect_ratio", "megapixels", "multiple"]),
    ("ModelSamplingAuraFlow", &["shift"]),
    ("KSampler", &["seed", "", "steps", "cfg", "sampler_name", "scheduler", "denoise"]),
    ("VAEDecode", &[]),
    ("VAEDecodeTiled", &[]),
    ("SaveImage", &["filename_prefix"]),
    ("SaveImageAdvanced", &["filename_prefix", "format"]),
    ("PreviewImage", &[]),
    ("PrimitiveInt", &["value"]),
    ("PrimitiveFloat", &["value"]),
    ("PrimitiveString", &["value"]),
    ("PrimitiveStringMultiline", &["value"]),
];

/// By id.
pub type Nodes = BTreeMap<String, Node>;

#[derive(Deserialize)]
pub struct Node {
    pub class_type: String,
    /// Each is a value, or a link: a node's id and the number of its output.
    #[serde(default)]
    pub inputs: Map<String, Value>,
}

/// `None` if the class is not known.
pub fn widgets(class: &str) -> Option<&'static [&'static str]> {
    CLASSES.iter().find(|(name, _)| *name == class).map(|(_, widgets)| *widgets)
}
