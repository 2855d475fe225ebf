//! Writes `examples/scenarios` anew: `cargo run -p ebbtide-simulator --example generate`.

use std::path::Path;

use ebbtide_simulator::Recipe;

fn main() -> std::io::Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/scenarios");
    Recipe::EXAMPLES.iter().try_for_each(|(name, recipe)| recipe.write(&folder.join(name)))
}
