//! Workbooks and zip files.

use std::io::{Cursor, Write};

use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::{accepted, assert_refused, fixture, outline};

pub const SHEET: &str = r#"
<row r="2"><c r="B2" t="inlineStr"><is><t>Tariff</t></is></c></row>
<row r="4"><c r="B4" t="s"><v>0</v></c><c r="C4" t="s"><v>1</v></c><c r="D4" t="s"><v>2</v></c></row>
<row r="5"><c r="B5" s="1"><v>46035</v></c><c r="C5" s="2"><v>0.9583333333</v></c><c r="D5"><v>1.234</v></c></row>
<row r="6"><c r="B6" s="1"><v>46035.99999999</v></c><c r="C6" s="2"><v>0</v></c><c r="D6"><v>-7</v></c></row>"#;

fn zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, contents) in files {
        archive.start_file(name, SimpleFileOptions::default()).expect("the name is new");
        archive.write_all(contents).expect("memory takes it");
    }
    archive.finish().expect("memory takes it").into_inner()
}

/// A workbook with the sheets `North` and `South`, given as the XML of their rows.
pub fn workbook(north: &[u8], south: &[u8]) -> Vec<u8> {
    const OFFICE: &str = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let link = |id: &str, kind: &str, target: &str| {
        format!(r#"<Relationship Id="{id}" Type="{OFFICE}/{kind}" Target="{target}"/>"#)
    };
    let links = |links: String| format!("<Relationships>{links}</Relationships>");
    let sheet = |rows| [&b"<worksheet><sheetData>"[..], rows, b"</sheetData></worksheet>"].concat();
    let sheets = format!(
        r#"<workbook xmlns:r="{OFFICE}"><sheets><sheet name="North" sheetId="1" r:id="n"/>
        <sheet name="South" sheetId="2" r:id="s"/></sheets></workbook>"#
    );
    let sheet_links =
        link("n", "worksheet", "worksheets/n.xml") + &link("s", "worksheet", "worksheets/s.xml");
    let styles = r#"<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="14"/><xf numFmtId="20"/>
        </cellXfs></styleSheet>"#;
    let strings =
        "<sst><si><t>Date</t></si><si><t>Time (UTC)</t></si><si><t>EUR/MWh</t></si></sst>";
    zip(&[
        ("_rels/.rels", links(link("w", "officeDocument", "xl/workbook.xml")).as_bytes()),
        ("xl/workbook.xml", sheets.as_bytes()),
        ("xl/_rels/workbook.xml.rels", links(sheet_links).as_bytes()),
        ("xl/styles.xml", styles.as_bytes()),
        ("xl/sharedStrings.xml", strings.as_bytes()),
        ("xl/worksheets/n.xml", &sheet(north)),
        ("xl/worksheets/s.xml", &sheet(south)),
    ])
}

#[test]
fn a_workbooks_dates_times_and_numbers_are_read_from_the_sheet_that_has_them() {
    let reading = accepted(workbook(b"", SHEET.as_bytes()), "");
    assert_eq!(outline(&reading), "EUR/MWh 2026-01-13T23:00:00Z 1h=1.234 1h=-7");
}

#[test]
fn of_several_sheets_one_must_be_named() {
    let book = workbook(SHEET.as_bytes(), SHEET.replace("-7", "8").as_bytes());
    assert_refused(&book, "", "`North EUR/MWh`, `South EUR/MWh`");
    assert!(outline(&accepted(&book, "series = 'south'")).ends_with("1h=8"));
}

#[test]
fn a_spreadsheets_error_is_refused_with_its_row() {
    let sheet = SHEET.replace(r#"<c r="D6"><v>-7"#, r#"<c r="D6" t="e"><v>#DIV/0!"#);
    assert_refused(workbook(sheet.as_bytes(), b""), "", "line 6: `#DIV/0!` is not a number");
}

#[test]
fn a_cell_far_down_the_sheet_costs_nothing() {
    let sheet = format!(r#"{SHEET}<row r="1000000"><c r="ZZ1000000" t="s"><v>0</v></c></row>"#);
    assert_eq!(accepted(workbook(sheet.as_bytes(), b""), "").series.len(), 1);
}

#[test]
fn a_zip_of_one_file_is_read_as_that_file() {
    let file = fixture("pjm.csv");
    let archive = zip(&[("a", &file)]);
    assert_eq!(accepted(&archive, ""), accepted(&file, ""));
    assert_refused(&archive[..archive.len() / 2], "", "truncated");
    assert_refused(zip(&[("a", &file), ("b", &file)]), "", "several files");
    assert_refused(zip(&[("a", &archive)]), "", "inside an archive");
}

#[test]
fn an_archive_that_would_unpack_beyond_the_limit_is_refused() {
    let mut archive = zip(&[("a", b"1")]);
    let directory = archive.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    let unpacked_size = directory + 24;
    archive[unpacked_size..][..4].copy_from_slice(&(1_u32 << 30).to_le_bytes());
    assert_refused(archive, "", "limit of 256 MiB");
}

#[test]
fn a_midnight_that_has_drifted_by_any_amount_stays_on_its_day() {
    let read = |midnight: &str| {
        let sheet = SHEET.replace("46035.99999999", midnight);
        outline(&accepted(workbook(sheet.as_bytes(), b""), ""))
    };
    for drifted in ["46035.999999", "46035.99999999994", "46036.00000000006"] {
        assert_eq!(read(drifted), read("46036"), "{drifted}");
    }
}
