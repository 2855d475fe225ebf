//! Zip archives, which CAISO and RTE ship their files in and which workbooks are.

use std::io::{self, Cursor, Read};

use zip::ZipArchive;

use super::malformed;
use crate::{Cause, Limit, MAX_BYTES, ReadError};

pub enum Contents {
    Workbook,
    File(Vec<u8>),
}

/// Unpacks everything once within the size limit, since the sizes that an archive states may lie.
pub fn open(bytes: &[u8]) -> Result<Contents, ReadError> {
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(|_| Cause::Truncated)?;
    let is_workbook = archive.index_for_name("xl/workbook.xml").is_some();
    if !is_workbook && archive.len() != 1 {
        return Err(Cause::Unsupported("an archive of several files").into());
    }
    let mut unpacked = Vec::new();
    let mut total = 0_usize;
    for index in 0..archive.len() {
        let file = archive.by_index(index).map_err(|error| malformed("zip", error))?;
        Limit::Bytes.check(total.saturating_add(file.size() as usize))?;
        let mut file = file.take((MAX_BYTES - total + 1) as u64);
        let size = match is_workbook {
            true => io::copy(&mut file, &mut io::sink()),
            false => io::copy(&mut file, &mut unpacked),
        };
        total += size.map_err(|error| malformed("zip", error))? as usize;
        Limit::Bytes.check(total)?;
    }
    Ok(if is_workbook { Contents::Workbook } else { Contents::File(unpacked) })
}
