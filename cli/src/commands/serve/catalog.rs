//! The models that a server offers, set up by its flags.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use whipcrack_engine::hub::{self, Local};
use whipcrack_engine::{Pooling, TextError};
use whipcrack_server::Settings;
use whipcrack_server::hosting::{Catalog, Engine, Fault, Options, Sole};

use super::Serve;
use crate::sampling::Usually;
use crate::{embedding, vision};

pub struct Models {
    flags: Serve,
    /// The file of `-m` or `-hf`.
    sole: Option<PathBuf>,
}

impl Models {
    pub fn new(flags: Serve) -> Result<Self> {
        let source = &flags.setup.source;
        let sole =
            (source.is_given() && !flags.makes_images()).then(|| source.path()).transpose()?;
        if let Some(folder) = &flags.models_dir {
            ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        }
        Ok(Self { flags, sole })
    }

    /// Loads the only model, or says how many there are to choose from.
    pub fn start(&self) -> Result<Option<Sole>> {
        if self.flags.makes_images() {
            return Ok(None);
        }
        let Some(path) = &self.sole else {
            let count = self.listed().len();
            ensure!(
                count > 0 || self.flags.models_dir.is_some(),
                "there is no model on this machine; name one with -m or -hf"
            );
            eprintln!(
                "{count} models are listed at /v1/models, and load when a request names them"
            );
            return Ok(None);
        };
        let file_name = || path.file_name().unwrap_or_default().to_string_lossy().into();
        let listed = self.flags.setup.source.model.as_ref().filter(|name| !name.exists());
        let name = self.flags.alias.clone().or(listed.map(|name| name.to_string_lossy().into()));
        let (settings, options) = self.settings(name.unwrap_or_else(file_name), path)?;
        let engine = self.engine(&settings, &options)?;
        Ok(Some((settings, options, engine)))
    }

    fn listed(&self) -> Vec<Local> {
        if self.flags.makes_images() {
            return Vec::new();
        }
        match &self.flags.models_dir {
            Some(folder) => hub::in_folder(folder),
            None => hub::local().unwrap_or_default(),
        }
    }

    fn settings(&self, name: String, path: &Path) -> Result<(Settings, Options)> {
        let flags = &self.flags;
        let model = flags.setup.source.open_at(path)?;
        flags.sampling.check(&model)?;
        let tokenizer = model.tokenizer()?;
        let mut options = flags.defaults.clone().options(&tokenizer)?;
        options.spm_infill = flags.spm_infill;
        // With -m, a decoder that was trained to embed generates unless it is told otherwise.
        let by_file =
            if self.sole.is_some() { model.is_encoder() } else { model.is_for_embeddings() };
        options.embeds = flags.embeddings || flags.reranking || by_file;
        options.embedding_norm = Some(flags.embedding.embd_normalize);
        // The projectors at the top of a folder of models could be any one's.
        let is_apart = self.sole.is_none() && path.parent() != flags.models_dir.as_deref();
        let find = || {
            if is_apart {
                Ok(hub::projector_beside(path))
            } else {
                vision::fetch(&flags.setup.source)
            }
        };
        if !options.embeds {
            options.projector = flags.vision.open(&model, find)?;
        }
        options.model_path = Some(path.into());
        options.trained_context = Some(model.trained_context());
        // Only the model's own template fails with these types. Completions can do without it.
        let template = flags.template_flags.template(&model).or_else(|error| {
            let Some(TextError::Template(cause) | TextError::TemplateName(cause)) =
                error.downcast_ref()
            else {
                return Err(error);
            };
            let cause = format!("the model's chat template does not compile: {cause}");
            let cause = cause + "; chat needs another, from --chat-template-file";
            tracing::warn!("{cause}");
            options.template_error = Some(cause);
            Ok(None)
        })?;
        let mut sampling = flags.sampling.unseeded(model.metadata(), Usually::Sampled);
        sampling.dry_breakers = flags.sampling.breakers(&tokenizer)?;
        let settings = Settings {
            name,
            tokenizer,
            template,
            vocabulary: model.vocabulary(),
            sampling,
            seed: flags.sampling.seed(),
            max_tokens: flags.length.tokens(),
            parallel: flags.parallel,
            queue: flags.max_queue.into(),
            api_keys: Vec::new(),
            origins: Vec::new(),
        };
        Ok((settings, options))
    }

    fn engine(&self, settings: &Settings, served: &Options) -> Result<Engine> {
        let Serve { setup, parallel, all_logits, cache_ram, speculation, .. } = &self.flags;
        let model =
            setup.source.open_at(served.model_path.as_deref().context("it has no file")?)?;
        if served.embeds {
            let pooling = self.flags.reranking.then_some(Pooling::Rank);
            let embedder =
                embedding::start(setup, &model, pooling.or(self.flags.embedding.pooling))?;
            eprintln!("embedding texts of up to {} tokens", embedder.blueprint().context());
            return Ok(Engine::Embedder(embedder.into()));
        }
        let model = vision::with(model, served.projector.clone())?;
        let mut options = setup.options(&model);
        (options.sequences, options.all_logits) = (*parallel, *all_logits);
        options.host_cache = usize::try_from(*cache_ram).map_or(usize::MAX, |mib| mib << 20);
        let scheduler = speculation.start(&model, &settings.tokenizer, options)?;
        let context = scheduler.blueprint().context();
        eprintln!("a context of {context} tokens, shared by up to {parallel} requests");
        Ok(scheduler.into())
    }
}

impl Catalog for Models {
    fn names(&self) -> Vec<String> {
        self.listed().into_iter().map(|model| model.name).collect()
    }

    fn open(&self, name: &str) -> Result<(Settings, Options), Fault> {
        let listed = || self.listed().into_iter().find(|it| it.name == name).map(|it| it.path);
        let path = self.sole.clone().or_else(listed).context("its file is gone")?;
        Ok(self.settings(name.into(), &path)?)
    }

    fn load(&self, settings: &Settings, options: &Options) -> Result<Engine, Fault> {
        Ok(self.engine(settings, options)?)
    }
}
