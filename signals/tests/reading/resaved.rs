//! Providers' files after a trip through an editor or a spreadsheet.

use itertools::{Itertools, iproduct};

use crate::{accepted, fixture_text, outline, try_read};

fn encodings(text: &str) -> [Vec<u8>; 5] {
    let marked = format!("\u{feff}{text}");
    [
        text.into(),
        marked.clone().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        encoding_rs::WINDOWS_1252.encode(text).0.into(),
    ]
}

#[track_caller]
fn assert_all_alike(original: &str, variants: &[String], settings: &str) {
    let expected = outline(&accepted(original, settings));
    for (variant, line_end) in iproduct!(variants, ["\n", "\r\n", "\r"]) {
        let text = variant.lines().map(|line| format!("{line}{line_end}")).join("");
        for (encoding, bytes) in encodings(&text).into_iter().enumerate() {
            let seen = try_read(bytes, settings).map(|reading| outline(&reading));
            assert_eq!(seen.as_ref(), Ok(&expected), "encoding {encoding} of {text:?}");
        }
    }
}

fn with_separator(text: &str, old: u8, new: u8) -> String {
    let mut reader =
        csv::ReaderBuilder::new().has_headers(false).delimiter(old).from_reader(text.as_bytes());
    let mut writer = csv::WriterBuilder::new().delimiter(new).from_writer(Vec::new());
    for record in reader.records() {
        writer.write_record(&record.expect("the fixture is a table")).expect("memory takes it");
    }
    String::from_utf8(writer.into_inner().expect("memory takes it")).expect("it was text")
}

#[test]
fn separators_titles_line_ends_and_encodings_change_no_providers_table() {
    for (file, separator, series) in [
        ("smard_de.csv", b';', "Deutschland/Luxemburg"),
        ("entsoe_new.csv", b',', "BZN|AT"),
        ("nyiso_day_ahead.csv", b',', "WEST"),
    ] {
        let original = fixture_text(file).replace('\u{feff}', "");
        let tables = [b',', b';', b'\t'].map(|new| with_separator(&original, separator, new));
        let variants = iproduct!(["", "Downloaded prices\n\n"], tables);
        let variants = variants.map(|(title, table)| format!("{title}{table}")).collect_vec();
        assert_all_alike(&original, &variants, &format!("series = '{series}'"));
    }
}

#[test]
fn layout_line_ends_and_encodings_change_no_json() {
    let original = fixture_text("awattar.json");
    let compact = original.split_whitespace().join("");
    assert_all_alike(&original, &[original.clone(), compact], "");
}
