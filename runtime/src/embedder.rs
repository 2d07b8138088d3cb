//! Vectors for texts, and a reranker's scores.

use std::ops::Range;

use bytemuck::cast_slice;
use whipcrack_core::backend::Executor;
use whipcrack_core::graph::{Counts, PAGE};
use whipcrack_core::plan::{Allocation, Home, Memory};
use whipcrack_models::forward::state;

use crate::blueprint::Packing;
use crate::{Blueprint, Error, Model, Options, Pooling, Role};

/// A model that is loaded to embed texts, or to rerank them.
///
/// Texts are packed into runs with no padding. A text's vector depends on its tokens alone, down
/// to the last bit.
pub struct Embedder {
    blueprint: Blueprint,
    executor: Box<dyn Executor>,
    packing: Packing,
    width: usize,
}

/// Some of a text's tokens, in a run.
struct Part {
    text: usize,
    tokens: Range<usize>,
    /// Where the text starts in the cache.
    start: usize,
}

impl Embedder {
    /// Plans, compiles and uploads, as if [`Options::embeddings`] were set.
    pub fn new(model: &Model, options: &Options) -> Result<Self, Error> {
        Self::load(Blueprint::new(model, &Options { embeddings: true, ..options.clone() })?)
    }

    /// Compiles and uploads what was planned with [`Options::embeddings`].
    pub fn load(blueprint: Blueprint) -> Result<Self, Error> {
        let is_output = |home: &Home| matches!(home, Home::State(name) if name == state::HIDDEN);
        let output = blueprint.plans[0].buffers.iter().find(|buffer| is_output(&buffer.home));
        let (Some(packing), Some(width)) = (blueprint.packing, output.map(|it| it.width)) else {
            return Err(Error::Invalid("these plans were made without Options::embeddings".into()));
        };
        let mut executor = blueprint.executor(&|_| ())?;
        let pages = Vec::from_iter(0..blueprint.packed_pages(packing) as u32);
        executor.write(state::PAGES, 0, &pages)?;
        executor.write(state::SLIDING_PAGES, 0, &pages)?;
        Ok(Self { blueprint, executor, packing, width })
    }

    /// The device, and as its context the most tokens in a text.
    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    /// The pooling in use.
    pub fn pooling(&self) -> Pooling {
        self.packing.pooling
    }

    /// The length of a vector; for a reranker, its number of labels, which is usually one.
    pub fn width(&self) -> usize {
        self.width
    }

    /// A vector of length one for each text, whose ids are from
    /// [`Tokenizer::encode_input`](crate::Tokenizer::encode_input). With [`Pooling::None`] or
    /// [`Pooling::Rank`], it is the same as [`Self::pool`].
    pub fn embed(&mut self, texts: &[impl AsRef<[u32]>]) -> Result<Vec<Vec<f32>>, Error> {
        let mut vectors = self.pool(texts)?;
        if !matches!(self.pooling(), Pooling::None | Pooling::Rank) {
            vectors.iter_mut().for_each(|vector| normalize(vector, 2));
        }
        Ok(vectors)
    }

    /// What the pooling makes of each text, not normalized. A reranker takes the ids of
    /// [`Tokenizer::encode_pairs`](crate::Tokenizer::encode_pairs), and gives logits.
    pub fn pool(&mut self, texts: &[impl AsRef<[u32]>]) -> Result<Vec<Vec<f32>>, Error> {
        self.check(texts)?;
        let texts = Vec::from_iter(texts.iter().map(AsRef::as_ref));
        let (runs, mut vectors) = (self.runs(&texts), vec![Vec::new(); texts.len()]);
        // The device has the next run while the host takes one's results.
        runs.iter().take(1).try_for_each(|run| self.submit(&texts, run))?;
        for (n, run) in runs.iter().enumerate() {
            let next = runs.get(n + 1).map(|run| self.submit(&texts, run));
            let words = self.executor.wait()?;
            let (is_ahead, sums): (_, &[f32]) = (next.transpose()?.is_some(), cast_slice(&words));
            if !sums.iter().fold(true, |all, x| all & x.is_finite()) {
                is_ahead.then(|| self.executor.wait()).transpose()?;
                self.clear_caches()?;
                return Err(Error::NotFinite);
            }
            let owners = run.iter().flat_map(|part| self.spans(&texts, part).map(|_| part.text));
            for (text, sum) in owners.zip(sums.chunks(self.width)) {
                let (vector, len) = (&mut vectors[text], texts[text].len() as f32);
                if self.pooling() == Pooling::Mean {
                    vector.resize(self.width, 0.0);
                    vector.iter_mut().zip(sum).for_each(|(mean, x)| *mean += x / len);
                } else {
                    vector.extend(sum);
                }
            }
        }
        Ok(vectors)
    }

    /// Refuses a text that is empty or too long, or has an id that the model lacks.
    pub fn check(&self, texts: &[impl AsRef<[u32]>]) -> Result<(), Error> {
        let Blueprint { context, vocabulary, .. } = self.blueprint;
        for (index, text) in texts.iter().map(AsRef::as_ref).enumerate() {
            let fault = match (text.len(), text.iter().find(|&&id| id as usize >= vocabulary)) {
                (0, _) => "has no tokens".into(),
                (len, _) if len > context => {
                    format!("has {len} tokens, and the context holds {context}; split it")
                }
                (_, Some(id)) => {
                    format!("has token {id}, which is not among this model's {vocabulary}")
                }
                (_, None) => continue,
            };
            return Err(Error::Invalid(format!("input {index} {fault}")));
        }
        Ok(())
    }

