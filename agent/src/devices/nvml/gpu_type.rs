//! A short type for a GPU that the batch system gave none.

const BRANDS: [&str; 4] = ["nvidia", "tesla", "geforce", "quadro"];

pub fn of(model: &str) -> String {
    let model = model.to_ascii_lowercase();
    let (product, profile) = match model.split_once(" mig ") {
        Some((product, profile)) => (product, Some(profile.trim())),
        None => (model.as_str(), None),
    };
    let mut name = String::new();
    let mut numbered = false;
    for word in product.split([' ', '-']).filter(|word| !BRANDS.contains(word)) {
        // After the number come the socket and the memory, but also some words that name a chip.
        if numbered && !["ti", "super", "ada"].contains(&word) {
            break;
        }
        numbered |= word.contains(|c: char| c.is_ascii_digit());
        name += word;
    }
    match profile {
        _ if name.is_empty() => "gpu".into(),
        Some(profile) => format!("{name}-{profile}"),
        None => name,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_product_name_becomes_the_name_that_people_use() {
        for (model, expected) in [
            ("Tesla V100-SXM2-16GB", "v100"),
            ("NVIDIA A100 80GB PCIe", "a100"),
            ("NVIDIA H100 80GB HBM3", "h100"),
            ("NVIDIA L40S", "l40s"),
            ("NVIDIA GeForce RTX 2080 Ti", "rtx2080ti"),
            ("NVIDIA RTX A6000", "rtxa6000"),
            ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
            ("NVIDIA TITAN V", "titanv"),
            ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "a100-1g.5gb"),
            ("", "gpu"),
        ] {
            assert_eq!(super::of(model), expected);
        }
    }
}
