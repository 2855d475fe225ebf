//! The one place where the bytes of a signal, table, restriction file or scenario become text.

use std::borrow::Cow;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::Encoding;

use crate::Cause;

/// How much the detector sees from the first byte that is not ASCII. It is slow on such text.
const SAMPLE_BYTES: usize = 1 << 16;
/// Has the detector prefer Windows-1252. Otherwise it takes a lone `£` for the Polish `Ł`.
const WESTERN_DOMAIN: &[u8] = b"uk";

/// The text, with `\n` for every kind of line end. A byte order mark settles the encoding, and
/// otherwise `chardetng` does.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Cause> {
    let sample = &bytes[..bytes.len().min(Encoding::ascii_valid_up_to(bytes) + SAMPLE_BYTES)];
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(sample, false);
    let (text, ..) = detector.guess(Some(WESTERN_DOMAIN), Utf8Detection::Allow).decode(bytes);
    if text.contains('\0') {
        return Err(Cause::NotText);
    }
    Ok(if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n").into()
    } else {
        text
    })
}
