//! What a scheduler is asked for, and what it answers.

use crate::session::check_tokens;
use crate::vision::spans;
use crate::{Error, Grammar, LogProbabilities, Picture, Sampling};

/// A prompt to continue. Start from [`Request::new`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The whole prompt, of which only the part that is not cached is computed.
    pub prompt: Vec<u32>,
    /// The most tokens to generate; by default, as many as the context holds.
    pub max_tokens: Option<usize>,
    /// How they are picked.
    pub sampling: Sampling,
    /// The tokens that end it, usually the [tokenizer's](crate::Tokenizer::ends).
    pub ends: Vec<u32>,
    /// What the generated text must be.
    pub grammar: Option<Grammar>,
    /// Whether each token of the prompt but the first comes as an [`Event::Token`], before the
    /// generated ones. If the sampling asks for log-probabilities, nothing is taken from the cache,
    /// and without [`Options::all_logits`](crate::Options::all_logits) a chunk is one token.
    pub echo: bool,
    /// Whether the prompt may come from the cache, as by default. It changes no token.
    pub cache_prompt: bool,
    /// The images whose tokens are in the prompt.
    #[doc(hidden)]
    pub pictures: Vec<Picture>,
}

impl Request {
    /// Greedy, with no end but the context's.
    pub fn new(prompt: Vec<u32>) -> Self {
        Self {
            prompt,
            max_tokens: None,
            sampling: Sampling::GREEDY,
            ends: Vec::new(),
            grammar: None,
            echo: false,
            cache_prompt: true,
            pictures: Vec::new(),
        }
    }

    /// Whether a model with a vocabulary and a context of these sizes can run it.
    pub fn check(&self, vocabulary: usize, context: usize) -> Result<(), Error> {
        let mut text = self.prompt.clone();
        spans(&self.prompt, &self.pictures)
            .into_iter()
            .for_each(|span| text[span.positions].fill(0));
        check_tokens(&text, vocabulary)?;
        if self.echo && !self.pictures.is_empty() {
            return Err(Error::Invalid("a prompt with images cannot be echoed".into()));
        }
        if self.prompt.len() > context {
            return Err(Error::ContextFull { needed: self.prompt.len(), available: context });
        }
        self.sampling.clone().checked(vocabulary).map(drop)
    }
}

/// What happens to a request: it starts, has its tokens, and then finishes or fails.
#[derive(Debug)]
pub enum Event {
    /// Its turn has come.
    Started {
        /// How many of the prompt's tokens need not be computed.
        cached: usize,
    },
    /// It has another token.
    Token {
        /// The token, which may be one of [`Request::ends`].
        token: u32,
        /// Present if the [sampling](Sampling::log_probabilities) asks for them.
        log_probabilities: Option<LogProbabilities>,
    },
    /// It has had its last token.
    Finished(Finish),
    /// It cannot go on. Other requests are not affected.
    Failed(Error),
}

/// Why a request has no more tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The last was one of [`Request::ends`].
    End,
    /// It has had [`Request::max_tokens`].
    Length,
    /// It fills the context.
    Context,
}