    /// The most tokens that are computed at once.
    #[doc(hidden)]
    pub fn rows(&self) -> usize {
        self.blueprint.prompt_rows()
    }

    /// Fills runs with texts in order. A decoder's text that is longer than a run takes several, and
    /// keeps its place at the start of the cache.
    fn runs(&self, texts: &[&[u32]]) -> Vec<Vec<Part>> {
        let (most_rows, cells) = (self.rows(), self.blueprint.packed_pages(self.packing) * PAGE);
        let (mut runs, mut rows, mut start) = (Vec::<Vec<Part>>::new(), most_rows, 0);
        for (text, len) in texts.iter().map(|text| text.len()).enumerate() {
            for first in (0..len).step_by(most_rows) {
                let tokens = first..len.min(first + most_rows);
                if rows + tokens.len() > most_rows || start + len > cells {
                    runs.push(Vec::new());
                    (rows, start) = (0, 0);
                }
                rows += tokens.len();
                runs.last_mut().expect("the first text starts a run").push(Part {
                    text,
                    tokens,
                    start,
                });
            }
            start += len.next_multiple_of(PAGE);
        }
        runs
    }

    /// The positions of a part whose rows the pooling needs, in runs that the device adds up.
    fn spans(&self, texts: &[&[u32]], part: &Part) -> impl Iterator<Item = Range<usize>> {
        let (len, most) = (texts[part.text].len(), self.packing.pooled_rows());
        let wanted = match self.pooling() {
            Pooling::First | Pooling::Rank => 0..1,
            Pooling::Last => len - 1..len,
            _ => 0..len,
        };
        let (start, end) = (wanted.start.max(part.tokens.start), wanted.end.min(part.tokens.end));
        (start..end).step_by(most).map(move |first| first..end.min(first + most))
    }

    /// Starts a run, whose result is the sums of its [spans](Self::spans).
    fn submit(&mut self, texts: &[&[u32]], parts: &[Part]) -> Result<(), Error> {
        const INPUTS: [&str; 5] =
            [state::TOKENS, state::POSITIONS, state::STARTS, state::ENDS, state::TOKEN_TYPES];
        let (mut inputs, mut spans) = (INPUTS.map(|_| Vec::new()), Vec::new());
        for part @ Part { text, tokens, start } in parts {
            let row = |position: usize| inputs[0].len() + position - tokens.start;
            let words = |span: Range<usize>| [row(span.start) as u32, span.len() as u32];
            spans.extend(self.spans(texts, part).map(words));
            let text = texts[*text];
            let separator = text.iter().position(|&id| Some(id) == self.packing.separator);
            for at in tokens.clone() {
                let is_second = separator.is_some_and(|separator| at > separator);
                let row = [text[at] as usize, at, *start, start + text.len() - 1, is_second.into()];
                inputs.iter_mut().zip(row).for_each(|(input, word)| input.push(word as u32));
            }
        }
        let (executor, [tokens, ..]) = (&mut *self.executor, &inputs);
        INPUTS.iter().zip(&inputs).try_for_each(|(name, words)| executor.write(name, 0, words))?;
        executor.write(Packing::SPANS, 0, spans.as_flattened())?;
        self.blueprint.write_lookups(executor, tokens)?;
        let plan = self.blueprint.plan_for(Role::Prompt, tokens.len());
        Ok(executor.submit(plan, Counts { outputs: spans.len(), ..Counts::all(tokens.len()) })?)
    }

    /// Attention gives the cells between two texts no weight, so they may hold anything but a NaN.
    fn clear_caches(&mut self) -> Result<(), Error> {
        for (allocation, (bytes, _)) in &Memory::of(&self.blueprint.plans).0 {
            if let Allocation::State(name) = allocation
                && name.starts_with(state::OF_LAYER)
            {
                self.executor.write(name, 0, &vec![0; bytes / 4])?;
            }
        }
        Ok(())
    }
}

/// Divides a vector by its p-norm, as llama.cpp's `embd_normalize` has it: a negative `p` leaves it
/// as it is, and zero scales it to the range of an int16.
pub fn normalize(vector: &mut [f32], p: i32) {
    // A little short of the largest int16, as in llama.cpp.
    const INT16_RANGE: f64 = 32760.0;
    let sizes = || vector.iter().map(|&x| f64::from(x).abs());
    let largest = sizes().fold(0.0, f64::max);
    let norm = match p {
        ..0 => return,
        _ if largest == 0.0 => return,
        0 => largest / INT16_RANGE,
        _ => {
            largest * sizes().map(|x| (x / largest).powi(p)).sum::<f64>().powf(f64::from(p).recip())
        }
    };
    vector.iter_mut().for_each(|x| *x = (f64::from(*x) / norm) as f32);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_norm_has_its_number() {
        let normalized = |p: i32| {
            let mut vector = [3.0, -4.0];
            normalize(&mut vector, p);
            vector
        };
        let expected = [[3.0, -4.0], [24570.0, -32760.0], [3.0 / 7.0, -4.0 / 7.0], [0.6, -0.8]];
        assert_eq!([-1, 0, 1, 2].map(normalized), expected);
        assert_eq!(normalized(i32::MAX), [0.75, -1.0]);
    }
}
