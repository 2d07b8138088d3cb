//! From GBNF, the grammar notation of llama.cpp, to llguidance's Lark.
//!
//! GBNF has no lexer, and llguidance's is greedy, so terminals may not be joined at will. A grammar
//! without recursion becomes one terminal. In any other, each character is a terminal of its own.

use std::collections::HashMap;
use std::fmt::Write;

use super::TextError;

const MAX_SOURCE_BYTES: usize = 1 << 20;
const MAX_RULES: usize = 8192;
/// Of groups and repetitions within one rule.
const MAX_NESTING: usize = 24;
const MAX_REPEATS: u32 = 65_536;

/// Lark's rules for a grammar. Its root is the rule `gbnf`, and the other names start so too.
pub(super) fn to_lark(source: &str) -> Result<String, TextError> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(TextError::Grammar(format!(
            "it is over the limit of {MAX_SOURCE_BYTES} bytes"
        )));
    }
    let mut parser = Parser { rest: source, indices: HashMap::new(), rules: Vec::new() };
    parser.grammar().map_err(|fault| {
        let line = 1 + source[..source.len() - parser.rest.len()].matches('\n').count();
        TextError::Grammar(format!("{fault} (line {line})"))
    })?;
    let mut bodies = Vec::new();
    for (name, body) in parser.rules {
        let undefined = || TextError::Grammar(format!("the rule `{name}` is not defined"));
        bodies.push(body.ok_or_else(undefined)?);
    }

    let prefix = if is_recursive(&bodies) { "gbnf" } else { "GBNF" };
    let mut lark = format!("gbnf: {prefix}_0\n");
    for (index, body) in bodies.iter().enumerate() {
        lark += &format!("{prefix}_{index}: ");
        body.print(prefix, &mut lark);
        lark.push('\n');
    }
    Ok(lark)
}

enum Node {
    /// One character in these ranges, or in none of them.
    Class {
        negated: bool,
        ranges: Vec<[char; 2]>,
    },
    Rule(usize),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    Repeat {
        node: Box<Node>,
        min: u32,
        max: Option<u32>,
    },
}

impl Node {
    fn print(&self, prefix: &str, lark: &mut String) {
        let list = |nodes: &[Node], separator: &str, lark: &mut String| {
            for (index, node) in nodes.iter().enumerate() {
                *lark += if index == 0 { "" } else { separator };
                let is_grouped = matches!(node, Self::Choice(_));
                *lark += if is_grouped { "(" } else { "" };
                node.print(prefix, lark);
                *lark += if is_grouped { ")" } else { "" };
            }
        };
        match self {
            Self::Class { negated: true, ranges } if ranges.is_empty() => *lark += "/(?s:.)/",
            Self::Class { negated, ranges } => {
                *lark += if *negated { "/[^" } else { "/[" };
                for [first, last] in ranges.iter().map(|range| range.map(u32::from)) {
                    _ = write!(lark, r"\x{{{first:X}}}-\x{{{last:X}}}");
                }
                *lark += "]/";
            }
            Self::Rule(index) => _ = write!(lark, "{prefix}_{index}"),
            Self::Sequence(nodes) if nodes.is_empty() => *lark += "\"\"",
            Self::Sequence(nodes) => list(nodes, " ", lark),
            Self::Choice(nodes) => list(nodes, " | ", lark),
            Self::Repeat { max: Some(0), .. } => *lark += "\"\"",
            Self::Repeat { node, min, max } => {
                lark.push('(');
                node.print(prefix, lark);
                _ = write!(lark, "){{{min},{}}}", max.map_or(String::new(), |max| max.to_string()));
            }
        }
    }

    fn references(&self, rules: &mut Vec<usize>) {
        match self {
            Self::Class { .. } => {}
            Self::Rule(index) => rules.push(*index),
            Self::Sequence(nodes) | Self::Choice(nodes) => {
                nodes.iter().for_each(|node| node.references(rules));
            }
            Self::Repeat { node, .. } => node.references(rules),
        }
    }
}

/// Whether some rule reaches itself, in which case the rules have no topological order.
fn is_recursive(bodies: &[Node]) -> bool {
    let mut references = vec![Vec::new(); bodies.len()];
    bodies.iter().zip(&mut references).for_each(|(body, rules)| body.references(rules));
    let mut uses = vec![0; bodies.len()];
    references.iter().flatten().for_each(|&rule| uses[rule] += 1);
    let mut unused = Vec::from_iter((0..bodies.len()).filter(|&rule| uses[rule] == 0));
    while let Some(rule) = unused.pop() {
        for &next in &references[rule] {
            uses[next] -= 1;
            unused.extend((uses[next] == 0).then_some(next));
        }
    }
    uses.iter().any(|&count| count > 0)
}

type Parsed<T> = Result<T, String>;

struct Parser<'a> {
    rest: &'a str,
    indices: HashMap<&'a str, usize>,
    /// Each name, in the order of first mention, with its definition.
    rules: Vec<(&'a str, Option<Node>)>,
}

impl<'a> Parser<'a> {
    fn grammar(&mut self) -> Parsed<()> {
        self.index("root")?;
        self.skip_space();
        while !self.rest.is_empty() {
            let name = self.name().ok_or("expected the name of a rule")?;
            let index = self.index(name)?;
            self.skip_space();
            self.expect("::=")?;
            self.rules[index].1 = Some(self.choice(0)?);
        }
        Ok(())
    }

