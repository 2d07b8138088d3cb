//! PNG files, and the text in them.

use std::io::Cursor;

use png::{ColorType, Decoder, Encoder, EncodingError};

/// The file of three bytes a pixel, with `settings` where image tools look for them.
pub(super) fn encode(
    [width, height]: [u32; 2],
    pixels: &[u8],
    settings: &str,
) -> Result<Vec<u8>, EncodingError> {
    let mut file = Vec::new();
    let mut encoder = Encoder::new(&mut file, width, height);
    encoder.set_color(ColorType::Rgb);
    encoder.add_itxt_chunk("parameters".into(), settings.into())?;
    let mut writer = encoder.write_header()?;
    writer.write_image_data(pixels)?;
    writer.finish()?;
    Ok(file)
}

/// Each text before the pixels, with its keyword; `None` if the bytes are no PNG.
pub fn png_text(file: &[u8]) -> Option<Vec<(String, String)>> {
    let reader = Decoder::new(Cursor::new(file)).read_info().ok()?;
    let latin = reader
        .info()
        .uncompressed_latin1_text
        .iter()
        .map(|it| (it.keyword.clone(), it.text.clone()));
    let plain = reader.info().utf8_text.iter().filter(|it| !it.compressed);
    Some(
        latin
            .chain(plain.filter_map(|it| Some((it.keyword.clone(), it.get_text().ok()?))))
            .collect(),
    )
}
