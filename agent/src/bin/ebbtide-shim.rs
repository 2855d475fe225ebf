//! A shim on its own, so that this crate's tests need not build `ebbtide`.

fn main() -> std::io::Result<()> {
    ebbtide_agent::run_shim()
}
