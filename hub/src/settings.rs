//! The environment variables that Hub clients have in common.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use whipcrack_core::cache::user_caches;
use whipcrack_text::read_text;

use super::Error;

/// Where the Hub and the caches are.
pub struct Settings {
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    /// The cache that is shared with other clients.
    pub downloads: PathBuf,
    /// The cache of converted models.
    pub conversions: PathBuf,
    /// A file for each of the shared cache's blobs that we downloaded. It lists the files of
    /// snapshots that hold the blob's contents in place of a link to it.
    pub receipts: PathBuf,
    /// Whether to try symbolic links. Windows grants them only to some users.
    pub symlinks: bool,
    /// Where other programs keep their models.
    pub llama_cpp: PathBuf,
    pub ollama: Vec<PathBuf>,
    pub lm_studio: Vec<PathBuf>,
    /// How long an answer about a repository or a file may take.
    pub query_timeout: Duration,
    /// How long a download may stall.
    pub download_timeout: Duration,
}

impl Settings {
    /// Reads the settings from `variable`. An empty variable counts as unset.
    pub fn new(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        let path = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let text = |name| path(name).map(|value| value.to_string_lossy().into_owned());
        let seconds = |name, default: u32| {
            let seconds = text(name).and_then(|text| text.parse().ok()).unwrap_or(default);
            Duration::from_secs(seconds.into())
        };
        let caches = user_caches(&variable).ok_or(Error::NoHome)?;
        let in_home =
            |folder: &str| std::env::home_dir().map(|it| it.join(folder)).unwrap_or_default();
        // The Hub's clients use `~/.cache` on Windows too.
        let hub_caches = path("XDG_CACHE_HOME").unwrap_or_else(|| in_home(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| hub_caches.join("huggingface"));
        let stored_token = || read_text(&path("HF_TOKEN_PATH").unwrap_or(home.join("token")));
        let token = text("HF_TOKEN").or_else(|| stored_token().ok()).unwrap_or_default();
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let offline = text("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.split_whitespace().next().map(String::from),
            offline: ["1", "on", "true", "yes"].contains(&offline.as_str()),
            downloads: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            conversions: caches.join("whipcrack/models"),
            receipts: caches.join("whipcrack/downloads"),
            symlinks: cfg!(unix),
            llama_cpp: path("LLAMA_CACHE").unwrap_or_else(|| caches.join("llama.cpp")),
            ollama: path("OLLAMA_MODELS").map_or_else(
                || vec![in_home(".ollama/models"), "/usr/share/ollama/.ollama/models".into()],
                |folder| vec![folder],
            ),
            lm_studio: vec![in_home(".lmstudio/models"), in_home(".cache/lm-studio/models")],
            query_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 10),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 60),
        })
    }
}
