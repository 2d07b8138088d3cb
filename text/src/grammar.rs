//! Constrained decoding, with llguidance.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, panic, thread};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use super::budget::Budget;
use super::schema::Normal;
use super::thinking::Splitter;
use super::{TextError, Tokenizer, gbnf, schema};
use whipcrack_core::Error;

/// llguidance refills its lexer's fuel only when it computes a mask, and masks are computed only
/// after a rejected token. So one is forced at this interval.
const TOKENS_PER_REFUEL: usize = 128;

/// An object's optional properties take a few items each, and llguidance's own limits allow only
/// hundreds.
const MAX_ITEMS_IN_ROW: usize = 20_000;
const MAX_ITEMS_PER_MASK: usize = 2_000_000;

/// How many distinct relaxations are remembered, so as to log each once.
const MAX_REPORTS: usize = 1024;
/// Where such a message is cut, as it quotes the request's own keys.
const MAX_REPORT_BYTES: usize = 2000;

/// The whitespace that may stand between JSON's tokens. Given no bound, a small model can generate
/// it forever.
pub(super) const JSON_WHITESPACE: &str = r"\x20|\x0A[\x20\x09]{0,40}";

/// A constraint on the text that a request generates. The end of generation is allowed only once
/// the text is complete.
#[derive(Clone)]
pub struct Grammar {
    matcher: Box<Matcher>,
    vocabulary: usize,
    ends: Vec<u32>,
    followed: usize,
    tokens: TokEnv,
    budget: Option<Box<Budget>>,
}

impl Grammar {
    /// JSON that fits a schema. What cannot be enforced is relaxed, and logged.
    pub fn json(tokenizer: &Tokenizer, schema: &Value) -> Result<Self, TextError> {
        Self::new(tokenizer, format!("start: {}", answer_rule(schema, false)?))
    }

    /// Like [`json`](Self::json), but what cannot be enforced is an error.
    pub fn strict_json(tokenizer: &Tokenizer, schema: &Value) -> Result<Self, TextError> {
        Self::new(tokenizer, format!("start: {}", answer_rule(schema, true)?))
    }

    /// Text that fits a grammar in llama.cpp's GBNF, from its rule `root`.
    pub fn gbnf(tokenizer: &Tokenizer, source: &str) -> Result<Self, TextError> {
        match Self::new(tokenizer, format!("start: gbnf\n{}", gbnf::to_lark(source)?)) {
            Err(TextError::Schema(cause)) => Err(TextError::Grammar(cause)),
            other => other,
        }
    }

    /// Moves past the text with which the reply already starts, if the grammar allows it.
    pub(super) fn skip(&mut self, text: &str) -> bool {
        let tokens = self.tokens.tok_trie().greedy_tokenize(text.as_bytes());
        tokens.into_iter().all(|token| self.follow(token).unwrap_or(false))
    }

    /// Closes the thinking after this many tokens of it.
    pub(super) fn limit_thinking(&mut self, tokens: usize, splitter: Splitter) {
        self.budget = Some(Budget::new(tokens, splitter, self.tokens.tok_trie()).into());
    }

    fn forced(&self) -> Option<u32> {
        self.budget.as_ref()?.forced()
    }

    /// Compiles a grammar in llguidance's dialect of Lark.
    pub(super) fn new(tokenizer: &Tokenizer, lark: String) -> Result<Self, TextError> {
        let factory = tokenizer.grammars.get_or_init(|| factory(tokenizer));
        let factory = factory.as_ref().map_err(|cause| TextError::Vocabulary(cause.clone()))?;
        let matcher = with_large_stack(|| {
            let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
            // Some errors show only when the first mask is computed.
            matcher.compute_mask_or_eos().map_err(|error| TextError::Schema(summary(error)))?;
            Ok(matcher)
        })?;
        Ok(Self {
            matcher: matcher.into(),
            vocabulary: tokenizer.len(),
            ends: tokenizer.ends().into(),
            followed: 0,
            tokens: factory.tok_env().clone(),
            budget: None,
        })
    }

    /// Consumes a token if the grammar allows it, and returns whether it did.
    #[doc(hidden)]
    pub fn follow(&mut self, token: u32) -> Result<bool, Error> {
        self.followed += 1;
        if self.followed.is_multiple_of(TOKENS_PER_REFUEL) {
            self.matcher.compute_mask_or_eos().map_err(failure)?;
        }
        if self.forced().is_some_and(|forced| forced != token) {
            Ok(false)
        } else if self.ends.contains(&token) {
            self.matcher.is_accepting().map_err(failure)
        } else if (token as usize) < self.vocabulary {
            let is_allowed = self.matcher.try_consume_tokens(&[token]).map_err(failure)? == 1;
            if is_allowed && let Some(budget) = &mut self.budget {
                budget.spend(token, self.tokens.tok_trie());
            }
            Ok(is_allowed)
        } else {
            Ok(false)
        }
    }

