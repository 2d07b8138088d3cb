//! What the routes know of a model, whether or not it is on the device.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::SystemTime;

use axum::http::StatusCode;
use whipcrack_engine::DryBreakers;

use crate::Settings;
use crate::error::ApiError;
use crate::hosting::{Catalog, Options};
use crate::server::{Server, locked};

/// Streams borrow its tokenizer, so it stays for as long as the process. There is one for each
/// version of a file that was asked for.
pub(crate) struct Model {
    pub server: &'static Server,
    pub settings: Settings,
    pub options: Options,
    /// The device and the context of its latest load.
    pub placement: Mutex<Option<(String, usize)>>,
    /// Its file's size and time of modification when it was opened.
    version: Option<(u64, SystemTime)>,
    /// DRY's breakers for the strings that a request last sent.
    dry_breakers: Mutex<(Vec<String>, DryBreakers)>,
}

impl Model {
    /// Positions in the context, which is known once it has been loaded.
    pub fn context(&self) -> usize {
        locked(&self.placement).as_ref().map_or(0, |&(_, context)| context)
    }

    /// Refuses a request for what the model is not loaded to do.
    pub fn require(&self, embeds: bool) -> Result<(), ApiError> {
        let message = match (embeds, self.options.embeds) {
            (true, false) => "this model generates text; to embed with it, start with --embeddings",
            (false, true) => "this model embeds text, and cannot generate",
            _ => return Ok(()),
        };
        Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, message))
    }

    /// Finding them reads the whole vocabulary, and a client sends the same ones every time.
    pub fn dry_breakers(&self, strings: Vec<String>) -> Result<DryBreakers, ApiError> {
        let mut last = locked(&self.dry_breakers);
        if last.0 != strings {
            let breakers = DryBreakers::new(&self.settings.tokenizer, &strings)?;
            *last = (strings, breakers);
        }
        Ok(last.1.clone())
    }
}

fn version(options: &Options) -> Option<(u64, SystemTime)> {
    let metadata = options.model_path.as_ref()?.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

/// The catalog, and the models that have been opened.
pub(crate) struct Models {
    pub catalog: Box<dyn Catalog>,
    /// The name of the only model, if every name is to mean that one.
    pub sole: Option<String>,
    opened: Mutex<HashMap<String, &'static Model>>,
    /// Held while one is being opened, so that it is opened once.
    opening: Mutex<()>,
}

impl Models {
    pub fn new(catalog: Box<dyn Catalog>, sole: Option<String>) -> Self {
        Self { catalog, sole, opened: Mutex::default(), opening: Mutex::default() }
    }

    /// This may read folders.
    pub fn names(&self) -> Vec<String> {
        self.sole.clone().map_or_else(|| self.catalog.names(), |name| vec![name])
    }

    pub fn opened(&self, name: &str) -> Option<&'static Model> {
        locked(&self.opened).get(name).copied()
    }

    /// The listed model of this name, or with no name the only one. This may read its file.
    pub fn open(
        &self,
        server: &'static Server,
        name: Option<&str>,
    ) -> Result<&'static Model, ApiError> {
        let names = self.names();
        let name = match (name, &names[..]) {
            (None, [only]) => only,
            (None, _) => return Err(ApiError::in_field("model", "name one from /v1/models")),
            (Some(name), _) => names.iter().find(|it| *it == name).ok_or_else(not_listed)?,
        };
        let _opening = locked(&self.opening);
        if let Some(model) = self.opened(name).filter(|it| it.version == version(&it.options)) {
            return Ok(model);
        }
        let (settings, options) = self.catalog.open(name).map_err(|fault| {
            ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, format!("{name} cannot run: {fault}"))
        })?;
        Ok(self.remember(server, settings, options))
    }

    pub fn remember(
        &self,
        server: &'static Server,
        settings: Settings,
        options: Options,
    ) -> &'static Model {
        let model: &Model = Box::leak(Box::new(Model {
            server,
            settings,
            version: version(&options),
            options,
            placement: Mutex::default(),
            dry_breakers: Mutex::new((Vec::new(), DryBreakers::NONE)),
        }));
        locked(&self.opened).insert(model.settings.name.clone(), model);
        model
    }
}

pub(crate) fn not_listed() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "there is no model of this name; /v1/models lists them")
        .with("param", "model")
        .with("code", "model_not_found")
}
