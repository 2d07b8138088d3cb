//! What the table is made of.

/// One of llama.cpp's flags, as in `-c --ctx-size N $CTX_SIZE`: its names, a word for its value if
/// it takes one, and the end of its variable's name if it has one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Flag(pub &'static str);

impl Flag {
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.0.split(' ').filter(|word| word.starts_with('-'))
    }

    /// The last of them, which is ours if we have the flag.
    pub fn name(self) -> &'static str {
        self.names().last().unwrap_or_default()
    }

    pub fn value(self) -> Option<&'static str> {
        self.0.split(' ').find(|word| !word.starts_with(['-', '$']))
    }

    pub fn takes_value(self) -> bool {
        self.value().is_some()
    }

    pub fn variable(self) -> Option<String> {
        let (_, name) = self.0.split_once('$')?;
        Some(if name.starts_with("LLAMA_") { name.into() } else { format!("LLAMA_ARG_{name}") })
    }
}

/// What one use of a flag comes to.
pub enum Effect {
    /// It is our flag.
    Keep,
    /// It means these flags of ours.
    Become(Vec<String>),
    /// This flag of ours is the nearest, and a warning says so.
    Instead(String),
    /// It changes nothing, and joins the summary line.
    Ignore,
    /// It would change speed, memory or the display, and gets a warning with its row's note.
    Warn,
    /// It is a usage error, with its row's note as the way out.
    Refuse,
    /// It turns backslash escapes on or off.
    Escapes(bool),
    /// It asks for another command, with some flags before the user's.
    Command(&'static [&'static str]),
    /// It replaces the whole line with this word.
    Only(&'static str),
    /// It sets this variable to its value.
    Set(&'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Honoured,
    Ignored,
    Unapplied,
    /// Ignored with the value that turns it off, and otherwise refused.
    RefusedIfOn,
    Refused,
}

/// Flags that are treated alike.
pub struct Row {
    pub kind: Kind,
    pub flags: &'static [&'static str],
    /// The flag that a command must have for an honoured row to apply, if not the row's own.
    pub needs: Option<&'static str>,
    /// Takes the flag's name and its value.
    pub effect: fn(&str, &str) -> Effect,
    /// Whole sentences, for messages and for the manual.
    pub note: &'static str,
}

type Flags = &'static [&'static str];

pub const fn honoured(flags: Flags, note: &'static str) -> Row {
    Row { kind: Kind::Honoured, flags, needs: None, effect: |_, _| Effect::Keep, note }
}

pub const fn ignored(flags: Flags, note: &'static str) -> Row {
    Row { kind: Kind::Ignored, ..honoured(flags, note).by(|_, _| Effect::Ignore) }
}

pub const fn unapplied(flags: Flags, note: &'static str) -> Row {
    Row { kind: Kind::Unapplied, ..honoured(flags, note).by(|_, _| Effect::Warn) }
}

pub const fn refused(flags: Flags, note: &'static str) -> Row {
    Row { kind: Kind::Refused, ..honoured(flags, note).by(|_, _| Effect::Refuse) }
}

pub const fn refused_if_on(flags: Flags, note: &'static str) -> Row {
    Row { kind: Kind::RefusedIfOn, ..refused(flags, note) }
}

impl Row {
    pub const fn by(self, effect: fn(&str, &str) -> Effect) -> Self {
        Self { effect, ..self }
    }

    pub const fn if_command_has(self, flag: &'static str) -> Self {
        Self { needs: Some(flag), ..self }
    }

    pub fn depends_on_value(&self) -> bool {
        self.kind != Kind::Refused
    }
}
