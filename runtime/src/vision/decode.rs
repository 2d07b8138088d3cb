//! From a file's bytes to upright, opaque pixels.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Rgb, RgbImage, Rgba};
use whipcrack_text::Image;

use crate::TextError;

/// More than a camera of 64 megapixels gives.
const MAX_PIXELS: u64 = 1 << 26;
/// JPEG's own limit. Resizing takes memory for every row at the new width, however narrow the image.
const MAX_SIDE: u32 = 65_535;

/// How many pixels an image has, by its header.
pub(super) fn pixels(image: &Image) -> Result<u64, TextError> {
    let (width, height) = decoder(image)?.dimensions();
    if width.max(height) > MAX_SIDE {
        return Err(TextError::Image(format!(
            "it is {width} by {height} pixels, and the limit is {MAX_SIDE} on a side"
        )));
    }
    match u64::from(width) * u64::from(height) {
        pixels @ 1..=MAX_PIXELS => Ok(pixels),
        _ => Err(TextError::Image(format!(
            "it is {width} by {height} pixels, and the limit is {} million in all",
            MAX_PIXELS / 1_000_000
        ))),
    }
}

/// What is transparent shows white.
pub(super) fn rgb(image: &Image) -> Result<RgbImage, TextError> {
    let mut decoder = decoder(image)?;
    let orientation = decoder.orientation().map_err(fault)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(fault)?;
    image.apply_orientation(orientation);
    if !image.has_alpha() {
        return Ok(image.into_rgb8());
    }
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let Rgba([red, green, blue, alpha]) = image[(x, y)];
        let over_white =
            |colour: u8| 255 - ((u16::from(255 - colour) * u16::from(alpha) + 127) / 255) as u8;
        Rgb([red, green, blue].map(over_white))
    }))
}

fn decoder(image: &Image) -> Result<impl ImageDecoder, TextError> {
    let reader = ImageReader::new(Cursor::new(image.bytes())).with_guessed_format();
    reader.map_err(ImageError::from).and_then(ImageReader::into_decoder).map_err(fault)
}

fn fault(error: ImageError) -> TextError {
    TextError::Image(match error {
        ImageError::Unsupported(_) => "it is not a PNG, JPEG or WebP file".into(),
        error => format!("it is damaged ({})", error.to_string().trim()),
    })
}

#[cfg(test)]
mod tests {
    use image::codecs::png::PngEncoder;
    use image::{ExtendedColorType, ImageEncoder, ImageFormat};

    use super::*;

    fn png(pixels: &[u8], exif: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut encoder = PngEncoder::new(&mut bytes);
        encoder.set_exif_metadata(exif.into()).unwrap();
        encoder.write_image(pixels, 2, 1, ExtendedColorType::Rgba8).unwrap();
        bytes
    }

    #[test]
    fn an_image_is_turned_upright_and_laid_on_white() {
        // One entry, which says that the image lies on its right side.
        let exif = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x08\0\0\0\0\0\0";
        let found = rgb(&Image::new(png(&[9, 9, 9, 255, 0, 255, 100, 51], exif))).unwrap();
        assert_eq!((found.dimensions(), found.into_raw()), ((1, 2), vec![204, 255, 224, 9, 9, 9]));
    }

    #[test]
    fn an_image_of_few_pixels_can_still_be_too_long() {
        let column = |height: u32| {
            let mut file = Cursor::new(Vec::new());
            RgbImage::new(1, height).write_to(&mut file, ImageFormat::Png).unwrap();
            pixels(&Image::new(file.into_inner()))
        };
        assert_eq!(column(MAX_SIDE).unwrap(), u64::from(MAX_SIDE));
        assert!(column(MAX_SIDE + 1).unwrap_err().to_string().contains("on a side"));
    }

    #[test]
    fn each_format_decodes_unless_it_is_cut_short() {
        let shade = |x: u32, y: u32| Rgb([(x * 3) as u8, (y * 5) as u8, (x * y) as u8]);
        for format in [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP] {
            let mut file = Cursor::new(Vec::new());
            RgbImage::from_fn(70, 50, shade).write_to(&mut file, format).unwrap();
            let bytes = file.into_inner();
            assert_eq!(rgb(&Image::new(&bytes[..])).unwrap().dimensions(), (70, 50));
            let message = rgb(&Image::new(&bytes[..40])).unwrap_err().to_string();
            assert!(message.contains("damaged"), "{format:?}: {message}");
        }
        for other in [&b""[..], b"GIF89a", b"<svg/>"] {
            assert!(pixels(&Image::new(other)).unwrap_err().to_string().contains("not a PNG"));
        }
    }
}
