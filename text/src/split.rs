//! Pre-tokenizers: how byte-level BPE splits text into words, across which nothing merges.
//!
//! A GGUF file holds only the name of its pre-tokenizer, so the patterns are listed here.

use regex_automata::{Input, meta::Regex};

use super::TextError;

/// One pass over the words so far. Matches become words, and so do the gaps between them.
#[derive(Clone, Copy)]
enum Pass {
    /// The matches of a pattern.
    Isolate(&'static str),
    /// The matches of the first alternative that fits, or else a run of whitespace, which leaves
    /// its last character to the word that follows. Model authors write that as `\s+(?!\S)|\s+`;
    /// handling it in code avoids lookahead, and so keeps matching linear.
    Words(&'static [&'static str]),
}
use Pass::{Isolate, Words};

const CONTRACTION: &str = r"'(?i-u:[stmd]|re|ve|ll)";
const WORD: &str = r"[^\r\n\pL\pN]?\pL+";
const PUNCTUATION: &str = r" ?[^\s\pL\pN]+[\r\n]*";
const LINE_ENDS: &str = r"\s*[\r\n]+";

const GPT2: Pass = Words(&[r"'(?:[stmd]|re|ve|ll)", r" ?\pL+", r" ?\pN+", r" ?[^\s\pL\pN]+"]);
const LLAMA3: Pass = Words(&[CONTRACTION, WORD, r"\pN{1,3}", PUNCTUATION, LINE_ENDS]);
const QWEN2: Pass = Words(&[CONTRACTION, WORD, r"\pN", PUNCTUATION, LINE_ENDS]);
/// As [`QWEN2`], but combining marks count as letters.
const QWEN35: Pass = Words(&[
    CONTRACTION,
    r"[^\r\n\pL\pN]?[\pL\pM]+",
    r"\pN",
    r" ?[^\s\pL\pM\pN]+[\r\n]*",
    LINE_ENDS,
]);
/// Also splits before a capital inside a word. As in llama.cpp, only ASCII letters have a case.
const TEKKEN: Pass = Words(&[
    r"[^\r\n\pL\pN]?[\pL--a-z]*[\pL--A-Z]+",
    r"[^\r\n\pL\pN]?[\pL--a-z]+[\pL--A-Z]*",
    r"\pN",
    r" ?[^\s\pL\pN]+[\r\n/]*",
    LINE_ENDS,
]);
/// o200k. As [`TEKKEN`], but combining marks count as letters, a contraction stays with its word,
/// and digits go in threes.
const GPT4O: Pass = Words(&[
    r"[^\r\n\pL\pN]?[\pL\pM--a-z]*[\pL\pM--A-Z]+(?:'(?i-u:[stmd]|re|ve|ll))?",
    r"[^\r\n\pL\pN]?[\pL\pM--a-z]+[\pL\pM--A-Z]*(?:'(?i-u:[stmd]|re|ve|ll))?",
    r"\pN{1,3}",
    r" ?[^\s\pL\pN]+[\r\n/]*",
    LINE_ENDS,
]);

macro_rules! han {
    () => {
        r"[\u3400-\u4DBF\u4E00-\u9FFF\uF900-\uFAFF\x{20000}-\x{2EBEF}\x{2F800}-\x{2FA1F}]"
    };
}

/// Kimi's. As in llama.cpp, a run of letters is not split at its capitals.
const KIMI: Pass = Words(&[
    concat!(han!(), "+"),
    concat!(r"[^\r\n\pL\pN]?[\pL--", han!(), r"]+(?:'(?i-u:[stmd]|re|ve|ll))?"),
    r"\pN{1,3}",
    PUNCTUATION,
    LINE_ENDS,
]);
const DEEPSEEK_V3: Pass = Words(&[
    "[[:punct:]][A-Za-z]+",
    r"[^\r\n\pL\pP\pS]?[\pL\pM]+",
    r" ?[\pP\pS]+[\r\n]*",
    LINE_ENDS,
]);
/// Letters that have a case, but for some alphabets that the model's own list leaves out.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[\p{LC}&&\pL--[\u0560-\u0588\u10C7-\u10FF\u1C80-\u1C88\u2D00-\u2D2D\uA790-\uAB68",
    r"\x{10570}-\x{105BC}\x{16E40}-\x{1DFFF}]]+"
);
const DEEPSEEK_CJK: Pass = Isolate(r"[\u0800-\u9FA5\uAC00-\uD7FF--\s]+");

