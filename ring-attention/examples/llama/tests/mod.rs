//! The commands on a tiny model that is made here. `cargo xtask bench llama-results` compares with
//! `transformers`.

mod commands;
mod downloads;
mod inputs;
mod serving;
mod tiny;
