//! The manager's modules use only those below them, and wire types stop at the API.
#![cfg(test)]

use std::fs;
use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.with_extension("rs")].into_iter().filter(|it| it.exists()).collect(),
    }
}

#[test]
fn no_module_uses_one_above_it_and_none_below_the_api_knows_the_wire() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    let layers: Vec<_> =
        lib.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';')).collect();
    let api = layers.iter().position(|&layer| layer == "api").unwrap();
    for (index, layer) in layers.iter().enumerate() {
        let files = sources(&root.join(layer));
        assert!(!files.is_empty(), "{layer}");
        for file in files {
            let text = fs::read_to_string(&file).unwrap();
            for path in text.split("crate::").skip(1) {
                let is_below = layers[index..].iter().any(|below| path.starts_with(below));
                assert!(is_below, "{file:?} uses crate::{}", path.lines().next().unwrap());
            }
            assert!(index <= api || !text.contains("v1::") && !text.contains("tonic"), "{file:?}");
        }
    }
}