/// What the name of a pre-tokenizer stands for.
pub struct Family {
    names: &'static [&'static str],
    passes: &'static [Pass],
    /// A word that is itself a token is taken as it is, wherever the merges would lead.
    pub whole_words: bool,
    /// Whether text starts with BOS, in a file that does not say.
    pub adds_bos: bool,
}

const fn family(names: &'static [&'static str], passes: &'static [Pass]) -> Family {
    Family { names, passes, whole_words: false, adds_bos: false }
}

static FAMILIES: &[Family] = &[
    family(
        &["default"],
        &[Isolate(r"[\pP$+<=>^~|]+"), GPT2, Isolate(r"\pN+"), Isolate("[0-9]{3}")],
    ),
    family(
        &["gpt-2", "phi-2", "mpt", "olmo", "mellum", "granite-docling", "trillion", "gigachat"],
        &[GPT2],
    ),
    family(
        &["smollm", "starcoder", "refact", "command-r", "exaone", "minerva-7b"],
        &[Isolate(r"\pN"), GPT2],
    ),
    Family {
        whole_words: true,
        adds_bos: true,
        ..family(
            &["llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral", "midm-2.0", "lfm2"],
            &[LLAMA3],
        )
    },
    family(&["smaug-bpe", "dbrx", "chatglm-bpe"], &[LLAMA3]),
    Family { whole_words: true, ..family(&["glm4", "glm5"], &[LLAMA3]) },
    family(&["qwen2", "deepseek-r1-qwen", "megrez", "stablelm2"], &[QWEN2]),
    family(&["qwen35"], &[QWEN35]),
    family(&["gpt-4o", "kanana2"], &[GPT4O]),
    Family { whole_words: true, adds_bos: true, ..family(&["tekken"], &[TEKKEN]) },
    family(
        &["deepseek-coder"],
        &[
            Isolate(r"[\r\n]"),
            Isolate(r"\s?\pL+"),
            Isolate(r"\s?\pP+"),
            DEEPSEEK_CJK,
            Isolate(r"\pN"),
        ],
    ),
    family(
        &["deepseek-llm"],
        &[
            Isolate(r"[\r\n]"),
            Isolate(DEEPSEEK_LETTERS),
            Isolate(r"\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+"),
            Isolate(r"\s+$"),
            DEEPSEEK_CJK,
            Isolate(r"\pN+"),
        ],
    ),
    family(
        &["deepseek-v3", "joyai-llm"],
        &[Isolate(r"\pN{1,3}"), Isolate(r"[\u4E00-\u9FA5\u3040-\u30FF]+"), DEEPSEEK_V3],
    ),
    family(&["kimi-k2"], &[KIMI]),
];

impl Family {
    pub fn named(name: &str) -> Result<&'static Self, TextError> {
        FAMILIES.iter().find(|family| family.names.contains(&name)).ok_or_else(|| {
            let supported: Vec<_> = FAMILIES.iter().map(|family| family.names[0]).collect();
            let (name, supported) = (name.into(), supported.join(", "));
            TextError::Unsupported { what: "pre-tokenizer", name, supported }
        })
    }

    pub fn pre_tokenizer(&self) -> PreTokenizer {
        PreTokenizer(self.passes.iter().map(|pass| pass.compile()).collect())
    }
}

impl Pass {
    /// A regex whose second pattern, if it has one, is the run of whitespace.
    fn compile(self) -> Regex {
        let patterns = match self {
            Isolate(pattern) => vec![pin_unicode(pattern)],
            Words(alternatives) => vec![pin_unicode(&alternatives.join("|")), r"\s+".into()],
        };
        Regex::new_many(&patterns).expect("the built-in patterns are valid")
    }
}

/// Limits categories to Unicode 15.1, as llama.cpp has them, so that ids do not change with the
/// tables of the regex library.
fn pin_unicode(pattern: &str) -> String {
    [r"\pL", r"\pM", r"\pN", r"\pP", r"\pS"].iter().fold(pattern.into(), |pattern, category| {
        pattern.replace(category, &format!(r"[{category}&&\p{{Age=15.1}}]"))
    })
}

/// The compiled passes of a [`Family`].
pub struct PreTokenizer(Vec<Regex>);

impl PreTokenizer {
    /// Calls `word` on each word of `text`, in order. Together they are the whole text.
    pub fn split(&self, text: &str, mut word: impl FnMut(&str)) {
        split(&self.0, text, &mut word);
    }
}

