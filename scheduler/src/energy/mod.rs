//! What electricity costs, what the site allows, and what was used.
