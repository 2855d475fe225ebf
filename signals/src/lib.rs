//! Turns a provider's bytes into a price or carbon signal.
