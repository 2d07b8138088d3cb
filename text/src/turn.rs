//! The assistant's next turn: its prompt, its grammar, and the parser for its tool calls.

use serde_json::{Map, Value};

use super::constraint::Constraint;
use super::image::{self, Marks};
use super::thinking::{Markers, Splitter, TAGS, THINK, harmony, tail};
use super::vocabulary::Kind;
use super::{
    CallReader, ChatTemplate, Grammar, Message, Piece, TextError, Tokenizer, Tool, ToolChoice,
    ToolFormat, TurnReader, adapt,
};

/// A conversation, and what is asked of the next turn. Start from [`Chat::new`] and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chat {
    /// The conversation so far.
    pub messages: Vec<Message>,
    /// What the assistant can call.
    pub tools: Vec<Tool>,
    /// Whether it must call a tool.
    pub tool_choice: ToolChoice,
    /// Whether it may make several calls in one turn, if its family can.
    pub parallel_calls: bool,
    /// The JSON schema that an answer must fit. The model is not shown it.
    pub schema: Option<Value>,
    /// More variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Whether a part of `schema` that cannot be enforced is an error. Otherwise it is relaxed.
    pub strict_schema: bool,
    /// The names of the tools for whose parameters the same holds.
    pub strict_tools: Vec<String>,
    /// A grammar in GBNF that an answer must fit, in place of a `schema`.
    pub gbnf: Option<String>,
    /// Whether the turn continues the last message, which must be the assistant's. One with a
    /// `thought` and no `content` is continued inside its thinking. Only new text is read.
    pub continues: bool,
    /// How hard to think, such as `low`, for a template that asks. `none` turns thinking off.
    pub reasoning_effort: Option<String>,
    /// The most tokens of thinking, after which the turn's grammar closes it.
    pub thinking_budget: Option<usize>,
    /// The text before each image and after it, if the model can see. The prompt then has one id for
    /// each, which a completion replaces.
    #[doc(hidden)]
    pub image_frame: Option<[&'static str; 2]>,
}

impl Chat {
    /// With no tools, and any answer.
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            messages,
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            schema: None,
            variables: Map::new(),
            strict_schema: false,
            strict_tools: Vec::new(),
            gbnf: None,
            continues: false,
            reasoning_effort: None,
            thinking_budget: None,
            image_frame: None,
        }
    }

    /// The tools that `tool_choice` allows.
    fn callable(&self) -> Result<&[Tool], TextError> {
        self.tools.iter().try_for_each(Tool::check)?;
        let ToolChoice::Named(name) = &self.tool_choice else { return Ok(&self.tools) };
        let missing = || TextError::Tool { name: name.clone(), fault: "it is not among the tools" };
        let tool = self.tools.iter().find(|tool| tool.name == *name);
        tool.map(std::slice::from_ref).ok_or_else(missing)
    }
}

/// What is needed to generate the assistant's next turn; see [`ChatTemplate::turn`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Turn {
    /// For the request.
    pub prompt: Vec<u32>,
    /// For the request, if there are tools or a schema.
    pub grammar: Option<Grammar>,
    /// Parses tool calls out of the answer that a [`Reply`](super::Reply) gives.
    pub calls: CallReader,
    splitter: Splitter,
}

impl Turn {
    /// Reads the generated tokens, up to the first of `stops`.
    pub fn reader<'a>(&self, tokenizer: &'a Tokenizer, stops: &[String]) -> TurnReader<'a> {
        TurnReader::new(tokenizer, stops, self.splitter.clone(), self.calls.clone())
    }

    /// Adds the start of the reply to the prompt, and moves the grammar and the parsers past it.
    fn continue_from(
        &mut self,
        Message { thought, content, .. }: &Message,
        [opener, closer]: Markers,
        tokenizer: &Tokenizer,
    ) -> Result<(), TextError> {
        let is_open = self.splitter.closer().is_some();
        let (thinks, answers) = (is_open || !thought.is_empty(), !content.is_empty());
        let is_harmony = self.splitter.markers == harmony::THINKING;
        let parts = [
            (opener, thinks && !is_open, true),
            (thought, true, false),
            (closer, thinks && answers, true),
            (harmony::ROLE, is_harmony && thinks && answers, true),
            (harmony::FINAL, is_harmony && answers, true),
            (content, true, false),
        ];
        let (mut text, mut piece) = (String::new(), Piece::default());
        for (part, _, controls) in parts.into_iter().filter(|&(_, is_written, _)| is_written) {
            tokenizer.append(&mut self.prompt, part, controls);
            text += part;
        }
        text.chars().for_each(|c| self.splitter.route(c, &mut piece));
        if answers && self.splitter.closer().is_none() {
            self.splitter.settle(&mut piece);
        }
        if !self.calls.skip(&piece.answer) {
            return Err(TextError::Continuation("its text opens a tool call"));
        }
        if self.grammar.as_mut().is_some_and(|grammar| !grammar.skip(&text)) {
            return Err(TextError::Continuation("it does not fit the schema or the grammar"));
        }
        Ok(())
    }
}

impl ChatTemplate {
    /// How tools are offered to the model, and its calls parsed. The template renders some calls,
    /// and its format is the one in which they parse back.
    pub fn tool_format(&self) -> ToolFormat {
        self.support().summary
    }

