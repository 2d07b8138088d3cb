//! Cases for the promises of equal bits, which run whole models against themselves.

use whipcrack_core::Error;
use whipcrack_runtime::{CacheType, Options, Sampling, Sequence, Session};

use super::families::{
    PROMPT, VOCABULARY, all_logits, blueprint, differing, quantize_cache, session, tokens,
};
use super::{Case, Deviation, Subject};

const STEPS: usize = 6;

pub(super) fn cases() -> Vec<Case> {
    let lengthy = [
        Case::new("bits/chunks of 1, 7 and 512, llama", |s| chunking(s, "llama", &[1, 7])),
        Case::new("bits/running ahead", running_ahead),
        Case::new("bits/reuse over the turns of a conversation", conversation),
        Case::new("bits/reuse under random edits, llama", |s| random_edits(s, "llama", 1, |_| ())),
        Case::new("bits/reuse under random edits, gemma3 with a q8_0 cache", |subject| {
            random_edits(subject, "gemma3", 2, quantize_cache)
        }),
        Case::new("bits/decoding alone and among 3, 7 and 16, gemma4", |s| batching(s, "gemma4")),
        Case::new("bits/chunks of 1, 150 and 512, qwen35", |s| chunking(s, "qwen35", &[1, 150])),
        Case::new("bits/decoding alone and among 3, 7 and 16, qwen35", |s| batching(s, "qwen35")),
        Case::new("bits/reuse under random edits, qwen35", |s| {
            random_edits(s, "qwen35", 3, |_| ())
        }),
        Case::new("bits/reuse under random edits, lfm2 with a q4_0 cache", |subject| {
            random_edits(subject, "lfm2", 4, |options| {
                (options.key_type, options.value_type) = (CacheType::Q4_0, CacheType::Q4_0);
            })
        }),
        Case::new("bits/chunks of 13 and 512, deepseek2", |s| chunking(s, "deepseek2", &[13])),
        Case::new("bits/chunks of 1, 13 and 512, gpt-oss", |s| chunking(s, "gpt-oss", &[1, 13])),
        Case::new("bits/decoding alone and among 3, 7 and 16, granitemoe", |s| {
            batching(s, "granitemoe")
        }),
    ];
    let others = [
        Case::new("bits/decoding alone and among 3, 7 and 16, qwen2", |s| batching(s, "qwen2")),
        Case::new("bits/chunks of 13 and 512, gemma4", |s| chunking(s, "gemma4", &[13])),
        Case::new("bits/every schedule, llama", |subject| schedules(subject, "llama"))
            .only(|subject| subject.thorough && subject.backend.capabilities().schedules > 1),
        Case::new("bits/every schedule, gemma4", |subject| schedules(subject, "gemma4"))
            .only(Subject::is_gpu),
        Case::new("bits/every schedule, qwen35", |subject| schedules(subject, "qwen35"))
            .only(Subject::is_gpu),
        Case::new("bits/every schedule, gemma4moe", |subject| schedules(subject, "gemma4moe"))
            .only(Subject::is_gpu),
        Case::new("bits/with and without multi-token prediction", prediction)
            .only(Subject::is_hardware),
    ];
    lengthy.map(Case::lengthy).into_iter().chain(others).collect()
}

pub(super) fn differences(expected: &[f32], actual: &[f32]) -> usize {
    assert_eq!(expected.len(), actual.len());
    expected.iter().zip(actual).filter(|(a, b)| a.to_bits() != b.to_bits()).count()
}

fn chunking(subject: &Subject, family: &str, chunks: &[usize]) -> Result<Deviation, Error> {
    let mut whole = session(subject, family, |_| ())?;
    let expected = all_logits(&mut whole, 1)?;
    // Asking for the last logits alone must not change them either.
    let sequence = whole.admit(PROMPT, Sampling::GREEDY)?;
    whole.prefill(&sequence, &tokens(0, PROMPT))?;
    let mut count =
        differences(&expected[(PROMPT - 1) * VOCABULARY..][..VOCABULARY], &whole.logits()?);
    for &chunk in chunks {
        let mut chunked = session(subject, family, |options| options.chunk = chunk)?;
        count += differences(&expected, &all_logits(&mut chunked, 1)?);
    }
    Ok(differing(count))
}

