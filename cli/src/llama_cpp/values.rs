//! The values of llama.cpp's flags, in our terms.

use super::row::Effect;

const ON: [&str; 4] = ["on", "true", "enabled", "1"];
const OFF: [&str; 4] = ["off", "false", "disabled", "0"];
/// A benchmark of more values than this is surely a mistake.
const LONGEST_RANGE: usize = 1024;

/// Whether a word after a switch belongs to it, as in `-fa on`, or llama-bench's `-fa 0,1`.
pub fn is_switch_setting(word: &str) -> bool {
    word.split(',').all(|part| ON.contains(&part) || OFF.contains(&part) || part == "auto")
}

pub fn is_off(value: &str) -> bool {
    OFF.contains(&value)
}

pub fn words(line: &str) -> Effect {
    Effect::Become(line.split_whitespace().map(String::from).collect())
}

/// Replaces `\n`, `\r`, `\t`, `\'`, `\"`, `\\` and `\xNN`, and leaves any other backslash.
pub fn unescaped(text: &str) -> String {
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    let digit = |byte: &u8| char::from(*byte).to_digit(16).map(|digit| digit as u8);
    while let [first, ..] = rest {
        let (byte, len) = match rest {
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', quoted @ (b'\'' | b'"' | b'\\'), ..] => (*quoted, 2),
            [b'\\', b'x', high, low, ..] => match digit(high).zip(digit(low)) {
                Some((high, low)) => (high << 4 | low, 4),
                None => (*first, 1),
            },
            _ => (*first, 1),
        };
        bytes.push(byte);
        rest = &rest[len..];
    }
    String::from_utf8_lossy(&bytes).into()
}

/// Writes out a list's ranges: `1-3`, `0-512+256` and `128-1024*2`.
pub fn expand_ranges(list: &str) -> Result<String, &'static str> {
    let number = |text: &str| text.parse::<u64>().map_err(|_| "write 1-4, 0-512+256 or 64-512*2");
    let mut items = Vec::new();
    for item in list.split(',') {
        let Some((first, rest)) = item.split_once('-').filter(|_| !item.starts_with('-')) else {
            items.push(item.to_owned());
            continue;
        };
        let (last, step) = rest.split_once(['+', '*']).unwrap_or((rest, "1"));
        let (first, last, step) = (number(first)?, number(last)?, number(step)?);
        let advance = if rest.contains('*') { u64::checked_mul } else { u64::checked_add };
        let range = std::iter::successors(Some(first), |&value| advance(value, step));
        let range = Vec::from_iter(range.take_while(|&it| it <= last).take(LONGEST_RANGE + 1));
        if !(1..=LONGEST_RANGE).contains(&range.len()) {
            return Err("a range must rise, and hold at most 1024 values");
        }
        items.extend(range.iter().map(u64::to_string));
    }
    Ok(items.join(","))
}

/// Our own number, or llama.cpp's `CUDA0`, `Vulkan1`, a list of those, or `none`.
pub fn device(_: &str, name: &str) -> Effect {
    let name = name.to_lowercase();
    let (backend, index) =
        name.split_at(name.find(|c: char| c.is_ascii_digit()).unwrap_or(name.len()));
    match (backend, index.parse::<usize>()) {
        ("", _) => Effect::Keep,
        ("cuda" | "vulkan", _) if name.contains(',') => Effect::Keep,
        ("auto", _) => Effect::Ignore,
        ("none" | "cpu", _) => words("--backend=cpu"),
        ("cuda" | "vulkan", Ok(index)) => words(&format!("--backend={backend} --device={index}")),
        _ => Effect::Refuse,
    }
}

/// The nearest type that we have, of at least as many bits.
pub fn cache_type(flag: &str, list: &str) -> Effect {
    let nearest = |name| match name {
        "f32" | "bf16" => "f16",
        "q4_1" | "iq4_nl" => "q4_0",
        "q5_0" | "q5_1" => "q8_0",
        other => other,
    };
    match Vec::from_iter(list.split(',').map(nearest)).join(",") {
        ours if ours == list => Effect::Keep,
        ours => Effect::Instead(format!("{flag}={ours}")),
    }
}

