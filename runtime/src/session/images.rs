//! The images in a session's prompts.

use std::ops::Range;

use whipcrack_models::forward::state;

use super::Session;
use crate::vision::{Encoder, Span};
use crate::{Error, Sequence};

/// An encoder, and the images of each slot's prompt.
pub(super) struct Images {
    encoder: Encoder,
    spans: Vec<Vec<Span>>,
}

impl Images {
    pub fn new(encoder: Encoder, sequences: usize) -> Self {
        Self { encoder, spans: (0..sequences).map(|_| Vec::new()).collect() }
    }
}

impl Session {
    /// Gives a sequence all the images of its prompt, cached ones included.
    pub(crate) fn set_images(
        &mut self,
        sequence: &Sequence,
        spans: Vec<Span>,
    ) -> Result<(), Error> {
        let Some(images) = &mut self.images else { return Ok(()) };
        let lag = spans.iter().map(Span::rope_lag).sum::<usize>() as u32;
        images.spans[sequence.slot] = spans;
        Ok(self.executor.write(state::ROPE_LAGS, sequence.slot, &[lag])?)
    }

    /// How many images have passed through the encoder.
    pub(crate) fn encoded_images(&self) -> u64 {
        self.images.as_ref().map_or(0, |images| images.encoder.runs)
    }

    /// Where a run should end that could take these positions: before an image that it would cut, if
    /// that one's rows see to its end.
    pub(super) fn cut_at_image(&self, slot: usize, Range { start, end }: Range<usize>) -> usize {
        let is_whole = self.blueprint.sight.is_some_and(|sight| sight.is_whole());
        let spans = self.images.iter().filter(|_| is_whole).flat_map(|images| &images.spans[slot]);
        let cut =
            spans.map(|span| &span.positions).find(|it| it.start > start && it.contains(&end));
        cut.map_or(end, |image| image.start)
    }

    /// Tells the device which of a prompt's rows are images', what they hold, and where they lie.
    pub(super) fn write_images(&mut self, slot: usize, run: Range<usize>) -> Result<(), Error> {
        let Some(Images { encoder, spans }) = &mut self.images else { return Ok(()) };
        let (mut ends, mut lag) = (vec![0; run.len()], 0);
        let mut places = [(); 3].map(|()| Vec::from_iter(run.clone().map(|at| at as u32)));
        for span @ Span { positions, picture } in &spans[slot] {
            let own = positions.start.max(run.start)..positions.end.min(run.end);
            if !own.is_empty() {
                let rows = encoder.rows(picture)?;
                let width = rows.len() / picture.len();
                let rows = &rows[(own.start - positions.start) * width..][..own.len() * width];
                let offset = (own.start - run.start) * width;
                self.executor.write(state::IMAGE_ROWS, offset, bytemuck::cast_slice(rows))?;
            }
            for at in own {
                let (token, columns) = (at - positions.start, picture.grid[0]);
                ends[at - run.start] = positions.end as u32 - 1;
                for (places, offset) in places.iter_mut().zip([0, token / columns, token % columns])
                {
                    places[at - run.start] = (positions.start - lag + offset) as u32;
                }
            }
            lag += span.rope_lag();
            for at in positions.end.max(run.start)..run.end {
                places.iter_mut().for_each(|places| places[at - run.start] = (at - lag) as u32);
            }
        }
        let mut inputs =
            state::ROPE_POSITIONS.into_iter().zip(places).chain([(state::IMAGE_ENDS, ends)]);
        Ok(inputs.try_for_each(|(name, words)| self.executor.write(name, 0, &words))?)
    }
}
