//! Turns the bytes of users' text files into text. Tables, lists of classes and host files all
//! come through here, so they all accept the same encodings.

use std::borrow::Cow;
use std::io::Read;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// The detector is slow, so it sees only this much on either side of the first byte that is not
/// UTF-8.
const SAMPLE_BYTES: usize = 1 << 16;

/// The text of a file, without its byte-order mark.
pub fn decode(file: &[u8]) -> Cow<'_, str> {
    encoding(file).decode(file).0
}

/// The same text in UTF-8, a piece at a time, for a file that may not fit in memory.
pub fn reader(file: &[u8]) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding(file)))
        .bom_override(true)
        .build(file)
}

/// The text of a file that needs no decoding, without its byte-order mark.
pub fn as_utf8(file: &[u8]) -> Option<&str> {
    let text = simdutf8::basic::from_utf8(file).ok()?;
    (unmarked_utf16(file).is_none()).then(|| text.strip_prefix('\u{feff}').unwrap_or(text))
}

fn encoding(file: &[u8]) -> &'static Encoding {
    if let Some(encoding) = unmarked_utf16(file) {
        return encoding;
    }
    let Err(error) = str::from_utf8(file) else {
        return UTF_8;
    };
    let start = error.valid_up_to().saturating_sub(SAMPLE_BYTES);
    let end = file.len().min(error.valid_up_to() + SAMPLE_BYTES);
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&file[start..end], end == file.len());
    // A Western domain as the hint settles short files for Windows-1252: "£5" is not "Ł5".
    detector.guess(Some(b"uk"), Utf8Detection::Deny)
}

/// No crate recognises UTF-16 that has no mark. Tables in it have always been read, so this stays.
fn unmarked_utf16(file: &[u8]) -> Option<&'static Encoding> {
    match file {
        [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
        [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(file: &[u8], expected: &str) {
        let mut streamed = String::new();
        reader(file).read_to_string(&mut streamed).unwrap();
        assert_eq!((&*decode(file), &*streamed), (expected, expected));
    }

    #[test]
    fn unicode_reads_with_and_without_a_mark() {
        let text = "a,größe\n1,猫\n";
        for saved in [text.to_owned(), format!("\u{feff}{text}")] {
            check(saved.as_bytes(), text);
            for unit in [u16::to_le_bytes, u16::to_be_bytes] {
                check(&Vec::from_iter(saved.encode_utf16().flat_map(unit)), text);
            }
        }
    }

    #[test]
    fn one_word_in_windows_1252_is_not_taken_for_another_alphabet() {
        for word in ["café", "£5", "µg/m³", "naïve", "±", "Ångström", "°C"] {
            // Windows-1252 and Unicode give these letters the same numbers.
            let text = format!("a,b,label\n1,2,{word}\n3,4,other\n5,6,{word}\n");
            check(&Vec::from_iter(text.chars().map(|c| c as u8)), &text);
        }
    }

    #[test]
    fn a_letter_far_into_the_file_is_found() {
        let rows = "1,2,plain\n".repeat(100_000);
        let file = [rows.as_bytes(), b"3,4,caf\xe9\n"].concat();
        check(&file, &format!("{rows}3,4,café\n"));
    }
}