fn split(passes: &[Regex], mut text: &str, word: &mut impl FnMut(&str)) {
    let Some((pass, later)) = passes.split_first() else { return word(text) };
    while !text.is_empty() {
        let Some(found) = pass.search(&Input::new(text)) else { return split(later, text, word) };
        let (start, mut end) = (found.start(), found.end());
        if found.pattern().as_usize() == 1 && end < text.len() {
            let last = text.floor_char_boundary(end - 1);
            end = if last > start { last } else { end };
        }
        if start > 0 {
            split(later, &text[..start], word);
        }
        split(later, &text[start..end], word);
        text = &text[end..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words of `text`, with a bar between them.
    fn cut(name: &str, text: &str) -> String {
        let mut words = Vec::new();
        Family::named(name)
            .unwrap()
            .pre_tokenizer()
            .split(text, |word| words.push(word.to_owned()));
        words.join("|")
    }

    #[test]
    fn every_family_keeps_all_of_the_text() {
        let text = "  It'S 12345\u{a0}\u{a0}naïve\r\n\n\t中文 🦀\0 ";
        for family in FAMILIES {
            assert_eq!(cut(family.names[0], text).replace('|', ""), text);
        }
    }

    #[test]
    fn contractions_in_capitals() {
        assert_eq!(cut("gpt-2", "I'll I'LLy"), "I|'ll| I|'|LLy");
        assert_eq!(cut("llama-bpe", "I'll I'LLy 'ſo"), "I|'ll| I|'LL|y| '|ſo");
        assert_eq!(cut("tekken", "I'LL camelCase"), "I|'LL| camel|Case");
    }

    #[test]
    fn long_numbers() {
        assert_eq!(cut("gpt-2", "a 1234567"), "a| 1234567");
        assert_eq!(cut("default", "a 1234567"), "a| |123|456|7");
        assert_eq!(cut("llama-bpe", "a 1234567"), "a| |123|456|7");
        assert_eq!(cut("qwen2", "a  1²3"), "a| | |1|²|3");
        assert_eq!(cut("smollm", "a  1²3"), "a|  |1|²|3");
    }

    #[test]
    fn runs_of_whitespace() {
        assert_eq!(cut("gpt-2", "a   b\n\n\nc  "), "a|  | b|\n\n|\n|c|  ");
        assert_eq!(cut("qwen2", "a \n\n  b.\n\nc"), "a| \n\n| | b|.\n\n|c");
        assert_eq!(cut("qwen2", "a\u{3000}\u{3000}b"), "a|\u{3000}|\u{3000}b");
    }

    #[test]
    fn qwen35_counts_combining_marks_as_letters() {
        let text = "cafe\u{301}s हिन्दी !\u{301}a I'LL 12\n";
        assert_eq!(cut("qwen2", text), "cafe|\u{301}s| ह|िन|्द|ी| !\u{301}|a| I|'LL| |1|2|\n");
        assert_eq!(cut("qwen35", text), "cafe\u{301}s| हिन्दी| !|\u{301}a| I|'LL| |1|2|\n");
        // This mark is new in Unicode 16.
        assert_eq!(cut("qwen35", "a\u{897}"), "a|\u{897}");
    }

    #[test]
    fn gpt_4o_keeps_contractions_and_marks_with_their_words() {
        assert_eq!(
            cut("gpt-4o", "I'LL camelCase's HTTPServer 'm"),
            "I'LL| camel|Case's| HTTPServer| '|m"
        );
        assert_eq!(
            cut("gpt-4o", "cafe\u{301}s हिन्दी 12345.\n/a"),
            "cafe\u{301}s| हिन्दी| |123|45|.\n/|a"
        );
    }

    #[test]
    fn deepseek_and_kimi_keep_scripts_apart() {
        let text = "It's 12345 中文かな .x  ";
        assert_eq!(cut("deepseek-llm", text), "It|'|s| |12345| |中文かな| .|x|  ");
        assert_eq!(cut("deepseek-v3", text), "It|'s| |123|45| |中文かな| .|x|  ");
        assert_eq!(cut("kimi-k2", text), "It's| |123|45| |中文|かな| .|x|  ");
        assert_eq!(cut("kimi-k2", "a   中"), "a|  | |中");
    }

    #[test]
    fn combining_accents_and_new_letters_are_not_letters() {
        assert_eq!(cut("gpt-2", "e\u{301}te"), "e|\u{301}|te");
        assert_eq!(cut("qwen2", "e\u{301}te"), "e|\u{301}te");
        assert_eq!(cut("gpt-2", "a\u{a7cb}"), "a|\u{a7cb}");
    }
}
