//! Images in a conversation, and their places in its prompt.
//!
//! A template sees an image as its number between two *marks*, a private-use character that is not
//! in the conversation. The rendering gets the model's frame around each, and the number becomes an
//! id above any vocabulary.

use std::fmt;
use std::sync::Arc;

use super::{Message, TextError};

/// The id of a conversation's first image in its prompt.
pub const FIRST_IMAGE: u32 = 1 << 30;

/// The contents of a PNG, JPEG or WebP file, which are decoded when a request is prepared.
#[derive(Clone, PartialEq, Eq)]
pub struct Image(Arc<[u8]>);

impl Image {
    /// From a file's bytes.
    pub fn new(bytes: impl Into<Arc<[u8]>>) -> Self {
        Self(bytes.into())
    }

    /// Those bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image({} bytes)", self.0.len())
    }
}

/// How a conversation's images are written in its text.
#[derive(Clone, Copy)]
pub(super) struct Marks {
    pub mark: char,
    /// The text before an image, and after it.
    pub frame: [&'static str; 2],
}

/// A stretch of a prompt.
pub(super) enum Stretch<'a> {
    /// With its offset.
    Text(usize, &'a str),
    Image(u32),
}

impl Marks {
    /// Moves the messages' images into their text.
    pub fn insert(self, messages: &mut [Message]) {
        let (Self { mark, .. }, mut numbers) = (self, 0..);
        for Message { content, images, .. } in messages {
            let (mut marked, mut done) = (String::new(), 0);
            for ((offset, _), number) in std::mem::take(images).into_iter().zip(&mut numbers) {
                let at = content.floor_char_boundary(offset).max(done);
                marked += &format!("{}{mark}{number}{mark}", &content[done..at]);
                done = at;
            }
            *content = marked + &content[done..];
        }
    }

    /// A rendering, with the frame around each image.
    pub fn framed(self, text: &str) -> String {
        let (Self { mark, frame: [before, after] }, mut framed) = (self, String::new());
        for (index, part) in text.split(mark).enumerate() {
            match index % 2 {
                0 => framed += part,
                _ => framed += &format!("{before}{mark}{part}{mark}{after}"),
            }
        }
        framed
    }
}

/// The text and the images of a framed rendering, in order.
pub(super) fn stretches(text: &str, marks: Option<Marks>) -> Result<Vec<Stretch<'_>>, TextError> {
    let Some(Marks { mark, .. }) = marks else { return Ok(vec![Stretch::Text(0, text)]) };
    let (mut stretches, mut offset) = (Vec::new(), 0);
    for (index, part) in text.split(mark).enumerate() {
        stretches.push(match (index % 2, part.parse::<u16>()) {
            (0, _) => Stretch::Text(offset, part),
            (_, Ok(number)) => Stretch::Image(FIRST_IMAGE + u32::from(number)),
            (_, Err(_)) => return Err(TextError::Template("it cuts an image apart".into())),
        });
        offset += part.len() + mark.len_utf8();
    }
    Ok(stretches)
}

/// The refusal of an image for a model that has no projector.
pub(super) fn no_projector() -> TextError {
    TextError::Image("the model has no vision projector; give its file with --mmproj".into())
}
