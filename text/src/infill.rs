//! Fill-in-the-middle: the prompt with which a code model writes what is missing between two texts.

use whipcrack_core::gguf::Metadata;

use super::{TextError, Tokenizer, vocabulary::Vocabulary};

/// What stands before another file's text, for a model that has no token for that.
const SNIPPET: &str = "\n\n--- snippet ---\n\n";

/// A gap in a file. Start from [`Infill::new`] and change fields. No control token is parsed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Infill {
    /// The text before the gap.
    pub prefix: String,
    /// The text after it.
    pub suffix: String,
    /// Other files of the project, each as a name and some text.
    pub files: Vec<(String, String)>,
    /// Whether the suffix comes before the prefix, as some models were trained.
    pub suffix_first: bool,
    /// The most tokens for the prompt. The other files are cut first, from their start, and then
    /// the text that is farthest from the gap.
    pub limit: Option<usize>,
}

/// A vocabulary's fill-in-the-middle tokens.
pub(super) struct Markers {
    /// Those before the prefix, the suffix and the middle.
    parts: Option<[u32; 3]>,
    repository: Option<u32>,
    file: Option<u32>,
    padding: Option<u32>,
}

impl Markers {
    /// Few files name them, so most are known by their spelling.
    pub fn find(metadata: &Metadata, vocabulary: &Vocabulary) -> Self {
        let find = |keys: &[&str], spellings: &str| {
            let named = |key| metadata.get::<u32>(&format!("tokenizer.ggml.{key}_token_id")).ok();
            let named = keys.iter().filter_map(named).find(|&id| (id as usize) < vocabulary.len());
            named.or_else(|| spellings.split(' ').find_map(|spelling| vocabulary.find(spelling)))
        };
        let prefix = find(
            &["fim_pre", "prefix"],
            "<|fim_prefix|> <fim_prefix> <fim-prefix> <｜fim▁begin｜> <|code_prefix|> ▁<PRE> <PRE>",
        );
        let suffix = find(
            &["fim_suf", "suffix"],
            "<|fim_suffix|> <fim_suffix> <fim-suffix> <｜fim▁hole｜> <|code_suffix|> ▁<SUF> <SUF>",
        );
        let middle = find(
            &["fim_mid", "middle"],
            "<|fim_middle|> <fim_middle> <fim-middle> <｜fim▁end｜> <|code_middle|> ▁<MID> <MID>",
        );
        Self {
            parts: (|| Some([prefix?, suffix?, middle?]))(),
            repository: find(&["fim_rep"], "<|fim_repo|> <|repo_name|> <reponame> <REPO>"),
            file: find(&["fim_sep"], "<|file_sep|>"),
            padding: find(&["fim_pad"], "<|fim_pad|> <fim_pad> <fim-pad> <PAD>"),
        }
    }

    /// Those that end a fill, and so any generation.
    pub fn ends(&self) -> impl Iterator<Item = u32> {
        [self.repository, self.file, self.padding].into_iter().flatten()
    }
}

impl Infill {
    /// With no other files, and no limit.
    pub fn new(prefix: impl Into<String>, suffix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), suffix: suffix.into(), ..Self::default() }
    }

    /// The prompt, in llama-server's layout.
    pub fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>, TextError> {
        let [before, after, middle] = tokenizer.infill.parts.ok_or(TextError::Infill)?;
        let bos = Vec::from_iter(tokenizer.bos().filter(|_| tokenizer.adds_bos()));
        let [prefix, suffix] =
            [&self.prefix, &self.suffix].map(|text| tokenizer.encode_bare(text, false));
        let project = self.project(tokenizer);

        // Beside BOS and the three markers, a quarter of the room is reserved for the suffix.
        let room = self.limit.unwrap_or(usize::MAX).saturating_sub(bos.len() + 3);
        let prefix = last(&prefix, room - suffix.len().min(room / 4));
        let suffix = &suffix[..suffix.len().min(room - prefix.len())];
        let project = last(&project, room - prefix.len() - suffix.len());

        let mut parts = [[&[before], prefix].concat(), [&[after], suffix].concat()];
        if self.suffix_first {
            parts.reverse();
        }
        Ok([&bos, project, &parts.concat(), &[middle]].concat())
    }

    /// The other files, and the heading of the one that has the gap.
    fn project(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let Markers { repository, file, .. } = tokenizer.infill;
        let text = |text: &str| tokenizer.encode_bare(text, false);
        let heading = |marker: Option<u32>, name: &str| {
            marker.map(|marker| [vec![marker], text(&format!("{name}\n"))].concat())
        };
        let mut tokens = heading(repository, "myproject").unwrap_or_default();
        for (name, content) in &self.files {
            tokens.extend(heading(file, name).unwrap_or_else(|| text(SNIPPET)));
            tokens.extend(text(content));
        }
        tokens.extend(heading(file, "filename").unwrap_or_default());
        tokens
    }
}

fn last(tokens: &[u32], count: usize) -> &[u32] {
    &tokens[tokens.len().saturating_sub(count)..]
}