pub fn reasoning(_: &str, value: &str) -> Effect {
    match value {
        _ if ON.contains(&value) => words("--reasoning=on"),
        _ if is_off(value) => words("--reasoning=off"),
        _ => Effect::Keep,
    }
}

/// All of llama.cpp's n-gram methods are one here, and `-md` alone selects a draft model.
pub fn spec_type(flag: &str, list: &str) -> Effect {
    let ours = list.split(',').filter(|&name| name != "draft-simple");
    let ours = ours.map(|name| if name.starts_with("ngram-") { "ngram" } else { name });
    Effect::Become(ours.map(|name| format!("{flag}={name}")).collect())
}

/// RoPE's settings are keys of the file, under its architecture's name.
pub fn rope(flag: &str, value: &str) -> Effect {
    let number = value.parse::<f64>().ok();
    let (key, value) = match flag {
        "--rope-scaling" => ("scaling.type", format!("str:{value}")),
        // These stand for the file's own value.
        _ if number.is_some_and(|number| number <= 0.0) => return Effect::Ignore,
        "--rope-scale" => ("scaling.factor", format!("float:{value}")),
        "--rope-freq-scale" => match number {
            Some(scale) => ("scaling.factor", format!("float:{}", scale.recip())),
            None => return Effect::Refuse,
        },
        "--rope-freq-base" => ("freq_base", format!("float:{value}")),
        "--yarn-orig-ctx" => ("scaling.original_context_length", format!("int:{value}")),
        "--yarn-beta-fast" => ("scaling.yarn_beta_fast", format!("float:{value}")),
        _ => ("scaling.yarn_beta_slow", format!("float:{value}")),
    };
    Effect::Become(vec![format!("--override-kv=.rope.{key}={value}")])
}

/// llama.vim's presets, such as `--fim-qwen-3b-default`.
pub fn fim_preset(flag: &str, _: &str) -> Effect {
    let repository = |size: &str| match size {
        "30B" => "ggml-org/Qwen3-Coder-30B-A3B-Instruct-Q8_0-GGUF:Q8_0".into(),
        _ => format!("ggml-org/Qwen2.5-Coder-{size}-Q8_0-GGUF:Q8_0"),
    };
    let model = repository(&flag.split('-').nth(4).unwrap_or_default().to_uppercase());
    let draft = flag.ends_with("spec").then(|| format!("--hf-repo-draft={}", repository("0.5B")));
    let draft = draft.unwrap_or_default();
    words(&format!("--hf-repo={model} --port=8012 --ubatch-size=1024 --ctx-size=0 {draft}"))
}

/// Accepts the value that turns off a sampler which we lack.
pub fn unless_sampler_is_off(flag: &str, value: &str) -> Effect {
    let is_off = value.parse::<f32>().is_ok_and(|value| match flag {
        "--typical" | "--tfs" => value >= 1.0,
        "--adaptive-target" => value < 0.0,
        _ => value <= 0.0,
    });
    if is_off { Effect::Ignore } else { Effect::Refuse }
}

/// Accepts our own order. Penalties, DRY and XTC are off by default, so a list may leave them out.
pub fn unless_order_is_ours(flag: &str, list: &str) -> Effect {
    const ORDER: [(char, &str); 7] = [
        ('e', "penalties"),
        ('d', "dry"),
        ('k', "top_k"),
        ('p', "top_p"),
        ('m', "min_p"),
        ('x', "xtc"),
        ('t', "temperature"),
    ];
    let letter = |name: &str| {
        let name = name.replace('-', "_");
        ORDER.iter().find(|(_, ours)| *ours == name || (name == "temp" && *ours == "temperature"))
    };
    let letters = match flag {
        "--samplers" => list.split(';').filter_map(letter).map(|(letter, _)| letter).collect(),
        _ => list.to_owned(),
    };
    let places = letters.chars().filter_map(|it| ORDER.iter().position(|(ours, _)| *ours == it));
    let is_ours = places.is_sorted() && "kpmt".chars().all(|filter| letters.contains(filter));
    if is_ours { Effect::Ignore } else { Effect::Refuse }
}