    fn index(&mut self, name: &'a str) -> Parsed<usize> {
        let index = *self.indices.entry(name).or_insert(self.rules.len());
        self.rules.extend((index == self.rules.len()).then_some((name, None)));
        (index < MAX_RULES).then_some(index).ok_or(format!("it has over {MAX_RULES} rules"))
    }

    fn choice(&mut self, depth: usize) -> Parsed<Node> {
        let mut options = vec![self.sequence(depth)?];
        while self.eat("|") {
            options.push(self.sequence(depth)?);
        }
        Ok(Node::Choice(options))
    }

    fn sequence(&mut self, depth: usize) -> Parsed<Node> {
        let mut nodes = Vec::new();
        while let Some(mut node) = self.atom(depth)? {
            let mut depth = depth;
            while let Some((min, max)) = self.repetition()? {
                depth = deeper(depth)?;
                node = Node::Repeat { node: node.into(), min, max };
            }
            nodes.push(node);
        }
        Ok(Node::Sequence(nodes))
    }

    /// `None` at the end of a sequence, which the next rule's `name ::=` also marks.
    fn atom(&mut self, depth: usize) -> Parsed<Option<Node>> {
        self.skip_space();
        let start = self.rest;
        let node = if let Some(name) = self.name() {
            self.skip_space();
            if self.rest.starts_with("::=") {
                self.rest = start;
                return Ok(None);
            }
            Node::Rule(self.index(name)?)
        } else if self.eat("\"") {
            let mut characters = Vec::new();
            while !self.eat("\"") {
                let ranges = vec![[self.character()?; 2]];
                characters.push(Node::Class { negated: false, ranges });
            }
            Node::Sequence(characters)
        } else if self.eat("[") {
            self.class()?
        } else if self.eat(".") {
            Node::Class { negated: true, ranges: Vec::new() }
        } else if self.eat("(") {
            let group = self.choice(deeper(depth)?)?;
            self.expect(")").map(|()| group)?
        } else if self.rest.starts_with(['<', '!']) {
            return Err("a token in angle brackets is not supported; quote its text".into());
        } else {
            return Ok(None);
        };
        Ok(Some(node))
    }

    fn class(&mut self) -> Parsed<Node> {
        let (negated, mut ranges) = (self.eat("^"), Vec::new());
        while !self.eat("]") {
            let first = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.eat("-");
            let last = if is_range { self.character()? } else { first };
            if last < first {
                return Err(format!("the range {first:?}-{last:?} is backwards"));
            }
            ranges.push([first, last]);
        }
        if ranges.is_empty() && !negated {
            return Err("a class has no characters".into());
        }
        Ok(Node::Class { negated, ranges })
    }

    fn repetition(&mut self) -> Parsed<Option<(u32, Option<u32>)>> {
        self.skip_space();
        Ok(Some(match () {
            () if self.eat("*") => (0, None),
            () if self.eat("+") => (1, None),
            () if self.eat("?") => (0, Some(1)),
            () if self.eat("{") => {
                let min = self.count()?.ok_or("expected a count")?;
                let max = if self.eat(",") { self.count()? } else { Some(min) };
                if max.is_some_and(|max| max < min) {
                    return Err("a repetition's bounds are backwards".into());
                }
                self.expect("}").map(|()| (min, max))?
            }
            () => return Ok(None),
        }))
    }

    fn count(&mut self) -> Parsed<Option<u32>> {
        self.skip_space();
        let digits = self.take_while(|c| c.is_ascii_digit());
        self.skip_space();
        let count = digits.parse().ok().filter(|&count| count <= MAX_REPEATS);
        match count {
            None if !digits.is_empty() => Err(format!("a count is over {MAX_REPEATS}")),
            count => Ok(count),
        }
    }

    fn character(&mut self) -> Parsed<char> {
        let first = self.next()?;
        if first != '\\' {
            return Ok(first);
        }
        let digits = match self.next()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            c if c.is_ascii_punctuation() => return Ok(c),
            c => return Err(format!("`\\{c}` is not an escape")),
        };
        let (hex, rest) = self.rest.split_at_checked(digits).unwrap_or_default();
        let c = u32::from_str_radix(hex, 16).ok().and_then(char::from_u32);
        let c = c.ok_or(format!("expected a character in {digits} hexadecimal digits"))?;
        self.rest = rest;
        Ok(c)
    }

    fn name(&mut self) -> Option<&'a str> {
        let name = self.take_while(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
        (!name.is_empty()).then_some(name)
    }

    fn skip_space(&mut self) {
        self.rest = self.rest.trim_start();
        while self.eat("#") {
            self.take_while(|c| c != '\n' && c != '\r');
            self.rest = self.rest.trim_start();
        }
    }

    fn next(&mut self) -> Parsed<char> {
        let c = self.rest.chars().next().ok_or("it ends inside a string or a class")?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    fn take_while(&mut self, accepts: impl Fn(char) -> bool) -> &'a str {
        let len = self.rest.find(|c| !accepts(c)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        taken
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, text: &str) -> Parsed<()> {
        self.eat(text).then_some(()).ok_or_else(|| format!("expected `{text}`"))
    }
}

fn deeper(depth: usize) -> Parsed<usize> {
    (depth < MAX_NESTING).then_some(depth + 1).ok_or(format!("it nests over {MAX_NESTING} deep"))
}
