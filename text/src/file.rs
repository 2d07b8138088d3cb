//! Prompt files, in the encodings that editors and shells save them in.

use std::{fs::File, io, io::Read, path::Path};

use encoding_rs::{Encoding, UTF_8};

use super::TextError;

/// Four times the largest `tokenizer.json`, and far more than any context holds.
const MAX_BYTES: usize = 128 << 20;
/// It starts like the mark of UTF-16LE.
const UTF_32LE_MARK: &[u8] = b"\xFF\xFE\0\0";

/// Reads a file of UTF-8, or of UTF-16 that starts with a byte-order mark. The mark is dropped, and
/// line endings stay as they are.
pub fn read_text(path: &Path) -> Result<String, TextError> {
    decode(File::open(path).and_then(read_bytes), path)
}

/// Like [`read_text`], from standard input.
#[doc(hidden)]
pub fn read_standard_input() -> Result<String, TextError> {
    decode(read_bytes(io::stdin()), Path::new("standard input"))
}

fn decode(bytes: io::Result<Vec<u8>>, path: &Path) -> Result<String, TextError> {
    let unreadable = |cause| TextError::Read { path: path.into(), cause };
    let bytes = bytes.map_err(unreadable)?;
    let (encoding, mark_len) = Encoding::for_bom(&bytes).unwrap_or((UTF_8, 0));
    // Unmarked UTF-16 can be valid UTF-8, and would reach the model as garbage.
    if mark_len == 0 && bytes.contains(&0) {
        let cause = "it has NUL bytes and no byte-order mark, as unmarked UTF-16 does; \
            add the mark, or save it as UTF-8";
        return Err(unreadable(io::Error::new(io::ErrorKind::InvalidData, cause)));
    }
    match encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark_len..]) {
        Some(text) if !bytes.starts_with(UTF_32LE_MARK) => Ok(text.into_owned()),
        _ => Err(TextError::Encoding(path.into())),
    }
}

/// A pipe states no size, so the limit is on what comes.
fn read_bytes(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
        let limit = MAX_BYTES >> 20;
        return Err(io::Error::other(format!("it is over {limit} MiB, the limit for a text file")));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String, TextError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_text(file.path())
    }

    #[test]
    fn every_encoding_gives_the_same_text() {
        let text = "Un café 🦀\r\nand 中文\n";
        let marked = format!("\u{FEFF}{text}");
        assert_eq!([text, &marked].map(|saved| read(saved.as_bytes()).unwrap()), [text; 2]);
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(order));
            assert_eq!(read(&utf16(&marked)).unwrap(), text);
            for unmarked in [text, "ASCII"] {
                let message = read(&utf16(unmarked)).unwrap_err().to_string();
                assert!(message.contains("NUL bytes and no byte-order mark"), "{message}");
            }
        }
        assert_eq!(read(b"").unwrap(), "");
        assert_eq!(read("\u{FEFF}one\0two".as_bytes()).unwrap(), "one\0two");
    }

    #[test]
    fn other_files_are_refused() {
        let (latin1, utf32) = (b"caf\xE9", b"\xFF\xFE\0\0a\0\0\0");
        let (cut_unit, lone_surrogate) = (b"\xFF\xFEa\0b", b"\xFF\xFE\0\xD8");
        for bytes in [&latin1[..], utf32, cut_unit, lone_surrogate] {
            assert!(read(bytes).unwrap_err().to_string().ends_with("save it as UTF-8"));
        }
        let huge = tempfile::NamedTempFile::new().unwrap();
        huge.as_file().set_len(1 << 32).unwrap();
        assert!(read_text(huge.path()).unwrap_err().to_string().contains("over 128 MiB"));
        let missing = read_text(Path::new("no such prompt.txt")).unwrap_err();
        assert!(missing.to_string().starts_with("cannot read no such prompt.txt: "));
    }
}
