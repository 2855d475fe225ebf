//! `sqlx::migrate!` embeds the migrations, but cannot tell Cargo to look for new ones.

fn main() {
    println!("cargo::rerun-if-changed=../migrations");
}