/// The block needs the last layer's result for every row of a prompt, and the logits only for some.
fn prediction(subject: &Subject) -> Result<Deviation, Error> {
    let logits =
        |mtp: usize| all_logits(&mut session(subject, "qwen35", |it| it.mtp = mtp)?, STEPS);
    Ok(differing(differences(&logits(0)?, &logits(3)?)))
}

/// The prompt is one chunk, long enough for the largest tiles.
fn schedules(subject: &Subject, family: &str) -> Result<Deviation, Error> {
    let blueprint = blueprint(subject, family, |_| ())?;
    let logits = |schedule: usize| {
        all_logits(&mut Session::load(blueprint.clone().scheduled(|_, _| schedule))?, STEPS)
    };
    let (expected, mut count) = (logits(0)?, 0);
    for schedule in 1..subject.backend.capabilities().schedules {
        count += differences(&expected, &logits(schedule)?);
    }
    Ok(differing(count))
}

fn batching(subject: &Subject, family: &str) -> Result<Deviation, Error> {
    let mut session = session(subject, family, |options| options.sequences = 16)?;
    let mut sequences: Vec<Sequence> = Vec::new();
    for n in 0..16 {
        let len = if n == 0 { PROMPT } else { 4 * n };
        sequences.push(session.admit(len + 3 * STEPS, Sampling::GREEDY)?);
        session.prefill(&sequences[n], &tokens(n as u64, len))?;
    }
    // The first sequence's logits, when it is the last row of a batch.
    let mut among = |rows: usize| -> Result<Vec<f32>, Error> {
        session.truncate(&sequences[0], PROMPT)?;
        let mut logits = Vec::new();
        for token in tokens(1, STEPS) {
            session.decode(&Vec::from_iter(
                sequences[..rows].iter().rev().map(|sequence| (sequence, token)),
            ))?;
            logits.extend(&session.logits()?[(rows - 1) * VOCABULARY..]);
        }
        Ok(logits)
    };
    let (alone, mut count) = (among(1)?, 0);
    for rows in [3, 7, 16] {
        count += differences(&alone, &among(rows)?);
    }
    Ok(differing(count))
}

/// Sampled tokens are the same whether the device feeds itself or the host feeds it, across the
/// start of a page, and a generation that is cut short leaves no trace.
fn running_ahead(subject: &Subject) -> Result<Deviation, Error> {
    let (mut session, prompt) = (session(subject, "gemma3", |_| ())?, tokens(0, 60));
    let sampling = with!(Sampling::GREEDY, temperature = 1.0, seed = 7, presence_penalty = 9.0);
    let sequence = session.admit(PROMPT, sampling)?;
    let mut ahead: Vec<u32> =
        session.generate(&sequence, &prompt)?.take(2 * STEPS).collect::<Result<_, _>>()?;
    ahead.extend(session.decode(&[(&sequence, ahead[ahead.len() - 1])])?);

    session.truncate(&sequence, 0)?;
    let mut fed = vec![session.prefill(&sequence, &prompt)?];
    while fed.len() < ahead.len() {
        fed.extend(session.decode(&[(&sequence, fed[fed.len() - 1])])?);
    }
    Ok(differing(ahead.iter().zip(&fed).filter(|(a, b)| a != b).count()))
}

/// A text that keeps changing, whose logits after reuse are compared with those of a cold prefill
/// in chunks of another size.
struct Editor {
    warm: (Session, Sequence),
    cold: (Session, Sequence),
    text: Vec<u32>,
    differences: usize,
}

impl Editor {
    const LONGEST: usize = 1024;

