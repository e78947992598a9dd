//! The commands on a tiny model that is made here. `cargo xtask llama` compares with `transformers`.

mod commands;
mod downloads;
mod inputs;
mod tiny;
