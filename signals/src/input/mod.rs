//! Opens bytes as a grid of cells or a tree of nodes, knowing nothing of prices.

mod archive;
mod delimited;
mod grid;
mod json;
mod text;
mod tree;
mod workbook;
mod xml;

use std::borrow::Cow;

pub use grid::{Grid, Row};
pub use text::decode;
pub use tree::Node;

use crate::{Cause, Limit, ReadError};

pub enum Document {
    /// A workbook's sheets, or the one grid of a CSV file.
    Grids(Vec<Grid>),
    Tree(Node),
}

const ZIP: &[u8] = b"PK\x03\x04";
const UNSUPPORTED: [(&[u8], &str); 4] = [
    (ZIP, "an archive inside an archive"),
    (b"\x1f\x8b", "compressed with gzip"),
    (b"\xd0\xcf\x11\xe0", "an old or encrypted Excel workbook"),
    (b"%PDF", "a PDF document"),
];

pub fn open(bytes: &[u8]) -> Result<Document, ReadError> {
    Limit::Bytes.check(bytes.len())?;
    if !bytes.starts_with(ZIP) {
        return open_text(bytes);
    }
    match archive::open(bytes)? {
        archive::Contents::Workbook => workbook::parse(bytes).map(Document::Grids),
        archive::Contents::File(unpacked) => open_text(&unpacked),
    }
}

/// The sheets of a workbook, or the one grid of a text with separators.
pub fn open_grids(bytes: &[u8]) -> Result<Vec<Grid>, ReadError> {
    match open(bytes)? {
        Document::Grids(grids) => Ok(grids),
        Document::Tree(_) => Err(Cause::Unsupported("JSON or XML").into()),
    }
}

fn open_text(bytes: &[u8]) -> Result<Document, ReadError> {
    if let Some((_, format)) = UNSUPPORTED.iter().find(|(magic, _)| bytes.starts_with(magic)) {
        return Err(Cause::Unsupported(format).into());
    }
    let text = decode(bytes)?;
    let start: String = text.trim_start().chars().take(2000).collect();
    if start.is_empty() {
        Err(Cause::Empty.into())
    } else if start.chars().filter(|c| c.is_control() && !c.is_whitespace()).count() > 100 {
        Err(Cause::NotText.into())
    } else if is_web_page(&start) {
        Err(Cause::WebPage.into())
    } else if start.starts_with('<') {
        xml::parse(&text).map(Document::Tree)
    } else if is_json(&start) {
        json::parse(&text).map(Document::Tree)
    } else {
        delimited::parse(&text).map(|grid| Document::Grids(vec![grid]))
    }
}

fn is_web_page(start: &str) -> bool {
    let start = start.to_lowercase();
    let tags = ["<!doctype html", "<head>", "<body", "<form", "<script"];
    start.contains("<html") || start.starts_with('<') && tags.iter().any(|tag| start.contains(tag))
}

/// A title such as `[EUR/MWh]` is not.
fn is_json(start: &str) -> bool {
    let list = start.strip_prefix('[').is_some_and(|rest| !rest.starts_with(char::is_alphabetic));
    let mut lines = start.lines().map(str::trim_start);
    list || lines.find(|line| !line.starts_with("//")).is_some_and(|line| line.starts_with('{'))
}

/// A cell or value without its padding. Only prose is long, and cutting it short bounds the work
/// that one text can cause wherever it is repeated.
fn tidy(text: &str) -> Cow<'_, str> {
    const MAX_BYTES: usize = 500;
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    match text.len() {
        ..=MAX_BYTES => text.into(),
        _ => format!("{}…", &text[..text.floor_char_boundary(MAX_BYTES)]).into(),
    }
}

/// Turns rising byte offsets into line numbers.
struct Lines<'a> {
    text: &'a str,
    offset: usize,
    line: usize,
}

impl<'a> Lines<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, offset: 0, line: 1 }
    }

    fn at(&mut self, offset: usize) -> usize {
        if let Some(passed) = self.text.as_bytes().get(self.offset..offset) {
            self.line += passed.iter().filter(|&&byte| byte == b'\n').count();
            self.offset = offset;
        }
        self.line
    }
}

fn malformed(format: &'static str, fault: impl std::fmt::Display) -> Cause {
    Cause::Malformed { format, fault: fault.to_string().as_str().into() }
}