    fn new(subject: &Subject, family: &str, change: fn(&mut Options)) -> Result<Self, Error> {
        let open = |chunk: usize| -> Result<(Session, Sequence), Error> {
            let mut session = session(subject, family, |options| {
                (options.chunk, options.all_logits) = (chunk, false);
                change(options);
            })?;
            let sequence = session.admit(Self::LONGEST, Sampling::GREEDY)?;
            Ok((session, sequence))
        };
        Ok(Self { warm: open(23)?, cold: open(512)?, text: Vec::new(), differences: 0 })
    }

    /// Runs the text, and adds an answer of some length. Returns how many tokens were reused.
    fn run(&mut self, answer: usize) -> Result<usize, Error> {
        let ((warm, sequence), (cold, fresh)) = (&mut self.warm, &mut self.cold);
        cold.truncate(fresh, 0)?;
        cold.prefill(fresh, &self.text)?;
        let reused = warm.reuse(sequence, &self.text)?;
        let mut token = warm.prefill(sequence, &self.text[reused..])?;
        self.differences += differences(&cold.logits()?, &warm.logits()?);
        for _ in 0..answer {
            self.text.push(token);
            token = warm.decode(&[(sequence, token)])?[0];
        }
        Ok(reused)
    }

    /// Appends, generates, rewinds and edits. Returns how many tokens were reused in all.
    fn edit_at_random(&mut self, seed: u64, edits: usize) -> Result<usize, Error> {
        let (mut rng, mut reused) = (fastrand::Rng::with_seed(seed), 0);
        self.text = tokens(seed, PROMPT);
        for _ in 0..edits {
            let (place, mut answer) = (rng.usize(..self.text.len()), 0);
            let roomy = self.text.len() < Self::LONGEST / 2;
            match rng.u8(..6) {
                0 | 1 if roomy => self.text.extend(tokens(rng.u64(..), rng.usize(1..PROMPT))),
                2 if roomy => answer = rng.usize(1..PROMPT),
                3 => self.text[place] = rng.u32(..VOCABULARY as u32),
                4 => self.warm.0.truncate(&self.warm.1, place)?,
                _ => self.text.truncate(place + 1),
            }
            reused += self.run(answer)?;
        }
        Ok(reused)
    }
}

/// Each wrong count of reused tokens is a difference too.
fn conversation(subject: &Subject) -> Result<Deviation, Error> {
    let mut editor = Editor::new(subject, "gemma4", |_| ())?;
    let mut turn = |kept: usize, added: usize, answer: usize| {
        editor.text.truncate(kept);
        editor.text.extend(tokens(kept as u64, added));
        editor.run(answer)
    };
    let reused = [
        // An answer that outruns the window, and the turn after it.
        (turn(0, 70, 130)?, 0),
        (turn(200, 150, 3)?, 70),
        // The same prompt again, one more token, a change near the end, and one far behind it.
        (turn(350, 0, 0)?, 349),
        (turn(350, 1, 0)?, 350),
        (turn(320, 9, 0)?, 320),
        (turn(150, 9, 0)?, 70),
    ];
    let miscounted = reused.iter().filter(|(actual, expected)| actual != expected).count();
    Ok(differing(editor.differences + miscounted))
}

fn random_edits(
    subject: &Subject,
    family: &str,
    seed: u64,
    change: fn(&mut Options),
) -> Result<Deviation, Error> {
    let mut editor = Editor::new(subject, family, change)?;
    editor.edit_at_random(seed, 10)?;
    Ok(differing(editor.differences))
}

#[cfg(test)]
mod tests {
    use whipcrack_backend_cpu::Cpu;

    use super::*;

    #[test]
    fn reuse_is_exact_under_many_random_edits() {
        let subject = Subject::new(Cpu::new(Some(1)));
        for family in ["qwen3", "qwen35", "gemma3", "gemma4"] {
            let mut editor = Editor::new(&subject, family, |_| ()).unwrap();
            for seed in 0..6 {
                let reused = editor.edit_at_random(seed, 30).unwrap();
                assert!(editor.differences == 0 && reused > PROMPT, "{family} with seed {seed}");
            }
        }
    }
}