    /// Prepares the assistant's next turn. The prompt is [encoded](Self::encode) after the
    /// conversation is adapted to the template: if the template does not support tools, they are
    /// described in the system message; a system message that it refuses or drops becomes a user
    /// message; and if it demands that roles alternate, messages in a row of one role are joined.
    pub fn turn(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Turn, TextError> {
        let callable = chat.callable()?;
        let prompt = self.adapted_prompt(tokenizer, chat)?;
        let mut splitter = Splitter::after(&prompt, tokenizer);
        let markers = match splitter.closer().is_some() || splitter.markers == harmony::THINKING {
            true => Some(splitter.markers),
            false => TAGS.into_iter().find(|[opener, _]| self.source().contains(opener)),
        };
        let last = chat.messages.last().filter(|_| chat.continues);
        // A template disables thinking by ending the prompt with an empty thinking block.
        let thinking = match last.is_some_and(|last| !last.thought.is_empty()) {
            true => markers.or(Some(THINK)),
            false => markers.filter(|it| !tail(&prompt, tokenizer).trim_end().ends_with(it[1])),
        };
        let constraint = Constraint {
            tokenizer,
            chat,
            callable,
            support: self.support(),
            splitter: &splitter,
            thinking,
            follows_role: prompt
                .last()
                .is_some_and(|&it| tokenizer.vocabulary.kind(it) == Kind::Control),
        };
        let (grammar, calls) = constraint.compile()?;
        splitter.is_answer_verbatim = constraint.is_answer_verbatim();

        let mut turn = Turn { prompt, grammar, calls, splitter };
        if let Some(last) = last {
            turn.continue_from(last, markers.unwrap_or(THINK), tokenizer)?;
        }
        if let Some((grammar, budget)) = turn.grammar.as_mut().zip(chat.thinking_budget) {
            grammar.limit_thinking(budget, turn.splitter.clone());
        }
        Ok(turn)
    }

    fn image_marks(&self, chat: &Chat) -> Result<Option<Marks>, TextError> {
        if chat.messages.iter().all(|message| message.images.is_empty()) {
            return Ok(None);
        }
        let frame = chat.image_frame.ok_or_else(image::no_projector)?;
        let parts =
            chat.messages.iter().map(Message::to_json).chain(chat.tools.iter().map(Tool::to_json));
        let mark =
            self.unused_character(Vec::from_iter(parts).iter().chain(chat.variables.values()))?;
        Ok(Some(Marks { mark, frame }))
    }

    fn adapted_prompt(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Vec<u32>, TextError> {
        let (mut messages, support) = (chat.messages.clone(), self.support());
        let is_open = |last: Message| {
            last.role == "assistant" && last.calls.is_empty() && last.images.is_empty()
        };
        if chat.continues && !messages.pop().is_some_and(is_open) {
            return Err(TextError::Continuation("it must be the assistant's, without tool calls"));
        }
        let marks = self.image_marks(chat)?;
        marks.inspect(|marks| marks.insert(&mut messages));
        let mut variables = chat.variables.clone();
        let effort = chat.reasoning_effort.as_deref();
        if effort == Some("none") || chat.thinking_budget == Some(0) {
            variables.entry("enable_thinking").or_insert(false.into());
        }
        if let Some(effort) = effort.filter(|&effort| effort != "none") {
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        if !support.lists_tools() {
            messages = adapt::prompt_for_tools(messages, &chat.tools);
        } else if !chat.tools.is_empty() {
            variables.insert("tools".into(), chat.tools.iter().map(Tool::to_json).collect());
        }
        let context = |messages: &[Message]| {
            let mut context = variables.clone();
            context.insert("messages".into(), adapt::to_json(messages, support).into());
            context
        };

        // To see whether the template shows every system message, each is replaced by a sentinel.
        let shows_system = |messages: &[Message]| {
            const MARK: char = '\u{10FFFD}';
            let (mut probe, mut marks) = (messages.to_vec(), 0);
            for message in probe.iter_mut().filter(|message| message.role == "system") {
                (message.content, marks) = (MARK.into(), marks + 1);
            }
            let shown = |text: String| text.matches(MARK).count() >= marks;
            marks == 0 || self.render_context(tokenizer, &context(&probe)).is_ok_and(shown)
        };
        // From the least change to the most. The last has no system message, so one is always tried.
        let (mut refusal, mut tried) = (None, None);
        for (first_demoted, alternates) in
            [usize::MAX, 1, 0].into_iter().flat_map(|first| [(first, false), (first, true)])
        {
            let demoted = adapt::demote_system(messages.clone(), first_demoted);
            let candidate = if alternates { adapt::alternate(demoted) } else { demoted };
            if tried.as_ref() != Some(&candidate) && shows_system(&candidate) {
                match self.encode_context(tokenizer, &context(&candidate), marks) {
                    Ok(prompt) => return Ok(reopened(prompt, &candidate, tokenizer)),
                    Err(error) => refusal = Some(error),
                }
            }
            tried = Some(candidate);
        }
        Err(refusal.expect("a conversation without system messages was tried"))
    }
}

/// Gemma's templates close a turn that has text beside its calls, and after the results they open
/// no other.
fn reopened(mut prompt: Vec<u32>, messages: &[Message], tokenizer: &Tokenizer) -> Vec<u32> {
    let has_results = messages.last().is_some_and(|last| last.role == "tool");
    if has_results && tail(&prompt, tokenizer).ends_with("<turn|>\n") {
        prompt.extend(tokenizer.encode_bare("<|turn>model\n", true));
    }
    prompt
}