    /// Sets the logits of the tokens that may not come next to negative infinity.
    #[doc(hidden)]
    pub fn rule_out(&mut self, logits: &mut [f32]) -> Result<(), Error> {
        let mask = self.matcher.compute_mask_or_eos().map_err(failure)?;
        for (token, logit) in logits.iter_mut().enumerate() {
            let is_other = self.forced().is_some_and(|forced| forced as usize != token);
            if token >= self.vocabulary || !mask.get(token) || is_other {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grammar").finish_non_exhaustive()
    }
}

/// The right side of a rule for an answer that fits a schema.
pub(super) fn answer_rule(schema: &Value, is_strict: bool) -> Result<String, TextError> {
    let Normal { schema, relaxed } = with_large_stack(|| Normal::answer(schema))?;
    report("the answer", &relaxed, is_strict).map(|()| json_rule(schema))
}

/// JSON that fits a schema in normal form.
pub(super) fn json_rule(mut schema: Value) -> String {
    let options = &mut schema["x-guidance"];
    (options["whitespace_pattern"], options["lenient"]) = (JSON_WHITESPACE.into(), true.into());
    format!("%json {schema}")
}

/// Refuses a strict schema that was relaxed, and logs what any other lost. An agent sends its tools
/// with every request, so each message is logged once.
pub(super) fn report(subject: &str, relaxed: &[String], is_strict: bool) -> Result<(), TextError> {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let Some(first) = relaxed.first() else { return Ok(()) };
    if is_strict {
        return Err(TextError::Schema(format!("in {subject}, {first}; remove it, or `strict`")));
    }
    let message = format!("the schema of {subject} is relaxed: {}", relaxed.join("; "));
    let message = &message[..message.floor_char_boundary(MAX_REPORT_BYTES)];
    let mut logged = LOGGED.lock().unwrap_or_else(PoisonError::into_inner);
    if logged.len() == MAX_REPORTS {
        logged.clear();
    }
    if logged.insert(message.into()) {
        tracing::warn!("{message}");
    }
    Ok(())
}

/// llguidance's compiler recurses deeply. What it builds lies in flat arenas, so the caller's stack
/// is enough to match with it, clone it and drop it.
pub(super) fn with_large_stack<T: Send>(
    compile: impl FnOnce() -> Result<T, TextError> + Send,
) -> Result<T, TextError> {
    const NAME: &str = "whip-grammar";
    if thread::current().name() == Some(NAME) {
        return compile();
    }
    thread::scope(|scope| {
        let builder = thread::Builder::new().name(NAME.into());
        let compiler = builder.stack_size(schema::COMPILER_STACK).spawn_scoped(scope, compile);
        let compiler = compiler
            .map_err(|cause| TextError::Schema(format!("no thread can compile it: {cause}")))?;
        compiler.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

/// A text as a literal of a grammar.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7F', "\\u007f")
}

/// Any of some texts.
pub(super) fn one_of(texts: &[&str]) -> String {
    format!("({})", Vec::from_iter(texts.iter().map(|text| literal(text))).join(" | "))
}

/// Indexes a vocabulary by the bytes that its tokens print.
fn factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    let &end = tokenizer.ends().first().ok_or("no token ends a reply")?;
    let word = |token: u32| match tokenizer.bytes(token) {
        bytes if bytes.first().is_some_and(|&first| first != TokTrie::SPECIAL_TOKEN_MARKER) => {
            bytes
        }
        _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat(),
    };
    let words = Vec::from_iter((0..tokenizer.len() as u32).map(word));
    let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(tokenizer.ends())));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(summary)?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    (limits.max_items_in_row, limits.step_max_items) = (MAX_ITEMS_IN_ROW, MAX_ITEMS_PER_MASK);
    Ok(factory)
}

fn failure(error: impl fmt::Display) -> Error {
    Error::Invalid(format!("the grammar cannot be followed: {}; simplify it", summary(error)))
}

/// The lines after the first quote a grammar that the user never saw.
fn summary(error: impl fmt::Display) -> String {
    let message = error.to_string();
    let line = message.lines().next().unwrap_or_default();
    line.rsplit_once("compile JSON schema: ").map_or(line, |(_, cause)| cause).into()
}
