//! Deltas put together: a whole reply, or what one event of a stream holds.

use serde_json::{Value, json};
use whipcrack_engine::completion::{Delta, StopReason, Usage};
use whipcrack_engine::{Call, LogProbabilities, Tokenizer};

#[derive(Default)]
pub(crate) struct Output {
    pub blocks: Vec<Block>,
    /// The prompt's tokens, if they are echoed.
    pub echo: Vec<Token>,
    pub tokens: Vec<Token>,
    /// Absent until the reply has finished.
    pub reason: Option<StopReason>,
    pub usage: Usage,
    /// Characters of text so far.
    written: usize,
}

pub(crate) enum Block {
    Thinking(String),
    Text(String),
    /// One with no name has more arguments for a call of an earlier output.
    Call(Call),
}

/// What a delta does to a reply, for the protocols that announce each block by its index.
pub(crate) enum Change {
    Started,
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
    Finished,
}

pub(crate) struct Token {
    pub id: u32,
    /// Characters of text before it.
    pub offset: usize,
    pub log_probabilities: Option<LogProbabilities>,
}

impl Output {
    pub fn push(&mut self, delta: Delta) {
        if let Delta::Text(text) = &delta {
            self.written += text.chars().count();
        }
        match (delta, self.blocks.last_mut()) {
            (Delta::Thinking(more), Some(Block::Thinking(text)))
            | (Delta::Text(more), Some(Block::Text(text)))
            | (Delta::Arguments(more), Some(Block::Call(Call { arguments: text, .. }))) => {
                *text += &more;
            }
            (Delta::Thinking(text), _) => self.blocks.push(Block::Thinking(text)),
            (Delta::Text(text), _) => self.blocks.push(Block::Text(text)),
            (Delta::Call { id, name }, _) => {
                self.blocks.push(Block::Call(Call { id, name, arguments: String::new() }));
            }
            (Delta::Arguments(arguments), _) => {
                let (id, name) = Default::default();
                self.blocks.push(Block::Call(Call { id, name, arguments }));
            }
            (Delta::PromptToken { token, log_probabilities }, _) => {
                self.echo.push(Token { id: token, offset: 0, log_probabilities });
            }
            (Delta::Token { token, log_probabilities }, _) => {
                self.tokens.push(Token { id: token, offset: self.written, log_probabilities });
            }
            (Delta::Finished { reason, usage }, _) => {
                (self.reason, self.usage) = (Some(reason), usage);
            }
            _ => {}
        }
    }

    /// Like [`push`](Self::push), but says what has changed.
    pub fn follow(&mut self, delta: Delta) -> Vec<Change> {
        let (count, finishes) = (self.blocks.len(), matches!(delta, Delta::Finished { .. }));
        let more = match &delta {
            Delta::Started => return vec![Change::Started],
            Delta::Thinking(more) | Delta::Text(more) | Delta::Arguments(more) => {
                Some(more.clone())
            }
            _ => None,
        };
        self.push(delta);
        let opens = self.blocks.len() > count;
        let changes = [
            count.checked_sub(1).filter(|_| opens || finishes).map(Change::Closed),
            opens.then_some(Change::Opened(count)),
            more.map(|more| Change::Grew(self.blocks.len() - 1, more)),
            finishes.then_some(Change::Finished),
        ];
        changes.into_iter().flatten().collect()
    }

    /// Takes what it holds. Offsets go on from there.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self { written: self.written, ..Self::default() })
    }

    /// All the text, without thinking or calls.
    pub fn text(&self) -> String {
        let texts = self.blocks.iter().filter_map(|block| match block {
            Block::Text(text) => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }

    /// The generated tokens that have log-probabilities, as chat completions list them.
    pub fn log_probabilities(&self, tokenizer: &Tokenizer) -> impl Iterator<Item = Value> {
        let entry = move |&(id, logprob): &(u32, f32)| {
            let bytes = tokenizer.piece(id);
            let token = String::from_utf8_lossy(&bytes);
            json!({"id": id, "token": token, "bytes": bytes, "logprob": logprob})
        };
        let listed = move |token: &Token| {
            let values = token.log_probabilities.as_ref()?;
            let mut chosen = entry(&(token.id, values.chosen));
            chosen["top_logprobs"] = values.likeliest.iter().map(entry).collect();
            Some(chosen)
        };
        self.tokens.iter().filter_map(listed)
    }
}

impl Extend<Delta> for Output {
    fn extend<I: IntoIterator<Item = Delta>>(&mut self, deltas: I) {
        deltas.into_iter().for_each(|delta| self.push(delta));
    }
}

/// That of several choices, of which `copies` in a row have one prompt.
pub(crate) fn total(usages: impl Iterator<Item = Usage>, copies: usize) -> Usage {
    let mut total = Usage::default();
    for (index, usage) in usages.enumerate() {
        if index % copies == 0 {
            total.prompt += usage.prompt;
            total.cached += usage.cached;
            total.prefill += usage.prefill;
        }
        total.generated += usage.generated;
        total.thinking += usage.thinking;
        total.decode = total.decode.max(usage.decode);
    }
    total
}

/// As llama-server reports them.
pub(crate) fn timings(usage: &Usage) -> Value {
    let computed = usage.prompt - usage.cached;
    let [prefill, decode] = [usage.prefill, usage.decode].map(|time| 1e3 * time.as_secs_f64());
    json!({
        "cache_n": usage.cached,
        "prompt_n": computed,
        "prompt_ms": prefill,
        "prompt_per_token_ms": prefill / computed.max(1) as f64,
        "prompt_per_second": usage.prefill_rate(),
        "predicted_n": usage.generated,
        "predicted_ms": decode,
        "predicted_per_token_ms": decode / usage.generated.saturating_sub(1).max(1) as f64,
        "predicted_per_second": usage.decode_rate(),
    })
}
